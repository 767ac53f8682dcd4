"""The writer of a folder of part files. `destinations.py` puts them in place."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

from cmr.connectors import moves
from cmr.connectors.destinations import Destination, Overwrite, PartitionedDestination, Publication
from cmr.connectors.interfaces import PublishingWriter
from cmr.connectors.submission import Change, Submission
from cmr.formats import output_folders
from cmr.formats.compression import compressed, uncompressed
from cmr.formats.hive_paths import partition_path
from cmr.formats.output_folders import SUCCESS
from cmr.formats.writing import Format
from cmr.protocol import jobs
from cmr.protocol.records import File
from cmr.services.interfaces import Store
from cmr.services.routing import absolute
from cmr.task.context import Part, this_task
from cmr.task.files import read_files
from cmr.task.request import Access

MERGED_BYTES = 16 << 20
"""In memory. An output up to this size becomes one file."""


@dataclass(frozen=True)
class FolderWriter(PublishingWriter):
    """Beside its files, a partitioned one notes the types of its keys."""

    destination: Destination
    format: Format
    merges: bool = False
    fetched: bool = False

    @classmethod
    def of(
        cls, folder: Any, format: Format, *, overwrite: Overwrite, merges: bool = False
    ) -> "FolderWriter":
        folder, keys = absolute(folder), format.layout.keys
        # A swap would leave the script in a folder that is gone.
        may_swap = not f"{os.getcwd()}/".startswith(f"{os.path.realpath(folder)}/")
        fields = folder, format.suffix, overwrite, may_swap
        destination = PartitionedDestination(*fields, keys) if keys else Destination(*fields)
        return cls(destination, format, merges)

    def __cmr_digest__(self) -> object:
        return self.destination.folder, self.format, self.destination.overwrite == "partitions"

    def __str__(self) -> str:
        keys = ", ".join(self.format.layout.keys)
        return f"write {self.format.suffix.lstrip('.')} files" + f" for each {keys}" * bool(keys)

    @property
    def publish_line(self) -> str:
        return f"copy the files to {self.destination.folder}"

    @property
    def commit_line(self) -> str:
        return f"write {SUCCESS}"

    def check(self, schema: Any) -> None:
        self._key_types(schema)

    def opened(self, job: Submission) -> "FolderWriter":
        access, folder, keys = job.access, self.destination.folder, self.format.layout.keys
        moves.refuse_overlap(job, folder)
        names = folder, partition_path(keys, [job.id] * len(keys)), f"part-00000-{job.id}"
        moves.refuse_feedback(job, folder, "/".join(filter(None, names)) + self.format.suffix)
        job.checks.append(partial(self.destination.check, access, job.id))
        if self.format.escapes_formulas:
            job.escaping.append(folder)
        if moves.must_be_fetched(job, folder):
            job.after_success.append(partial(self._download, job, len(job.fetched)))
            return replace(self, fetched=True)
        job.destinations.append(folder)
        job.outputs[folder] = Change(partial(output_folders.writer_of, access.store, folder))
        return self

    def write(self, batches: Iterator[Any], attempt: str) -> list[Any]:
        task, notes = this_task(), []
        if self.format.layout.keys:
            first = next(batches)
            batches, notes = chain([first], batches), [self._key_types(first.schema)]
        elif self.format.suffix == ".parquet":
            from cmr.connectors.empty_tables import with_columns  # It imports Polars.

            batches = with_columns(self.destination.folder, batches, task)
        return [*moves.stage(self.format.step(batches, task), fetched=self.fetched), *notes]

    def plan_publishing(self, files: Iterable[Any]) -> tuple[list[Publication], list[Part]]:
        task, folder = this_task(), self.destination.folder
        task.link.call(jobs.take_destination, folder, task.id.job, publishing=True)
        frozen = self._prepare(task.link, task.id.job, list(files), task.folder)
        shares = moves.in_shares(frozen.moves, folder)
        return [frozen._replace(moves=[])], [Part(frozen.for_copying(s), folder) for s in shares]

    def publish(self, detail: Publication) -> None:
        store = this_task().store
        self.destination.copy(store, detail)
        store.delete([move.staged for move in detail.moves])

    def commit(self, files: Sequence[Publication], job: str) -> None:
        self.destination.seal(this_task().store, files[0])

    def _key_types(self, schema: Any) -> tuple[str, ...]:
        if not (self.format.layout.keys and schema):
            return ()
        from cmr.formats.partition_keys import key_types  # It imports Polars.

        return key_types(schema, self.format.layout.keys)

    def _prepare(self, access: Access, job: str, written: list[Any], scratch: str) -> Publication:
        files = [item for item in written if isinstance(item, File)]
        types = max((item for item in written if not isinstance(item, File)), default=())
        files = self._merged(access.store, files, f"{scratch}/staged-merged")
        return self.destination.prepare(access, job, files, f"{scratch}/{SUCCESS}", types)

    def _merged(self, store: Store, files: list[File], stem: str) -> list[File]:
        """A small output in few files, however many tasks wrote it."""
        if not self.merges or sum(max(f.size, f.memory_bytes) for f in files) > MERGED_BYTES:
            return files
        runs, rows = list[list[File]](), 0
        for file in files:
            if not runs or rows + file.rows > (self.format.layout.max_rows or math.inf):
                runs.append([])
                rows = 0
            runs[-1].append(file)
            rows += file.rows
        return [f for n, run in enumerate(runs) for f in self._joined(store, run, f"{stem}-{n}")]

    def _joined(self, store: Store, files: list[File], url: str) -> list[File]:
        if len(files) == 1:
            return files
        plain = (uncompressed(data, self.format.suffix) for data in read_files(store, files))
        data = compressed(b"".join(self.format.join(plain)), self.format.suffix)
        if len(data) > (self.format.layout.max_bytes or math.inf):
            return files
        store.put(url, data)
        return [File("", url, len(data), sum(file.rows for file in files))]

    def _download(self, job: Submission, place: int) -> None:
        store, destination = job.access.store, self.destination

        def publish(written: list[Any]) -> None:
            scratch = f"{job.paths.collected}/fetching-{place}"
            publication = self._prepare(job.access, job.id, written, scratch)
            destination.copy(store, publication)
            destination.seal(store, publication)
            store.delete([m.staged for m in publication.moves if m.staged.startswith(scratch)])

        if output_folders.writer_of(store, destination.folder) != job.id:  # Or an earlier run did.
            moves.fetch(job, place, publish)
