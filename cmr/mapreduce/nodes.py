"""The steps of a dataset, as declared."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from cmr.dataflow.builder import Builder, Demand, Node, Stream
from cmr.dataflow.chunks import Chunks, write
from cmr.dataflow.flows import Chained, Converted, Step
from cmr.dataflow.head import head
from cmr.mapreduce import steps
from cmr.mapreduce.steps import Function


class RecordNode(Node):
    """A node whose flow yields Python records."""

    def store(self, builder: Builder, stream: Stream) -> Stream:
        return store_records(builder, stream)


def store_records(builder: Builder, stream: Stream) -> Stream:
    stage = write(builder, stream.flow.then("", steps.to_pieces))
    return Stream(Converted(Chunks(stage), steps.from_pieces), stream.size_bytes)


@dataclass(eq=False)
class Source(RecordNode):
    open: Callable[[Builder], Stream]

    def compile(self, builder: Builder, inputs: list[Stream], demand: Demand) -> Stream:
        return self.open(builder)


@dataclass(eq=False)
class Apply(RecordNode):
    inputs: tuple[Node] = field()
    name: str
    step: Step[Any, Any]

    def compile(self, builder: Builder, inputs: list[Stream], demand: Demand) -> Stream:
        return replace(inputs[0].then(self.name, self.step), layout=None)


@dataclass(eq=False)
class Union(RecordNode):
    inputs: tuple[Node, ...] = field()

    def compile(self, builder: Builder, inputs: list[Stream], demand: Demand) -> Stream:
        return Stream(Chained([s.flow for s in inputs]), sum(s.size_bytes for s in inputs))


@dataclass(eq=False)
class Head(RecordNode):
    inputs: tuple[Node] = field()
    n: int

    def demands(self, builder: Builder, demand: Demand) -> list[Demand]:
        return [Demand(whole=False)]

    def compile(self, builder: Builder, inputs: list[Stream], demand: Demand) -> Stream:
        return head(builder, self, inputs[0], self.n, steps.first)


@dataclass(eq=False)
class Round(RecordNode):
    inputs: tuple[Node] = field()
    mapper: Function
    reducer: Function | None
    combiner: Function | None
    partitioner: Function | None
    partitions: int | None

    def compile(self, builder: Builder, inputs: list[Stream], demand: Demand) -> Stream:
        # Polars loads here, while the task processes start, and not when cmr is imported.
        from cmr.mapreduce.reducing import compile_round

        functions = (self.mapper, self.reducer, self.combiner, self.partitioner)
        return compile_round(builder, inputs[0], *functions, self.partitions)
