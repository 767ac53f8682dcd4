"""`write_files`: each record is a file, under a name of the user's choosing.

A late zombie can do no harm here. It copies only from staged files, which are gone by the time the
job succeeds or another takes its folder, and it deletes none of the user's files.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

from cmr.connectors import file_paths, moves
from cmr.connectors.interfaces import PublishingWriter
from cmr.connectors.moves import Move
from cmr.connectors.overwriting import refuse_a_file
from cmr.connectors.submission import Change, Submission
from cmr.connectors.swapping import discard_all_drafts
from cmr.errors import UsageError
from cmr.protocol import jobs
from cmr.protocol.records import File
from cmr.services.embedded.folder import local_errors, remove_drafts
from cmr.services.interfaces import Entry, Store, is_remote
from cmr.task.context import Part, Task, this_task
from cmr.task.files import Piece
from cmr.task.request import Access


@dataclass(frozen=True)
class FilesWriter(PublishingWriter):
    """A staged file's `output` is its path within the folder."""

    folder: str
    overwrite: bool
    fetched: bool = False

    def __cmr_digest__(self) -> object:
        return "files", self.folder

    def __str__(self) -> str:
        return "write each record as a file"

    @property
    def publish_line(self) -> str:
        return f"check the paths, and copy the files to {self.folder}"

    @property
    def commit_line(self) -> str:
        return "remove any drafts"

    def opened(self, job: Submission) -> "FilesWriter":
        moves.refuse_overlap(job, self.folder)
        job.checks.append(partial(self._require_room, job.access.store))
        if moves.must_be_fetched(job, self.folder):
            job.after_success.append(partial(self._download, job, len(job.fetched)))
            return replace(self, fetched=True)
        job.destinations.append(self.folder)
        job.outputs[self.folder] = Change(partial(self._last_writer, job.access))
        return self

    def write(self, batches: Iterator[Any], attempt: str) -> list[File]:
        pieces = self._pieces(chain.from_iterable(batches), this_task())
        return moves.stage(pieces, fetched=self.fetched)

    def plan_publishing(self, files: Iterable[File]) -> tuple[list[Any], list[Part]]:
        task = this_task()
        task.link.call(jobs.take_destination, self.folder, task.id.job, publishing=True)
        planned = self._prepare(task.store, list(files))
        shares = moves.in_shares(planned, self.folder)
        return [], [Part(share, self.folder) for share in shares]

    def publish(self, detail: list[Move]) -> None:
        store = this_task().store
        self._copy(store, detail)
        store.delete([move.staged for move in detail])

    def commit(self, files: Sequence[Any], job: str) -> None:
        # A zombie must leave the drafts of a later job alone.
        if not is_remote(self.folder) and this_task().link.call(jobs.holder_of, self.folder) == job:
            remove_drafts(self.folder)

    def _pieces(self, records: Iterator[Any], task: Task) -> Iterator[Piece]:
        for record in records:
            try:
                path, data = _path_and_bytes(record)
                file_paths.check_path(path, self.folder, task.request.workspace)
            except UsageError as error:
                task.reject(record, error)  # Such an error is never skipped.
            else:
                yield Piece(data, 1, path)

    def _prepare(self, store: Store, files: list[File]) -> list[Move]:
        if not is_remote(self.folder):
            discard_all_drafts(self.folder)
        paths = [file.output for file in files]
        file_paths.refuse_clashes(paths)
        self._require_room(store)
        old = file_paths.replaced_versions(store, self.folder, paths)
        return [Move(f.url, f"{self.folder}/{f.output}", f.size, old.get(f.output)) for f in files]

    def _copy(self, store: Store, planned: list[Move]) -> None:
        if not is_remote(self.folder):  # Even for no files.
            with local_errors(self.folder):
                os.makedirs(self.folder, exist_ok=True)
        moves.copy_all(store, self.folder, planned, lambda: None)
        store.sync([move.final for move in planned])

    def _download(self, job: Submission, place: int) -> None:
        store = job.access.store

        def publish(files: list[File]) -> None:
            self._copy(store, self._prepare(store, files))

        moves.fetch_once(job, place, publish, partial(self._any_file, store))

    def _require_room(self, store: Store) -> None:
        refuse_a_file(store, self.folder, "files")
        if not self.overwrite and (entry := self._any_file(store)):
            raise UsageError(
                f"{self.folder} already holds files, such as "
                f"{entry.url.removeprefix(f'{self.folder}/')}. "
                "Choose another folder, or pass overwrite=True."
            )

    def _any_file(self, store: Store) -> Entry | None:
        return next(store.walk(self.folder), None)

    def _last_writer(self, access: Access) -> str | None:
        """With no marker in the folder, only the ledger can tell."""
        return access.call(jobs.holder_of, self.folder) if self._any_file(access.store) else None


def _path_and_bytes(record: Any) -> tuple[str, bytes]:
    if not (isinstance(record, tuple | list) and len(record) == 2):
        raise UsageError("write_files takes records that are pairs of a relative path and bytes.")
    path, data = record
    path = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(path, str):
        raise UsageError(f"write_files takes a path that is a str or a Path, not {path!r:.100}.")
    if not isinstance(data, bytes | bytearray | memoryview):
        advice = " Call .encode() on it." if isinstance(data, str) else ""
        raise UsageError(f"The content of {path!r} is a {type(data).__name__}, not bytes.{advice}")
    return str.__str__(path), bytes(data)
