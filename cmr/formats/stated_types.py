"""Text into the types that a user stated with `schema=`."""

import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

import polars as pl

from cmr.errors import DataError, UsageError
from cmr.formats.text_formats import (
    BOOLEAN,
    FLOAT,
    SECONDS,
    UNAMBIGUOUS_DATETIMES,
    DatetimeFormat,
    NumberFormat,
    only,
)
from cmr.frames.schemas import is_text

_WITH_OFFSET = re.compile(r":[0-9.]+(Z|[+-][0-9:]+)$")
_WITH_EXPONENT = r"^[+-]?[0-9]+(?:\.[0-9]+)?[eE][+-]?[0-9]{1,2}$"


def checked_schema(schema: Mapping[str, Any] | None) -> pl.Schema:
    try:
        return pl.DataFrame(schema=dict(schema or {})).schema  # It fills in a bare pl.Datetime.
    except (TypeError, ValueError, pl.exceptions.PolarsError) as error:
        raise UsageError(f"schema maps names to Polars types. {error}") from None


def has_text_form(dtype: pl.DataType) -> bool:
    simple = dtype in (pl.Boolean, pl.Date, pl.Datetime, pl.Time)
    return simple or dtype.is_numeric() or is_text(dtype)


def from_text(
    text: pl.Series,
    dtype: pl.DataType,
    number: NumberFormat = FLOAT,
    datetimes: Sequence[DatetimeFormat] = UNAMBIGUOUS_DATETIMES,
) -> tuple[pl.Series, pl.Series]:
    """The values, and which of them the type could not hold."""
    name, text = text.name, text.alias("")  # Polars takes some names for patterns.
    if is_text(dtype):
        values = text.cast(dtype, strict=False)
    else:
        text = stripped(text, " \t")  # As Polars' CSV parser does.
        if dtype.is_numeric():
            values = _numbers(text, dtype, number)
        elif dtype == pl.Boolean:
            values = BOOLEAN.parse(text)
        elif dtype == pl.Time:
            full = text.str.replace(r"^(\d+:\d+)$", "${1}:00")
            values = only(full, full.str.contains(f"^{SECONDS}$"))
            values = values.str.to_time("%H:%M:%S%.f", strict=False)
        else:
            values = _datetimes(text, dtype, datetimes)
    return values.alias(name), values.is_null() & text.is_not_null()


def cannot_hold(name: str, dtype: pl.DataType, value: str, advice: str = "") -> DataError:
    if isinstance(dtype, pl.Datetime) and not dtype.time_zone and _WITH_OFFSET.search(value):
        advice = f" For a time with an offset, state pl.Datetime({dtype.time_unit!r}, 'UTC')."
    return DataError(f"Column {name!r} is {dtype}, which cannot hold {value[:100]!r}.{advice}")


def stripped(text: pl.Series, padding: str = " ") -> pl.Series:
    """Without padding, and null where that is all there was."""
    text = text.str.strip_chars(padding)
    return only(text, text != "")


def _numbers(text: pl.Series, dtype: pl.DataType, number: NumberFormat) -> pl.Series:
    marks = f"[{number.grouping}]"
    if number.grouping and text.str.contains(marks).any():
        # A mark in the wrong place is not a grouping, and must not be dropped.
        grouped = text.str.contains(
            f"^[+-]?[1-9][0-9]{{0,2}}(?:{marks}[0-9]{{3}})+(?:[{number.point}].*)?$"
        )
        text = only(text, grouped | ~text.str.contains(marks))
    text = number.plain(text)
    if dtype.is_float():
        values = text.cast(dtype, strict=False)
        return only(values, ~values.is_infinite() | text.str.contains("(?i)inf"))
    if isinstance(dtype, pl.Decimal):  # Polars would round.
        powers = text.str.contains(_WITH_EXPONENT).arg_true()  # Java writes zero as 0E-8.
        if len(powers):
            text = text.clone().scatter(powers, [f"{Decimal(t):f}" for t in text.gather(powers)])
        exact = text.str.contains(rf"^[+-]?[0-9]*(?:\.[0-9]{{0,{dtype.scale}}}0*)?$")
        return only(text, exact).cast(dtype, strict=False)
    return text.str.replace(r"\.0*$", "").cast(dtype, strict=False)


def _datetimes(text: pl.Series, dtype: pl.DataType, formats: Sequence[DatetimeFormat]) -> pl.Series:
    first = str(text.first(ignore_nulls=True))
    formats = sorted(formats, key=lambda format: not format.may_fit(first))
    if formats[0].matches(text).all():
        values, formats = _as_type(formats[0].parse(text), dtype), formats[1:]
    else:
        values = pl.Series(dtype=dtype).clear(len(text))
    left = (values.is_null() & text.is_not_null()).arg_true()
    for format in formats:
        if left.is_empty():
            break
        mine = left.filter(format.matches(text.gather(left)))
        if len(mine):
            values = values.scatter(mine, _as_type(format.parse(text.gather(mine)), dtype))
            left = left.filter(values.gather(left).is_null())
    return values


def _as_type(parsed: pl.Series, dtype: pl.DataType) -> pl.Series:
    if parsed.dtype == dtype:
        return parsed
    zone, wanted_zone = (getattr(t, "time_zone", None) for t in (parsed.dtype, dtype))
    if zone and not wanted_zone:
        return pl.Series(dtype=dtype).clear(len(parsed))
    if wanted_zone and not zone:
        local = parsed.cast(pl.Datetime("us")) if parsed.dtype == pl.Date else parsed
        parsed = local.dt.replace_time_zone(wanted_zone, ambiguous="null", non_existent="null")
    values = parsed.cast(dtype, strict=False)
    return only(values, values.cast(parsed.dtype, strict=False) == parsed)
