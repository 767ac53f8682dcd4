"""Staging a job's output files, and then moving them to where the user wants them."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from cmr.connectors.submission import Submission
from cmr.errors import MissingError, ServiceError, UsageError
from cmr.protocol.records import File
from cmr.protocol.view import read_results, stage_commits
from cmr.services.embedded.folder import local_errors, new_draft
from cmr.services.embedded.privacy import FOLDERS
from cmr.services.interfaces import Entry, Span, Store, is_remote
from cmr.task.context import note_of, this_task
from cmr.task.files import Piece, outliving_the_job, put_pieces, require_whole, staged

COPIES_PER_TASK = 8
SMALL_COPIES_PER_TASK = 64
_SMALL_FILE_BYTES = 8 << 20
_TRIES_OF_A_COPY = 3


class Move(NamedTuple):
    staged: str
    final: str
    size: int
    old_version: str | None = None
    """The version of an earlier file at `final`, which must not be mistaken for the copy."""


def stage(pieces: Iterable[Piece], *, fetched: bool) -> list[File]:
    task = this_task()
    files = put_pieces(pieces, task, outliving_the_job if fetched else staged)
    task.store.start_sync([file.url for file in files])
    return files


def must_be_fetched(job: Submission, folder: str) -> bool:
    """Workers on AWS cannot reach a local folder, so the waiting script fills it."""
    return is_remote(job.access.url) and not is_remote(folder)


def fetch(job: Submission, place: int, publish: Callable[[list[Any]], None]) -> None:
    """Publish, in the script, what was written by one of the job's fetched stages."""
    store = job.access.store
    commits = job.access.call(stage_commits, job.id, job.fetched[place])
    results = list(read_results(store, job.paths, commits[1:]))
    files = [file for result in results for file in result.files]
    publish([*files, *(item for result in results for item in note_of(result) or ())])
    if not job.settings.name:  # A rerun of a named one may want them.
        store.delete([file.url for file in files])


def fetch_once(
    job: Submission, place: int, publish: Callable[[list[File]], None], exists: Callable[[], object]
) -> None:
    """For output that has no marker to say whether an earlier run of this name fetched it."""
    store, receipt = job.access.store, f"{job.paths.collected}/downloaded-{place}"
    if not (job.settings.name and store.stat(receipt) and exists()):
        fetch(job, place, publish)
        if job.settings.name:
            store.put(receipt, b"")


def refuse_overlap(job: Submission, folder: str) -> None:
    inside, workspace = f"{folder}/", job.access.url
    if inside.startswith(tuple(f"{workspace}/{name}/" for name in FOLDERS)) or folder == workspace:
        raise UsageError(f"{folder} belongs to the workspace. Choose another folder.")
    for other in job.destinations:
        if inside.startswith(f"{other}/") or other.startswith(inside):
            raise UsageError(f"The outputs {other} and {folder} overlap.")


def refuse_feedback(job: Submission, destination: str, file: str) -> None:
    for pattern, matches in job.input_patterns.items():
        if matches(file):
            raise UsageError(
                f"The output {destination} is inside the input {pattern}, so the next run "
                "would read it. Choose another folder."
            )


def in_shares(moves: list[Move], folder: str) -> Iterator[list[Move]]:
    """The moves of each task. On a disk one task does all, to copy every file before any shows."""
    count = max(len(moves), 1)
    small = all(move.size <= _SMALL_FILE_BYTES for move in moves)
    per_task = SMALL_COPIES_PER_TASK if small else COPIES_PER_TASK
    step = per_task if is_remote(folder) else count
    return (moves[start : start + step] for start in range(0, count, step))


def copy_all(
    store: Store, folder: str, moves: Sequence[Move], before_any_is_seen: Callable[[], None]
) -> None:
    if not is_remote(folder):
        return _copy_to_disk(store, folder, moves, before_any_is_seen)
    before_any_is_seen()
    for move in moves:
        copy_whole(store, move, move.final)
    return None


def _copy_to_disk(
    store: Store, folder: str, moves: Sequence[Move], before_any_is_seen: Callable[[], None]
) -> None:
    """All are drafted before any is seen, so that a full disk leaves the folder as it was."""
    drafts = {new_draft(folder): move for move in moves}
    try:
        made = [draft for draft, move in drafts.items() if copy_whole(store, move, draft)]
        store.sync(made)
        before_any_is_seen()
        for parent in {os.path.dirname(drafts[draft].final) for draft in made}:
            with local_errors(parent):
                os.makedirs(parent, exist_ok=True)
        for draft in made:
            with local_errors(draft):
                os.replace(draft, drafts[draft].final)
    finally:
        store.delete(list(drafts))


def copy_whole(store: Store, move: Move, target: str) -> bool:
    """False if another attempt has moved the file already."""
    for _ in range(_TRIES_OF_A_COPY):
        try:
            store.copy(move.staged, target)
            copy = store.stat(target)
            if copy and copy.version == move.old_version and target == move.final:
                copy = copy if _has_the_staged_bytes(store, move, copy) else None
        except MissingError:
            require_moved(store, move)
            return False
        if copy:
            require_whole(move.staged, copy.size, move.size)
            return True
    raise ServiceError(f"The copy of {move.staged} to {move.final} was accepted, but not made.")


def require_moved(store: Store, move: Move) -> None:
    if not _is_moved(store, move):
        raise MissingError(
            f"What was staged for {move.final} is gone. Run the job again."
        ) from None


def _has_the_staged_bytes(store: Store, move: Move, file: Entry) -> bool:
    """On S3, a copy over the same bytes leaves the version as it was."""
    source = store.stat(move.staged)
    if source and source.version == file.version:
        return True
    return file.size == move.size and store.get(Span(move.staged)) == store.get(Span(file.url))


def _is_moved(store: Store, move: Move) -> bool:
    final = store.stat(move.final)
    if final and final.version == move.old_version:
        return is_remote(move.final) and final.size == move.size
    return bool(final)
