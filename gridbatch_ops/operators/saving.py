"""The node that writes to a stored table, in whatever layout that needs."""

from collections.abc import Callable, Mapping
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
from cmr.plan.nodes import Node, Read, Schema, Write, node
from cmr.plan.rewriting import inputs_first
from cmr.plan.tables import Repartition
from cmr.shuffle.index import Index, require_placeable
from cmr.task.context import Task
from gridbatch_ops.storage.changes import Append, Edit, Save
from gridbatch_ops.storage.writing import FILE_BYTES, TableWriter, fitted

_WORTH_A_FILE_BYTES = 2 << 20
_MOST_FILES = 2000


@node
class WriteTable(Write):
    writer: TableWriter
    index: Index | None = None
    """To distribute the rows by. Without one, a save keeps the layout that they have."""

    @cached_property
    def schema(self) -> None:
        if self.index and (schema := self.input.schema):
            require(self.index.columns, schema, "distribute")


@node
class Fitted(Node):
    """Rows in the types of the table that they are to join."""

    change: Append | Edit

    def __str__(self) -> str:
        return f"give them the types of table {self.change.name}"

    @property
    def parameters(self) -> list[object]:
        return ["Fitted", self.change.name]

    @cached_property
    def schema(self) -> Schema | None:
        if self.input.schema or not getattr(self.change, "add_columns", False):
            return fitted(self.change, pl.DataFrame(schema=self.input.schema)).schema
        return None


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


def append(rows: Node, change: Append) -> Write:
    return WriteTable((for_table(rows, change),), TableWriter(change), change.index)


def for_table(rows: Node, change: Append | Edit) -> Fitted:
    return Fitted((parsed_as(rows, change.name, lambda: pl.Schema(change.base.fields)),), change)


def parsed_as(rows: Node, name: str, find_schema: Callable[[], pl.Schema]) -> Node:
    """CSV has no types of its own. But a step in between was written for those that it is given."""
    if not isinstance(rows, Read) or rows.reader is not CsvReader or not (schema := find_schema()):
        return rows
    typed = (a.for_table(name, schema) if isinstance(a, CsvOptions) else a for a in rows.arguments)
    return replace(rows, arguments=tuple(typed))


@lower.register
def _fitted(node: Fitted, inputs: list[Pipeline], stages: Stages) -> Pipeline:
    (rows,), step = inputs, partial(_all_fitted, node.change)
    # A partitioner may tell 1 from 1.0.
    converted = not dict(node.input.schema or {}).items() >= set(node.change.base.fields)
    return rows.row_by_row("", step, index=None if converted else rows.index)


@lower.register
def _write_table(node: WriteTable, inputs: list[Pipeline], stages: Stages) -> Pipeline:
    return write(*laid_out(inputs[0], node.writer, node.index, stages), stages)


def laid_out(
    rows: Pipeline, writer: TableWriter, index: Index | None, stages: Stages
) -> tuple[Pipeline, TableWriter]:
    """So that each file that it writes of them lies within a chunk."""
    index = index and with_chunks(index, rows, stages)
    if isinstance(writer.change, Save):
        writer = replace(writer, change=replace(writer.change, index=index or rows.index))
    if index and not is_laid_out(rows, index) and _makes_few_files(rows, index, stages):
        require_placeable(index)
        return rows, replace(writer, cut_by=index)
    return (distributed(rows, index, stages) if index else rows), writer


def _makes_few_files(rows: Pipeline, index: Index, stages: Stages) -> bool:
    """A chunk may have many files. While they are few and large, they take a shuffle's place."""
    tasks, size_bytes, *_ = rows.load
    batch_bytes = min(stages.job.sizing.budget_bytes // 16, FILE_BYTES)
    batches = max(tasks, -(-size_bytes // batch_bytes))
    most_files = min(_MOST_FILES, size_bytes // _WORTH_A_FILE_BYTES)
    return rows.bounded and batches * index.chunks <= most_files


def _all_fitted(change: Append | Edit, frames: Frames, task: Task) -> Frames:
    return (fitted(change, frame) for frame in frames)
