"""The rules, in the order that they run. Each is a pure function from a plan to an equal one."""

from collections.abc import Callable, Sequence

from cmr.plan.columns import prune_columns
from cmr.plan.distinct import count_distinct_values
from cmr.plan.nodes import Limit, Node
from cmr.plan.ordering import relax_order, thin_early
from cmr.plan.predicates import push_filters, push_join_keys
from cmr.plan.projections import Projection
from cmr.plan.rewriting import Plan, Rewrite, count_readers, inputs_first, top_down
from cmr.plan.tables import Sort
from cmr.plan.totals import broadcast_group_totals

LARGEST_TOP_K = 100_000


def top_k(plan: Plan) -> Plan:
    """A sort under a small limit keeps only that many rows in each task, and shuffles none."""
    readers = count_readers(inputs_first(plan))

    def rewrite(node: Node, n: int) -> Rewrite[int]:
        if isinstance(node, Sort) and n and not node.within_chunks and readers[node] == 1:
            return Rewrite([(node.input, 0)], lambda input: node.on(input, limit=n))
        below = n if isinstance(node, Projection) and not (node.can_raise or node.drops_rows) else 0
        if isinstance(node, Limit) and node.n <= LARGEST_TOP_K:
            below = max(node.n, 1)
        return Rewrite([(input, below) for input in node.inputs], node.on)

    return top_down(plan, 0, rewrite, lambda _: 0)


RULES: Sequence[Callable[[Plan], Plan]] = (
    push_filters,
    broadcast_group_totals,
    count_distinct_values,
    top_k,
    thin_early,
    relax_order,
    prune_columns,
    push_join_keys,
)


def optimized(plan: Plan) -> Plan:
    for rule in RULES:
        plan = rule(plan)
    return plan
