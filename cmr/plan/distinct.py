"""A whole table's `n_unique`, as a count of its distinct values, which every task can share in."""

from dataclasses import replace
from functools import reduce

import polars as pl

from cmr.expressions.expression import Expression, column
from cmr.expressions.terms import Length, length_of, needs_other_rows
from cmr.plan import windows
from cmr.plan.aggregates import Aggregation
from cmr.plan.groups import GroupLimit
from cmr.plan.nodes import Node
from cmr.plan.projections import Select
from cmr.plan.rewriting import Plan, bottom_up
from cmr.plan.tables import Aggregate

_MOST_SHUFFLES = 16


def count_distinct_values(plan: Plan) -> Plan:
    return bottom_up(plan, _changed)


def _changed(node: Node) -> Node:
    if not isinstance(node, Aggregate) or node.aggregation.keys or node.calls_user:
        return node
    every = node.aggregation.expressions
    counts = [expression for expression in every if _counts_distinct(expression)]
    large = node.input.size.bytes >= windows.WORTH_TWO_PASSES_BYTES
    if not (large and 0 < len(counts) <= _MOST_SHUFFLES and all(e.name is not None for e in every)):
        return node
    rows = [_counted(node.input, expression) for expression in counts]
    if rest := tuple(expression for expression in every if expression not in counts):
        rows.append(node.on(node.input, aggregation=replace(node.aggregation, expressions=rest)))
    row = reduce(lambda first, second: windows.WithAggregates((first, second)), rows)
    return Select((row,), tuple(column(expression.name or "") for expression in every))


def _counts_distinct(expression: Expression) -> bool:
    kind, _, inputs = expression.unnamed().operation
    if kind != "NUnique" or length_of(expression) is not Length.ONE:
        return False
    return not needs_other_rows(inputs[0]) and bool(inputs[0].columns)


def _counted(rows: Node, count: Expression) -> Node:
    values = Select((rows,), (count.unnamed().operation.inputs[0].alias("value"),))
    distinct = GroupLimit((values,), (column("value"),), False, 1, "first")
    length = Expression.of(pl.len().alias(count.name or ""))
    return Aggregate((distinct,), Aggregation((), (length,), ()))
