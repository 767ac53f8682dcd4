"""The reduce side: each key's values in order, through the combiner and the reducer."""

import pickle
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from tempfile import SpooledTemporaryFile
from typing import Any

import polars as pl

from cmr.execute.records import all_or_nothing
from cmr.frames.batches import Frames, batch_bytes, python_slices, working_bytes
from cmr.frames.sorting import Order, sorted_frames
from cmr.mapreduce import columns
from cmr.mapreduce.columns import KEY, VALUE, from_columns
from cmr.mapreduce.combining import combined_pairs, shrunk
from cmr.mapreduce.grouping import ValueCount, key_groups
from cmr.mapreduce.keys import canonical
from cmr.mapreduce.mapping import yielding
from cmr.mapreduce.ordering import sort_key
from cmr.shipping.capture import Function, freeze
from cmr.shuffle.index import ask_partitioner
from cmr.task.context import USER_ERRORS, Task

_RANK = "rank"
_Groups = Iterator[tuple[Any, Iterator[Any]]]


def route(partitioner: Function | None, frame: pl.DataFrame, count: int, task: Task) -> pl.Series:
    if partitioner:
        keys = chain.from_iterable(from_columns(KEY, piece) for piece in python_slices(frame))
        return ask_partitioner(partitioner.load(), keys, count, task.fail)
    return columns.key_buckets(frame, count)


def reduced(
    reducer: Function | None,
    combiner: Function | None,
    sort_by: Function | None,
    frames: Frames,
    task: Task,
) -> Iterator[Any]:
    schemas = []  # Empty frames come first, to show each way in which pairs were encoded.
    for first in frames:
        if first.height:
            break
        schemas.append(first.schema)
    else:
        return iter(())
    schema = columns.common_schema(schemas)
    alike = (columns.aligned(frame, schema) for frame in chain([first], frames) if frame.height)
    pairs = _with_ranks(sort_by.load(), alike, task) if sort_by else alike
    count = ValueCount()
    if not combiner:
        assert reducer
        return _reduced(reducer, _counted_groups(pairs, count, task), count, task)
    ordered = _by_key(shrunk(combiner.load(), pairs, task), task)
    totals = combined_pairs(combiner.load(), ordered, task)
    if not reducer:
        return totals
    return _reduced(reducer, ((key, iter((total,))) for key, total in totals), count, task)


def _counted_groups(pairs: Frames, count: ValueCount, task: Task) -> _Groups:
    if not task.request.share:  # A child task has only some of what the reducer gives.
        task.progress = count.progress
    yield from key_groups(_by_key(count.expecting(pairs), task), count)


def _with_ranks(sort_by: Callable[[Any], Any], frames: Frames, task: Task) -> Frames:
    """Bytes that sort as the function's results would as keys."""

    def rank(value: Any) -> bytes:
        try:
            return sort_key(canonical(sort_by(value)))
        except USER_ERRORS as error:
            task.fail(value, error)

    for frame in frames:
        values = chain.from_iterable(from_columns(VALUE, piece) for piece in python_slices(frame))
        yield frame.with_columns(pl.Series(_RANK, list(map(rank, values)), pl.Binary))


def _by_key(frames: Iterator[pl.DataFrame], task: Task) -> Iterator[pl.DataFrame]:
    for first in frames:
        order = Order.by(columns.grouping_columns(first) + [_RANK] * (_RANK in first.columns))
        yield from sorted_frames(chain([first], frames), order, working_bytes(task))


def _reduced(captured: Function, groups: _Groups, count: ValueCount, task: Task) -> Iterator[Any]:
    replays = partial(_replays, count, task)
    reducer = all_or_nothing(yielding(captured.load(), "reducer"), task, replays)
    for key, values in groups:
        try:
            yield from reducer(key, values)
        except USER_ERRORS as error:
            task.reject(key, error)


def _replays(
    count: ValueCount, task: Task, arguments: tuple[Any, ...]
) -> Iterator[tuple[Any, ...]]:
    """The key with all of its values, again and again. They go to disk if they are many."""
    key, values = arguments
    with SpooledTemporaryFile(batch_bytes(task)) as kept:
        try:
            length = sum(1 for value in values if kept.write(freeze(value)))
        except USER_ERRORS as error:  # The keys after this one might be lost with it.
            task.fail(key, error)
        while True:
            kept.seek(0)
            yield key, (pickle.load(kept) for _ in count.again(length))
