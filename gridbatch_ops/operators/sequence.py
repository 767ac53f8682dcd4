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
from cmr.frames.chunks import Named, read_back, to_pieces
from cmr.frames.schemas import conform, unify
from cmr.mapreduce.nodes import RecordNode
from cmr.task.context import Task
from cmr.task.failures import show
from gridbatch_ops.operators.base import Frames, Operator
from gridbatch_ops.operators.functions import Gathered, snapshot
from gridbatch_ops.operators.records import all_records


@dataclass(eq=False)
class Union(Operator):
    """Columns are matched by name. One that a table lacks is null in its rows."""

    inputs: tuple[Node, ...] = field()

    def schema(self, builder: Builder, *inputs: pl.Schema) -> pl.Schema:
        return unify(inputs)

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


def _gathered(records: Iterator[Any], task: Task) -> Iterator[Named]:
    gathered = Gathered()
    for record in records:
        if not isinstance(record, dict):
            raise UsageError(f"from_dataset needs records that are dicts, not {show(record)}.")
        if gathered.add("", snapshot(record)):
            yield from gathered.take()
    yield from gathered.take()


@dataclass(eq=False)
class ToDataset(RecordNode):
    inputs: tuple[Node] = field()

    def compile(self, builder: Builder, inputs: list[Stream], demand: Demand) -> Stream:
        return replace(inputs[0].then("turn rows into records", all_records), layout=None)
