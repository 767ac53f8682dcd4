"""Ruling out row groups by their least and greatest values. In any doubt, a group is read."""

import operator
import struct
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import reduce
from typing import Any

import polars as pl

from cmr.formats.parquet_footer import Footer, RowGroup

_MOST_LISTED_VALUES = 100
_SIGNED = (pl.Int8, pl.Int16, pl.Int32, pl.Int64, pl.Date)


def groups_to_read(
    footer: Footer,
    groups: Sequence[RowGroup],
    schema: Mapping[str, pl.DataType],
    filters: Sequence[pl.Expr],
) -> list[bool]:
    wanted = [True] * len(groups)
    for condition in filters:
        # Bounds of one type say little about comparisons that are made in another.
        names = [n for n in set(condition.meta.root_names()) if n in schema and n in footer.schema]
        bounds = [
            side
            for n in names
            if schema[n] == footer.schema[n]
            for side in _bounds(footer, groups, n)
        ]
        if bounds:
            known = pl.DataFrame(bounds)
            with suppress(pl.exceptions.PolarsError):  # The filter itself will report it.
                verdicts = known.with_columns(may=_may_hold(condition, known.schema))["may"]
                wanted = list(map(operator.and_, wanted, verdicts.fill_null(True)))
    return wanted


def _may_hold(condition: pl.Expr, bounds: pl.Schema) -> pl.Expr:
    """False where no row within the bounds can pass. Polars shows inputs, but not operators."""
    inputs = condition.meta.pop()[::-1]
    if len(inputs) == 2:
        for join in (operator.and_, operator.or_):
            if condition.meta.eq(join(*inputs)):
                return reduce(join, (_may_hold(side, bounds) for side in inputs))
    columns = [given for given in inputs if given.meta.is_column()]
    values = [given for given in inputs if _is_constant(given)]
    if len(columns) != 1 or not values or len(values) != len(inputs) - 1:
        return pl.lit(True)
    name = columns[0].meta.output_name()
    if f"least {name}" not in bounds:
        return pl.lit(True)
    return _compare(condition, columns[0], values, pl.col(f"least {name}"), pl.col(f"most {name}"))


def _is_constant(expression: pl.Expr) -> bool:
    inputs = expression.meta.pop()
    return all(map(_is_constant, inputs)) if inputs else expression.meta.is_literal()


def _compare(
    condition: pl.Expr, column: pl.Expr, values: list[pl.Expr], least: pl.Expr, most: pl.Expr
) -> pl.Expr:
    first, last = values[0], values[-1]
    forms = [
        (column == first, (least <= first) & (most >= first)),
        (column < first, least < first),
        (column <= first, least <= first),
        (column > first, most > first),
        (column >= first, most >= first),
    ]
    for closed in ("both", "left", "right", "none"):
        forms.append((column.is_between(first, last, closed), (least <= last) & (most >= first)))
    for form, test in forms:
        if condition.meta.eq(form):
            return test
    if condition.meta.eq(column.is_in(first)):
        listed = pl.select(first).to_series().explode().drop_nulls()
        if 0 < len(listed) <= _MOST_LISTED_VALUES:
            items = (pl.lit(listed.slice(n, 1)).first() for n in range(len(listed)))
            return pl.any_horizontal((least <= item) & (most >= item) for item in items)
    return pl.lit(True)


def _bounds(footer: Footer, groups: Sequence[RowGroup], name: str) -> list[pl.Series]:
    dtype = footer.schema[name]
    timestamps = isinstance(dtype, pl.Datetime) and footer.time_unit(name) == dtype.time_unit
    if not (timestamps or dtype in (*_SIGNED, pl.String, pl.Float64)):
        return []
    pairs = [c.bounds for group in groups for c in group.columns if c.name == name]
    least, most = ([_value(pair[side], dtype) for pair in pairs] for side in (0, 1))
    if dtype == pl.Float64:  # Statistics leave out NaN, which Polars puts above every number.
        most = [None] * len(pairs)
    stored = pl.Int64 if dtype.is_temporal() else dtype
    return [
        pl.Series(f"{side} {name}", values, stored).cast(dtype)
        for side, values in (("least", least), ("most", most))
    ]


def _value(data: bytes | None, dtype: pl.DataType) -> Any:
    if data is None:
        return None
    if dtype == pl.String:
        with suppress(UnicodeDecodeError):  # A long one may be cut inside a character.
            return data.decode()
    elif dtype == pl.Float64:
        (number,) = struct.unpack("<d", data)
        return number if number == number else None
    else:
        return int.from_bytes(data, "little", signed=True)
    return None
