"""Replacing the aggregates inside an expression."""

from collections.abc import Callable, Collection
from contextlib import suppress

import polars as pl

from cmr.expressions.expression import Expression, built, rewritten
from cmr.expressions.trees import (
    NAMINGS,
    Effect,
    Tree,
    deep,
    effect_of,
    find,
    inputs_of,
    kind_of,
    mapped,
    operation_of,
    with_inputs,
)


class _NeedsRows(Exception):
    pass


def around(
    expression: Expression, names: Collection[str], inner: pl.Expr
) -> tuple[Expression, pl.Expr] | None:
    """If all that it reads goes through one such operation: that, and the rest of `inner`."""
    named = (node for node in find(expression.tree, "Function") if operation_of(node)[0] in names)
    found = [node for node in named if effect_of(node) is Effect.RESIZE]
    if not found:
        return None

    def with_(tree: Tree) -> Expression:
        return rewritten(expression.tree, lambda node: tree if node == found[0] else None)

    rest = with_(Expression.of(pl.lit(0)).tree)
    if rest.reads_rows:
        return None
    return built(found[0]), with_(Expression.of(inner).tree).polars


def with_aggregates(expression: Expression, replace: Callable[[Expression], pl.Expr]) -> Expression:
    """With each aggregate over the table's rows replaced, the innermost first."""

    def visit(node: Tree) -> Tree:
        if kind_of(node)[0] != "Agg":
            return None
        inner = mapped(node["Agg"], visit, into_scopes=False)
        return Expression.of(replace(built({"Agg": inner}))).tree

    with deep():
        return built(mapped(expression.tree, visit, into_scopes=False))


def over_aggregates(
    expression: Expression, replace: Callable[[Expression], pl.Expr | None]
) -> pl.Expr | None:
    """The same, if it is only arithmetic over aggregates, and `replace` takes them all."""

    def visit(node: Tree) -> Tree:
        kind, effect = kind_of(node)[0], effect_of(node)
        if effect is Effect.AGGREGATE and (new := replace(built(node))) is not None:
            return Expression.of(new).tree
        if kind in NAMINGS:
            return visit(*inputs_of(node))
        if kind in ("Literal", "BinaryExpr", "Ternary", "Cast") and effect is Effect.ELEMENTWISE:
            if not find(node.get("Cast", {}).get("dtype"), "Column"):
                return with_inputs(node, visit)
        elif kind == "Function" and effect is Effect.ELEMENTWISE:
            # Each keeps its name, which `pl.struct` makes a field's.
            return with_inputs(node, lambda i: {"Alias": [visit(i), built(i).name or ""]})
        raise _NeedsRows

    with deep(), suppress(_NeedsRows):
        return built(visit(expression.tree)).polars
    return None
