"""Taking aggregations apart, so that each task can do its share before the shuffle.

It works on Polars' serialised form of an expression. A form that it does not know is left whole,
and is then computed after the shuffle from the rows themselves, which is slower and as exact.
"""

import io
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import polars as pl

Tree = Any
_WIDE = pl.Int128
_MERGED_BY_THEMSELVES = ("Min", "Max", "First", "Last", "FirstNonNull", "LastNonNull")
_OWN_SCOPE = ("evaluation",)
_LEAVES = ("Literal", "Column", "Selector")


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
    """One expression for each output column, named as Polars would name it."""
    values = pl.LazyFrame(schema={n: dtype for n, dtype in schema.items() if n not in keys})
    everything = pl.LazyFrame(schema=schema)
    expanded: list[pl.Expr] = []
    for expression in expressions:
        trees = [_tree(expression)]
        selectors = _found(trees[0], lambda node: "Selector" in node)
        if selectors and all(selector == selectors[0] for selector in selectors):
            named = "ByName" in selectors[0]["Selector"]
            names = (
                (everything if named else values).select(_expression(selectors[0])).collect_schema()
            )
            outputs = (everything if named else values).select(expression).collect_schema()
            if len(outputs) == len(names) and "horizontal" not in str(expression):
                trees = [_replaced(trees[0], selectors[0], {"Column": name}) for name in names]
        expanded += map(_expression, trees)
    return expanded


def with_exact_sums(expression: pl.Expr, schema: pl.Schema) -> pl.Expr:
    """Polars lets a sum of integers wrap round. This one is an Int64, or else an error."""

    def widen(node: Tree) -> Tree:
        if isinstance(node, list):
            return list(map(widen, node))
        if not isinstance(node, dict) or any(leaf in node for leaf in _LEAVES):
            return node
        node = {key: value if key in _OWN_SCOPE else widen(value) for key, value in node.items()}
        if "Sum" in _aggregation(node):
            values = _expression(node["Agg"]["Sum"])
            if not values.meta.has_multiple_outputs() and _dtype(values, schema).is_integer():
                return _tree(_narrowed(values.cast(_WIDE).sum(), _dtype(values, schema)))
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
    if kind in ("Cast", "RenameAlias"):
        return (
            {kind: body | {"expr": within(body["expr"])}}
            if kind == "Cast"
            else within(body["expr"])
        )
    if kind == "BinaryExpr":
        return {kind: body | {side: within(body[side]) for side in ("left", "right")}}
    if kind == "Function" and _works_row_by_row(node):
        return {kind: body | {"input": list(map(within, body["input"]))}}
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
    if kind == "Sum" and (dtype.is_integer() or dtype == pl.Boolean):
        return _narrowed(steps.state(values.cast(_WIDE).sum(), pl.Expr.sum), dtype)
    if kind == "Sum":
        return steps.state(aggregate, pl.Expr.sum)
    if kind == "Mean" and (dtype.is_numeric() or dtype == pl.Boolean):
        exact = _WIDE if dtype.is_integer() or dtype == pl.Boolean else dtype
        total = steps.state(
            values.cast(pl.Float64 if dtype.is_float() else exact).sum(), pl.Expr.sum
        )
        count = _counted(values.count(), steps)
        return (
            pl.when(count > 0).then(total.cast(pl.Float64) / count).cast(_dtype(aggregate, schema))
        )
    # After a filter, a task's "first" may be of no rows at all, and must not win.
    if kind in _MERGED_BY_THEMSELVES and values.meta.is_length_preserving(schema=schema):
        tree, inner = _tree(aggregate), _tree(values)
        return steps.state(
            aggregate, lambda state: _expression(_replaced(tree, inner, _tree(state)))
        )
    raise _WholeRowsNeeded


def _counted(count: pl.Expr, steps: Steps) -> pl.Expr:
    return steps.state(count.cast(pl.Int64), pl.Expr.sum)


def _narrowed(total: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    return total if dtype == _WIDE else total.cast(pl.UInt64 if dtype == pl.UInt64 else pl.Int64)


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
    return pl.LazyFrame(schema=schema).select(expression).collect_schema().dtypes()[0]


def _found(node: Tree, wanted: Callable[[Tree], bool]) -> list[Tree]:
    if isinstance(node, dict) and wanted(node):
        return [node]
    children = node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
    return [found for child in children for found in _found(child, wanted)]


def _replaced(node: Tree, old: Tree, new: Tree) -> Tree:
    if node == old:
        return new
    if isinstance(node, dict):
        return {key: _replaced(value, old, new) for key, value in node.items()}
    return [_replaced(item, old, new) for item in node] if isinstance(node, list) else node


def _tree(expression: pl.Expr) -> Tree:
    return json.loads(expression.meta.serialize(format="json"))


def _expression(tree: Tree) -> pl.Expr:
    return pl.Expr.deserialize(io.StringIO(json.dumps(tree)), format="json")
