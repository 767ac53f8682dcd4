"""Reading one version of a table. The script reads the log, so workers need no library."""

import copy
import pickle
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any, Self

import polars as pl

from cmr.connectors.interfaces import Pushdown, Reader, pick
from cmr.connectors.submission import Submission
from cmr.errors import MissingError, UsageError
from cmr.formats.splits import Extent, InputFile, Split, label, pack
from cmr.frames.batches import Frames
from cmr.frames.framing import at_least_one
from cmr.lake.failures import reading_the_log
from cmr.lake.fields import schema_of
from cmr.lake.scanning import DataFileReader, ScanSpec, units_in
from cmr.lake.snapshots import DataFile, Snapshot
from cmr.lake.tables import TableLocation
from cmr.plan.nodes import Read
from cmr.services.interfaces import Entry, Span, is_remote
from cmr.task.context import Part, this_task
from cmr.task.shared import Shared, share

_USUAL_GROWTH = 3
_VALUE_BYTES = 8


class LakeReader(Reader):
    rereadable = skips_rows = True

    def __init__(self, job: Submission, location: TableLocation, number: int | None) -> None:
        self.name, self._title, self.is_latest = location.name, str(location), number is None
        with reading_the_log(location):
            version = location.load(job.access.store, number)
            self._snapshot = version.snapshot()
        self.table_id, self.number = version.table_id, version.number
        self._version = "empty" if self.number is None else f"{location.version_noun} {self.number}"
        self._fields, self.index = self._snapshot.fields, self._snapshot.index
        self._schema, self._width = schema_of(self._fields), len(self._fields)
        self._size_bytes = sum(map(self._memory_bytes, self._snapshot.files))
        job.sources.add(self.name)

    def __str__(self) -> str:
        return (
            f"{self._title} ({self._version}{f', indexed by {self.index}' if self.index else ''})"
        )

    def schema(self) -> pl.Schema:
        return self._schema

    def version(self) -> object:
        return self.table_id, self.number

    def size_bytes(self) -> int:
        return self._size_bytes

    def prepared(self, job: Submission, pushdown: Pushdown) -> Self:
        reader, names = copy.copy(self), pick(self._schema, pushdown.columns)
        del reader._snapshot  # It may be long, so only planners load it.
        # A join's keys are not known yet, but their types are.
        keys = [
            n for n in names if (t := self._schema[n]).is_integer() or t in (pl.String, pl.Date)
        ]
        kept = self._snapshot.passing(pushdown.predicate, keys)
        reader._fields = [field for field in self._fields if field.name in names]
        if self.index and self.index.columns[0] not in names:
            reader.index = None
        reader._size_bytes = sum(map(reader._memory_bytes, kept.files))
        reader._split_bytes = job.sizing.split_bytes(reader._size_bytes)
        reader.file_count, reader.file_bytes = len(kept.files), sum(f.size for f in kept.files)
        reader.split_count, reader._all_files = len(reader._shares(kept)), len(self._snapshot.files)
        uploads = _uploads(job, kept)
        reader._listing_url = job.attach(lambda: pickle.dumps((kept, uploads)))
        return reader

    _split_bytes: int
    _all_files: int
    _listing_url: str

    def splits(self, columns: Any, predicate: pl.Expr | None, limit: Any) -> list[Part]:
        task = this_task()
        listed, uploads = pickle.loads(task.store.get(Span(self._listing_url)))
        kept: Snapshot = listed.passing(predicate)
        if len(kept.files) < self._all_files:
            share_read = f"{len(kept.files):,} of the {self._all_files:,} files"
            task.decisions.append(f"read {share_read} of {self._title}")
        scan = share(ScanSpec(self._fields, predicate, uploads), task)
        return [
            Part((pairs, scan), label([split for split, _ in pairs]))
            for pairs in self._shares(kept)
        ]

    def read(self, split: tuple[list[tuple[Split, DataFile]], Shared[ScanSpec]]) -> Frames:
        task = this_task()
        frames = DataFileReader(split[1].load(task), task).read(split[0])
        return at_least_one(self._explained(frames), schema_of(self._fields))

    def _explained(self, frames: Frames) -> Frames:
        try:
            yield from frames
        except MissingError as error:
            raise MissingError(
                f"{error} It is part of {self}, and may have been vacuumed."
            ) from None

    def _shares(self, snapshot: Snapshot) -> list[list[tuple[Split, DataFile]]]:
        listed = snapshot.files
        files = [InputFile(file.url, Span(file.url), file.size) for file in listed]
        if not self.index:
            extents = (Extent(units_in(f.size), self._memory_bytes(f)) for f in listed)
            packed = pack(zip(files, extents, strict=True), self._split_bytes)
            # By position, since Iceberg may list one URL twice. A file's first split starts at 0.
            counts = accumulate(int(split.start == 0) for splits in packed for split in splits)
            return [[(split, listed[next(counts) - 1]) for split in splits] for splits in packed]
        shares: list[list[tuple[Split, DataFile]]] = [[] for _ in range(self.index.chunks)]
        for file, entry, chunk in zip(files, listed, snapshot.chunks[self.index], strict=True):
            shares[chunk or 0].append((Split(file), entry))
        return shares

    def _memory_bytes(self, file: DataFile) -> int:
        each = max(file.size * _USUAL_GROWTH // self._width, (file.rows or 0) * _VALUE_BYTES)
        return each * len(self._fields)


def read_node(location: TableLocation, number: Any, role: str) -> Read:
    if number is not None and (isinstance(number, bool) or not hasattr(number, "__index__")):
        raise UsageError(f"{role} is a whole number, not {number!r}.")
    return Read((), LakeReader, (location, number and int(number)), gives_frames=True)


def _uploads(job: Submission, snapshot: Snapshot) -> Mapping[str, str]:
    """Tells the job what it reads. It uploads a local table to a workspace on AWS."""
    sizes = {url: 0 for file in snapshot.files for url in file.urls()}
    sizes |= {file.url: file.size for file in snapshot.files}
    entries = list(_entries(job, sizes))
    found = zip(entries, job.reachable(entries), strict=True)
    return {entry.url: span.url for entry, span in found if span.url != entry.url}


def _entries(job: Submission, sizes: Mapping[str, int]) -> Iterator[Entry]:
    for url, size in sizes.items():
        uploaded = is_remote(job.access.url) and not is_remote(url)
        yield (uploaded and job.access.store.stat(url)) or Entry(url, size, "", 0)
