"""Finding the row that has each key, among rows whose keys are distinct.

Polars builds a hash table anew for each batch that it joins. A directory is built once.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import and_
from typing import Any, Self

import polars as pl

_WHOLE_NUMBERS = (pl.Int32, pl.Int64, pl.UInt32, pl.UInt64)
_ENTRY_BYTES = 4
_LEAST_SLOTS_PER_KEY = 3


@dataclass(frozen=True)
class DenseDirectory:
    """For whole numbers that lie close together."""

    least: int
    places: pl.Series
    """The row of the key `least + n`, or null."""

    @classmethod
    def of(cls, frame: pl.DataFrame, sparsity: int, limit_bytes: int) -> Self | None:
        """`None` if the keys do not suit, or would need over `sparsity` entries for each."""
        keys, *others = frame
        if others or keys.dtype not in _WHOLE_NUMBERS or keys.has_nulls() or keys.is_empty():
            return None
        least: Any = keys.min()
        most: Any = keys.max()
        entries = most - least + 1
        if (
            not len(keys)
            <= entries
            <= min(sparsity * len(keys), limit_bytes // _ENTRY_BYTES, 2**31)
        ):
            return None
        places = _nulls(entries).scatter(keys - least, _row_numbers(frame))
        return cls(least, places) if places.count() == len(keys) else None

    def find(self, frame: pl.DataFrame) -> pl.Series:
        """The row of each key, or null."""
        return self.places.gather(offsets(frame.to_series(), self.least, len(self.places)))


def offsets(keys: pl.Series, least: int, count: int) -> pl.Series:
    """Each key's place among that many whole numbers, or null."""
    key, first, last = pl.first(), *(pl.lit(n, keys.dtype) for n in (least, least + count - 1))
    ends: Any = keys.min(), keys.max()
    offset = (key - first).cast(pl.UInt32, wrap_numerical=True)
    if None in ends or not least <= ends[0] <= ends[1] < least + count:
        offset = pl.when(key.is_between(first, last)).then(offset)
    return keys.to_frame().select(offset).to_series()


@dataclass(frozen=True)
class HashDirectory:
    """A key that loses its slot in one table goes into the next, so every step is on columns."""

    keys: pl.DataFrame
    tables: Sequence[pl.Series]

    @classmethod
    def of(cls, keys: pl.DataFrame, limit_bytes: int) -> Self | None:
        """`None` if a key repeats or is null, or is of a type that `==` takes otherwise."""
        suits = all(_compares_plainly(key.dtype) and not key.has_nulls() for key in keys)
        if not (suits and 0 < 2 * _LEAST_SLOTS_PER_KEY * _ENTRY_BYTES * keys.height <= limit_bytes):
            return None
        tables, left, rows = list[pl.Series](), keys, _row_numbers(keys)
        while left.height:
            table = _nulls(1 << (_LEAST_SLOTS_PER_KEY * left.height).bit_length())
            slots = _slots(left, len(tables), len(table))
            winners = table.scatter(slots, rows).gather(slots)
            tables.append(table)
            lost = (winners != rows).arg_true()
            left, rows = left[lost], rows.gather(lost)
            if _equal(left, keys, winners.gather(lost)).any():
                return None
        return cls(keys, tables)

    def find(self, keys: pl.DataFrame, level: int = 0) -> pl.Series:
        """The row of each key, or null."""
        if level == len(self.tables):
            return _nulls(keys.height)
        table = self.tables[level]
        places = table.gather(_slots(keys, level, len(table)))
        taken = (~_equal(keys, self.keys, places) & places.is_not_null()).arg_true()
        return places.scatter(taken, self.find(keys[taken], level + 1)) if len(taken) else places


Directory = DenseDirectory | HashDirectory


def _compares_plainly(dtype: pl.DataType) -> bool:
    others = (pl.String, pl.Binary, pl.Boolean)
    return dtype.is_integer() or dtype.is_decimal() or dtype.is_temporal() or dtype in others


def _slots(keys: pl.DataFrame, level: int, count: int) -> pl.Series:
    hashes = keys.hash_rows(level).to_frame()
    return hashes.select(pl.first().cast(pl.UInt32, wrap_numerical=True) & count - 1).to_series()


def _equal(keys: pl.DataFrame, others: pl.DataFrame, places: pl.Series) -> pl.Series:
    pairs = zip(keys, others, strict=True)
    return reduce(and_, (key.eq_missing(other.gather(places)) for key, other in pairs))


def _nulls(count: int) -> pl.Series:
    return pl.Series(dtype=pl.UInt32).clear(count)


def _row_numbers(frame: pl.DataFrame) -> pl.Series:
    return pl.int_range(frame.height, dtype=pl.UInt32, eager=True)
