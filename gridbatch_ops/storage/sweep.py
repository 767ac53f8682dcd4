"""Removing the files of old versions, and those of writers that never committed."""

from collections.abc import Iterator
from contextlib import suppress

from cmr.errors import MissingError
from cmr.protocol import jobs, rows
from cmr.protocol.cleanup import ORPHAN_SECONDS, Swept
from cmr.services.interfaces import TABLES
from cmr.task.request import Access
from gridbatch_ops.storage import catalog
from gridbatch_ops.storage.catalog import Snapshot
from gridbatch_ops.storage.manifest import Manifest, name_of_folder, writer_of


def sweep_tables(access: Access, older_than_seconds: float, swept: Swept) -> None:
    folder = f"{access.url}/{TABLES}/"
    paths = (entry.url.removeprefix(folder) for entry in access.store.walk(folder))
    names = {path.partition("/")[0] for path in paths if writer_of(path)}
    for name in sorted(filter(None, map(name_of_folder, names))):
        sweep_table(access, name, older_than_seconds, swept)


def sweep_table(access: Access, name: str, older_than_seconds: float, swept: Swept) -> None:
    now = access.call(rows.now)
    unfinished = [row.id for row in access.call(jobs.all_jobs) if row.may_run]
    fence = min([jobs.first_id_at(now - ORPHAN_SECONDS), *unfinished])
    snapshot = _retire(access, name, now - older_than_seconds, fence)
    paths, pointer, latest = snapshot

    history = list(_history(access, snapshot))
    # Only now look for pins. A reader that pins later will find its version retired: by us, or
    # by another gc that has cut our history short.
    pins = [pin for row in access.call(jobs.all_jobs) if row.may_run for pin in row.pins]
    kept: set[str] = set()
    for file, manifest in [*history, *_pinned(access, snapshot, pins)]:
        kept.update([paths.manifest(file)], (paths.data(data.name) for data in manifest.files))
    finished = set(latest.writers)
    unwanted = [
        entry
        for entry in access.store.walk(paths.folder)
        if entry.url not in kept
        and (writer := writer_of(entry.url.removeprefix(f"{access.url}/{TABLES}/")))
        and (writer in finished or writer < pointer.fence)
    ]
    access.store.delete([entry.url for entry in unwanted])
    swept.files += len(unwanted)
    swept.size_bytes += sum(entry.size for entry in unwanted)


def _retire(access: Access, name: str, cutoff: float, fence: str) -> Snapshot:
    """Put on record what may go, before any of it does."""
    while True:
        snapshot = catalog.find(access, name)
        if snapshot is None:  # Its first save never committed. A row is needed to fence that.
            writer = access.call(jobs.new_id)
            catalog.commit(
                access, name, writer, lambda old: None if old else Manifest(dropped=True)
            )
            continue
        paths, old, _ = snapshot
        # A version is wanted until its successor is older than the cutoff.
        for _, manifest in _history(access, snapshot):
            oldest = manifest.version
            if manifest.created <= cutoff:
                break
        new = old.changed(retired_below=max(oldest, old.retired_below), fence=max(fence, old.fence))
        if access.call(rows.swap, paths.key, old.dump(), new.dump()):
            return snapshot._replace(pointer=new)


def _history(access: Access, snapshot: Snapshot) -> Iterator[tuple[str, Manifest]]:
    """The versions that are not retired, latest first."""
    paths, pointer, manifest = snapshot
    yield pointer.manifest, manifest
    with suppress(MissingError):  # Another gc has retired more.
        while (file := manifest.previous) and manifest.version > pointer.retired_below:
            manifest = catalog.read_manifest(access, paths, file)
            yield file, manifest


def _pinned(access: Access, snapshot: Snapshot, pins: list[str]) -> Iterator[tuple[str, Manifest]]:
    prefix = snapshot.paths.pin("")
    for file in {pin.removeprefix(prefix) for pin in pins if pin.startswith(prefix)}:
        with suppress(MissingError):  # Pinned too late, so its job was refused.
            yield file, catalog.read_manifest(access, snapshot.paths, file)
