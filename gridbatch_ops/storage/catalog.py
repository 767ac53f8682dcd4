"""Reading a table's present version, and committing the next by compare-and-set."""

from collections.abc import Callable
from typing import NamedTuple

from cmr.errors import MissingError, UnavailableError, UsageError
from cmr.protocol import jobs, rows
from cmr.services.interfaces import TABLES, Span, Store, is_remote
from cmr.task.files import require_whole
from cmr.task.request import Access
from gridbatch_ops.storage.manifest import DataFile, Manifest, Pointer, TablePaths

_LOST_REPLIES = 5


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


def commit(
    access: Access, name: str, writer: str, change: Callable[[Manifest | None], Manifest | None]
) -> bool:
    """Apply a change to whichever version is the latest, at most once for each writer.

    `change` gets `None` where there is no table, and returns `None` to leave it as it is.
    Only then is the answer False.
    """
    paths, conflicts, lost_replies = TablePaths(access.url, name), 0, 0
    while True:
        text, old = _read(access, paths)
        if old and writer in old.manifest.writers:
            return True
        if old and writer < old.pointer.fence:
            raise UsageError(
                f"gc has swept {name} since this write began. Check it, and write again."
            )
        new = change(old.manifest if old and not old.manifest.dropped else None)
        if new is None:
            return False
        pointer = _write_manifest(access, paths, old, new, writer)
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
        name = snapshot.paths.name
        raise UsageError(
            f"Version {snapshot.manifest.version} of {name} has been dropped, or removed by gc. "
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


def _write_manifest(
    access: Access, paths: TablePaths, old: Snapshot | None, new: Manifest, writer: str
) -> Pointer:
    pointer = old.pointer if old else Pointer(manifest="")
    writers = [w for w in old.manifest.writers if w >= pointer.fence] if old else []
    new = new.changed(
        version=old.manifest.version + 1 if old else 1,
        previous=pointer.manifest or None,
        created=access.call(rows.now),
        writers=[*writers, writer],
        origin=new.origin or ("" if new.version else writer),
    )
    # Unique even between two attempts of one writer, so that no manifest is ever replaced.
    name = f"{writer}.{new.version}.{access.call(jobs.new_id)[-10:]}.json"
    access.store.put(paths.manifest(name), new.dump().encode())
    if not is_remote(access.url):
        added = set(new.files).difference(old.manifest.files if old else ())
        _sync(access.store, paths, name, sorted(added))
    return pointer.changed(manifest=name)


def _sync(store: Store, paths: TablePaths, manifest: str, files: list[DataFile]) -> None:
    """A job that is resumed after a loss of power may find its files cut short."""
    urls = [paths.data(file.name) for file in files]
    store.sync([paths.manifest(manifest), *urls])
    for url, file in zip(urls, files, strict=True):
        entry = store.stat(url)
        require_whole(url, entry.size if entry else 0, file.size)
