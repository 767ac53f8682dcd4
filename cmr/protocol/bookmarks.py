"""A bookmark: the files that earlier jobs have loaded. It moves just when a job's output commits.

No one write can change both. So a job first claims the bookmark, if that is still as it was when
the job listed its files. It then commits its output, and moves the bookmark last. While a claim
stands no other job commits, and the next script finishes that job before it lists files.
"""

import asyncio
import re
from collections.abc import Mapping
from typing import NamedTuple

from cmr.errors import MissingError, UsageError
from cmr.protocol import jobs
from cmr.protocol.names import JOB_ID
from cmr.protocol.records import JobRow
from cmr.services.interfaces import BOOKMARKS, TABLES, LedgerKey, Span
from cmr.services.records import VersionedModel, read, update
from cmr.services.workspace import Workspace

FOLDER = f"{TABLES}/.bookmarks"
"""Bookmarks are kept for as long as the stored tables, which hold the rows that they loaded."""


class Mark(NamedTuple):
    """A file as it was loaded."""

    size: int
    version: str
    checksum: int | None
    """Of a local file, whose version changes even when its bytes do not."""


class Marks(VersionedModel):
    files: dict[str, Mark]


class BookmarkRow(VersionedModel):
    job: str = ""
    """The last job to move the bookmark, or a new id after a reset."""
    files: int = 0
    moved: float | None = None
    claimant: str | None = None


def check_name(name: str) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]{0,99}", name, re.ASCII):
        raise UsageError(
            f"A bookmark's name is up to 100 letters, digits, _, - and ., not {name!r}."
        )
    return name


async def get(workspace: Workspace, name: str) -> BookmarkRow:
    return await read(workspace.ledger, LedgerKey(BOOKMARKS, name), BookmarkRow) or BookmarkRow()


async def by_name(workspace: Workspace) -> dict[str, BookmarkRow]:
    rows = await workspace.ledger.rows(BOOKMARKS)
    return {name: BookmarkRow.load(text) for name, text in rows.items()}


async def load(workspace: Workspace, name: str) -> tuple[BookmarkRow, dict[str, Mark]]:
    while (row := await get(workspace, name)).files:
        try:
            span = Span(_url(workspace, name, row.job))
            return row, Marks.load(await asyncio.to_thread(workspace.store.get, span)).files
        except MissingError:  # It has moved on since we read the row, unless that is the same.
            if (await get(workspace, name)).job == row.job:
                raise
    return row, {}


async def claim(workspace: Workspace, name: str, since: str, job: str) -> None:
    seen = await get(workspace, name)
    rival = await jobs.find(workspace, seen.claimant) if seen.claimant else None
    void = seen.claimant if rival is None or rival.expired else None

    def claimed(old: BookmarkRow | None) -> BookmarkRow | None:
        row = old or BookmarkRow()
        return (
            row.changed(claimant=job) if row.job == since and row.claimant in (None, void) else None
        )

    row = await update(workspace.ledger, LedgerKey(BOOKMARKS, name), BookmarkRow, claimed)
    if row is None or job not in (row.claimant, row.job):
        raise UsageError(
            f"The bookmark {name} has been moved or reset since this job listed its files, or "
            "another job is moving it. Nothing was written. Run the script again."
        )


async def move(
    workspace: Workspace, name: str, since: str, job: str, new: Mapping[str, Mark]
) -> None:
    store, url = workspace.store, _url(workspace, name, job)
    row, old = await load(workspace, name)
    if row.claimant == job:
        marks = Marks(files={**old, **new})
        await asyncio.to_thread(store.put, url, marks.dump().encode())
        await asyncio.to_thread(store.sync, [url])
        moved = BookmarkRow(job=job, files=len(marks.files), moved=workspace.now())
        await _change_if_claimed(workspace, name, job, moved)
    if since and (await get(workspace, name)).job != since:
        await asyncio.to_thread(store.delete, [_url(workspace, name, since)])


async def release(workspace: Workspace, name: str, claimant: JobRow) -> None:
    """For a job that has ended, and has committed nothing. It must never be resumed after this."""
    if (await jobs.expire(workspace, claimant)).expired:
        row = await get(workspace, name)
        await _change_if_claimed(workspace, name, claimant.id, row.changed(claimant=None))


async def reset(workspace: Workspace, name: str) -> None:
    """A job that listed its files before this can no longer claim it."""
    fresh = BookmarkRow(job=await jobs.new_id(workspace))
    await update(workspace.ledger, LedgerKey(BOOKMARKS, name), BookmarkRow, lambda _: fresh)


async def stale_files(workspace: Workspace) -> list[str]:
    """The lists that resets and zombies left. They are listed first, and the rows read second."""
    folder = f"{workspace.url}/{FOLDER}"
    urls = await asyncio.to_thread(lambda: [entry.url for entry in workspace.store.walk(folder)])
    rows = await by_name(workspace) if urls else {}
    wanted = {_url(workspace, n, j) for n, r in rows.items() for j in (r.job, r.claimant) if j}
    return [url for url in urls if url not in wanted and re.search(rf"/{JOB_ID}\.[^/]+$", url)]


async def _change_if_claimed(workspace: Workspace, name: str, job: str, new: BookmarkRow) -> None:
    key = LedgerKey(BOOKMARKS, name)
    await update(
        workspace.ledger, key, BookmarkRow, lambda r: new if r and r.claimant == job else None
    )


def _url(workspace: Workspace, name: str, job: str) -> str:
    return f"{workspace.url}/{FOLDER}/{job}.{name}.json"
