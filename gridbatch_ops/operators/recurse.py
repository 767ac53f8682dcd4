"""Recurse: each task merges its chunk, and the results merge as a tree, in table order."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import polars as pl

from cmr.dataflow.builder import Builder, Demand, Node, Stream
from cmr.dataflow.chunks import write
from cmr.dataflow.flows import Gathered
from cmr.errors import UsageError
from cmr.frames.batches import batch_bytes, regrouped, size_of
from cmr.frames.chunks import Named, read_back, to_pieces
from cmr.frames.rows import frame_of
from cmr.frames.schemas import conform, unify
from cmr.mapreduce.nodes import store_records
from cmr.task.context import USER_ERRORS, Task
from cmr.task.failures import show
from gridbatch_ops.operators.base import Frames
from gridbatch_ops.operators.calling import Calling
from gridbatch_ops.operators.functions import LinedUp, UserFunction
from gridbatch_ops.operators.records import Record, all_records

FAN_IN = 16


@dataclass(eq=False)
class Recurse(Calling):
    inputs: tuple[Node] = field()
    function: UserFunction = field()

    def compile(self, builder: Builder, inputs: list[Stream], demand: Demand) -> Stream:
        function, (stream,) = self.function, inputs
        name = f"recurse {function.captured.name}"
        # Between levels, records stay Python objects: a frame would change their types.
        store = self.store if function.batch else store_records
        merge = partial(_shrink if function.batch else _fold, replace(function, schemas={}))
        merged = (stream if function.batch else stream.then("", all_records)).then(name, merge)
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


def _fold(function: UserFunction, records: Iterator[Record], task: Task) -> Iterator[Record]:
    merge = function.captured.load()
    for merged in records:
        for record in records:
            try:
                merged = merge(merged, record)
                if not isinstance(merged, dict):
                    raise UsageError(f"recurse's function must return a dict, not {show(merged)}.")
            except USER_ERRORS as error:
                task.fail(record, error)
        yield merged


def _shrink(function: UserFunction, frames: Frames, task: Task) -> Frames:
    """Rows and results are never mixed in one call, since their columns may differ."""

    def call(frame: pl.DataFrame) -> list[pl.DataFrame]:
        return [result for _, result in function.apply(iter([LinedUp([frame])]), task)]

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
        yield "", function.fitted("", result if function.batch else frame_of([result]))
