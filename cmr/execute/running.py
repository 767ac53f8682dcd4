"""Shifts, running totals and the like, over rows that come in pieces.

Each piece keeps the few values at its ends that the others need, as in GridBatch's Neighbor. Those
merge associatively, as in its Recurse. The same serves a table's parts and a task's frames.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, repeat
from typing import Any, NamedTuple

import polars as pl

from cmr.execute.operators import Operator, Unary
from cmr.expressions.expression import Expression, Schema, expanded, require_row_by_row
from cmr.expressions.windows import reach_of
from cmr.frames.batches import Frames, batch_bytes, decode, encode, rebatch, working_bytes
from cmr.frames.checks import polars_errors
from cmr.frames.spool import Spool
from cmr.task.context import Part, Task
from cmr.task.shared import Shared, share_all

_VALUES = "values"
Edge = list[bytes]
"""For each term, the values that the rows on one side need. Encoded, they hold no frame alive."""


class Edges(NamedTuple):
    before: Edge
    after: Edge


class _Term:
    def __init__(self, expression: Expression, schema: Schema) -> None:
        ((self.name, dtype),) = expression.outputs(schema).items()
        operation = expression.unnamed()
        reach = reach_of(operation)
        assert reach
        self.reach, self.operation = reach, operation.applied_to(pl.col(_VALUES))
        require_row_by_row("with_columns", operation.operation.inputs[:1], schema)
        values = operation.operation.inputs[0].polars
        self.input = (values.cast(dtype) if reach.accumulates else values).alias(_VALUES)

    def values(self, frame: pl.DataFrame) -> pl.DataFrame:
        return frame.with_columns(self.input).select(_VALUES)

    def edge(self, pieces: Iterable[pl.DataFrame], *, last: bool) -> bytes:
        """Of some values in a row: what those that follow need, or else those that precede."""
        values, n = pl.concat(pieces), self.reach.before if last else self.reach.after
        if self.reach.accumulates and n:
            values = values.select(self.operation).drop_nulls()
        return encode(values.tail(n) if last else values.head(n))

    def between(self, before: bytes, frame: pl.DataFrame, after: bytes) -> pl.Series:
        values = pl.concat([first := decode(before), self.values(frame), decode(after)])
        return (
            values.select(self.operation)[_VALUES]
            .slice(first.height, frame.height)
            .alias(self.name)
        )


class _Terms:
    def __init__(self, expressions: Sequence[Expression], schema: Schema) -> None:
        self.terms = [_Term(expression, schema) for expression in expanded(expressions, schema)]
        blank = pl.DataFrame(schema=schema)
        self.none = Edges(self.edge(blank, last=True), self.edge(blank, last=False))

    def edge(self, frame: pl.DataFrame, *, last: bool) -> Edge:
        return [term.edge([term.values(frame)], last=last) for term in self.terms]

    def merged(self, first: Edge, second: Edge, *, last: bool) -> Edge:
        each = zip(self.terms, first, second, strict=True)
        return [term.edge(map(decode, pair), last=last) for term, *pair in each]

    def befores(self, pieces: Iterable[Edge], start: Edge) -> Iterator[Edge]:
        """For each piece, the merged edge of those before it. Last, the edge of them all."""
        return accumulate(pieces, lambda a, b: self.merged(a, b, last=True), initial=start)

    def afters(self, pieces: Sequence[Edge], end: Edge) -> list[Edge]:
        """First the edge of all the pieces. Then, for each, the merged edge of those after it."""
        back = accumulate(pieces[::-1], lambda b, a: self.merged(a, b, last=False), initial=end)
        return list(back)[::-1]


def with_running(
    expressions: Sequence[Expression], frames: Frames, task: Task, around: Edges | None = None
) -> Frames:
    """`around` is from the rows of other parts."""
    first = next(frames)
    if not first.width:
        yield first
        return
    with polars_errors("with_columns"):
        terms = _Terms(expressions, first.schema)
        before, after = around or terms.none
        batches: Iterable[pl.DataFrame] = rebatch(chain([first], frames), batch_bytes(task))
        afters: Iterable[Edge] = repeat(after)
        if any(term.reach.after for term in terms.terms):
            batches = Spool(working_bytes(task), batches)
            afters = terms.afters([terms.edge(batch, last=False) for batch in batches], after)[1:]
        for batch, after in zip(batches, afters, strict=False):
            each = zip(terms.terms, before, after, strict=True)
            yield batch.hstack([term.between(b, batch, a) for term, b, a in each])
            before = terms.merged(before, terms.edge(batch, last=True), last=True)


@dataclass
class FindEdges:
    """Its planner notes the parts, so that the next stage is sure to have the same."""

    input: Operator
    expressions: Sequence[Expression]

    def plan(self, task: Task) -> Sequence[Part]:
        task.note = parts = self.input.plan(task)
        return parts if parts[1:] else []

    def run(self, detail: Any, task: Task) -> None:
        first = next(frames := self.input.read(detail, task))
        if first.width:
            with polars_errors("with_columns"):
                terms = _Terms(self.expressions, first.schema)
                before, after = terms.none
                for batch in rebatch(chain([first], frames), batch_bytes(task)):
                    before = terms.merged(before, terms.edge(batch, last=True), last=True)
                    after = terms.merged(after, terms.edge(batch, last=False), last=False)
            task.note = first.schema, Edges(before, after)


@dataclass
class AcrossParts(Unary):
    expressions: Sequence[Expression]
    stage: int
    """The one that found the edges."""

    def plan(self, task: Task) -> list[Part]:
        parts: list[Part] = task.plan_note(self.stage)
        around: list[Edges | None] = [None] * len(parts)
        notes = task.notes(self.stage)
        if schema := next((note[0] for note in notes if note), None):
            terms = _Terms(self.expressions, schema)
            each = [note[1] if note else terms.none for note in notes]
            befores = terms.befores((edges.before for edges in each), terms.none.before)
            afters = terms.afters([edges.after for edges in each], terms.none.after)[1:]
            around = list(map(Edges, befores, afters))
        shared = zip(parts, share_all(around, task), strict=True)
        return [part._replace(detail=(part.detail, edges)) for part, edges in shared]

    def read(self, detail: tuple[Any, Shared[Edges | None]], task: Task) -> Frames:
        frames = self.input.read(detail[0], task)
        return with_running(self.expressions, frames, task, detail[1].load(task))
