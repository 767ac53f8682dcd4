"""Limit pushdown: telling scans and functions how few rows a `head` needs.

It decides which records a function is called with, so it always runs, unlike the optional rules.
"""

from collections.abc import Sequence
from typing import NamedTuple

from cmr.plan.nodes import Apply, Limit, Node, Scan, Union
from cmr.plan.rewriting import Plan, Rewrite, top_down


class _RequiredRows(NamedTuple):
    whole: bool = True
    n: int | None = None
    steps: tuple[Node, ...] = ()
    """The Polars steps between this node and the limit, after which the `n` rows are counted."""


def mark_limits(plan: Plan) -> Plan:
    return top_down(plan, _RequiredRows(), _rewrite, _merge)


def _merge(needs: Sequence[_RequiredRows]) -> _RequiredRows:
    return _RequiredRows(any(need.whole for need in needs))


def _rewrite(node: Node, need: _RequiredRows) -> Rewrite[_RequiredRows]:
    below = _RequiredRows(need.whole or node.reads_all)
    if isinstance(node, Scan):
        limit = None if any(step.drops_rows for step in need.steps) else need.n
        return Rewrite([], lambda: node.on(whole=need.whole, limit=limit))
    node = node if need.whole else node.stopping_early()
    if isinstance(node, Limit):
        below = _RequiredRows(
            False, node.n or None
        )  # With no rows to show, the types come from all.
    elif need.n and node.row_by_row and not node.calls_user and not node.has_selectors:
        below = need._replace(steps=(node, *need.steps))
    elif isinstance(node, Union) or (isinstance(node, Apply) and node.keeps_count):
        below = need
    elif need.n and not node.schema:
        node = node.stopping_after(need.n, need.steps)
    return Rewrite([(input, below) for input in node.inputs], node.on)
