"""Steps on a table as a sequence of rows: union, head, and the way to and from datasets."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import polars as pl

from cmr.dataflow.builder import Builder, Demand, Node, Stream
from cmr.dataflow.chunks import write
from cmr.dataflow.flows import Chained
from cmr.dataflow.head import head
from cmr.errors import UsageError
from cmr.frames.chunks import Emitted, read_back, to_pieces
from cmr.frames.nesting import nested_types
from cmr.frames.schemas import conform, unify
from cmr.mapreduce.nodes import RecordNode
from cmr.task.context import Task
from cmr.task.failures import show
from gridbatch_ops.operators.base import Frames, Operator
from gridbatch_ops.operators.buffering import ROW_KINDS, RecordBuffer, as_record, snapshot
from gridbatch_ops.operators.records import all_records


@dataclass(eq=False)
class Union(Operator):
    """Columns are matched by name. One that a table lacks is null in its rows."""

    inputs: tuple[Node, ...] = field()

    def schema(self, builder: Builder, *inputs: pl.Schema) -> pl.Schema | None:
        schema = unify(inputs)
        # Only the values can tell whether 64 bits hold both signed and unsigned integers.
        return schema if _wide(schema) <= set().union(*map(_wide, inputs)) else None

    def demands(self, builder: Builder, demand: Demand) -> list[Demand]:
        # No filters: what they mean depends on types that the union may widen.
        return [replace(demand, exact=False, filters=()) for _ in self.inputs]

    def compile(self, builder: Builder, inputs: list[Stream], demand: Demand) -> Stream:
        flows = [stream.flow for stream in inputs]
        size_bytes = sum(stream.size_bytes for stream in inputs)
        if not (schema := builder.schemas[self]):
            return self.store(builder, Stream(Chained(flows), size_bytes))
        step = partial(conformed, pl.Schema({name: schema[name] for name in demand.pick(schema)}))
        return Stream(Chained([flow.then("", step) for flow in flows]), size_bytes)


def _wide(schema: pl.Schema) -> set[object]:
    return {path for path, dtype in nested_types(pl.Struct(schema)) if dtype == pl.Int128}


def conformed(schema: pl.Schema, frames: Frames, task: Task) -> Frames:
    return (conform(frame, schema) for frame in frames)


@dataclass(eq=False)
class Head(Operator):
    inputs: tuple[Node] = field()
    n: int

    def schema(self, builder: Builder, *inputs: pl.Schema) -> pl.Schema:
        return inputs[0]

    def demands(self, builder: Builder, demand: Demand) -> list[Demand]:
        return [replace(demand, filters=(), whole=False)]

    def compile(self, builder: Builder, inputs: list[Stream], demand: Demand) -> Stream:
        first = head(builder, self, replace(inputs[0], layout=None), self.n, _first)
        # A wave that read nothing knows no schema, so the waves' frames must be made to agree.
        return first if inputs[0].parts == 1 else self.store(builder, first)


def _first(n: int, frames: Frames, task: Task) -> Frames:
    for frame in frames:
        yield frame.head(n)
        if (n := n - frame.height) <= 0:
            return


@dataclass(eq=False)
class FromDataset(Operator):
    inputs: tuple[Node] = field()

    def compile(self, builder: Builder, inputs: list[Stream], demand: Demand) -> Stream:
        emitted = inputs[0].then("gather records into frames", _gathered)
        return read_back(emitted, write(builder, emitted.flow.then("", to_pieces)))


def _gathered(rows: Iterator[Any], task: Task) -> Iterator[Emitted]:
    buffer = RecordBuffer([""], {})
    for row in rows:
        if (record := as_record(row)) is None:
            raise UsageError(f"from_dataset needs records that are {ROW_KINDS}, not {show(row)}.")
        if buffer.add("", *snapshot(record)):
            yield from buffer.take()
    yield from buffer.finish()


@dataclass(eq=False)
class ToDataset(RecordNode):
    inputs: tuple[Node] = field()

    def compile(self, builder: Builder, inputs: list[Stream], demand: Demand) -> Stream:
        return replace(inputs[0].then("turn rows into records", all_records), layout=None)
