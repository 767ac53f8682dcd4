"""What the compiler needs to know about Polars expressions."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import polars as pl

from cmr.errors import UsageError
from gridbatch_ops.operators.base import polars_errors


def parse(positional: Sequence[Any], named: Mapping[str, Any]) -> list[pl.Expr]:
    """As a LazyFrame's methods read their arguments: a string is a column, a list is several."""
    if any(isinstance(item, Mapping) for item in positional):
        raise UsageError('This step takes expressions, such as pl.col("kg").sum(), and no dict.')
    flat = [e for item in positional for e in (item if isinstance(item, list | tuple) else [item])]
    return [*map(_expression, flat), *(_expression(e).alias(name) for name, e in named.items())]


def _expression(value: Any) -> pl.Expr:
    if callable(value) and not isinstance(value, pl.Expr):
        raise UsageError("This step takes Polars expressions. For a Python function, use map.")
    if isinstance(value, pl.Expr):
        return value
    return pl.col(value) if isinstance(value, str) else pl.lit(value)


def columns_read(expressions: Sequence[pl.Expr]) -> frozenset[str] | None:
    """`None` if a selector makes that depend on the schema, or `root_names` would miss one."""
    if any(e.meta.has_multiple_outputs() or "dtype_of(" in str(e) for e in expressions):
        return None
    return frozenset(name for expression in expressions for name in expression.meta.root_names())


def output_names(expression: pl.Expr, schema: pl.Schema | None) -> list[str] | None:
    if not expression.meta.has_multiple_outputs():
        return [expression.meta.output_name()]
    if not schema:
        return None
    with polars_errors(str(expression)):
        return pl.LazyFrame(schema=schema).select(expression).collect_schema().names()


def require_row_by_row(step: str, expressions: Sequence[pl.Expr], schema: pl.Schema | None) -> None:
    """With no schema, only what is certain is refused. The rest waits for the first frame."""
    for expression in expressions:
        separable = True
        if schema:
            with polars_errors(step):
                separable = expression.meta.is_row_separable(schema=schema)
        elif not any(doubtful in str(expression) for doubtful in ("is_in(", "replace")):
            with suppress(pl.exceptions.PolarsError):
                separable = expression.meta.is_row_separable()
        if not separable:
            raise UsageError(
                f"{step}: {expression} does not work row by row, so its answer would depend on how "
                "the table is cut into chunks. Aggregate with group_by().agg() and join the result "
                "back, use neighbor for windows, or give parsers an explicit format."
            )
