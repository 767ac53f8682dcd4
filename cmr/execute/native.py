"""A run of native steps, as one LazyFrame for each batch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import polars as pl

from cmr.connectors.interfaces import check_required
from cmr.errors import Error
from cmr.execute.limit import FOUND
from cmr.execute.positions import POSITION
from cmr.expressions.expression import (
    Expression,
    Schema,
    all_of,
    column,
    expanded,
    require_row_by_row,
)
from cmr.frames.batches import Frames, batch_bytes, slices_or_empty
from cmr.frames.buffering import Emitted
from cmr.frames.checks import polars_errors
from cmr.frames.framing import NO_COLUMN
from cmr.frames.schemas import conform
from cmr.hidden import is_hidden
from cmr.plan.projections import checked, renaming
from cmr.plan.transforms import Transform as FrameTransform
from cmr.task.context import Task

_LONGEST_RUN = 50
Transform = Callable[[pl.LazyFrame], pl.LazyFrame]
NativeStep = Callable[[Schema], tuple[Transform, Schema]]
"""Given its input's schema it checks itself, and gives its work and its output's schema."""


@dataclass(frozen=True)
class NativeRun:
    steps: Sequence[NativeStep]
    name: str
    can_raise: bool
    """Then it is alone, or Polars might change which rows it sees."""

    def __call__(self, frames: Frames, task: Task) -> Frames:
        transforms: list[Transform] = []
        for frame in frames:
            if frame.width:
                transforms = transforms or self.transforms(frame.schema)
                frame = self.run(transforms, frame)
            yield frame

    def takes(self, other: "NativeRun") -> bool:
        return not (self.can_raise or other.can_raise) and len(self.steps) < _LONGEST_RUN

    def transforms(self, schema: Schema) -> list[Transform]:
        transforms = []
        for step in self.steps:
            transform, schema = step(schema)
            transforms.append(transform)
        return transforms

    def run(self, transforms: Sequence[Transform], frame: pl.DataFrame) -> pl.DataFrame:
        rows = frame.lazy()
        for transform in transforms:
            rows = transform(rows)
        with polars_errors(self.name):
            return rows.collect(engine="in-memory")


def computing(
    verb: str, expressions: Sequence[Expression], schema: Schema
) -> tuple[Transform, Schema]:
    if any(map(is_hidden, schema)):
        with polars_errors(verb):
            expressions = expanded(expressions, schema)
    if verb == "select" and POSITION in schema:
        expressions = list(dict.fromkeys([*expressions, column(POSITION)]))
    outputs = checked(verb, expressions, schema)
    require_row_by_row(verb, expressions, schema)
    if verb == "filter":
        whole = (
            [all_of(expressions)] if all(e.name is not None for e in expressions) else expressions
        )
        return partial(_calling, verb, whole), schema
    after = outputs if verb == "select" else {**schema, **outputs}
    return partial(_calling, verb, expressions), after


def renamed(
    names: Sequence[tuple[str, str | None]], strict: bool, schema: Schema
) -> tuple[Transform, Schema]:
    kept = renaming(names, schema, strict)
    return computing("select", [column(old).alias(new) for old, new in kept.items()], schema)


def pruned(
    wanted: frozenset[str] | None, required: frozenset[str], schema: Schema
) -> tuple[Transform, Schema]:
    check_required(required, schema, "this table")
    if kept := [column(name) for name in schema if wanted is None or name in wanted]:
        return computing("select", kept, schema)
    blank = pl.repeat(None, pl.len()).alias(NO_COLUMN)
    position = {POSITION: schema[POSITION]} if POSITION in schema else {}
    return lambda rows: rows.select(blank, *position), {NO_COLUMN: pl.Null(), **position}


def reshaped(transform: FrameTransform, frames: Frames, task: Task) -> Frames:
    for frame in frames:
        # Small pieces, since each may swell.
        for piece in slices_or_empty(frame, batch_bytes(task) // 4):
            with polars_errors(str(transform)):
                result = transform(piece) if piece.width else piece
            yield from slices_or_empty(result, batch_bytes(task))


def conformed(schema: Schema, frames: Frames, task: Task) -> Frames:
    return (conform(frame, schema) for frame in frames)


def until_enough(
    n: int, runs: Sequence[NativeRun], emitted: Iterator[Emitted], task: Task
) -> Iterator[Emitted]:
    """Stop a function once `n` of its rows would come through the steps after it."""
    found = 0
    for output, frame in emitted:
        yield output, frame
        if isinstance(frame, pl.DataFrame) and frame.height:
            with suppress(Error):  # They may need a field that has not been emitted yet.
                for run in runs:
                    frame = run.run(run.transforms(frame.schema), frame)
                task.metrics[FOUND] = found = found + frame.height
            if found >= n:
                return


def _calling(verb: str, expressions: Sequence[Expression], rows: pl.LazyFrame) -> Any:
    return getattr(rows, verb)(*(expression.polars for expression in expressions))
