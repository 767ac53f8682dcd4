"""Recurse: each task merges its chunk, and the results merge as a tree, in table order."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any

import polars as pl

from cmr.dataflow.builder import Builder, Demand, Node, Stream
from cmr.dataflow.chunks import write
from cmr.dataflow.flows import Gathered
from cmr.errors import DataError, UsageError
from cmr.frames.batches import batch_bytes, regrouped, size_of
from cmr.frames.chunks import Named, read_back, to_pieces
from cmr.frames.rows import column_of, frame_of
from cmr.frames.schemas import conform, convert, side_by_side, unify
from cmr.frames.values import values_of
from cmr.mapreduce.nodes import store_records
from cmr.task.context import USER_ERRORS, Task
from cmr.task.failures import show
from gridbatch_ops.operators.base import Frames
from gridbatch_ops.operators.buffering import ROW_KINDS, as_record, snapshot
from gridbatch_ops.operators.calling import Calling
from gridbatch_ops.operators.functions import LinedUp, UserFunction
from gridbatch_ops.operators.records import Record, records_of

FAN_IN = 16
Run = tuple[pl.Schema, Iterable[Record]]
"""Records to merge, and the schema of the table that they came from."""


@dataclass(eq=False)
class Recurse(Calling):
    inputs: tuple[Node] = field()
    function: UserFunction = field()

    def compile(self, builder: Builder, inputs: list[Stream], demand: Demand) -> Stream:
        function, (stream,) = self.function, inputs
        name = f"recurse {function.captured.name}"
        # Between levels, records stay Python objects: a frame would change their types.
        store = self.store if function.batch else store_records
        merge = partial(
            _shrink if function.batch else _fold, replace(function, schemas={}, merges=True)
        )
        merged = (stream if function.batch else stream.then("", _as_runs)).then(name, merge)
        if stream.parts != 1:
            parts = stream.parts or stream.size_bytes // builder.split_bytes(stream.size_bytes)
            while True:
                fan_in = FAN_IN if parts > FAN_IN else None
                level = Gathered(store(builder, merged).flow, fan_in)
                merged = Stream(level, 0).then(
                    f"{name}, on {fan_in or 'all'} results to a task", merge
                )
                if fan_in is None:
                    break
                parts = -(-parts // FAN_IN)
        result = Stream(merged.flow.then("", partial(_as_table, function)), 1 << 10, parts=1)
        return read_back(result, write(builder, result.flow.then("", to_pieces)))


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
        emitted = function.apply(iter([LinedUp([frame])]), task)
        return [result for _, result in emitted if isinstance(result, pl.DataFrame)]

    def merge(results: list[pl.DataFrame]) -> list[pl.DataFrame]:
        if len(results) < 2:
            return results
        schema = unify(result.schema for result in results)
        return call(pl.concat(conform(result, schema) for result in results))

    results: list[pl.DataFrame] = []
    due_bytes = batch_bytes(task)
    for frame in regrouped(frames, batch_bytes(task)):
        results += call(frame)
        if sum(map(size_of, results)) > due_bytes:
            results = merge(results)
            due_bytes = max(due_bytes, 2 * sum(map(size_of, results)))
    yield from merge(results)


def _as_table(function: UserFunction, results: Iterator[Any], task: Task) -> Iterator[Named]:
    yield from ((output, schema.to_frame()) for output, schema in function.schemas.items())
    for result in results:
        yield "", function.fitted("", result if function.batch else _row(function, *result))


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
