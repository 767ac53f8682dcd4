"""The map side: calling the mapper, and gathering its pairs into small frames."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import polars as pl

from cmr.errors import UsageError
from cmr.mapreduce.columns import IMMUTABLE, KEY, VALUE, snapshot, to_columns
from cmr.mapreduce.steps import Function, all_or_nothing
from cmr.shuffle.hashing import key_bytes
from cmr.task.context import USER_ERRORS, Task
from cmr.task.failures import show

# Larger batches fall out of the processor's cache.
_MOST_PAIRS = 16384
_MOST_BYTES = 512 << 10
_MOST_TURNS = 256  # Python counts down from here without making a number for each step.
# A tuple may hold something mutable, and a string may be half of a two-letter "pair".
_NEED_NO_LOOK = IMMUTABLE - {str}
_VARYING = object()


def pairs(captured: Function, records: Iterator[Any], task: Task) -> Iterator[pl.DataFrame]:
    """The hottest loop of most jobs, so it is written out flat.

    The more a pair is like the one before, the less it is checked. `_Batch.add` takes any.
    """
    mapper = all_or_nothing(yielding(captured.load(), "mapper"), task)
    batch = _Batch()
    keys, values, value_types = batch.keys, batch.values, batch.value_types
    key_type, value_type, constant, turns = batch.expected()
    for record in records:
        try:
            for pair in mapper(record):
                key, value = pair
                if type(key) is key_type and ((turns := turns - 1) > 0 or (turns := batch.turns())):
                    if value is constant:
                        keys.append(key)
                        continue
                    if type(value) is value_type:
                        values.append(value)
                        keys.append(key)
                        continue
                    if values and type(pair) is tuple:
                        values.append(value := snapshot(value))
                        keys.append(key)
                        value_types.add(type(value))
                        continue
                batch.add(pair, key, value)
                if not batch.turns():
                    yield batch.take()
                key_type, value_type, constant, turns = batch.expected()
        except USER_ERRORS as error:
            task.reject(record, _explained(error))
    if keys:
        yield batch.take()


class _Batch:
    """While every value is the same object, as the 1 of a count is, only one is kept."""

    def __init__(self) -> None:
        self.keys: list[Any] = []
        self.values: list[Any] = []
        self._key_types: set[type] = set()
        self.value_types: set[type] = set()
        self._constant: object = _VARYING
        self._room = 16

    def add(self, pair: object, key: object, value: object) -> None:
        if not isinstance(pair, tuple | list):
            raise UsageError(f"The mapper yielded {show(pair)}. It must yield (key, value) pairs.")
        if type(key) not in self._key_types:
            key_bytes(key)  # Refuses it now, while its record is in hand.
            self._key_types.add(type(key))
        value = snapshot(value)
        if not self.keys:
            self._constant = value if type(value) in _NEED_NO_LOOK else _VARYING
        elif self._constant is not _VARYING and value is not self._constant:
            self.values += [self._constant] * len(self.keys)
            self._constant = _VARYING
        self.keys.append(key)
        if self._constant is _VARYING:
            self.values.append(value)
        self.value_types.add(type(value))

    def expected(self) -> tuple[type | None, type | None, object, int]:
        """The key's type, and the value or its type, of a pair that the loop may add by itself."""
        key_type = type(self.keys[-1]) if self.keys else None
        value_type = type(self.values[-1]) if self.values else None
        plain = value_type if value_type in _NEED_NO_LOOK else None
        return key_type, plain, self._constant, self.turns()

    def turns(self) -> int:
        """How many pairs may be added before the next look at the room."""
        return max(0, min(self._room - len(self.keys), _MOST_TURNS))

    def take(self) -> pl.DataFrame:
        values = to_columns(VALUE, self.values or [self._constant], self.value_types)
        if not self.values:
            values = [values[0].new_from_index(0, len(self.keys))]
        frame = pl.DataFrame([*to_columns(KEY, self.keys, self._key_types), *values])
        fitting = frame.height * _MOST_BYTES // max(int(frame.estimated_size()), 1)
        self._room = max(1, min(8 * self._room, fitting, _MOST_PAIRS))
        for held in (self.keys, self.values, self._key_types, self.value_types):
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


def _explained(error: BaseException) -> BaseException:
    raised_here = error.__traceback__ and not error.__traceback__.tb_next
    if raised_here and isinstance(error, ValueError | TypeError) and " unpack" in str(error):
        return UsageError(f"The mapper must yield (key, value) pairs: {error}.")
    return error
