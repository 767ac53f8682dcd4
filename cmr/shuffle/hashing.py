"""Keys hash by value, the same on every machine and in every release.

The hash is Apache Iceberg's bucket transform: 32-bit Murmur3 over a value's bytes. Stored tables
depend on it, so any change needs a new `HASH_VERSION`.
"""

import datetime as dt
import math
import operator
import struct
from collections.abc import Sequence
from decimal import Decimal
from functools import reduce
from numbers import Integral, Real
from typing import Any

import polars as pl

from cmr.errors import UsageError
from cmr.frames.nesting import item_type, retyped
from cmr.frames.schemas import is_text

HASH_VERSION = 1
_EPOCH = dt.datetime(1970, 1, 1)
_MICROSECOND = dt.timedelta(microseconds=1)
_SMALL_INTEGERS = (
    pl.Boolean,
    pl.Int8,
    pl.Int16,
    pl.Int32,
    pl.Int64,
    pl.UInt8,
    pl.UInt16,
    pl.UInt32,
)
_TICKS_PER_MILLISECOND = {"ms": 1, "us": 1000, "ns": 1_000_000}
_NAN = b"nan"


def buckets(columns: Sequence[pl.Series], count: int) -> pl.Series:
    """The partition of each row. The key of several columns is their bytes, one after another."""
    from polars_hash import NonCryptographicHashingNameSpace  # Slow to load, and only tasks hash.

    frame = pl.DataFrame({str(n): _plain(column) for n, column in enumerate(columns)})
    key = reduce(
        operator.add, (_bytes(pl.col(name), dtype) for name, dtype in frame.schema.items())
    )
    hashed = NonCryptographicHashingNameSpace(key).murmur32()
    return frame.select((hashed & 0x7FFFFFFF) % count).to_series()


def key_bytes(key: Any) -> bytes:
    """What `buckets` hashes, for a plain key. Keys that are equal give the same bytes."""
    if isinstance(key, str):
        return key.encode(errors="surrogatepass")
    if isinstance(key, tuple):
        return b"".join(map(key_bytes, key))
    if key is None or isinstance(key, bytes):
        return bytes(key or b"")
    if isinstance(key, dt.date | dt.time | dt.timedelta):
        return struct.pack("<q", (ticks(key) + 2**63) % 2**64 - 2**63)
    if isinstance(key, Real | Decimal):
        return _number_bytes(key)
    raise UsageError(f"A key cannot be a {type(key).__name__}.")


def ticks(value: dt.date | dt.time | dt.timedelta) -> int:
    """Days for a date, and otherwise microseconds, in UTC if the value has a zone."""
    if isinstance(value, dt.timedelta):
        return value // _MICROSECOND
    if isinstance(value, dt.datetime):
        naive = value.replace(tzinfo=None)
    elif isinstance(value, dt.time):
        naive = dt.datetime.combine(_EPOCH, value, tzinfo=None)
    else:
        return (value - _EPOCH.date()).days
    return (naive - _EPOCH - (value.utcoffset() or dt.timedelta())) // _MICROSECOND


def _number_bytes(number: Any) -> bytes:
    if number != number:
        return _NAN
    if -(2**63) <= number < 2**63 and (isinstance(number, Integral) or number == int(number)):
        return struct.pack("<q", int(number))
    try:
        return struct.pack("<d", float(number))
    except OverflowError:
        return struct.pack("<d", math.inf if number > 0 else -math.inf)


def _plain(column: pl.Series) -> pl.Series:
    """The column as Int64, Float64 or Binary, with each value's bytes unchanged."""
    name, dtype, column = column.name, column.dtype, column.alias("key")
    if dtype in _SMALL_INTEGERS or dtype == pl.Date:
        return column.cast(pl.Int64)
    if dtype.is_float():
        return column.cast(pl.Float64)
    if is_text(dtype):
        return column.cast(pl.String).cast(pl.Binary)
    if dtype in (pl.Binary, pl.Null):
        return column.cast(pl.Binary)
    if dtype.is_temporal():
        per_millisecond = _TICKS_PER_MILLISECOND[getattr(dtype, "time_unit", "ns")]
        raw = column.to_physical()
        return raw * 1000 if per_millisecond == 1 else raw // (per_millisecond // 1000)
    if (
        dtype.is_integer()
        and (narrow := column.cast(pl.Int64, strict=False)).null_count() == column.null_count()
    ):
        return narrow
    if dtype.is_numeric() or dtype.is_nested():
        cells = column.cast(retyped(dtype, _fit_for_python)).to_list()
        return pl.Series(map(_cell_bytes, cells), dtype=pl.Binary)
    raise UsageError(f"Column {name!r} is {dtype}, which cannot be a key. Use plain columns.")


def _fit_for_python(path: object, dtype: pl.DataType) -> pl.DataType:
    """A dict cannot have lists or dicts as its keys."""
    nested_keys = isinstance(dtype, pl.Map) and dtype.key.is_nested()
    return pl.List(item_type(dtype)) if nested_keys else dtype


def _cell_bytes(cell: Any) -> bytes:
    if isinstance(cell, dict):  # Structs match by their fields' names, whatever their order.
        cell = [cell[field] for field in sorted(cell)]
    return b"".join(map(_cell_bytes, cell)) if isinstance(cell, list) else key_bytes(cell)


def _bytes(column: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    from polars_hash import BytesNameSpace

    if dtype == pl.Int64:
        column = BytesNameSpace(column).to_le()
    elif dtype == pl.Float64:
        whole = (column == column.floor()) & (column >= -(2.0**63)) & (column < 2.0**63)
        column = (
            pl.when(column.is_nan())
            .then(pl.lit(_NAN))
            .when(whole)
            .then(BytesNameSpace(column.cast(pl.Int64, strict=False)).to_le())
            .otherwise(BytesNameSpace(column).to_le())
        )
    return column.fill_null(b"")
