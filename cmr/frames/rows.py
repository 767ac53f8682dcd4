"""Dicts into a frame, exactly. Polars alone would guess types from the first rows, and coerce."""

import datetime as dt
from collections.abc import Sequence
from decimal import Decimal
from functools import reduce
from itertools import chain
from numbers import Integral, Real
from operator import itemgetter, methodcaller
from types import NoneType
from typing import Any

import polars as pl

from cmr.errors import DataError
from cmr.frames.schemas import common_type, convert, lists_of, side_by_side

MAX_NESTING = 64
_SIMPLE: dict[type, pl.DataType] = {
    NoneType: pl.Null(),
    bool: pl.Boolean(),
    int: pl.Int64(),
    float: pl.Float64(),
    str: pl.String(),
    bytes: pl.Binary(),
    dt.date: pl.Date(),
    dt.timedelta: pl.Duration("us"),
}
_BASES = (bool, Integral, Real, str, bytes, dt.datetime, dt.date, dt.time, dt.timedelta, Decimal)


def frame_of(records: Sequence[dict[str, Any]], depth: int = 0) -> pl.DataFrame:
    """A field that a record lacks is null there."""
    try:
        if len(set(map(len, records))) > 1:
            raise KeyError
        columns = {name: list(map(itemgetter(name), records)) for name in chain(*records[:1])}
    except KeyError:
        names = dict.fromkeys(chain.from_iterable(records))
        columns = {name: list(map(methodcaller("get", name), records)) for name in names}
    for name in columns:
        if not isinstance(name, str):
            raise DataError(f"A record's fields are named by strings, not by {name!r}.")
    return side_by_side(column_of(name, values, depth) for name, values in columns.items())


def column_of(name: str, values: list[Any], depth: int = 0) -> pl.Series:
    if depth > MAX_NESTING:
        raise DataError(f"Column {name!r} is nested more than {MAX_NESTING} levels deep.")
    kinds = set(map(type, values)) - {NoneType}
    if len(kinds) > 1:
        return _mixed(name, values, list(map(type, values)), depth)
    kind = kinds.pop() if kinds else NoneType
    try:
        if kind in _SIMPLE:
            huge = kind is int and not all(map(_fits_64_bits, _extremes(values)))
            return pl.Series(name, values, pl.Int128 if huge else _SIMPLE[kind])
        if issubclass(kind, dict):
            return _structs(name, values, depth + 1)
        if issubclass(kind, list | tuple):
            return _lists(name, values, depth + 1)
        return _scalars(name, values, kind, depth)
    except (OverflowError, TypeError, ValueError, RuntimeError, pl.exceptions.PolarsError) as error:
        reason = str(error).partition("\n")[0]
        raise DataError(f"Column {name!r} cannot hold one of its values: {reason}.") from None


def _extremes(numbers: list[int | None]) -> tuple[int, int]:
    present = list(filter(None, numbers))
    return min(present, default=0), max(present, default=0)


def _fits_64_bits(number: int) -> bool:
    return -(2**63) <= number < 2**63


def _scalars(name: str, values: list[Any], kind: type, depth: int) -> pl.Series:
    base = next((base for base in _BASES if issubclass(kind, base)), None)
    present = [value for value in values if value is not None]
    if base is dt.datetime:
        zones = [value and value.tzinfo for value in values]
        if len({value.tzinfo for value in present}) > 1:
            return _mixed(name, values, zones, depth)
        return pl.Series(name, values)
    if base is Decimal:
        if not all(value.is_finite() for value in present):
            raise DataError(f"Column {name!r} holds a Decimal that is not finite. Use a float.")
        scale = max(0, *(-value.as_tuple().exponent for value in present))
        return pl.Series(name, values, pl.Decimal(38, scale))
    if base is dt.time and not any(value.tzinfo for value in present):
        return pl.Series(name, values, pl.Time)
    if base in (str, bytes, dt.date, dt.timedelta):
        return pl.Series(name, values, _SIMPLE[base])
    if base in (Integral, Real) or hasattr(kind, "tolist"):  # NumPy's values, for the most part.
        plain = int if base is Integral else float if base is Real else methodcaller("tolist")
        return column_of(name, [None if v is None else plain(v) for v in values], depth + 1)
    raise DataError(f"Column {name!r} holds a {kind.__name__}, which a table cannot store.")


def _mixed(name: str, values: list[Any], groups: list[Any], depth: int) -> pl.Series:
    """Each group of values is converted apart, and then all to one type, in their old order."""
    positions: dict[Any, list[int]] = {}
    for position, group in enumerate(groups):
        positions.setdefault(group, []).append(position)
    columns = [column_of(name, [values[p] for p in group], depth) for group in positions.values()]
    dtype = reduce(lambda a, b: common_type(a, b, name), (column.dtype for column in columns))
    order = pl.Series(list(chain.from_iterable(positions.values()))).arg_sort()
    return pl.concat([convert(column, dtype) for column in columns]).gather(order)


def _structs(name: str, values: list[Any], depth: int) -> pl.Series:
    fields = frame_of([value or {} for value in values], depth)
    if not fields.width:
        return pl.Series(name, values, pl.Struct({}))
    present = pl.Series([value is not None for value in values])
    return pl.select(pl.when(present).then(fields.to_struct()).alias(name)).to_series()


def _lists(name: str, values: list[Any], depth: int) -> pl.Series:
    items = column_of(name, list(chain.from_iterable(filter(None, values))), depth)
    lengths = pl.Series(name, [None if value is None else len(value) for value in values], pl.Int64)
    return lists_of(items, lengths)
