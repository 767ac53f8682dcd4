"""The verbs that change a table's shape."""

from collections.abc import Sequence
from typing import Any

import polars as pl
import polars.selectors as cs

from cmr.errors import UsageError
from cmr.expressions.expression import Expression, column, columns_read
from cmr.plan.groups import PerGroup
from cmr.plan.nodes import Node
from cmr.plan.transforms import Method, Reshape
from gridbatch_ops.verbs.arguments import chosen, exactly, one_of
from gridbatch_ops.verbs.columns import select
from gridbatch_ops.verbs.groups import FIRST, aggregated, with_firsts
from gridbatch_ops.verbs.rows import by_positions

MOST_COLUMNS = 10_000
_AGGREGATES = ("first", "last", "min", "max", "sum", "mean", "median", "len")


def explode(rows: Node, columns: Sequence[Any], **options: Any) -> Node:
    read = columns_read(each := chosen(columns, "explode"))
    method = Method.of("explode", _selector(each), **options)
    return Reshape((rows,), method, read, fallible=read is None or len(read) > 1)


def unnest(rows: Node, columns: Sequence[Any], separator: str | None) -> Node:
    each = chosen(columns, "unnest")
    method = Method.of("unnest", _selector(each), separator=separator)
    return Reshape((rows,), method, columns_read(each))


def unpivot(rows: Node, on: Any, index: Any, **options: Any) -> Node:
    kept = chosen([] if index is None else index, "unpivot")
    method = Method.of("unpivot", on, index=index, **options)
    return Reshape((rows,), method, columns_read([*chosen(on, "unpivot"), *kept]), passes_on=False)


def pivot(
    rows: Node,
    on: Sequence[str],
    on_columns: Any,
    index: Sequence[str],
    values: Sequence[str],
    aggregate: Any,
    maintain_order: bool,
    **options: Any,
) -> Node:
    """With a named aggregate, each cell is one row before any group is held."""
    rows = select(rows, map(exactly, dict.fromkeys([*index, *on, *values])))
    if ordered := maintain_order and bool(index):
        rows = with_firsts(rows, index)
    keys = [*index, FIRST] if ordered else list(index)
    if isinstance(aggregate, str) and aggregate != "item":
        one_of(aggregate, "aggregate_function", (*_AGGREGATES, "item"))
        if not set(values) & {*index, *on}:
            cells = [getattr(exactly(name), aggregate)() for name in values]
            rows = aggregated(rows, list(map(column, dict.fromkeys([*keys, *on]))), cells)
            aggregate = "sum" if aggregate in ("sum", "len") else "first"
    method = Method.of(
        "pivot",
        cs.by_name(on),
        on_columns,
        index=cs.by_name(keys),
        values=cs.by_name(values),
        aggregate_function=aggregate,
        **options,
    )
    wide = PerGroup((rows,), tuple(map(column, index)), False, method)
    return by_positions(wide, FIRST) if ordered else wide


def few(on_columns: pl.DataFrame, sort: bool) -> pl.DataFrame:
    if on_columns.height > MOST_COLUMNS:
        raise UsageError(
            f"pivot: {', '.join(on_columns.columns)} has over {MOST_COLUMNS:,} values, and each "
            "would be a column. Name those that you want in on_columns=."
        )
    return on_columns.sort(pl.all()) if sort else on_columns


def _selector(columns: Sequence[Expression]) -> list[cs.Selector]:
    return [
        e.polars.meta.as_selector() if e.copies is None else cs.by_name(e.copies) for e in columns
    ]
