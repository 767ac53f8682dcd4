"""A window that only aggregates, as an aggregation that is joined back to the rows.

Where the groups are few, their totals are broadcast, and the rows themselves never move.
"""

from collections import Counter

import polars as pl

from cmr.expressions.aggregates import over_aggregates
from cmr.expressions.expression import Expression
from cmr.expressions.terms import Length, length_of, needs_other_rows
from cmr.expressions.windows import as_one_group
from cmr.plan import windows
from cmr.plan.aggregates import Aggregation
from cmr.plan.groups import Grouped
from cmr.plan.joins import Join, JoinType
from cmr.plan.nodes import Node
from cmr.plan.rewriting import Plan, bottom_up, inputs_first
from cmr.plan.tables import Aggregate
from cmr.plan.windows import Window

_IN_PARTS = ("Sum", "Mean", "Min", "Max", "Std", "Var", "Any", "All", "First", "Last")


def broadcast_group_totals(plan: Plan) -> Plan:
    groupings = Counter(_keys_of(node) for node in inputs_first(plan))

    def change(node: Node) -> Node:
        if not isinstance(node, Window) or node.stays or not (keys := node.key_names):
            return node
        # Another step that brings these groups together would share its shuffle with a window.
        shares = any(
            other and other <= set(keys) and n > (other == set(keys))
            for other, n in groupings.items()
        )
        if shares or node.input.size.bytes < windows.WORTH_TWO_PASSES_BYTES:
            return node
        totals = [_total(term) for term in node.expressions]
        if None in totals:
            return node
        groups = Aggregate(node.inputs, Aggregation(keys, tuple(filter(None, totals)), keys))
        type = JoinType("left", (keys, keys), nulls_equal=True)
        return Join((node.input, groups), type, together=False, ordered=node.ordered)

    return bottom_up(plan, change)


def _keys_of(node: Node) -> frozenset[str]:
    return frozenset(node.key_names or () if isinstance(node, Grouped) else ())


def _total(term: Expression) -> Expression | None:
    one = as_one_group(term, whatever_keys=True)
    if not one or one.order_by or term.name is None or length_of(one.values) is not Length.ONE:
        return None
    total = over_aggregates(one.values, _as_in_a_window)
    return None if total is None else Expression.of(total).alias(term.name)


def _as_in_a_window(aggregate: Expression) -> pl.Expr | None:
    """The aggregate in the type that a window gives it. `None` if it has no partial results."""
    kind, _, inputs = aggregate.operation
    if any(map(needs_other_rows, inputs)):
        return None
    if kind in ("Len", "Count", "NullCount"):
        return aggregate.polars.cast(pl.UInt32)
    return aggregate.polars if kind in _IN_PARTS else None
