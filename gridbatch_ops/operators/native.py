"""The arguments of the steps that a table has in common with a LazyFrame."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import polars as pl

from cmr.errors import UsageError
from cmr.frames.expressions import Expression, require_row_by_row
from cmr.plan.aggregates import Aggregation
from cmr.plan.nodes import Node
from cmr.plan.projections import WithColumns
from cmr.plan.tables import Aggregate


def parse(positional: Sequence[Any], named: Mapping[str, Any]) -> list[pl.Expr]:
    """As a LazyFrame's methods read their arguments: a string is a column, a list is several."""
    if any(isinstance(item, Mapping) for item in positional):
        raise UsageError('This step takes expressions, such as pl.col("kg").sum(), and no dict.')
    flat = [e for item in positional for e in (item if isinstance(item, list | tuple) else [item])]
    return [*map(_expression, flat), *(_expression(e).alias(name) for name, e in named.items())]


def row_by_row(step: str, expressions: Iterable[pl.Expr]) -> tuple[Expression, ...]:
    """With no schema yet, only what is certain is refused."""
    frozen = tuple(map(Expression.of, expressions))
    require_row_by_row(step, frozen, None)
    return frozen


def aggregated(rows: Node, keys: Sequence[Expression], aggregations: Iterable[pl.Expr]) -> Node:
    """A computed key gets a hidden name at first, so that it hides no column from `agg`."""
    names = tuple(key.name or "" for key in keys)
    hidden = tuple(
        n if k.copies == n else f"__cmr_by_{n}" for n, k in zip(names, keys, strict=True)
    )
    computed = tuple(k.alias(h) for k, h in zip(keys, hidden, strict=True) if k.copies != h)
    aggregation = Aggregation(hidden, tuple(map(Expression.of, aggregations)), names)
    return Aggregate((WithColumns((rows,), computed) if computed else rows,), aggregation)


def _expression(value: Any) -> pl.Expr:
    if callable(value) and not isinstance(value, pl.Expr):
        raise UsageError("This step takes Polars expressions. For a Python function, use map.")
    if isinstance(value, pl.Expr):
        return value
    return pl.col(value) if isinstance(value, str) else pl.lit(value)
