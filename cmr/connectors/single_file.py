"""`single_file=True`: tasks write pieces, and one more joins them into the file.

A late zombie can do no harm here. It copies only from a staged file, which is gone by the time the
job succeeds or another takes its path.
"""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from cmr.connectors import moves
from cmr.connectors.interfaces import PublishingWriter
from cmr.connectors.moves import Move
from cmr.connectors.submission import Change, Submission
from cmr.connectors.swapping import discard_drafts_beside, draft_beside
from cmr.errors import UsageError
from cmr.formats.compression import codec_of, compressed
from cmr.formats.table_formats import find_table
from cmr.formats.writing import Format
from cmr.protocol import jobs
from cmr.protocol.records import File
from cmr.services.embedded.folder import local_errors, replace_file
from cmr.services.interfaces import Store, is_remote
from cmr.task.context import Part, this_task
from cmr.task.files import read_files, staged
from cmr.task.request import Access

_IN_MEMORY_BYTES = 32 << 20
_MEMBER_BYTES = 16 << 20


@dataclass(frozen=True)
class SingleFileWriter(PublishingWriter):
    path: str
    format: Format
    overwrite: bool
    fetched: bool = False

    def __cmr_digest__(self) -> object:
        return "single file", self.path, self.format

    def __str__(self) -> str:
        return "write pieces of one file"

    @property
    def publish_line(self) -> str:
        return f"join the pieces, and copy the file to {self.path}"

    @property
    def commit_line(self) -> str:
        return "remove any drafts"

    def opened(self, job: Submission) -> "SingleFileWriter":
        moves.refuse_overlap(job, self.path)
        moves.refuse_feedback(job, self.path, self.path)
        job.checks.append(partial(self._check, job.access.store))
        if self.format.escapes_formulas:
            job.escaping.append(self.path)
        if moves.must_be_fetched(job, self.path):
            job.after_success.append(partial(self._download, job, len(job.fetched)))
            return replace(self, fetched=True)
        job.destinations.append(self.path)
        job.outputs[self.path] = Change(partial(self._last_writer, job.access))
        return self

    def write(self, batches: Iterator[Any], attempt: str) -> list[File]:
        plain = self.format._replace(suffix="")  # They are compressed once they are joined.
        return moves.stage(plain.step(batches, this_task()), fetched=self.fetched)

    def plan_publishing(self, files: Iterable[File]) -> tuple[list[Any], list[Part]]:
        task = this_task()
        task.link.call(jobs.take_destination, self.path, task.id.job, publishing=True)
        move = self._prepare(task.store, list(files), staged(task, 0))
        return [], [Part(move, self.path)]

    def publish(self, detail: Move) -> None:
        task = this_task()
        self._copy(task.store, detail, task.id.job)

    def commit(self, files: Sequence[Any], job: str) -> None:
        if not is_remote(self.path):
            discard_drafts_beside(self.path, job)

    def _prepare(self, store: Store, files: list[File], url: str) -> Move:
        if not is_remote(self.path):
            discard_drafts_beside(self.path)  # Or a zombie could give one its name later.
        self._require_room(store)
        old = store.stat(self.path)
        return Move(url, self.path, self._join(store, files, url), old and old.version)

    def _join(self, store: Store, files: list[File], url: str) -> int:
        """Returns its size."""
        parts = self.format.join(read_files(store, files))
        if codec_of(self.format.suffix):
            parts = (compressed(data, self.format.suffix) for data in _at_least(parts))
        if sum(file.size for file in files) <= _IN_MEMORY_BYTES:
            store.put(url, data := b"".join(parts))
            return len(data)
        if not is_remote(url):
            return _write(url, parts)
        with tempfile.TemporaryDirectory() as folder:
            size = _write(f"{folder}/joined", parts)
            store.copy(f"{folder}/joined", url)
        return size

    def _copy(self, store: Store, move: Move, job: str) -> None:
        if is_remote(self.path):
            moves.copy_whole(store, move, self.path)
        else:
            draft, real = draft_beside(self.path, job), os.path.realpath(self.path)
            try:
                # Asked only now that the draft is there, so whoever comes later will discard it.
                if moves.copy_whole(store, move, draft) and store.stat(move.staged):
                    with suppress(FileNotFoundError):
                        shutil.copymode(real, draft)
                    store.sync([draft])
                    with local_errors(self.path):
                        os.makedirs(os.path.dirname(real), exist_ok=True)
                        os.replace(draft, real)
                    store.sync([real])
                else:
                    moves.require_moved(store, move)
            finally:
                store.delete([draft])
        store.delete([move.staged])

    def _download(self, job: Submission, place: int) -> None:
        store = job.access.store

        def publish(files: list[File]) -> None:
            with tempfile.TemporaryDirectory() as folder:
                self._copy(store, self._prepare(store, files, f"{folder}/joined"), job.id)

        moves.fetch_once(job, place, publish, partial(store.stat, self.path))

    def _check(self, store: Store) -> None:
        self._require_room(store)
        if table := find_table(store, self.path, []):
            raise UsageError(f"{self.path} is inside {table}. Choose another path.")

    def _require_room(self, store: Store) -> None:
        if store.stat(self.path):
            if not self.overwrite:
                raise UsageError(
                    f"{self.path} exists. Choose another path, or pass overwrite=True."
                )
        elif store.peek(self.path, 1) if is_remote(self.path) else os.path.exists(self.path):
            raise UsageError(
                f"{self.path} is a folder or a device. single_file needs a file's path."
            )

    def _last_writer(self, access: Access) -> str | None:
        """With no marker beside the file, only the ledger can tell."""
        return access.call(jobs.holder_of, self.path) if access.store.stat(self.path) else None


def _at_least(parts: Iterable[bytes]) -> Iterator[bytes]:
    """Joined into large ones, of which there is at least one."""
    held = bytearray()
    for data in parts:
        if len(held) >= _MEMBER_BYTES:
            yield bytes(held)
            held.clear()
        held += data
    yield bytes(held)


def _write(path: str, parts: Iterable[bytes]) -> int:
    def write(draft: str) -> None:
        with open(draft, "wb") as file:
            file.writelines(parts)

    with local_errors(path):
        replace_file(path, write)
        return os.path.getsize(path)
