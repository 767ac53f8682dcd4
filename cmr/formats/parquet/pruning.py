"""Ruling out row groups by their least and greatest values. In any doubt, a group is read."""

import operator
import struct
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import accumulate, pairwise
from typing import Any

import polars as pl

from cmr.expressions.expression import Expression, column
from cmr.formats.parquet.footer import Footer, RowGroup

_MOST_LISTED_VALUES = 100
_SIGNED = (pl.Int8, pl.Int16, pl.Int32, pl.Int64, pl.Date)


def groups_to_read(
    footer: Footer,
    groups: Sequence[RowGroup],
    schema: Mapping[str, pl.DataType],
    conditions: Sequence[Expression],
) -> list[bool]:
    wanted = [True] * len(groups)
    for condition in conditions:
        # Bounds of one type say little about comparisons that are made in another.
        names = [n for n in condition.columns or () if n in schema and n in footer.schema]
        bounds = [
            side
            for n in names
            if schema[n] == footer.schema[n]
            for side in _legible_bounds(footer, groups, n)
        ]
        if bounds:
            known = pl.DataFrame(bounds)
            with suppress(pl.exceptions.PolarsError):  # The filter itself will report it.
                verdicts = known.with_columns(may=_may_hold(condition, known.schema))["may"]
                wanted = list(map(operator.and_, wanted, verdicts.fill_null(True)))
    return wanted


def _may_hold(condition: Expression, bounds: pl.Schema) -> pl.Expr:
    """False where no row within the bounds can pass."""
    if 1 < len(terms := condition.conjuncts()) <= _MOST_LISTED_VALUES:
        return pl.all_horizontal(_may_hold(term, bounds) for term in terms)
    if 1 < len(terms := condition.disjuncts()) <= _MOST_LISTED_VALUES:
        return pl.any_horizontal(_may_hold(term, bounds) for term in terms)
    if not condition.comparison or f"least {condition.comparison.column}" not in bounds:
        return pl.lit(True)
    name, relation, values = condition.comparison
    if bounds[f"least {name}"] == pl.Datetime and pl.select(values[0]).dtypes[0].is_integer():
        return pl.lit(True)  # The filter may have been meant for a column in another unit.
    least, most = column(f"least {name}").polars, column(f"most {name}").polars
    if relation == "in":
        listed = pl.select(values[0]).to_series().explode().drop_nulls()
        if not 0 < len(listed) <= _MOST_LISTED_VALUES:
            return pl.lit(True)
        items = (pl.lit(listed.slice(n, 1)).first() for n in range(len(listed)))
        return pl.any_horizontal((least <= item) & (most >= item) for item in items)
    first, last = values[0], values[-1]
    tests = {"<": least < first, "<=": least <= first, ">": most > first, ">=": most >= first}
    return tests.get(relation, (least <= last) & (most >= first))


def _legible_bounds(footer: Footer, groups: Sequence[RowGroup], name: str) -> list[pl.Series]:
    """Garbled statistics do not make a file damaged, since its rows can be read without them."""
    with suppress(AttributeError, OverflowError, TypeError, ValueError, struct.error):
        return _bounds(footer, groups, name)
    return []


def _bounds(footer: Footer, groups: Sequence[RowGroup], name: str) -> list[pl.Series]:
    dtype = footer.schema[name]
    timestamps = isinstance(dtype, pl.Datetime) and footer.types.time_units[name] == dtype.time_unit
    if not (timestamps or dtype in (*_SIGNED, pl.String, pl.Float64)):
        return []
    if footer.index and footer.index.name == name:
        edges = pairwise(accumulate((group.rows for group in groups), initial=0))
        runs = (footer.index.values[start:stop] or [0] for start, stop in edges)
        pairs: list[Any] = [sorted((run[0], run[-1])) for run in runs]
    else:
        chunks = (c for group in groups for c in group.columns if c.name == name)
        pairs = [[_value(bound, dtype) for bound in chunk.bounds] for chunk in chunks]
    least, most = ([pair[side] for pair in pairs] for side in (0, 1))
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
