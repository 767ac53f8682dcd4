"""The verbs that are expressions over a table's columns."""

import datetime as dt
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from operator import or_
from typing import Any

import polars as pl
import polars.selectors as cs

from cmr.errors import UsageError
from cmr.expressions.expression import Expression
from cmr.frames.checks import polars_errors
from cmr.hidden import HIDDEN
from cmr.plan.nodes import Node
from cmr.plan.projections import Evaluates, Filter, Rename, Select, WithColumns
from cmr.plan.windows import Position, spanning_rows
from cmr.task.sizing import check_count
from gridbatch_ops.operators.frames import frame_node
from gridbatch_ops.verbs.arguments import chosen, exactly, frozen, parse

_INDEXES = 2**32


def select(rows: Node, expressions: Iterable[pl.Expr]) -> Node:
    each = frozen(expressions := list(expressions))
    if each and not any(e.reads_rows for e in each):
        with polars_errors("select"):
            return frame_node(pl.select(expressions), "select")
    return _step(Select, rows, expressions)


def with_columns(rows: Node, expressions: Iterable[pl.Expr]) -> Node:
    return _step(WithColumns, rows, expressions)


def filtered(rows: Node, predicates: Iterable[pl.Expr]) -> Node:
    return _step(Filter, rows, predicates)


def _step(kind: type[Evaluates], rows: Node, expressions: Iterable[pl.Expr]) -> Node:
    """With no schema yet, only what is certain is refused."""
    each = tuple(map(Expression.of, expressions))
    spanning_rows(kind.verb, each, None)
    return kind((rows,), each)


def predicates(positional: Sequence[Any], constraints: Mapping[str, Any]) -> list[pl.Expr]:
    return [*parse(positional), *(pl.col(name) == value for name, value in constraints.items())]


def without(rows: Node, names: Iterable[str]) -> Node:
    dropped = tuple((name, None) for name in names)
    return Rename((rows,), dropped) if dropped else rows


def drop(rows: Node, columns: Sequence[Any], strict: bool) -> Node:
    each = chosen(parse(columns), "drop")
    names = [e.copies for e in each if e.copies is not None]
    if strict and len(names) == len(each):
        return without(rows, names)
    selectors = [e.polars.meta.as_selector() for e in each if e.copies is None]
    return select(rows, [~reduce(or_, selectors, cs.by_name(names, require_all=strict))])


def rename(rows: Node, mapping: Any, strict: bool) -> Node:
    if callable(mapping):
        return select(rows, [pl.all().name.map(mapping)])
    if not isinstance(mapping, Mapping):
        raise UsageError("rename takes a dict of old names to new ones, or a function.")
    return Rename((rows,), tuple(mapping.items()), strict, optional=not strict)


def keyed(
    rows: Node, keys: Sequence[Expression], role: str
) -> tuple[Node, tuple[str, ...], list[str]]:
    """The rows with a column for each key, those columns, and the hidden ones among them."""
    if selector := next((key for key in keys if key.name is None), None):
        raise UsageError(f"{role} takes each key by itself, and not {selector}.")
    hidden = {f"{HIDDEN}{role}{n}": key for n, key in enumerate(keys) if key.copies is None}
    names = tuple(
        f"{HIDDEN}{role}{n}" if k.copies is None else k.copies for n, k in enumerate(keys)
    )
    computed = [key.polars.alias(name) for name, key in hidden.items()]
    return with_columns(rows, computed) if computed else rows, names, list(hidden)


def positioned(rows: Node, role: str) -> tuple[Node, str]:
    return Position((rows,), name := f"{HIDDEN}{role}_position"), name


def cast(rows: Node, dtypes: Any, strict: bool) -> Node:
    def those(key: Any) -> pl.Expr:
        if isinstance(key, str | pl.Expr):
            return exactly(key) if isinstance(key, str) else key
        return cs.by_dtype(key)

    each = dtypes.items() if isinstance(dtypes, Mapping) else [(pl.all(), dtypes)]
    return with_columns(rows, [those(key).cast(dtype, strict=strict) for key, dtype in each])


def fill_null(rows: Node, value: Any, strategy: Any, limit: int | None, widens: bool) -> Node:
    """A plain value fills only the columns of its own kind."""
    zone = "*" if getattr(value, "tzinfo", None) else None
    kinds: dict[type, cs.Selector] = {
        bool: cs.boolean(),
        int: cs.numeric() if widens else cs.by_dtype(pl.Int64),
        float: cs.numeric() if widens else cs.by_dtype(pl.Float64),
        str: cs.string(include_categorical=True),
        dt.datetime: cs.datetime(time_zone=[zone]),
        dt.date: cs.date(),
        dt.time: cs.time(),
        dt.timedelta: cs.duration(),
    }
    own = (some | cs.by_dtype(pl.Null) for kind, some in kinds.items() if isinstance(value, kind))
    try:
        filled = next(own, cs.all()).as_expr().fill_null(value, strategy, limit)
    except ValueError as error:
        raise UsageError(f"fill_null: {error}") from None
    return with_columns(rows, [filled])


def drop_nulls(rows: Node, subset: Any) -> Node:
    each = [e.polars.is_not_null() for e in chosen(subset, "drop_nulls")]
    tests = [test if frozen([test])[0].name else pl.all_horizontal(test) for test in each]
    return filtered(rows, tests) if tests else rows


def with_row_index(rows: Node, name: str, offset: int) -> Node:
    if check_count(offset, "with_row_index's offset") >= _INDEXES:
        raise UsageError("A row index is a UInt32. For more, use pl.int_range(pl.len()).")
    index = pl.int_range(offset, offset + pl.len(), dtype=pl.UInt32)
    return select(rows, [index.alias(name), pl.all()])
