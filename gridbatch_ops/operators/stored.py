"""Reading one version of a stored table."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import polars as pl

from cmr.dataflow.builder import Builder, Demand, Stream
from cmr.dataflow.flows import Flow
from cmr.formats.parquet import read_frames
from cmr.task.context import Part, Task
from gridbatch_ops.operators.base import Frames, Operator
from gridbatch_ops.storage import catalog
from gridbatch_ops.storage.catalog import Snapshot
from gridbatch_ops.storage.manifest import DataFile, Manifest, TablePaths, output_name

_COMPRESSION = 3
_VALUE_BYTES = 16


@dataclass(eq=False)
class Stored(Operator):
    snapshot: Snapshot

    def __cmr_digest__(self) -> object:
        return self.snapshot.paths.name  # Its version is the job's input, not its plan.

    def key(self, builder: Builder) -> tuple[str, ...] | None:
        index = self.snapshot.manifest.index
        return index.columns if index else None

    def schema(self, builder: Builder, *inputs: pl.Schema) -> pl.Schema:
        return self.snapshot.manifest.polars_schema

    def compile(self, builder: Builder, inputs: list[Stream], demand: Demand) -> Stream:
        manifest = self.snapshot.manifest
        if manifest.index:
            groups = files_by_chunk(manifest)
        else:
            groups = runs_of(
                manifest.files, builder.split_bytes(sum(f.size for f in manifest.files))
            ) or [[]]
        flow = read_files(builder, self.snapshot, groups, demand)
        return Stream(flow, _memory_bytes(manifest, flow.schema), manifest.index, len(groups))


def read_files(
    builder: Builder, snapshot: Snapshot, groups: list[list[DataFile]], demand: Demand
) -> "StoredFlow":
    paths, pointer, manifest = snapshot
    paths.require_in(builder.access.url)
    builder.pins.append(paths.pin(pointer.manifest))
    builder.sources.add(output_name(paths.name))
    builder.before_start.append(partial(catalog.check_not_retired, builder.access, snapshot))
    whole = manifest.polars_schema
    schema = pl.Schema({name: whole[name] for name in demand.pick(whole)})
    indexed = f", indexed by {manifest.index}" if manifest.index else ""
    line = f"read table {paths.name} (version {manifest.version}{indexed})"
    line += f", columns {', '.join(schema)}"
    return StoredFlow(paths, groups, schema, demand.filters, line)


@dataclass
class StoredFlow(Flow[pl.DataFrame]):
    paths: TablePaths
    groups: list[list[DataFile]]
    schema: pl.Schema
    filters: Sequence[pl.Expr]
    line: str
    rereadable = True

    def plan(self, task: Task) -> list[Part]:
        return [
            Part(files, f"table {self.paths.name}, chunk {number}", home=number)
            for number, files in enumerate(self.groups)
        ]

    def read(self, detail: list[DataFile], task: Task) -> Frames:
        files = [(self.paths.data(file.name), file.size) for file in detail]
        get_all = partial(task.link.cache.get_all, metrics=task.metrics)
        task.metrics["input_records"] += sum(file.rows for file in detail)
        return read_frames(files, self.schema, get_all, task, self.filters)

    def explain(self) -> list[str]:
        return [self.line]


def files_by_chunk(manifest: Manifest) -> list[list[DataFile]]:
    chunks: list[list[DataFile]] = [
        [] for _ in range(manifest.index.chunks if manifest.index else 1)
    ]
    for file in manifest.files:
        chunks[file.chunk].append(file)
    return chunks


def runs_of(files: Sequence[DataFile], limit_bytes: int) -> list[list[DataFile]]:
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


def _memory_bytes(manifest: Manifest, read: pl.Schema) -> int:
    def variable(schema: pl.Schema) -> int:
        return sum(
            not (t.is_numeric() or t.is_temporal() or t == pl.Boolean) for t in schema.dtypes()
        )

    text_bytes = _COMPRESSION * sum(file.size for file in manifest.files)
    fixed_bytes = _VALUE_BYTES * len(read) * manifest.rows
    return fixed_bytes + text_bytes * variable(read) // max(variable(manifest.polars_schema), 1)
