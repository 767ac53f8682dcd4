"""Reading one version of a stored table."""

import copy
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import Any, Self

import polars as pl

from cmr.connectors.interfaces import Pushdown, Reader, pick
from cmr.connectors.submission import Submission
from cmr.formats.parquet.reading import RowGroupReader
from cmr.formats.splits import InputFile, Split
from cmr.frames.framing import at_least_one
from cmr.services.interfaces import Span
from cmr.task.context import Part, this_task
from cmr.task.shared import Shared, share
from gridbatch_ops.storage import catalog
from gridbatch_ops.storage.catalog import Snapshot
from gridbatch_ops.storage.manifest import DataFile, Manifest, output_name

_COMPRESSION = 3
_VALUE_BYTES = 16
_COMPACTED_BYTES = 32 << 20


class TableVersion:
    """A snapshot, as a node's argument."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self._identity = snapshot.paths.folder, snapshot.pointer.manifest

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TableVersion) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def __cmr_digest__(self) -> object:
        return self.snapshot.paths.name  # Its version is the job's input, not its plan.


class TableReader(Reader):
    rereadable = skips_rows = True

    def __init__(self, job: Submission, version: TableVersion) -> None:
        self.snapshot = paths, pointer, manifest = version.snapshot
        paths.require_in(job.access.url)
        job.pins.append(paths.pin(pointer.manifest))
        job.sources.add(output_name(paths.name))
        job.before_start.append(partial(catalog.check_not_retired, job.access, version.snapshot))
        self._paths, self._schema, self.index = paths, manifest.polars_schema, manifest.index
        self._rows, self._stored_bytes = manifest.rows, sum(file.size for file in manifest.files)
        self._read: Collection[str] = self._schema
        self._groups = self.groups(manifest, job.sizing.split_bytes(self._stored_bytes))
        self.split_count = len(self._groups)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "snapshot"}

    def __str__(self) -> str:
        indexed = f", indexed by {self.index}" if self.index else ""
        return f"table {self._paths.name} (version {self.snapshot.manifest.version}{indexed})"

    def groups(self, manifest: Manifest, split_bytes: int) -> list[list[DataFile]]:
        if manifest.index:
            return _files_by_chunk(manifest)
        return _runs_of(manifest.files, split_bytes) or [[]]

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
        reader.snapshot, reader._read = self.snapshot, pick(self._schema, pushdown.columns)
        return reader

    def splits(self, columns: Any, predicate: pl.Expr | None, limit: Any) -> list[Part]:
        shared = share(predicate, this_task())
        return [
            Part((files, shared), f"table {self._paths.name}, chunk {number}", home=number)
            for number, files in enumerate(self._groups)
        ]

    def read(self, split: tuple[list[DataFile], Shared[pl.Expr | None]]) -> Iterator[pl.DataFrame]:
        task, schema = this_task(), {name: self._schema[name] for name in self._read}
        urls = ((self._paths.data(file.name), file.size) for file in split[0])
        splits = [Split(InputFile(url, Span(url), size)) for url, size in urls]
        get_all = partial(task.link.cache.get_all, metrics=task.metrics)
        read = RowGroupReader(schema, get_all, task, split[1].load(task)).read(splits)
        return at_least_one((frame for _, _, frame in read), schema)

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


class SmallFilesReader(TableReader):
    """One split for each run of files that a compaction merges."""

    def __init__(self, job: Submission, version: TableVersion) -> None:
        super().__init__(job, version)
        self.index = None

    def groups(self, manifest: Manifest, split_bytes: int) -> list[list[DataFile]]:
        return runs_to_merge(manifest)


def runs_to_merge(manifest: Manifest) -> list[list[DataFile]]:
    runs = (run for files in _files_by_chunk(manifest) for run in _runs_of(files, _COMPACTED_BYTES))
    return [run for run in runs if len(run) > 1]


def _files_by_chunk(manifest: Manifest) -> list[list[DataFile]]:
    chunks: list[list[DataFile]] = [
        [] for _ in range(manifest.index.chunks if manifest.index else 1)
    ]
    for file in manifest.files:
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
