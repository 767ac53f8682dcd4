"""The map side: calling the mapper, and gathering its pairs into small frames."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import polars as pl

from cmr.errors import UsageError
from cmr.mapreduce.columns import IMMUTABLE, KEY, VALUE, Frozen, to_columns
from cmr.mapreduce.steps import Function, all_or_nothing
from cmr.shipping.capture import freeze
from cmr.shuffle.hashing import key_bytes
from cmr.task.context import USER_ERRORS, Task
from cmr.task.failures import show

# Larger batches fall out of the processor's cache.
_MOST_PAIRS = 16384
_MOST_BYTES = 2 << 20


def pairs(captured: Function, records: Iterator[Any], task: Task) -> Iterator[pl.DataFrame]:
    """The hottest loop of most jobs, so it is written out flat.

    Types are noted only when they change. That one comparison also finds the values that the
    mapper could still change, which must be frozen before it goes on.
    """
    mapper = all_or_nothing(yielding(captured.load(), "mapper"), task)
    batch = _Batch()
    keys, values, room = batch.keys, batch.values, batch.room
    key_type = value_type = None
    is_flat = IMMUTABLE.issuperset
    for record in records:
        try:
            for pair in mapper(record):
                key, value = pair if type(pair) is tuple else _as_pair(pair)
                if type(key) is not key_type:
                    key_type = batch.note_key(key)
                if type(value) is not value_type:
                    if type(value) in IMMUTABLE:
                        value_type = type(value)
                    elif type(value) is not tuple or not is_flat(map(type, value)):
                        value = Frozen(freeze(value))
                    batch.value_types.add(type(value))
                keys.append(key)
                values.append(value)
                if len(keys) >= room:
                    yield batch.take()
                    key_type, value_type, room = None, None, batch.room
        except USER_ERRORS as error:
            task.reject(record, _explained(error))
    if keys:
        yield batch.take()


class _Batch:
    def __init__(self) -> None:
        self.keys: list[Any] = []
        self.values: list[Any] = []
        self.key_types: set[type] = set()
        self.value_types: set[type] = set()
        self.room = 16

    def note_key(self, key: object) -> type:
        if type(key) not in self.key_types:
            key_bytes(key)  # Refuses it now, while its record is in hand.
            self.key_types.add(type(key))
        return type(key)

    def take(self) -> pl.DataFrame:
        keys = to_columns(KEY, self.keys, self.key_types)
        frame = pl.DataFrame([*keys, *to_columns(VALUE, self.values, self.value_types)])
        fitting = frame.height * _MOST_BYTES // max(int(frame.estimated_size()), 1)
        self.room = max(1, min(8 * self.room, fitting, _MOST_PAIRS))
        for held in (self.keys, self.values, self.key_types, self.value_types):
            held.clear()
        return frame


def yielding(function: Callable[..., Any], role: str) -> Callable[..., Iterable[Any]]:
    """Refuses a result that was meant as one record, and would be taken apart as several."""
    if inspect.isgeneratorfunction(function):
        return function

    def checked(*arguments: Any) -> Iterable[Any]:
        result = function(*arguments)
        if isinstance(result, tuple | str | bytes | dict) or not isinstance(result, Iterable):
            raise UsageError(f"The {role} returned {show(result)}. Use yield, or return a list.")
        return result

    return checked


def _as_pair(pair: Any) -> Any:
    if not isinstance(pair, tuple | list):
        raise UsageError(f"The mapper yielded {show(pair)}. It must yield (key, value) pairs.")
    return pair


def _explained(error: BaseException) -> BaseException:
    raised_here = error.__traceback__ and not error.__traceback__.tb_next
    if raised_here and isinstance(error, ValueError) and "to unpack" in str(error):
        return UsageError(f"The mapper must yield (key, value) pairs: {error}.")
    return error
