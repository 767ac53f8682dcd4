"""What is known of each operation that gives a row a value from other rows."""

from collections.abc import Callable
from typing import Any, NamedTuple

import polars as pl

from cmr.expressions.expression import Expression, built, expanded
from cmr.expressions.trees import Tree, inputs_of, operation_of

_FARTHEST_ROWS = 10_000  # A planner holds this many from each end of each part.
_CUMULATIVE = ("CumSum", "CumProd", "CumMin", "CumMax")


class Reach(NamedTuple):
    """How many of the rows before and after a row decide its value."""

    before: int = 0
    after: int = 0
    accumulates: bool = False
    """If set, the last non-null result carries all that is needed of the rows before it."""


class OneGroup(NamedTuple):
    """A window, where all rows have the same keys: `values`, with the rows in this order."""

    values: Expression
    order_by: list[Expression]
    descending: bool = False
    nulls_last: bool = False


def reach_of(expression: Expression) -> Reach | None:
    """`None` if it may need any row."""
    name, options, inputs = expression.operation
    if not inputs or any(i.reads_rows for i in inputs[1:]):
        return None
    reach = None
    if name in _CUMULATIVE:
        reach = Reach(int(not options["reverse"]), int(options["reverse"]), accumulates=True)
    elif name in ("Shift", "ShiftAndFill", "PctChange") or (name, options) == ("Diff", "Ignore"):
        n = constant(inputs[1])
        reach = Reach(max(n, 0), max(-n, 0)) if isinstance(n, int) else None
    elif name == "FillNullWithStrategy" and isinstance(options, dict):
        ((direction, limit),) = options.items()
        n = 1 if limit is None else limit
        forward = direction == "Forward"
        reach = Reach(n if forward else 0, 0 if forward else n, accumulates=limit is None)
    elif name == "RollingExpr" and isinstance(options["function"], str):
        others = options["options"]["window_size"] - 1
        # With weights, Polars panics on fewer rows than its window.
        plain = options["options"]["weights"] is None
        reach = Reach(others, others * options["options"]["center"]) if plain else None
    return reach if reach and 0 <= max(reach.before, reach.after) <= _FARTHEST_ROWS else None


def counter_of(node: Tree) -> Callable[[pl.Expr], pl.Expr] | None:
    """For `pl.int_range(pl.len())` and the like: the same, from each row's place from 1."""
    name, options = operation_of(node)
    if name not in ("IntRange", "Repeat"):
        return None
    first, stop = inputs_of(node)
    if (start := built(first)).reads_rows:
        return None
    if name == "Repeat":
        same = start.polars.alias(built(node).name or "")
        return (lambda place: pl.when(place > 0).then(same)) if stop == "Len" else None
    sums = [start.polars + pl.len(), pl.len() + start.polars]
    fits = stop in (Expression.of(e).tree for e in sums) or (stop == "Len" and constant(start) == 0)
    if not fits or options["step"] != 1:
        return None
    dtype = pl.LazyFrame(schema={"x": pl.Null}).select(built(node).polars).collect_schema().dtypes()
    return lambda place: (start.polars.cast(pl.Int64) + place - 1).cast(dtype[0])


def in_simpler_terms(expression: Expression) -> Expression | None:
    """The same by way of operations that can be shared among tasks."""
    name, options, inputs = expression.operation
    if not inputs:
        return None
    values, place = inputs[0].polars, pl.int_range(pl.len())
    if name == "CumCount":
        return Expression.of(values.is_not_null().cast(pl.UInt32).cum_sum(**options))
    tests = {
        "IsUnique": pl.len() == 1,
        "IsDuplicated": pl.len() > 1,
        "IsFirstDistinct": place == 0,
        "IsLastDistinct": place == pl.len() - 1,
    }
    if name not in tests or expression.name is None:
        return _filled(name, options, inputs[0])
    kind, _, fields = inputs[0].operation
    fields = list(expanded(fields, None))
    apart = kind == "AsStruct" and all(field.name is not None for field in fields)
    keys = [field.polars for field in fields] if apart else [values]
    return Expression.of(tests[name].over(keys)).alias(expression.name)


def _filled(name: str, strategy: Any, input: Expression) -> Expression | None:
    values = input.polars
    if name == "FillNullWithStrategy" and strategy in ("Min", "Max"):
        return Expression.of(values.fill_null(values.min() if strategy == "Min" else values.max()))
    if name == "FillNullWithStrategy" and strategy == "Mean" and input.copies is not None:
        return Expression.of(values.fill_null(values.mean().cast(pl.dtype_of(values))))
    return None


def as_one_group(expression: Expression, *, whatever_keys: bool) -> OneGroup | None:
    """For an `over` or a `rank`. Unless `whatever_keys`, an `over` must have none."""
    name, options, inputs = expression.unnamed().operation
    if name == "Rank":
        return _rank(inputs[0], **options["options"])
    if name != "Over" or options["mapping"] != "GroupsToRows":
        return None
    if not whatever_keys and any(built(key).columns for key in options["partition_by"]):
        return None
    values = built(options["function"])
    if not options["order_by"]:
        return OneGroup(values, [])
    by, flags = options["order_by"]
    kind, encoding = operation_of(by)
    if kind == "RowEncode":
        each = encoding["variant"]["Ordered"]
        flags = {flag: each[flag][0] for flag in ("descending", "nulls_last")}
    order_by = inputs_of(by) if kind == "RowEncode" else [by]
    return OneGroup(values, list(map(built, order_by)), flags["descending"], flags["nulls_last"])


def _rank(input: Expression, method: str, descending: bool) -> OneGroup | None:
    values, place = input.polars, pl.int_range(pl.len()) + 1
    starts, ends = values.ne_missing(values.shift()), values.ne_missing(values.shift(-1))
    least = pl.when(starts).then(place).forward_fill()
    most = pl.when(ends).then(place).backward_fill()
    ranks = {"Ordinal": place, "Min": least, "Max": most, "Average": (least + most) / 2}
    ranks["Dense"] = starts.cum_sum()
    if method not in ranks:
        return None
    rank = Expression.of(pl.when(values.is_not_null()).then(ranks[method]))
    return OneGroup(rank, [input], descending, nulls_last=True)


def constant(expression: Expression) -> Any:
    return pl.select(expression.polars).item()
