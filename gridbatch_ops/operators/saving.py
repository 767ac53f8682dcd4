"""The node that writes to a stored table, in whatever layout that needs."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial

import polars as pl

from cmr.connectors.csv import CsvReader
from cmr.formats.csv.options import CsvOptions
from cmr.frames.batches import Frames
from cmr.frames.checks import require
from cmr.lowering.lower import lower, write
from cmr.lowering.shuffles import distributed, is_laid_out, with_chunks
from cmr.lowering.stages import Pipeline, Stages
from cmr.plan.nodes import Node, Read, Write, node
from cmr.plan.rewriting import inputs_first
from cmr.plan.tables import Repartition
from cmr.shuffle.index import Index, require_placeable
from cmr.task.context import Task
from gridbatch_ops.storage.catalog import Snapshot
from gridbatch_ops.storage.changes import Append, Save
from gridbatch_ops.storage.writing import FILE_BYTES, TableWriter, fitted

_WORTH_A_FILE_BYTES = 2 << 20
_MOST_FILES = 2000


@node
class WriteTable(Write):
    writer: TableWriter
    index: Index | None = None
    """To distribute the rows by. Without one, a save keeps the layout that they have."""
    fields: tuple[tuple[str, pl.DataType], ...] = ()
    """Those of the table that they are appended to."""

    @cached_property
    def schema(self) -> None:
        if schema := self.input.schema:
            require(
                self.index.columns if self.index and not self.fields else (), schema, "distribute"
            )
            if self.fields:
                fitted(self.writer.change.name, pl.Schema(self.fields), pl.DataFrame(schema=schema))


def saves(tables: Mapping[str, Node], overwrite: bool) -> list[Write]:
    """A table that is distributed only to be saved may need no shuffle, so the write takes that."""
    read = set(inputs_first(input for table in tables.values() for input in table.inputs))
    return [
        WriteTable(table.inputs, writer, table.index)
        if isinstance(table, Repartition) and table not in read
        else WriteTable((table,), writer)
        for name, table in tables.items()
        for writer in [TableWriter(Save(name, None, overwrite))]
    ]


def append(rows: Node, snapshot: Snapshot, token: str | None) -> Write:
    index, schema = snapshot.manifest.index, snapshot.manifest.polars_schema
    writer = TableWriter(Append(snapshot.paths.name, index, token))
    rows = _parsed_as(rows, snapshot.paths.name, schema)
    return WriteTable((rows,), writer, index, tuple(schema.items()))


def _parsed_as(rows: Node, name: str, schema: pl.Schema) -> Node:
    """CSV has no types of its own. But a step in between was written for those that it is given."""
    if not isinstance(rows, Read) or rows.reader is not CsvReader:
        return rows
    typed = (a.for_table(name, schema) if isinstance(a, CsvOptions) else a for a in rows.arguments)
    return replace(rows, arguments=tuple(typed))


@lower.register
def _write_table(node: WriteTable, inputs: list[Pipeline], stages: Stages) -> Pipeline:
    (rows,), writer = inputs, node.writer
    if schema := pl.Schema(node.fields):
        converted = dict(node.input.schema or {}) != dict(
            schema
        )  # A partitioner may tell 1 from 1.0.
        step = partial(_all_fitted, writer.change.name, schema)
        rows = rows.row_by_row("", step, index=None if converted else rows.index)
    index = node.index and with_chunks(node.index, rows, stages)
    if isinstance(writer.change, Save):
        writer = replace(writer, change=replace(writer.change, index=index or rows.index))
    if index and not is_laid_out(rows, index) and _makes_few_files(rows, index, stages):
        require_placeable(index)
        return write(rows, replace(writer, cut_by=index), stages)
    return write(distributed(rows, index, stages) if index else rows, writer, stages)


def _makes_few_files(rows: Pipeline, index: Index, stages: Stages) -> bool:
    """A chunk may have many files. While they are few and large, they take a shuffle's place."""
    tasks, size_bytes, *_ = rows.load
    batch_bytes = min(stages.job.sizing.budget_bytes // 16, FILE_BYTES)
    batches = max(tasks, -(-size_bytes // batch_bytes))
    most_files = min(_MOST_FILES, size_bytes // _WORTH_A_FILE_BYTES)
    return rows.bounded and batches * index.chunks <= most_files


def _all_fitted(name: str, schema: pl.Schema, frames: Frames, task: Task) -> Frames:
    return (fitted(name, schema, frame) for frame in frames)
