"""INT96 timestamps, from Spark, Hive and Impala: nanoseconds of the day, then a Julian day.

No one Datetime holds them all. Polars would give 2262 for any year that nanoseconds cannot reach,
so it is told that they are plain bytes, and they are converted here.
"""

from typing import Any

import polars as pl

from cmr.errors import DataError
from cmr.frames.nesting import lists_of

_JULIAN_DAY_OF_1970 = 2_440_588
_DAY_NANOSECONDS = 86_400 * 10**9


class NanosecondsError(DataError):
    """Microseconds would round a value."""


def in_microseconds(usual: Any, raw: Any) -> Any:
    """A type as Polars usually reads it, but with microseconds wherever the raw type differs."""
    match usual:
        case _ if usual == raw:
            return usual
        case pl.Struct():
            pairs = zip(usual.fields, raw.fields, strict=True)
            return pl.Struct({a.name: in_microseconds(a.dtype, b.dtype) for a, b in pairs})
        case pl.List():
            return pl.List(in_microseconds(usual.inner, raw.inner))
        case pl.Map():
            key = in_microseconds(usual.key, raw.key)
            return pl.Map(key, in_microseconds(usual.value, raw.value))
    return pl.Datetime("us")


def decode(raw: pl.Series, wanted: Any, name: str) -> pl.Series:
    """With timestamps wherever it has bytes and the wanted type has a Datetime."""
    match raw.dtype, wanted:
        case pl.Binary(), pl.Datetime():
            return _timestamps(raw, wanted.time_unit, name)
        case pl.Struct(), pl.Struct():
            types = wanted.to_schema()
            fields = {f.name: decode(f, types[f.name], name) for f in raw.struct.unnest()}
            decoded = pl.when(raw.is_not_null()).then(pl.DataFrame(fields).to_struct())
            return pl.select(decoded).to_series()
        case pl.List(), pl.List():
            lengths = raw.list.len()
            return lists_of(decode(raw.filter(lengths > 0).explode(), wanted.inner, name), lengths)
        case pl.Map(), pl.Map():
            entry = pl.Struct({"key": wanted.key, "value": wanted.value})
            entries: Any = decode(raw.map.entries(), pl.List(entry), name)
            decoded_map: pl.Series = entries.cast(pl.Map(*entries.dtype.inner.to_schema().values()))
            return decoded_map
    return raw


def _timestamps(raw: pl.Series, unit: Any, name: str) -> pl.Series:
    time = raw.bin.head(8).bin.reinterpret(dtype=pl.Int64, endianness="little")
    day = raw.bin.tail(4).bin.reinterpret(dtype=pl.Int32, endianness="little")
    nanoseconds = (pl.lit(day).cast(pl.Int128) - _JULIAN_DAY_OF_1970) * _DAY_NANOSECONDS + time
    step = 1 if unit == "ns" else 1000
    ticks = pl.select((nanoseconds // step).cast(pl.Int64, strict=False)).to_series()
    if ticks.null_count() > raw.null_count():
        raise DataError(
            f"Column {name!r} has an INT96 timestamp outside the years that Datetime({unit!r}) "
            "holds. Nanoseconds, which other values of the column need, reach from 1677 to 2262. "
            "Leave the column out, or rewrite it in microseconds."
        )
    if (time % step).sum():
        raise NanosecondsError(
            f"Column {name!r} has an INT96 timestamp with nanoseconds, but is read in microseconds "
            "because the rows that were sampled have none. Leave the column out, read this file "
            "apart, or rewrite it with INT64 timestamps."
        )
    return ticks.cast(pl.Datetime(unit))
