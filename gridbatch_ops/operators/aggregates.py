"""Taking aggregations apart, so that each task can do its share before the shuffle.

It works on Polars' serialised form of an expression. A form that it does not know is left whole,
and is then computed after the shuffle from the rows themselves, which is slower and as exact.
"""

import io
import json
import math
import struct
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from typing import Any

import polars as pl
import polars.selectors as cs

from cmr.errors import UsageError
from cmr.frames.schemas import side_by_side

Tree = Any
_WIDE = pl.Int128
OVERFLOW = "__cmr_overflow"
"""An error that mentions this is from a sum that its type cannot hold."""
_SAFE_DIGITS = 24  # It would take 10**14 rows of such decimals to overflow.
_NO_VALUES = "__cmr_no_values"
_MERGED_BY_THEMSELVES = ("Min", "Max", "First", "Last", "FirstNonNull", "LastNonNull")
_OWN_SCOPE = ("evaluation",)
_LEAVES = ("Literal", "Column", "Selector")
_SELECTED = "__cmr_selected:"
# JSON has no infinity or NaN, so in a tree these arbitrary numbers stand for them.
_STAND_INS = [(math.inf, 7.310593e-33), (-math.inf, 7.420683e-33), (math.nan, 7.530773e-33)]


class _WholeRowsNeeded(Exception):
    pass


@dataclass
class Steps:
    """Partial results by name, how two of each merge, and the answers in terms of them."""

    partial: list[pl.Expr] = field(default_factory=list)
    merge: list[pl.Expr] = field(default_factory=list)
    final: list[pl.Expr] = field(default_factory=list)

    def state(self, partial: pl.Expr, merge: Callable[[pl.Expr], pl.Expr]) -> pl.Expr:
        name = f"__cmr_state{len(self.partial)}"
        self.partial.append(partial.alias(name))
        self.merge.append(merge(pl.col(name)))
        return pl.col(name)


def expand(expressions: Sequence[pl.Expr], schema: pl.Schema, keys: Sequence[str]) -> list[pl.Expr]:
    """One expression for each output column, wherever Polars agrees that they mean the same."""
    rows = pl.LazyFrame(schema=schema)
    expanded: list[pl.Expr] = []
    for expression in expressions:
        tree = _tree(expression)
        selectors = _found(tree, lambda node: "Selector" in node)
        if not selectors:
            expanded.append(expression)
            continue
        selected = [_selected(_expression(selector), rows, keys) for selector in selectors]
        by_name = [_tree(cs.by_name(names).as_expr()) for names in selected]
        whole = _expression(_replaced(tree, selectors, by_name))
        apart = [
            _expression(_replaced(tree, selectors, [{"Column": name} for name in names]))
            for names in zip(*selected, strict=False)
        ]
        expanded += apart if _plan(rows, apart) == _plan(rows, [whole]) else [whole]
    return expanded


def _selected(selector: pl.Expr, rows: pl.LazyFrame, keys: Sequence[str]) -> list[str]:
    """Inside `agg`, some kinds of selector pass over the keys and some do not."""
    groups = rows.group_by(pl.lit(0).alias(key) for key in keys or ["__cmr_all"])
    names = groups.agg(selector.name.prefix(_SELECTED)).collect_schema()
    return [name.removeprefix(_SELECTED) for name in names if name.startswith(_SELECTED)]


def _plan(rows: pl.LazyFrame, expressions: list[pl.Expr]) -> object:
    try:
        return rows.select(expressions).explain(optimized=False)
    except pl.exceptions.PolarsError:
        return object()


def with_exact_sums(expression: pl.Expr, schema: pl.Schema) -> pl.Expr:
    """Polars lets a sum of integers wrap round. This one is exact, or else an error."""

    def widen(node: Tree) -> Tree:
        if isinstance(node, list):
            return list(map(widen, node))
        if not isinstance(node, dict) or any(leaf in node for leaf in _LEAVES):
            return node
        node = {key: value if key in _OWN_SCOPE else widen(value) for key, value in node.items()}
        if "Sum" in _aggregation(node):
            values = _expression(node["Agg"]["Sum"])
            dtypes = _dtypes(values, schema)
            if len(set(dtypes)) > 1 and all(dtype.is_integer() for dtype in dtypes):
                common = _WIDE() if any(map(_can_overflow, dtypes)) else pl.Int64()
                return _tree(_sum(values.cast(_WIDE), common, pl.Expr.sum))
            if len(set(dtypes)) == 1:
                return _tree(_sum(values, dtypes[0], pl.Expr.sum))
            if any(dtype.is_integer() for dtype in dtypes):
                raise UsageError(f"agg: sum the integer columns of {values} apart from the rest.")
        return node

    return _expression(widen(_tree(expression)))


def take_apart(expressions: Sequence[pl.Expr], schema: pl.Schema) -> Steps | None:
    steps = Steps()
    try:
        for expression in expressions:
            if expression.meta.has_multiple_outputs():
                return None
            final = _expression(_over_states(_tree(expression), schema, steps))
            steps.final.append(final.alias(expression.meta.output_name()))
    except _WholeRowsNeeded:
        return None

    return steps if steps.partial or not expressions else None


def _over_states(node: Tree, schema: pl.Schema, steps: Steps) -> Tree:
    """The same value, computed from partial results."""
    if node == "Len":
        return _tree(_counted(pl.len(), steps))
    if not isinstance(node, dict) or len(node) != 1:
        raise _WholeRowsNeeded
    ((kind, body),) = node.items()
    within = partial(_over_states, schema=schema, steps=steps)
    if kind == "Agg":
        return _tree(_from_states(_expression(node), next(iter(body)), schema, steps))
    if kind == "Literal" and _expression(node).meta.is_scalar():
        return node
    if kind == "Alias":
        return within(body[0])
    if kind == "RenameAlias":
        return within(body["expr"])
    if kind == "Cast" and "Literal" in body["dtype"]:
        return {kind: body | {"expr": within(body["expr"])}}
    if kind == "BinaryExpr":
        return {kind: body | {side: within(body[side]) for side in ("left", "right")}}
    if kind == "Function" and _works_row_by_row(node):
        # Each keeps its name, which `pl.struct` makes a field's.
        named = [{"Alias": [within(i), _expression(i).meta.output_name()]} for i in body["input"]]
        return {kind: body | {"input": named}}
    raise _WholeRowsNeeded


def _from_states(aggregate: pl.Expr, kind: str, schema: pl.Schema, steps: Steps) -> pl.Expr:
    values, *others = aggregate.meta.pop()
    if (
        others
        or not values.meta.is_row_separable(schema=schema)
        or values.meta.is_scalar(schema=schema)
    ):
        raise _WholeRowsNeeded
    dtype = _dtype(values, schema)
    if kind == "Count":
        return _counted(aggregate, steps)

    def summed(addends: pl.Expr) -> pl.Expr:
        return steps.state(addends.sum(), pl.Expr.sum)

    if kind == "Sum":
        return _sum(values, dtype, summed)
    if kind == "Mean" and (dtype.is_numeric() or dtype == pl.Boolean):
        if _can_overflow(dtype):
            exact, rough, wrapped = _wide_sums(values, summed)
            total = pl.when(wrapped).then(rough).otherwise(exact.cast(pl.Float64))
            total /= 10.0 ** getattr(dtype, "scale", 0)
        else:
            total = summed(
                values
                if dtype.is_decimal()
                else values.cast(pl.Float64 if dtype.is_float() else _WIDE)
            )
        count = _counted(values.count(), steps)
        return (
            pl.when(count > 0).then(total.cast(pl.Float64) / count).cast(_dtype(aggregate, schema))
        )
    # After a filter, a task's "first" may be of no rows at all, and must not win.
    if kind in _MERGED_BY_THEMSELVES and values.meta.is_length_preserving(schema=schema):
        tree, inner = _tree(aggregate), _tree(values)
        return steps.state(
            aggregate, lambda state: _expression(_replaced(tree, [inner], [_tree(state)]))
        )
    raise _WholeRowsNeeded


def _counted(count: pl.Expr, steps: Steps) -> pl.Expr:
    return steps.state(count.cast(pl.Int64), pl.Expr.sum)


def _sum(values: pl.Expr, dtype: pl.DataType, summed: Callable[[pl.Expr], pl.Expr]) -> pl.Expr:
    """`summed` adds up an expression over a whole group."""
    if _can_overflow(dtype):
        total, _, unfit = _wide_sums(values, summed)
        if dtype.is_decimal():
            unfit |= total.cast(pl.Decimal(38, 0), strict=False).is_null()
            total = summed(values)
        return _unless(unfit, total)
    if isinstance(dtype, pl.Duration):
        ticks = summed(values.to_physical().cast(_WIDE)).cast(pl.Int64, strict=False)
        return _unless(ticks.is_null(), ticks.cast(dtype))
    if dtype.is_integer() or dtype in (pl.Boolean, pl.Null):
        return summed(values.cast(_WIDE)).cast(pl.UInt64 if dtype == pl.UInt64 else pl.Int64)
    return summed(values)


def _can_overflow(dtype: pl.DataType) -> bool:
    """Whether a sum might not fit 128 bits."""
    if isinstance(dtype, pl.Decimal):
        return (dtype.precision or 38) > _SAFE_DIGITS
    return dtype in (pl.Int128, pl.UInt128)


def _wide_sums(
    values: pl.Expr, summed: Callable[[pl.Expr], pl.Expr]
) -> tuple[pl.Expr, pl.Expr, pl.Expr]:
    """The sum in 128 bits, the sum in floats, and whether the first has wrapped round."""
    exact, rough = summed(values.to_physical()), summed(values.to_physical().cast(pl.Float64))
    # Wrapping is out by a multiple of 2**128, and rounding by far less.
    return exact, rough, (exact.cast(pl.Float64) - rough).abs() > 2.0**126


def _unless(overflowed: pl.Expr, total: pl.Expr) -> pl.Expr:
    """An expression can raise only by failing, as this cast of text to a number does."""
    failure = pl.when(overflowed).then(pl.lit(OVERFLOW)).cast(pl.Int8)
    return pl.when(failure.is_null()).then(total)


def of_nothing(expressions: Sequence[pl.Expr]) -> pl.DataFrame:
    """The one row of answers for a table with no rows, whose columns are unknown."""
    trees = list(map(_tree, expressions))
    names = [name for e in expressions for name in e.meta.root_names()]
    for selector in _found(trees, lambda node: "ByName" in node):
        names += selector["ByName"]["names"]
    expanded = expand(expressions, pl.Schema(dict.fromkeys(names, pl.Int64())), ())
    return side_by_side(_of_nothing(e) for e in expanded if not e.meta.has_multiple_outputs())


def _of_nothing(expression: pl.Expr) -> pl.Series:
    name, tree = expression.meta.output_name(), _tree(expression)
    # What is aggregated does not matter when there is none of it, and its type is unknown.
    inputs = [_expression(node).meta.pop()[-1] for node in _found(tree, _aggregation)]
    read = [_tree(values) for values in inputs if values.meta.root_names()]
    simple = _expression(_replaced(tree, read, [{"Column": _NO_VALUES}] * len(read)))
    for dtype in (pl.Int64, pl.Boolean, pl.String, pl.Null):
        schema = dict.fromkeys(simple.meta.root_names(), dtype) | {_NO_VALUES: pl.Int64}
        with suppress(pl.exceptions.PolarsError):
            answer = whole_table(pl.DataFrame(schema=schema), [simple]).to_series().alias(name)
            if not answer.has_nulls():
                return answer.cast(pl.Int64) if answer.dtype == pl.UInt32 else answer
    return pl.Series(name, [None])


def whole_table(frame: pl.DataFrame, expressions: Sequence[pl.Expr]) -> pl.DataFrame:
    """One row, with a list wherever an expression gives several values, as in a group."""
    return frame.select(
        e if e.meta.is_scalar(schema=frame.schema) else e.implode() for e in expressions
    )


def _works_row_by_row(function: Tree) -> bool:
    body = function["Function"]
    bare = _expression({"Function": body | {"input": [{"Column": "x"} for _ in body["input"]]}})
    try:
        return bare.meta.is_row_separable() and bare.meta.is_length_preserving()
    except pl.exceptions.PolarsError:
        return False


def _aggregation(node: Tree) -> Tree:
    return node.get("Agg", {})


def _dtype(expression: pl.Expr, schema: pl.Schema) -> pl.DataType:
    return _dtypes(expression, schema)[0]


def _dtypes(expression: pl.Expr, schema: pl.Schema) -> list[pl.DataType]:
    return pl.LazyFrame(schema=schema).select(expression).collect_schema().dtypes()


def _found(node: Tree, wanted: Callable[[Tree], bool]) -> list[Tree]:
    if isinstance(node, dict) and wanted(node):
        return [node]
    children = node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
    return [found for child in children for found in _found(child, wanted)]


def _replaced(node: Tree, old: list[Tree], new: list[Tree]) -> Tree:
    if node in old:
        return new[old.index(node)]
    if isinstance(node, dict):
        return {key: _replaced(value, old, new) for key, value in node.items()}
    return [_replaced(item, old, new) for item in node] if isinstance(node, list) else node


def _tree(expression: pl.Expr) -> Tree:
    return json.loads(_swapped(expression, _STAND_INS).meta.serialize(format="json"))


def _expression(tree: Tree) -> pl.Expr:
    expression = pl.Expr.deserialize(io.StringIO(json.dumps(tree)), format="json")
    return _swapped(expression, [(new, old) for old, new in _STAND_INS])


def _swapped(expression: pl.Expr, floats: Sequence[tuple[float, float]]) -> pl.Expr:
    """With some floats in place of others. The binary form is MessagePack, which tags each."""
    data = original = expression.meta.serialize()
    for pair, (tag, layout) in product(floats, [(b"\xca", ">f"), (b"\xcb", ">d")]):
        old, new = (tag + struct.pack(layout, number) for number in pair)
        data = data.replace(old, new)
    return expression if data == original else pl.Expr.deserialize(io.BytesIO(data))
