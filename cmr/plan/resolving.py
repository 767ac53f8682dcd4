"""What makes a declared plan definite once its sources are open. These are not optional rules."""

from cmr.errors import UsageError
from cmr.expressions.expression import Expression, column, expanded, require_row_by_row
from cmr.expressions.predicates import balanced
from cmr.frames.checks import polars_errors
from cmr.plan.groups import Grouped, names_of_keys
from cmr.plan.joins import Join
from cmr.plan.nodes import Node, Schema, Union, union
from cmr.plan.projections import Computed, Filter, Rename, Select, WithColumns, renaming
from cmr.plan.tables import Aggregate
from cmr.plan.windows import in_steps


def resolved(node: Node) -> Node:
    """Selectors become columns, windows steps of their own, and a join is told its keys."""
    schema = node.input.schema if node.inputs else None
    match node:
        case Computed() | Filter():
            with polars_errors(node.verb):
                step = node.on(node.input, expressions=expanded(node.expressions, schema))
            return _last_step(in_steps(step))
        case Grouped() if schema:
            keys = tuple(map(column, names_of_keys(node.keys, schema, "group_by")))
            return node.on(node.input, keys=keys)
        case Rename() if schema:
            names = renaming(node.names, schema, node.strict)
            return Select(node.inputs, tuple(column(old).alias(new) for old, new in names.items()))
        case Union() if node.how:
            return union([_cast_to(node.schema, input) for input in node.inputs])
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


def _cast_to(schema: Schema | None, rows: Node) -> Node:
    own = rows.schema if schema and rows.schema else {}
    wider = {name: dtype for name, dtype in (schema or {}).items() if own.get(name, dtype) != dtype}
    casts = tuple(Expression.of(column(name).polars.cast(dtype)) for name, dtype in wider.items())
    return WithColumns((rows,), casts) if casts else rows


def _last_step(node: Node) -> Node:
    if isinstance(node, Rename):  # It drops the hidden columns.
        return resolved(node.on(_last_step(node.input)))
    if isinstance(node, Computed | Filter):
        require_row_by_row(node.verb, node.expressions, node.input.schema)
    return _safe_terms_first(node) if isinstance(node, Filter) else node


def _safe_terms_first(filter: Filter) -> Node:
    """A term that can raise sees only the rows that the others have let through."""
    terms = [balanced(t) for e in filter.expressions for t in e.conjuncts()]
    if filter.calls_user:
        return filter
    node = filter.input
    for risky in (False, True):
        if some := [term for term in terms if term.can_raise(filter.input.schema) == risky]:
            node = Filter((node,), tuple(some))
    return node
