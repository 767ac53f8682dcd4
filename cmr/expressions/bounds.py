"""Ruling out files or row groups by their least and greatest values. In any doubt, one is read."""

import operator
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress

import polars as pl

from cmr.expressions.expression import Expression, column
from cmr.expressions.predicates import comparison

_MOST_LISTED_VALUES = 100
_SURROGATES = range(0xD800, 0xE000)


def short_bounds(least: str, most: str, characters: int) -> tuple[str, str | None]:
    """Bounds of text, cut to that length. The upper one is `None` if no such text is as great."""
    least = least[:characters]
    if len(most) <= characters:
        return least, most
    if not (prefix := most[:characters].rstrip(chr(sys.maxunicode))):
        return least, None
    following = ord(prefix[-1]) + 1
    return least, prefix[:-1] + chr(_SURROGATES.stop if following in _SURROGATES else following)


def may_pass(
    conditions: Sequence[Expression], count: int, bounds_of: Callable[[str], Sequence[pl.Series]]
) -> list[bool]:
    """For each of `count` sets of rows, False if none of them can meet all the conditions.

    `bounds_of` gives a column's least and greatest values in its own type, null where one is
    unknown, or else nothing. NaN is greater than every number, which most statistics leave out.
    """
    wanted = [True] * count
    for condition in conditions:
        bounds = [
            values.alias(f"{side} {name}")
            for name in condition.columns or ()
            for side, values in zip(("least", "most"), bounds_of(name), strict=False)
        ]
        if bounds:
            known = pl.DataFrame(bounds)
            with suppress(pl.exceptions.PolarsError):  # The filter itself will report it.
                verdicts = known.with_columns(may=_may_hold(condition, known.schema))["may"]
                wanted = list(map(operator.and_, wanted, verdicts.fill_null(True)))
    return wanted


def _may_hold(condition: Expression, bounds: pl.Schema) -> pl.Expr:
    if 1 < len(terms := condition.conjuncts()) <= _MOST_LISTED_VALUES:
        return pl.all_horizontal(_may_hold(term, bounds) for term in terms)
    if 1 < len(terms := condition.disjuncts()) <= _MOST_LISTED_VALUES:
        return pl.any_horizontal(_may_hold(term, bounds) for term in terms)
    if not (compared := comparison(condition)) or f"least {compared.column}" not in bounds:
        return pl.lit(True)
    name, relation, values = compared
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


def sought_values(
    conditions: Sequence[Expression], name: str, dtype: pl.DataType
) -> pl.Series | None:
    """The only values of a column that can pass, in its type, if the conditions list them."""
    for condition in conditions:
        options = [_listed(option, name, dtype) for option in condition.disjuncts()]
        if len(found := [values for values in options if values is not None]) == len(options):
            return pl.concat(found).alias(name)
    return None


def _listed(condition: Expression, name: str, dtype: pl.DataType) -> pl.Series | None:
    if not (compared := comparison(condition)) or compared[:2] not in ((name, "=="), (name, "in")):
        return None
    with suppress(pl.exceptions.PolarsError):
        values = pl.select(compared.values[0]).to_series().alias("")
        values = (values.explode() if compared.operator == "in" else values).drop_nulls()
        # Across other types, Polars may round before it compares.
        integers = values.dtype.is_integer() and dtype.is_integer()
        if integers or (values.dtype == dtype and not dtype.is_float() and not dtype.is_nested()):
            return values.cast(dtype, strict=False).drop_nulls()
    return None
