"""One round of MapReduce: map, combine, shuffle, reduce."""

import pickle
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from tempfile import SpooledTemporaryFile
from typing import Any

import polars as pl

from cmr.dataflow.builder import Builder, Stream
from cmr.dataflow.flows import Flow
from cmr.frames.batches import batch_bytes, python_slices, working_bytes
from cmr.frames.sorting import Order, sorted_frames
from cmr.mapreduce import columns
from cmr.mapreduce.columns import KEY, from_columns
from cmr.mapreduce.combining import combined, combined_pairs, shrunk
from cmr.mapreduce.grouping import key_groups
from cmr.mapreduce.mapping import pairs, yielding
from cmr.mapreduce.steps import Function, all_or_nothing
from cmr.shipping.capture import freeze
from cmr.shuffle.rounds import ask_partitioner, shuffle
from cmr.shuffle.spills import Partitions, Share
from cmr.task.context import USER_ERRORS, Part, Task

_COMBINED_SHARE = 8  # A guess at how much a combiner shrinks its input, for choosing partitions.


def compile_round(
    builder: Builder,
    stream: Stream,
    mapper: Function,
    reducer: Function | None,
    combiner: Function | None,
    partitioner: Function | None,
    partitions: int | None,
) -> Stream:
    stream = stream.then(f"mapper {mapper.name}", partial(pairs, mapper))
    if combiner:
        stream = stream.then(f"combiner {combiner.name}", partial(combined, combiner))
    size_bytes = stream.size_bytes
    spread = max(size_bytes // _COMBINED_SHARE, min(size_bytes, 64 << 20))
    count = partitions or builder.partitions(spread if combiner else size_bytes)
    why = f"by {partitioner.name}" if partitioner else "by key"
    shuffled = shuffle(builder, stream, partial(_route, partitioner, count), count, why)
    return Stream(Reduced(shuffled, reducer, combiner), size_bytes, parts=count)


def _route(
    partitioner: Function | None, count: int, frame: pl.DataFrame, task: Task
) -> tuple[pl.DataFrame, pl.Series]:
    if partitioner:
        keys = chain.from_iterable(from_columns(KEY, piece) for piece in python_slices(frame))
        return frame, ask_partitioner(partitioner.load(), keys, count, task.fail)
    return frame, columns.key_buckets(frame, count)


@dataclass
class Reduced(Flow[Any]):
    shuffled: Partitions
    reducer: Function | None
    combiner: Function | None

    def plan(self, task: Task) -> list[Part]:
        return self.shuffled.plan(task)

    def read(self, detail: Share, task: Task) -> Iterator[Any]:
        frames = (frame for frame in self.shuffled.read(detail, task) if frame.height)
        if not detail.schemas:
            return iter(frames)
        schema = columns.common_schema(detail.schemas)
        alike = (columns.aligned(frame, schema) for frame in frames)
        ordered = _by_key(
            shrunk(self.combiner.load(), alike, task) if self.combiner else alike, task
        )
        if self.reducer:
            return _reduced(self.reducer, self.combiner, ordered, task)
        assert self.combiner
        return combined_pairs(self.combiner.load(), ordered, task)

    def explain(self) -> list[str]:
        roles = (("combiner", self.combiner), ("reducer", self.reducer))
        return self.shuffled.explain() + [f"{role} {f.name}" for role, f in roles if f]

    def inputs(self) -> Sequence[Flow[Any]]:
        return (self.shuffled,)


def _by_key(frames: Iterator[pl.DataFrame], task: Task) -> Iterator[pl.DataFrame]:
    for first in frames:
        order = Order.by(columns.grouping_columns(first))
        yield from sorted_frames(chain([first], frames), order, working_bytes(task))


def _reduced(
    captured: Function, combiner: Function | None, ordered: Iterator[pl.DataFrame], task: Task
) -> Iterator[Any]:
    reducer = all_or_nothing(yielding(captured.load(), "reducer"), task, partial(_replays, task))
    if combiner:
        totals = combined_pairs(combiner.load(), ordered, task)
        groups: Iterator[tuple[Any, Iterator[Any]]] = ((k, iter((v,))) for k, v in totals)
    else:
        groups = key_groups(ordered)
    for key, values in groups:
        try:
            yield from reducer(key, values)
        except USER_ERRORS as error:
            task.reject(key, error)


def _replays(task: Task, arguments: tuple[Any, ...]) -> Iterator[tuple[Any, ...]]:
    """The key with all of its values, again and again. They go to disk if they are many."""
    key, values = arguments
    with SpooledTemporaryFile(batch_bytes(task)) as kept:
        try:
            count = sum(1 for value in values if kept.write(freeze(value)))
        except USER_ERRORS as error:  # The keys after this one might be lost with it.
            task.fail(key, error)
        while True:
            kept.seek(0)
            yield key, (pickle.load(kept) for _ in range(count))
