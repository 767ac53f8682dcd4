"""Which partition a row belongs in: Iceberg's transforms, of which Delta has only the identity."""

from typing import NamedTuple

import polars as pl

from cmr.errors import DataError
from cmr.lake.fields import raw
from cmr.shuffle.hashing import buckets
from cmr.shuffle.index import Index
from cmr.task.sizing import MAX_PARTITIONS

TRANSFORMS = ("identity", "bucket", "truncate", "year", "month", "day", "hour")
_TICKS_PER_HOUR = {"us": 3600 * 10**6, "ns": 3600 * 10**9}
_MOST_YEARS = 200_000


class PartitionField(NamedTuple):
    name: str
    source: tuple[str, ...]
    """A column, and then the way down through its structs."""
    transform: str = "identity"
    width: int = 0
    """How many buckets, or what to truncate to."""

    def as_index(self, dtype: pl.DataType) -> Index | None:
        """The index whose chunks are these buckets, for a source of that type.

        Null has no bucket, and is in chunk 0. We hash a decimal by its value, and Iceberg by its
        digits.
        """
        alike = dtype.is_integer() or dtype.is_temporal() or dtype in (pl.String, pl.Binary)
        plain = self.transform == "bucket" and len(self.source) == 1
        if plain and alike and self.width <= MAX_PARTITIONS:
            return Index(columns=self.source, chunks=self.width)
        return None

    def values(self, frame: pl.DataFrame) -> pl.Series:
        """The raw partition value of each row."""
        if self.transform == "void":
            return pl.Series(dtype=pl.Int32).clear(frame.height)
        column = frame.get_column(self.source[0]).alias("values")
        for name in self.source[1:]:
            column = column.struct.unnest().get_column(name).alias("values")
        if self.transform != "bucket" and column.dtype in (pl.Date, pl.Datetime):
            _require_on_the_calendar(column, ".".join(self.source))
        match self.transform:
            case "identity":
                return raw(column)
            case "bucket":
                return _bucket(column, self.width)
            case "truncate":
                return _truncated(raw(column), self.width)
        return _since_1970(column, self.transform)


def twos_complement(number: int) -> bytes:
    """In the fewest bytes, which is how Iceberg stores a decimal's digits."""
    length = (~number if number < 0 else number).bit_length() // 8 + 1
    return number.to_bytes(length, "big", signed=True)


def _bucket(column: pl.Series, count: int) -> pl.Series:
    if column.dtype.is_decimal():
        digits = (None if n is None else twos_complement(n) for n in raw(column))
        column = pl.Series(digits, dtype=pl.Binary)
    return pl.select(pl.when(column.is_not_null()).then(buckets([column], count))).to_series()


def _truncated(values: pl.Series, width: int) -> pl.Series:
    if values.dtype == pl.String:
        return values.str.slice(0, width)
    if values.dtype == pl.Binary:
        return values.bin.slice(0, width)
    return values - values % pl.Series([width], dtype=values.dtype)


def _require_on_the_calendar(column: pl.Series, name: str) -> None:
    """Further out, hours overflow Iceberg's 32 bits, and Polars finds no year or month."""
    if (_since_1970(column, "day").cast(pl.Int64).abs() > _MOST_YEARS * 366).any():
        raise DataError(
            f"Column {name!r} holds a time over {_MOST_YEARS:,} years from 1970, such as an "
            "infinity, which has no partition. Replace it with null, or with a nearer time."
        )


def _since_1970(column: pl.Series, unit: str) -> pl.Series:
    days = raw(column)
    if isinstance(column.dtype, pl.Datetime):
        hours = raw(column) // _TICKS_PER_HOUR[column.dtype.time_unit]
        if unit == "hour":
            return hours
        days = hours // 24
    if unit == "day":
        return days
    dates = days.cast(pl.Date)
    years = dates.dt.year() - 1970
    return years if unit == "year" else years * 12 + dates.dt.month() - 1
