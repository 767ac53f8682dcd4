"""Arguments, read as a LazyFrame's methods read them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import polars as pl

from cmr.errors import UsageError
from cmr.expressions.expression import Expression, column, expanded


def parse(positional: Sequence[Any], named: Mapping[str, Any] | None = None) -> list[pl.Expr]:
    """A string is a column, and a list is several."""
    if any(isinstance(item, Mapping) for item in positional):
        raise UsageError('This step takes expressions, such as pl.col("kg").sum(), and no dict.')
    flat = [e for item in positional for e in (item if _is_several(item) else [item])]
    aliased = (_expression(e).alias(name) for name, e in (named or {}).items())
    return [*map(_expression, flat), *aliased]


def parse_keys(keys: Sequence[Any]) -> list[pl.Expr]:
    """The same, but that a string is never a pattern."""
    flat = (key for item in keys for key in (item if _is_several(item) else [item]))
    return parse([exactly(key) if isinstance(key, str) else key for key in flat])


def frozen(expressions: Iterable[pl.Expr]) -> tuple[Expression, ...]:
    """One for each column that they list."""
    return expanded(map(Expression.of, expressions), None)


def chosen(columns: Any, verb: str) -> tuple[Expression, ...]:
    """Names or selectors. `None` is every column."""
    each = frozen(parse([pl.all() if columns is None else columns]))
    if other := [e for e in each if e.copies is None and not e.is_selector]:
        raise UsageError(f"{verb} takes names of columns, or selectors, and not {other[0]}.")
    return each


def flags(value: Any, count: int, name: str) -> tuple[bool, ...]:
    """One for each key."""
    each = tuple(value) if isinstance(value, list | tuple) else (value,)
    if len(each) not in (1, count) or not all(isinstance(flag, bool) for flag in each):
        raise UsageError(f"{name} is True or False, or a list of {count} of those, not {value!r}.")
    return each * (count // len(each))


def one_of(value: Any, name: str, options: Sequence[Any]) -> None:
    if not any(value == option for option in options):
        raise UsageError(f"{name} is one of {', '.join(map(str, options))}, not {value!r}.")


def exactly(name: str) -> pl.Expr:
    return column(name).polars


def _is_several(item: Any) -> bool:
    return isinstance(item, Iterable) and not isinstance(item, str | bytes | pl.Series)


def _expression(value: Any) -> pl.Expr:
    if callable(value) and not isinstance(value, pl.Expr):
        raise UsageError("This step takes Polars expressions. For a Python function, use map.")
    if isinstance(value, pl.Expr):
        return value
    return pl.col(value) if isinstance(value, str) else pl.lit(value)
