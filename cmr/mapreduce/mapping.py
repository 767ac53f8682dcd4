"""The map side: calling the mapper, and gathering its pairs into small frames."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

import polars as pl

from cmr.errors import UsageError
from cmr.execute.records import all_or_nothing, rejecting
from cmr.frames.shapes import Room, Shredder
from cmr.mapreduce.pairs import pair_shape, to_frame
from cmr.shipping.capture import Function
from cmr.task.context import USER_ERRORS, Task
from cmr.task.failures import show

# Larger batches fall out of the processor's cache.
_MOST_PAIRS = 16384
_MOST_BYTES = 512 << 10


def pairs(captured: Function, records: Iterator[Any], task: Task) -> Iterator[pl.DataFrame]:
    mapper, record = all_or_nothing(yielding(captured.load(), "mapper"), task), None

    def calls() -> Iterator[Iterable[Any]]:
        nonlocal record
        for record in records:
            try:
                yield mapper(record)
            except USER_ERRORS as error:
                task.reject(record, error)

    results, shredder = calls(), _pair_shredder()
    made, due = None, True
    while due:
        # After an error, the rest of that record's pairs are left behind.
        left, made = made or chain.from_iterable(results), None
        with rejecting(task, results, lambda: record):
            due, made = shredder.fill(left), left
        yield from shredder.take(to_frame)


def framed(made: Iterator[tuple[Any, Any]]) -> Iterator[pl.DataFrame]:
    """Pairs that are not a mapper's, in batches of the same size."""
    shredder, due = _pair_shredder(), True
    while due:
        due = shredder.fill(made)
        yield from shredder.take(to_frame)


def _pair_shredder() -> Shredder:
    return Shredder(pair_shape, Room(_MOST_PAIRS, _MOST_BYTES))


def yielding(function: Callable[..., Any], role: str) -> Callable[..., Iterable[Any]]:
    """Refuses a result that was meant as one record, and would be taken apart as several."""
    if inspect.isgeneratorfunction(function):
        return function
    accepted: type = list

    def checked(*arguments: Any) -> Iterable[Any]:
        nonlocal accepted
        result: Iterable[Any] = function(*arguments)
        if type(result) is not accepted:
            if isinstance(result, tuple | str | bytes | dict) or not isinstance(result, Iterable):
                raise UsageError(
                    f"The {role} returned {show(result)}. Use yield, or return a list."
                )
            accepted = type(result)
        return result

    return checked
