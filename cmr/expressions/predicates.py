"""What a predicate says about its columns."""

from collections.abc import Collection
from functools import lru_cache
from typing import NamedTuple

import polars as pl

from cmr.expressions.expression import DIVISIONS, Expression, all_of, any_of, built
from cmr.expressions.trees import bare, column_in, find, is_constant, kind_of, operation_of

_LONG_CHAIN = 32
_COMPARISONS = {"Eq": "==", "Lt": "<", "LtEq": "<=", "Gt": ">", "GtEq": ">="}
_MIRRORED = {"==": "==", "<": ">", "<=": ">=", ">": "<", ">=": "<="}


class Comparison(NamedTuple):
    """A column against constants."""

    column: str
    operator: str
    """One of == < <= > >= between in."""
    values: list[pl.Expr]


def implied(predicate: Expression, columns: Collection[str]) -> Expression | None:
    """A predicate on those columns alone, which holds wherever this one does."""
    if predicate.columns and all(name in columns for name in predicate.columns):
        return predicate
    options = []
    for option in predicate.disjuncts():
        own = [c for c in option.conjuncts() if c.columns and all(n in columns for n in c.columns)]
        if not own:
            return None
        options.append(all_of(own))
    return any_of(options)


def balanced(predicate: Expression) -> Expression:
    """Polars takes quadratic time over a long chain of `|`."""
    options = predicate.disjuncts()
    return any_of(options) if len(options) > _LONG_CHAIN else predicate


@lru_cache(maxsize=1024)
def comparison(predicate: Expression) -> Comparison | None:
    kind, body = kind_of(bare(predicate.tree))
    if kind == "BinaryExpr" and (operator := _COMPARISONS.get(body["op"])):
        first, *values = body["left"], body["right"]
        if is_constant(first):
            first, values, operator = values[0], [first], _MIRRORED[operator]
    elif kind == "Function" and (name := operation_of({kind: body})[0]) in (
        "IsBetween",
        "IsIn",
    ):
        operator, (first, *values) = "in" if name == "IsIn" else "between", body["input"]
        if find(body["function"], "nulls_equal") == [{"nulls_equal": True}]:
            return None
    else:
        return None
    if (compared := column_in(first)) is None or not all(map(is_constant, values)):
        return None
    return Comparison(compared, operator, [built(value).polars for value in values])


def in_any_type(predicate: Expression) -> Expression | None:
    """As a hint for a column that has equal values, in a type that may be another.

    It must only compare with constants that no type rounds, and an enum has its own order.
    """
    terms = [comparison(term) for option in predicate.disjuncts() for term in option.conjuncts()]
    kinds = set()
    for term in terms:
        for value in term.values if term else ():
            dtype = pl.LazyFrame().select(value).collect_schema().dtypes()[0]
            item = getattr(dtype, "inner", dtype)
            text = item == pl.String and term and term.operator in ("==", "in")
            kinds.add("plain" if text or item.is_integer() else item.base_type())
    if not all(terms) or not kinds <= {"plain", pl.Date}:
        return None
    # A date means another instant in another zone. This form skips folders, but no row group.
    return Expression.of(~~predicate.polars) if pl.Date in kinds else predicate


def tells_zeros_apart(predicate: Expression) -> bool:
    """Whether it might differ for 0.0 and -0.0, which are one key."""
    operators = {node["BinaryExpr"]["op"] for node in find(predicate.tree, "BinaryExpr")}
    return bool(operators & DIVISIONS or find(predicate.tree, "Cast")) and not comparison(predicate)


def equated(predicate: Expression) -> tuple[str, str] | None:
    """The columns of `a == b`."""
    kind, body = kind_of(bare(predicate.tree))
    if kind != "BinaryExpr" or body["op"] != "Eq":
        return None
    left, right = column_in(body["left"]), column_in(body["right"])
    return None if left is None or right is None else (left, right)
