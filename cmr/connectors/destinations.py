"""Putting a job's files in the user's folder, so that whoever lists it sees each row once.

A late zombie can do no harm here. It copies only from staged files, which are gone by the time
the job succeeds or another takes its folder, and deletes only what a committed plan froze.
"""

import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

from cmr.connectors.file_paths import LONGEST_PATH_BYTES
from cmr.connectors.moves import Move, copy_all, copy_whole
from cmr.connectors.overwriting import old_output
from cmr.connectors.partition_overwriting import PartitionedFolder
from cmr.connectors.swapping import (
    discard_all_drafts,
    discard_drafts_beside,
    draft_beside,
    forbid_swaps,
    swap_folder,
)
from cmr.errors import DataError
from cmr.formats import output_folders, partitioned_folders
from cmr.formats.output_folders import MARKER, OUR_PART, SUCCESS, is_our_part
from cmr.formats.partitioned_folders import LOG, CommitMarker, pending_name
from cmr.formats.table_formats import parents
from cmr.protocol.records import File
from cmr.services.embedded.folder import remove_drafts
from cmr.services.interfaces import Entry, Store, is_remote
from cmr.task.request import Access

Overwrite = bool | Literal["partitions"]


class Publication(NamedTuple):
    moves: list[Move]
    marker: Move
    """The marker's staged file exists for as long as the job may still publish."""
    old_markers: Sequence[str] = ()
    old_parts: Sequence[Entry] = ()
    old_success: Entry | None = None
    pending: str | None = None
    """The file that tells readers of a partitioned output that this job is at work."""
    leftovers: Sequence[Entry] = ()
    old_pending: Sequence[str] = ()

    @property
    def old(self) -> list[str]:
        files = (entry.url for entry in (*self.old_parts, *self.leftovers))
        return [*files, *self.old_markers, *self.old_pending]

    def for_copying(self, moves: list[Move]) -> "Publication":
        """Only a swap needs the lists of old files."""
        if is_remote(self.marker.final):
            return Publication(moves, self.marker, (), (), self.old_success, self.pending)
        return self._replace(moves=moves)


@dataclass(frozen=True)
class Destination:
    folder: str
    suffix: str
    overwrite: Overwrite
    may_swap: bool = True

    def check(self, access: Access, job: str) -> None:
        """Raises if the job may not write here."""
        old_output(access, self.folder, job, overwrite=bool(self.overwrite), look_above=True)

    def prepare(
        self,
        access: Access,
        job: str,
        files: Sequence[File],
        staged: str,
        key_types: Sequence[str] = (),
    ) -> Publication:
        if not is_remote(self.folder):
            discard_all_drafts(self.folder)
        publication = self._plan(access, job, files, staged, key_types)
        access.store.put(staged, b"")
        return publication

    def _plan(
        self, access: Access, job: str, files: Sequence[File], staged: str, types: Sequence[str]
    ) -> Publication:
        old = old_output(access, self.folder, job, overwrite=bool(self.overwrite))
        names = output_folders.part_names(job, len(files), self.suffix)
        marker = output_folders.marker_name(job, len(files), self.suffix)
        return Publication(
            self._moves(files, names),
            Move(staged, f"{self.folder}/{marker}", 0),
            [old[name].url for name in filter(MARKER.fullmatch, old)],
            [old[name] for name in filter(OUR_PART.fullmatch, old)],
            old.get(SUCCESS),
        )

    def _moves(self, files: Sequence[File], names: Sequence[str]) -> list[Move]:
        pairs = zip(files, names, strict=True)
        return [Move(file.url, f"{self.folder}/{name}", file.size) for file, name in pairs]

    def copy(self, store: Store, publication: Publication) -> None:
        if self._is_worth_swapping(publication) and (
            self._swap_whole(store, publication) or self._swap_partition(store, publication)
        ):
            discard_drafts_beside(self.folder, publication.marker.final)
        else:
            copy_all(store, self.folder, publication.moves, partial(_announce, store, publication))

    def _swap_whole(self, store: Store, publication: Publication) -> bool:
        marker = publication.marker
        moves = [marker, *publication.moves, marker._replace(final=f"{self.folder}/{SUCCESS}")]
        draft = draft_beside(self.folder, marker.final)
        return swap_folder(store, self.folder, draft, moves, publication.old)

    def _swap_partition(self, store: Store, publication: Publication) -> bool:
        """Swap the one folder that holds every change. Several swaps could not be rolled back."""
        moves, pending = publication.moves, publication.pending
        if not (moves and pending) or publication.old_pending:
            return False
        new = {os.path.dirname(move.final) for move in moves}
        folder = os.path.commonpath([*new, *(entry.url for entry in publication.old_parts)])
        # A listing that the swap overtakes would miss a new sub-folder, and the log would not tell.
        if folder == self.folder or not all(map(os.path.isdir, new)):
            return False
        if store.stat(pending):  # Asked last, since an attempt that copies makes those folders.
            return False
        owner = publication.marker.final
        if not swap_folder(store, folder, draft_beside(self.folder, owner), moves, publication.old):
            # Undoing a pending job deletes its files, so no other attempt may delete the old ones.
            forbid_swaps(self.folder, owner)
        # Whichever attempt swapped it, the old files are gone, so the job must not become pending.
        return all(store.stat(move.final) for move in moves)

    def _is_worth_swapping(self, publication: Publication) -> bool:
        is_new = bool(publication.pending) and not os.path.exists(self.folder)
        return (
            self.may_swap and not is_remote(self.folder) and (is_new or bool(publication.old_parts))
        )

    def seal(self, store: Store, publication: Publication) -> None:
        marker, success = publication.marker, f"{self.folder}/{SUCCESS}"
        if publication.old_pending:  # First, so that readers never have two commits to weigh.
            _delete(store, publication.leftovers)
            store.delete(publication.old_pending)
        if copy_whole(store, marker, marker.final) and not is_remote(self.folder):
            remove_drafts(self.folder)
        if publication.old_parts:
            store.sync([marker.final])
        store.delete(publication.old_markers)  # First, or one would vouch for files that are gone.
        _delete(store, publication.old_parts)
        copy_whole(store, marker._replace(final=success), success)
        store.sync([marker.final, success])
        store.delete([marker.staged])
        if publication.pending:  # Only now can no other attempt write it again.
            store.delete([publication.pending])
        if not is_remote(self.folder):
            discard_drafts_beside(self.folder, marker.final)
            self._remove_empty_folders(publication)

    def _remove_empty_folders(self, publication: Publication) -> None:
        names = (url.removeprefix(f"{self.folder}/") for url in publication.old)
        for name in sorted(parents(names) - {""}, reverse=True):
            with suppress(OSError):
                os.rmdir(f"{self.folder}/{name}")


def _announce(store: Store, publication: Publication) -> None:
    """Mark the folder as unfinished before any new file shows, so no reader takes in a mix."""
    marker, pending = publication.marker, publication.pending
    if pending:
        copy_whole(store, marker._replace(final=pending), pending)
        store.sync([pending])
    # On S3 all empty files have one version, so that cannot stop a zombie. The staged marker does.
    if publication.old_success and store.stat(marker.staged):
        store.delete_version(publication.old_success)


def _delete(store: Store, files: Sequence[Entry]) -> None:
    """Our part names are never reused. Other files go by version, so a zombie spares newer ones."""
    store.delete([file.url for file in files if is_our_part(file.url)])
    for file in files:
        if not is_our_part(file.url):
            store.delete_version(file)


@dataclass(frozen=True)
class PartitionedDestination(Destination):
    """A staged file's `output` is its partition's folder."""

    keys: tuple[str, ...] = ()

    def check(self, access: Access, job: str) -> None:
        self._existing(access, job, look_above=True)

    def _existing(self, access: Access, job: str, *, look_above: bool = False) -> PartitionedFolder:
        existing = PartitionedFolder.of(access, self.folder, job, look_above=look_above)
        if self.overwrite == "partitions":
            existing.require_layout(self.keys, self.suffix)
        elif self.overwrite:
            existing.require_only_ours(self.keys)
        else:
            existing.require_empty(access)
        return existing

    def _plan(
        self, access: Access, job: str, files: Sequence[File], staged: str, types: Sequence[str]
    ) -> Publication:
        existing, some = self._existing(access, job), self.overwrite == "partitions"
        # A file with no rows only shows the columns, and must not replace a partition.
        files = [file for file in files if file.rows] or ([] if some else files)
        types = existing.types_with(self.keys, types) if some else types
        marker = CommitMarker(job, not some, tuple(types))
        names = self._names(job, files)
        old, log = existing.replaced_by(marker, names), f"{self.folder}/{LOG}/"
        markers = {
            e.url for e in old if e.url.startswith(log) or MARKER.fullmatch(os.path.basename(e.url))
        }
        return Publication(
            self._moves(files, names),
            Move(staged, f"{self.folder}/{marker.name}", 0),
            sorted(markers),
            [entry for entry in old if entry.url not in markers],
            existing.files.get(SUCCESS),
            f"{self.folder}/{pending_name(job)}",
            existing.leftovers,
            [f"{self.folder}/{pending_name(other)}" for other in existing.pending],
        )

    def _names(self, job: str, files: Sequence[File]) -> list[str]:
        counts, numbers, names = Counter(f.output for f in files), Counter[str](), []
        for folder in (file.output for file in files):
            name = partitioned_folders.part_name(
                job, numbers[folder], counts[folder], len(self.keys), self.suffix
            )
            numbers[folder] += 1
            names.append(f"{folder}/{name}")
            if len(os.fsencode(f"{self.folder}/{names[-1]}")) > LONGEST_PATH_BYTES:
                raise DataError(
                    f"The partition {folder} makes a path of over {LONGEST_PATH_BYTES:,} bytes. "
                    "Partition by fewer or shorter values."
                )
        return names
