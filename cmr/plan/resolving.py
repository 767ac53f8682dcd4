"""What makes a declared plan definite once its sources are open. These are not optional rules."""

from collections.abc import Sequence

from cmr.errors import UsageError
from cmr.frames.checks import polars_errors
from cmr.frames.expressions import Expression, column
from cmr.plan.joins import Join
from cmr.plan.nodes import Node
from cmr.plan.projections import Computed, Filter, Rename, Select, renaming
from cmr.plan.tables import Aggregate


def resolved(node: Node) -> Node:
    """Selectors become columns, and a join is told its keys."""
    schema = node.input.schema if node.inputs else None
    match node:
        case Computed():
            return node.on(node.input, expressions=_expanded(node.expressions, node))
        case Rename() if schema:
            names = renaming(node.names, schema, strict=True)
            return Select(node.inputs, tuple(column(old).alias(new) for old, new in names.items()))
        case Filter():
            return _safe_terms_first(node)
        case Aggregate():
            return node.on(node.input, aggregation=node.aggregation.expanded(schema))
        case Join() if not node.has_keys:
            left, right = (input.indexed_by for input in node.inputs)
            if not left or left != right:
                raise UsageError(
                    "join needs on=, unless both tables are indexed by the same columns."
                )
            return node.on(*node.inputs, type=node.type._replace(on=(left, right)))
    return node


def _expanded(expressions: Sequence[Expression], node: Computed | Filter) -> tuple[Expression, ...]:
    with polars_errors(node.verb):
        return tuple(each for e in expressions for each in e.expanded(node.input.schema))


def _safe_terms_first(filter: Filter) -> Node:
    """A term that can raise sees only the rows that the others have let through."""
    terms = [t.balanced() for e in _expanded(filter.expressions, filter) for t in e.conjuncts()]
    if filter.calls_user:
        return filter
    node = filter.input
    for risky in (False, True):
        if some := [term for term in terms if term.can_raise(filter.input.schema) == risky]:
            node = Filter((node,), tuple(some))
    return node
