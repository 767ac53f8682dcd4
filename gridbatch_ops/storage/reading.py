"""Reading one version of a stored table."""

import copy
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Self

import polars as pl

from cmr.connectors.interfaces import Pushdown, Reader, pick
from cmr.connectors.submission import Submission
from cmr.formats.parquet.reading import RowGroupReader
from cmr.formats.splits import InputFile, Split
from cmr.frames.batches import Frames
from cmr.frames.framing import at_least_one
from cmr.frames.schemas import conform
from cmr.hidden import HIDDEN
from cmr.services.interfaces import Span
from cmr.shuffle.index import Index
from cmr.task.context import Part, this_task
from cmr.task.shared import Shared, share
from gridbatch_ops.storage import catalog
from gridbatch_ops.storage.catalog import Snapshot
from gridbatch_ops.storage.manifest import DataFile, TablePaths, output_name
from gridbatch_ops.storage.statistics import files_to_read

Schema = Mapping[str, pl.DataType]

FILE, ROW = f"{HIDDEN}file", f"{HIDDEN}row_in_file"
_PLACE = {FILE: pl.UInt32(), ROW: pl.UInt32()}
_COMPRESSION = 3
_VALUE_BYTES = 16
_COMPACTED_BYTES = 32 << 20


class TableVersion:
    """A snapshot, as a node's argument. It `is_past` if it was asked for in place of the latest."""

    def __init__(self, snapshot: Snapshot, *, is_past: bool = False) -> None:
        self.snapshot, self.is_past = snapshot, is_past
        self._identity = snapshot.paths.folder, snapshot.pointer.manifest, is_past

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TableVersion) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def __cmr_digest__(self) -> object:
        return self.snapshot.paths.name  # Its version is the job's input, not its plan.


class TableReader(Reader):
    """The list of files may be long, so only planners load it."""

    rereadable = skips_rows = True

    def __init__(self, job: Submission, version: TableVersion) -> None:
        self.snapshot = paths, pointer, manifest = version.snapshot
        self.is_past = version.is_past
        paths.require_in(job.access.url)
        job.pins.append(paths.pin(pointer.manifest))
        job.sources.add(output_name(paths.name))
        job.before_start.append(partial(catalog.check_not_retired, job.access, version.snapshot))
        self._schema, self.index = manifest.polars_schema, manifest.index
        self._rows, self._stored_bytes = manifest.rows, manifest.size
        self._read: Collection[str] = self._schema
        self._split_bytes = job.sizing.split_bytes(manifest.size)
        by_size = min(-(-manifest.size // self._split_bytes), manifest.file_count)
        self.split_count = self.index.chunks if self.index else max(by_size, 1)

    def __str__(self) -> str:
        paths, _, manifest = self.snapshot
        indexed = f", indexed by {self.index}" if self.index else ""
        return f"table {paths.name} (version {manifest.version}{indexed})"

    def schema(self) -> pl.Schema:
        return self._schema

    def version(self) -> object:
        return self.snapshot.pointer.manifest

    def size_bytes(self) -> int:
        return self._memory_bytes(self._read)

    def share_of(self, columns: Collection[str]) -> float:
        return self._memory_bytes(pick(self._schema, columns)) / max(self.size_bytes(), 1)

    def prepared(self, job: Submission, pushdown: Pushdown) -> Self:
        reader = copy.copy(self)
        reader._read = pick(self._schema, pushdown.columns)
        return reader

    def groups(self, files: Sequence[DataFile]) -> Sequence[Sequence[DataFile]]:
        if self.index:
            return _files_by_chunk(files, self.index)
        return _runs_of(files, self._split_bytes) or [[]]

    def splits(self, columns: Any, predicate: pl.Expr | None, limit: Any) -> list[Part]:
        task, (paths, _, manifest) = this_task(), self.snapshot
        every = catalog.files(task.link, self.snapshot)
        files = files_to_read(every, manifest.polars_schema, manifest.index, predicate)
        if len(files) < len(every):
            task.decisions.append(
                f"read {len(files):,} of the {len(every):,} files of {paths.name}"
            )
        numbers, shared = {file.name: n for n, file in enumerate(every)}, share(predicate, task)
        return [
            Part(
                ({numbers[file.name]: file._replace(bounds=None) for file in group}, shared),
                f"table {paths.name}, chunk {number}",
                home=number,
            )
            for number, group in enumerate(self.groups(files))
        ]

    def read(self, split: tuple[dict[int, DataFile], Shared[pl.Expr | None]]) -> Frames:
        task, schema = this_task(), {name: self._schema[name] for name in self._read}
        return at_least_one(self._frames(split[0], schema, split[1].load(task)), schema)

    def _frames(
        self, files: Mapping[int, DataFile], schema: Schema, predicate: pl.Expr | None
    ) -> Frames:
        read = read_files(self.snapshot.paths, files.values(), schema, predicate)
        return (frame for _, _, frame in read)

    def _memory_bytes(self, columns: Collection[str]) -> int:
        variable = {
            name
            for name, dtype in self._schema.items()
            if not (dtype.is_numeric() or dtype.is_temporal() or dtype == pl.Boolean)
        }
        share = len(variable.intersection(columns)) / max(len(variable), 1)
        return int(
            _VALUE_BYTES * len(columns) * self._rows + _COMPRESSION * self._stored_bytes * share
        )


class PlacedRowsReader(TableReader):
    """It adds where each row is: the number of its file in the table, and its own in that file."""

    def __init__(self, job: Submission, version: TableVersion) -> None:
        super().__init__(job, version)
        self._read = self._schema = pl.Schema(self._schema | _PLACE)

    def _frames(
        self, files: Mapping[int, DataFile], schema: Schema, predicate: pl.Expr | None
    ) -> Frames:
        paths, stored = self.snapshot.paths, {n: t for n, t in schema.items() if n not in _PLACE}
        numbers = {paths.data(file.name): number for number, file in files.items()}
        for file, row, frame in read_files(paths, files.values(), stored, predicate):
            rows = pl.int_range(row, row + frame.height, dtype=pl.UInt32, eager=True)
            place = pl.lit(numbers[file.name], pl.UInt32).alias(FILE), rows.alias(ROW)
            yield conform(frame.with_columns(place), schema)


class SmallFilesReader(TableReader):
    """One split for each run of files that a compaction merges."""

    def __init__(self, job: Submission, version: TableVersion) -> None:
        super().__init__(job, version)
        self.index = self.split_count = None

    def groups(self, files: Sequence[DataFile]) -> Sequence[Sequence[DataFile]]:
        return runs_to_merge(files, self.snapshot.manifest.index)


def read_files(
    paths: TablePaths, files: Iterable[DataFile], schema: Schema, predicate: pl.Expr | None = None
) -> Iterator[tuple[InputFile, int, pl.DataFrame]]:
    """Each frame, with its file and the number of its first row there."""
    task, urls = this_task(), ((paths.data(file.name), file.size) for file in files)
    splits = [Split(InputFile(url, Span(url), size)) for url, size in urls]
    get_all = partial(task.link.cache.get_all, metrics=task.metrics)
    return RowGroupReader(schema, get_all, task, predicate).read(splits)


def runs_to_merge(files: Sequence[DataFile], index: Index | None) -> list[list[DataFile]]:
    chunks = _files_by_chunk(files, index) if index else [files]
    return [run for some in chunks for run in _runs_of(some, _COMPACTED_BYTES) if len(run) > 1]


def _files_by_chunk(files: Sequence[DataFile], index: Index) -> Sequence[Sequence[DataFile]]:
    chunks: list[list[DataFile]] = [[] for _ in range(index.chunks)]
    for file in files:
        chunks[file.chunk].append(file)
    return chunks


def _runs_of(files: Sequence[DataFile], limit_bytes: int) -> list[list[DataFile]]:
    """Neighbouring files, as many together as stay within the limit."""
    runs: list[list[DataFile]] = []
    size = 0
    for file in files:
        if not runs or size + file.size > limit_bytes:
            runs.append([])
            size = 0
        runs[-1].append(file)
        size += file.size
    return runs
