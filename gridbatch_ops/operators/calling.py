"""Operators that call a user's function, and the tables that their outputs become."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import polars as pl

from cmr.dataflow.builder import Builder, Demand, Node, Stream
from cmr.dataflow.chunks import write
from cmr.frames.chunks import Emitted, FrameChunks, read_back, to_pieces
from cmr.task.context import Task
from gridbatch_ops.operators.base import Frames, Operator
from gridbatch_ops.operators.functions import LinedUp, UserFunction


class Calling(Operator):
    function: UserFunction | None

    def resolve(self, builder: Builder) -> pl.Schema | None:
        merged = super().resolve(builder)
        return self.function.schemas.get("") if self.function else merged

    def called(self, builder: Builder, rows: Stream, verb: str) -> Stream:
        """Types that the function's results decide are known only once all its tasks are done."""
        assert self.function
        name = f"{verb} {self.function.captured.name}"
        emitted = replace(rows.then(name, self.function.apply), layout=None)
        if "" in self.function.schemas:
            return emitted.then("", _frames)
        return read_back(emitted, write(builder, emitted.flow.then("", to_pieces)))


def _frames(emitted: Iterator[Emitted], task: Task) -> Frames:
    return (frame for _, frame in emitted if isinstance(frame, pl.DataFrame))


@dataclass(eq=False)
class Map(Calling):
    inputs: tuple[Node] = field()
    function: UserFunction = field()

    def demands(self, builder: Builder, demand: Demand) -> list[Demand]:
        return [Demand(ordered=demand.ordered, whole=demand.whole)]

    def compile(self, builder: Builder, inputs: list[Stream], demand: Demand) -> Stream:
        return self.called(builder, inputs[0].then("", _one_by_one), "map")


def _one_by_one(frames: Frames, task: Task) -> Iterator[LinedUp]:
    return (LinedUp([frame]) for frame in frames)


@dataclass(eq=False)
class Output(Operator):
    """One of several outputs. The stage that wrote them runs once for all."""

    inputs: tuple[Calling] = field()
    name: str

    def resolve(self, builder: Builder) -> pl.Schema | None:
        super().resolve(builder)
        function: Any = self.inputs[0].function
        schema: pl.Schema | None = function.schemas.get(self.name)
        return schema

    def demands(self, builder: Builder, demand: Demand) -> list[Demand]:
        return [Demand(ordered=demand.ordered, whole=demand.whole)]

    def compile(self, builder: Builder, inputs: list[Stream], demand: Demand) -> Stream:
        flow = inputs[0].flow
        assert isinstance(flow, FrameChunks)
        sources = [replace(chunks, output=self.name) for chunks in flow.sources]
        return replace(inputs[0], flow=FrameChunks(sources))
