"""Flows that bring two tables into one task, for Join and Cartesian."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import polars as pl

from cmr.dataflow.builder import Builder, Demand, Stream
from cmr.dataflow.flows import Flow, branches
from cmr.frames.chunks import TableNode
from cmr.frames.schemas import side_by_side
from cmr.task.context import Part, Task
from gridbatch_ops.operators.base import Frames

_SUFFIX = "_right"
Combine = Callable[[Frames, Frames, Task], Iterator[Any]]


@dataclass
class Paired(Flow[Any]):
    """Each part of one flow beside the same part of another, or beside all of it."""

    streamed: Flow[pl.DataFrame]
    held: Flow[pl.DataFrame]
    broadcast: bool
    combine: Combine
    line: str

    def plan(self, task: Task) -> list[Part]:
        streamed, held = self.streamed.plan(task), self.held.plan(task)
        besides = [held] * len(streamed) if self.broadcast else [[part] for part in held]
        return [
            Part(
                (part.detail, [other.detail for other in others]),
                part.label,
                tuple(want for each in (part, *others) for want in each.wants),
                part.home if part.home is not None or self.broadcast else others[0].home,
            )
            for part, others in zip(streamed, besides, strict=True)
        ]

    def read(self, detail: tuple[Any, list[Any]], task: Task) -> Iterator[Any]:
        # Lazily, so that neither side takes `task.place` from the other before it is read.
        streamed = self.streamed.read_several(detail[:1], task)
        held = self.held.read_several(detail[1], task)
        return self.combine(streamed, held, task)

    def explain(self) -> list[str]:
        return [self.line, *branches(self.inputs())]

    def inputs(self) -> Sequence[Flow[Any]]:
        return (self.streamed, self.held)


def for_many_readers(builder: Builder, node: TableNode, stream: Stream) -> Stream:
    """A step runs once, however many tasks read its result."""
    return stream if stream.flow.rereadable else node.store(builder, stream)


def merged(left: Sequence[pl.Series], right: Sequence[pl.Series]) -> pl.DataFrame:
    taken = {column.name for column in left}
    renamed = [c.alias(c.name + _SUFFIX) if c.name in taken else c for c in right]
    return side_by_side([*left, *renamed])


def share_out(demand: Demand, left: pl.Schema | None, right: pl.Schema | None) -> list[Demand]:
    """What each side must give for the merged rows to have the columns that are wanted."""
    if demand.columns is None:
        return [Demand(ordered=False)] * 2
    # `a_right` gets its name only while both sides have an `a`.
    names = demand.columns | {name.removesuffix(_SUFFIX) for name in demand.columns}
    return [
        Demand(names if schema is None else names.intersection(schema), exact=False, ordered=False)
        for schema in (left, right)
    ]
