"""Recurse: each task merges its chunk, and the results merge as a tree, in table order."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from typing import Any

import polars as pl

from cmr.errors import DataError, UsageError
from cmr.execute.functions import Caller, LinedUp
from cmr.frames.batches import Frames, batch_bytes, rebatch, size_of
from cmr.frames.buffering import ROW_KINDS, Named, as_record, snapshot
from cmr.frames.records import Record, records_of
from cmr.frames.rows import column_of, frame_of
from cmr.frames.schemas import conform, convert, side_by_side, unify
from cmr.frames.values import values_of
from cmr.lowering.lower import lower, stored
from cmr.lowering.stages import Pipeline, Stages
from cmr.plan.nodes import Node, Schema, Size, node
from cmr.plan.tables import UserFunction
from cmr.task.context import USER_ERRORS, Task
from cmr.task.failures import show

FAN_IN = 16
Run = tuple[pl.Schema, Iterable[Record]]
"""Records to merge, and the schema of the table that they came from."""


@node
class Recurse(Node):
    function: UserFunction

    def __str__(self) -> str:
        return f"recurse {self.function}"

    @cached_property
    def schema(self) -> Schema | None:
        return self.function.schema_of()

    @cached_property
    def size(self) -> Size:
        return Size(1)


@lower.register
def _recurse(node: Recurse, inputs: list[Pipeline], stages: Stages) -> Pipeline:
    function, rows = node.function, inputs[0].unplaced()
    merge = partial(
        _shrink if function.batch else _fold, replace(function, schemas={}, merges=True)
    )
    if not function.batch:  # Between levels they stay Python objects: a frame would change types.
        rows = rows.then("", _as_runs, tabular=False)
    rows = rows.then(str(node), merge)
    while not rows.single:
        fan_in = FAN_IN if rows.load.tasks > FAN_IN else None
        level = stored(replace(rows, load=rows.load._replace(size_bytes=1 << 10)), stages)
        line = f"{node}, on {fan_in or 'all'} results to a task"
        rows = level.coalesced(fan_in).then(line, merge)
    return stored(rows.then("", partial(_as_table, function), tabular=True), stages)


def _as_runs(frames: Frames, task: Task) -> Iterator[Run]:
    return ((frame.schema, records_of(frame)) for frame in frames if frame.height)


def _fold(function: UserFunction, runs: Iterator[Run], task: Task) -> Iterator[Run]:
    merge = function.captured.load()
    for schema, first in runs:
        records = chain(first, chain.from_iterable(run for _, run in runs))
        merged = next(records)
        for record in records:
            try:
                if (fields := as_record(result := merge(merged, record))) is None:
                    raise UsageError(
                        f"recurse's function must return {ROW_KINDS}, not {show(result)}."
                    )
                merged = fields
            except USER_ERRORS as error:
                task.fail(record, error)
        yield schema, [merged]


def _shrink(function: UserFunction, frames: Frames, task: Task) -> Frames:
    """Rows and results are never mixed in one call, since their columns may differ."""

    def call(frame: pl.DataFrame) -> list[pl.DataFrame]:
        emitted = Caller(function)(iter([LinedUp([frame])]), task)
        return [result for _, result in emitted if isinstance(result, pl.DataFrame)]

    def merge(results: list[pl.DataFrame]) -> list[pl.DataFrame]:
        if len(results) < 2:
            return results
        schema = unify(result.schema for result in results)
        return call(pl.concat(conform(result, schema) for result in results))

    results: list[pl.DataFrame] = []
    due_bytes = batch_bytes(task)
    for frame in rebatch(frames, batch_bytes(task)):
        results += call(frame)
        if sum(map(size_of, results)) > due_bytes:
            results = merge(results)
            due_bytes = max(due_bytes, 2 * sum(map(size_of, results)))
    yield from merge(results)


def _as_table(function: UserFunction, results: Iterator[Any], task: Task) -> Iterator[Named]:
    yield from ((output, schema.to_frame()) for output, schema in function.schemas.items())
    for result in results:
        yield "", Caller(function).fitted("", result if function.batch else _row(function, *result))


def _row(function: UserFunction, schema: pl.Schema, records: list[Record]) -> pl.DataFrame:
    stated = function.schemas.get("")
    row = frame_of([snapshot(record)[0] for record in records], stated or schema)
    return row if stated else side_by_side(_as_it_came(c, schema.get(c.name)) for c in row)


def _as_it_came(column: pl.Series, dtype: pl.DataType | None) -> pl.Series:
    """In the type of the table's column of that name, if Python would find the same value there."""
    if dtype is not None:
        with suppress(DataError):
            converted = convert(column, dtype)
            if column_of(column.name, values_of(converted)).equals(column, check_dtypes=True):
                return converted
    return column
