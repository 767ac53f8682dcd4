"""Finding rows by position, where their keys are distinct whole numbers that lie close together.

Polars builds a hash table anew for each batch that it joins. A directory is built once.
"""

from dataclasses import dataclass
from typing import Any, Self

import polars as pl

_KEY_TYPES = (pl.Int32, pl.Int64, pl.UInt32, pl.UInt64)
_ENTRY_BYTES = 4


@dataclass(frozen=True)
class Directory:
    least: int
    places: pl.Series
    """The row of the key `least + n`, or null."""

    @classmethod
    def of(cls, keys: pl.Series, sparsity: int, limit_bytes: int) -> Self | None:
        """`None` if the keys do not suit, or would need over `sparsity` entries for each."""
        if keys.dtype not in _KEY_TYPES or keys.has_nulls() or keys.is_empty():
            return None
        least: Any = keys.min()
        most: Any = keys.max()
        entries = most - least + 1
        if entries > min(sparsity * len(keys), limit_bytes // _ENTRY_BYTES, 2**31):
            return None
        places = pl.Series(dtype=pl.UInt32).clear(entries)
        places.scatter(keys - least, pl.int_range(len(keys), dtype=pl.UInt32, eager=True))
        return cls(least, places) if places.count() == len(keys) else None

    def find(self, keys: pl.Series) -> pl.Series:
        """The row of each key, or null."""
        key, least = pl.first(), pl.lit(self.least, keys.dtype)
        most = pl.lit(self.least + len(self.places) - 1, keys.dtype)
        entry = pl.when(key.is_between(least, most)).then(key - least).cast(pl.UInt32)
        return self.places.gather(keys.to_frame().select(entry).to_series())
