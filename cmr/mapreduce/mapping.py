"""The map side: calling the mapper, and gathering its pairs into small frames."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import polars as pl

from cmr.errors import UsageError
from cmr.execute.records import all_or_nothing
from cmr.mapreduce.columns import KEY, VALUE, snapshot, to_columns
from cmr.mapreduce.keys import canonical
from cmr.shipping.capture import Function
from cmr.task.context import USER_ERRORS, Task
from cmr.task.failures import show
from cmr.task.results import IMMUTABLE

# Larger batches fall out of the processor's cache.
_MOST_PAIRS = 16384
_MOST_BYTES = 512 << 10
# Measuring every key would slow the loop, so one in this many stands for the rest. A prime is
# unlikely to keep step with a pattern in the keys.
_MOST_TURNS = 61
# A tuple may hold something mutable, text may be long, and a string may be half of a two-letter
# "pair".
_NEED_NO_LOOK = IMMUTABLE - {str, bytes}
_SHORT_TEXT = 128  # A full batch of these is small, so they need not be measured.
_VARYING = object()


def pairs(captured: Function, records: Iterator[Any], task: Task) -> Iterator[pl.DataFrame]:
    """The hottest loop of most jobs, so it is written out flat.

    The more a pair is like the one before, the less it is checked. `_Batch.add` takes any.
    """
    mapper = all_or_nothing(yielding(captured.load(), "mapper"), task)
    batch = _PairBuffer(task)
    keys, values, value_types = batch.keys, batch.values, batch.value_types
    key_type, value_type, text_type, constant, turns = batch.expected()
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
                        if type(value) is text_type and len(value) < _SHORT_TEXT:
                            values.append(value)
                            keys.append(key)
                            continue
                        value, size = snapshot(value)
                        values.append(value)
                        keys.append(key)
                        value_types.add(type(value))
                        batch.size_bytes += size
                        if batch.size_bytes >= _MOST_BYTES:
                            turns = 0
                        continue
                batch.add(pair, key, value)
                if not batch.turns():
                    yield batch.take()
                key_type, value_type, text_type, constant, turns = batch.expected()
        except USER_ERRORS as error:
            task.reject(record, _explained(error))
    if keys:
        yield batch.take()


def framed(made: Iterable[tuple[Any, Any]], task: Task) -> Iterator[pl.DataFrame]:
    """Pairs that are not a mapper's, in batches of the same size."""
    batch, turns = _PairBuffer(task), 0
    for pair in made:
        batch.add(pair, *pair)
        due = (turns := turns - 1) <= 0 or batch.size_bytes >= _MOST_BYTES
        if due and not (turns := batch.turns()):
            yield batch.take()
    if batch.keys:
        yield batch.take()


class _PairBuffer:
    """While every value is the same object, as the 1 of a count is, only one is kept."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self.keys: list[Any] = []
        self.values: list[Any] = []
        self._key_types: set[type] = set()
        self.value_types: set[type] = set()
        self._constant: object = _VARYING
        self._room = 16
        self.size_bytes = self._measured = 0

    def add(self, pair: object, key: object, value: object) -> None:
        if not isinstance(pair, tuple | list):
            raise UsageError(f"The mapper yielded {show(pair)}. It must yield (key, value) pairs.")
        if type(key) not in self._key_types:
            canonical(key)  # Refuses it now, while its record is in hand.
            self._key_types.add(type(key))
        value, size = snapshot(value)
        self.size_bytes += size
        if not self.keys:
            self._constant = value if type(value) in _NEED_NO_LOOK else _VARYING
        elif self._constant is not _VARYING and value is not self._constant:
            self.values += [self._constant] * len(self.keys)
            self._constant = _VARYING
        self.keys.append(key)
        if self._constant is _VARYING:
            self.values.append(value)
        self.value_types.add(type(value))

    def expected(self) -> tuple[Any, Any, Any, object, int]:
        """The key's type, and the value or its type, of a pair that the loop may add by itself."""
        key_type = type(self.keys[-1]) if self.keys else None
        value_type = type(self.values[-1]) if self.values else None
        plain = value_type if value_type in _NEED_NO_LOOK else None
        text = value_type if value_type in (str, bytes) else None
        return key_type, plain, text, self._constant, self.turns()

    def turns(self) -> int:
        """How many pairs may be added before the next look at the room."""
        count = len(self.keys)
        if count > self._measured:
            self.size_bytes += snapshot(self.keys[-1])[1] * (count - self._measured)
            self._measured = count
        room = self._room - count if self.size_bytes < _MOST_BYTES else 0
        return _MOST_TURNS if room > _MOST_TURNS else max(room, 0)

    def take(self) -> pl.DataFrame:
        values = to_columns(VALUE, self.values or [self._constant], self.value_types)
        if not self.values:
            values = [values[0].new_from_index(0, len(self.keys))]
        frame = pl.DataFrame([*self._key_columns(), *values])
        fitting = frame.height * _MOST_BYTES // max(int(frame.estimated_size()), 1)
        self._room = max(1, min(8 * self._room, fitting, _MOST_PAIRS))
        for held in (self.keys, self.values, self._key_types, self.value_types):
            held.clear()
        self.size_bytes = self._measured = 0
        return frame

    def _key_columns(self) -> list[pl.Series]:
        try:
            return to_columns(KEY, self.keys, self._key_types)
        except UsageError:
            # `add` checks only the first key of a type. This one's record is long gone.
            for key in self.keys:
                try:
                    canonical(key)
                except UsageError as error:
                    self._task.fail(key, error)
            raise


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
