"""Reading a table's present version, and committing the next by compare-and-set."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from cmr.errors import MissingError, UnavailableError, UsageError
from cmr.protocol import jobs, rows
from cmr.services.interfaces import TABLES, Span, is_remote
from cmr.services.records import VersionedModel
from cmr.task.files import require_whole
from cmr.task.request import Access
from gridbatch_ops.storage.manifest import FORMAT, DataFile, Manifest, Pointer, TablePaths
from gridbatch_ops.storage.pages import Pages, PageWriter

ManifestUpdate = Callable[[Manifest | None, PageWriter], Manifest | None]

_LOST_REPLIES = 5
_REPLACING = ("create", "save", "drop")


class Snapshot(NamedTuple):
    paths: TablePaths
    pointer: Pointer
    manifest: Manifest


def find(access: Access, name: str) -> Snapshot | None:
    """The present version, even if it records a drop."""
    return _read(access, TablePaths(access.url, name))[1]


def get(access: Access, name: str) -> Snapshot:
    snapshot = find(access, name)
    if snapshot is None or snapshot.manifest.dropped:
        raise no_table(access, name)
    return snapshot


def origin(access: Access, name: str) -> str | None:
    snapshot = find(access, name)
    return None if snapshot is None or snapshot.manifest.dropped else snapshot.manifest.origin


def last_writer(access: Access, name: str) -> str | None:
    snapshot = find(access, name)
    return snapshot.manifest.writers[-1] if snapshot and snapshot.manifest.writers else None


def no_table(access: Access, name: str) -> UsageError:
    return UsageError(f"There is no table {name!r} in {access.url}. `gridbatch tables` lists them.")


def all_tables(access: Access) -> list[Snapshot]:
    return [found for name in access.call(rows.group, TABLES) if (found := find(access, name))]


def read_manifest(access: Access, paths: TablePaths, name: str) -> Manifest:
    return Manifest.load(access.store.get(Span(paths.manifest(name))))


def history(access: Access, snapshot: Snapshot) -> Iterator[Snapshot]:
    """That version and those before it that are not retired, latest first."""
    paths, pointer, manifest = snapshot
    yield snapshot
    with suppress(MissingError):  # gc has retired more.
        while (file := manifest.previous) and manifest.version > pointer.retired_below:
            manifest = read_manifest(access, paths, file)
            yield Snapshot(paths, pointer.changed(manifest=file), manifest)


def earlier(access: Access, latest: Snapshot, version: int) -> Snapshot:
    name = latest.paths.name
    if version > latest.manifest.version:
        raise UsageError(
            f"{name} has no version {version}. Its latest is {latest.manifest.version}."
        )
    for snapshot in history(access, latest):
        if snapshot.manifest.dropped:
            break
        if snapshot.manifest.version == version:
            return snapshot
    raise retired(name, version)


def files(access: Access, snapshot: Snapshot) -> list[DataFile]:
    try:
        return Pages(access.store, snapshot.paths).files(snapshot.manifest)
    except MissingError:
        check_not_retired(access, snapshot)
        raise


def has_token(access: Access, snapshot: Snapshot, token: str | None) -> bool:
    with suppress(MissingError):  # gc has just swept that version. A commit looks again anyway.
        return Pages(access.store, snapshot.paths).has_token(snapshot.manifest, token)
    return False


def commit(
    access: Access, name: str, writer: str, change: ManifestUpdate, written: Sequence[DataFile] = ()
) -> bool:
    """Apply a change to whichever version is the latest, at most once for each writer.

    `change` gets `None` where there is no table, and returns `None` to leave it as it is.
    Only then is the answer False.
    """
    paths, conflicts, lost_replies = TablePaths(access.url, name), 0, 0
    while True:
        text, old = _read(access, paths)
        version = old.manifest.version + 1 if old else 1
        # Unique even between two attempts of one writer, so that no file is ever replaced.
        stem = f"{writer}.{version}.{access.call(jobs.new_id)[-10:]}"
        pages = PageWriter(access.store, paths, stem)
        try:
            if old and pages.has_writer(old.manifest, writer):
                return True
            if old and writer < old.pointer.fence:
                raise UsageError(
                    f"gc has swept {name} since this write began. Check it, and write again."
                )
            new = change(old.manifest if old and not old.manifest.dropped else None, pages)
            if new is None:
                return False
            new = pages.paged(_following(old, new.changed(version=version), writer))
        except MissingError:  # Replaced and swept since we read the pointer, unless it is the same.
            if access.call(rows.get, paths.key) == text:
                raise
            continue
        stored = pages.unstored | {f"{stem}.json": new.changed(created=access.call(rows.now))}
        _store(access, paths, stored, written)
        pointer = (old.pointer if old else Pointer(manifest="")).changed(manifest=f"{stem}.json")
        try:
            if access.call(rows.swap, paths.key, text, pointer.dump()):
                return True
        except UnavailableError:
            if (lost_replies := lost_replies + 1) > _LOST_REPLIES:
                raise
        access.call(rows.back_off, conflicts := conflicts + 1)


def check_not_retired(access: Access, snapshot: Snapshot) -> None:
    """For a reader that has pinned its version. gc retires first and looks for pins second."""
    pointer = Pointer.load(access.call(rows.get, snapshot.paths.key) or "")
    if snapshot.manifest.version < pointer.retired_below:
        raise retired(snapshot.paths.name, snapshot.manifest.version)


def retired(name: str, version: int) -> UsageError:
    return UsageError(
        f"Version {version} of {name} has been dropped, or removed by gc. "
        f"Call gb.table({name!r}) again for the present one."
    )


def _read(access: Access, paths: TablePaths) -> tuple[str | None, Snapshot | None]:
    text = access.call(rows.get, paths.key)
    while text is not None:
        pointer = Pointer.load(text)
        try:
            return text, Snapshot(paths, pointer, read_manifest(access, paths, pointer.manifest))
        except MissingError:  # Replaced and swept since we read the pointer, unless it is the same.
            seen, text = text, access.call(rows.get, paths.key)
            if text == seen:
                raise
    return None, None


def _following(old: Snapshot | None, new: Manifest, writer: str) -> Manifest:
    pointer, before = old[1:] if old else (Pointer(manifest=""), Manifest())
    return new.changed(
        format=FORMAT,
        previous=pointer.manifest or None,
        writer_pages=[page for page in before.writer_pages if page.most >= pointer.fence],
        writers=[*(w for w in before.writers if w >= pointer.fence), writer],
        origin=new.origin if new.writers else writer,
        last_save=new.version if new.operation in _REPLACING else new.last_save,
        last_merge=new.version if new.operation == "merge" else new.last_merge,
    )


def _store(
    access: Access,
    paths: TablePaths,
    records: Mapping[str, VersionedModel],
    files: Sequence[DataFile],
) -> None:
    store = access.store
    store.put_all((paths.manifest(n), record.dump().encode()) for n, record in records.items())
    if not is_remote(access.url):  # A job resumed after a loss of power may find its files short.
        urls = [paths.data(file.name) for file in files]
        store.sync([*map(paths.manifest, records), *urls])
        for url, file in zip(urls, files, strict=True):
            entry = store.stat(url)
            require_whole(url, entry.size if entry else 0, file.size)
