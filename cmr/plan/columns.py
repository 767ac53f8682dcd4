"""Projection pushdown: each step is asked for only the columns, and the order, that are used."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from cmr.connectors.interfaces import check_required
from cmr.expressions.expression import Expression, columns_read
from cmr.plan.asof import AsOfJoin
from cmr.plan.groups import GroupLimit, Thin
from cmr.plan.joins import LEFT, RIGHT, Join
from cmr.plan.nodes import Limit, Node, Scan, Slice, Union, Write
from cmr.plan.projections import Filter, Prune, Rename, Select, WithColumns
from cmr.plan.rewriting import Plan, Rewrite, top_down
from cmr.plan.tables import Aggregate, Call, Output, Repartition, Sort
from cmr.plan.transforms import Reshape
from cmr.plan.windows import Position, Terms, Window, WithAggregates


class _Use(NamedTuple):
    """What the steps after a node use of it."""

    wanted: frozenset[str] | None = None
    """`None` for all. Where the schema is unknown, it may lack some."""
    required: frozenset[str] = frozenset()
    """The columns whose absence is an error."""
    ordered: bool = True

    def reading(self, names: Iterable[str] | None) -> "_Use":
        if names is None:
            return self._replace(wanted=None)
        wanted = None if self.wanted is None else self.wanted.union(names := list(names))
        return _Use(wanted, self.required.union(names), self.ordered)

    def without(self, names: Collection[str]) -> "_Use":
        wanted = self.wanted and self.wanted.difference(names)
        return _Use(wanted, self.required.difference(names), self.ordered)

    def wants(self, name: str | None) -> bool:
        return self.wanted is None or name is None or name in self.wanted


_NOTHING = _Use(frozenset(), ordered=False)


def prune_columns(plan: Plan) -> Plan:
    return top_down(plan, _Use(), _rewrite, _merge)


def _merge(uses: Sequence[_Use]) -> _Use:
    each = [use.wanted for use in uses]
    wanted = None if None in each else frozenset[str]().union(*filter(None, each))
    required = frozenset[str]().union(*(use.required for use in uses))
    return _Use(wanted, required, any(use.ordered for use in uses))


def _rewrite(node: Node, use: _Use) -> Rewrite[_Use]:
    if node.schema:  # The steps after it checked their columns when they were built.
        use = use._replace(required=frozenset())
    match node:
        case Scan() if node.tabular:
            return Rewrite([], partial(node.on, wanted=use.wanted, required=use.required))
        case Select():
            return _select(node, use)
        case WithColumns() | Terms():
            return _with_columns(node, use)
        case WithAggregates():
            return _with_aggregates(node, use)
        case Position():
            return Rewrite([(node.input, use.without([node.name]))], node.on)
        case GroupLimit() | Thin():
            return _exactly(node, [use.reading(node.reads)])
        case Reshape():  # What is wanted of it may be a column that it makes.
            below = use._replace(required=frozenset()).reading(node.reads)
            return _checking(_exactly(node, [below]), use)
        case AsOfJoin():
            return _as_of_join(node, use)
        case Rename(optional=False):
            return _rename(node, use)
        case Filter():
            return Rewrite([(node.input, use.reading(columns_read(node.expressions)))], node.on)
        case Aggregate():
            return _aggregate(node, use)
        case Join():
            return _join(node, use)
        case Sort():
            # Within chunks, it can still be seen whether a join left equal keys in one chunk.
            ordered = node.within_chunks and use.ordered
            read = [*node.order.columns, *node.per]
            return _exactly(node, [use.reading(read)._replace(ordered=ordered)])
        case Repartition():
            return _exactly(node, [use.reading(node.index.columns)])
        case Limit() | Slice() if node.tabular:
            return _exactly(node, [use])
        case Union() if node.tabular:  # Any one input may lack a column.
            each = use._replace(required=frozenset())
            return _checking(_exactly(node, [each] * len(node.inputs)), use)
        case Write() if node.input.tabular and not node.writer.reads_values:
            return Rewrite([(node.input, _NOTHING)], node.on)
    ordered = use.ordered or not isinstance(node, Call | Output)
    requests = [(input, _Use(ordered=ordered)) for input in node.inputs]
    return _checking(Rewrite(requests, node.on), use)


def _checking(inner: Rewrite[_Use], use: _Use) -> Rewrite[_Use]:
    """Check for the required columns right after this step, before any later step has run."""

    def build(*inputs: Node) -> Node:
        return Prune((inner.build(*inputs),), use.wanted, use.required)

    return Rewrite(inner.requests, build) if use.required else inner


def _exactly(node: Node, uses: Sequence[_Use], **changes: object) -> Rewrite[_Use]:
    """For a step that shuffles or holds rows: first drop the columns that are no longer needed."""

    def build(*inputs: Node) -> Node:
        return node.on(*map(_pruned, inputs, uses), **changes)

    return Rewrite(list(zip(node.inputs, uses, strict=True)), build)


def _pruned(node: Node, use: _Use) -> Node:
    exact = node.schema or (
        isinstance(node, Scan | Prune) and node.wanted == use.wanted and node.columns
    )
    if use.wanted is None or (exact and all(name in use.wanted for name in node.columns)):
        return node
    return Prune((node,), use.wanted)


def _needed(expressions: Iterable[Expression], node: Node, use: _Use) -> list[Expression]:
    """The expressions to keep. An unused one that could fail is kept, so that it still raises."""
    schema, known = node.input.schema, node.input.columns

    def is_harmless(expression: Expression) -> bool:
        if schema:
            return not expression.can_raise(schema, overflow=False)
        return expression.copies is not None and expression.copies in known

    return [e for e in expressions if use.wants(e.name) or not is_harmless(e)]


def _select(node: Select, use: _Use) -> Rewrite[_Use]:
    if node.all_named:
        check_required(use.required, node.columns, "the select before it")
    kept = _needed(node.expressions, node, use)
    if not any(e.columns != frozenset() for e in kept):  # Constants alone would make one row.
        first = next((e for e in node.expressions if e.columns != frozenset()), None)
        kept = [e for e in node.expressions if e in kept or e is first or not first]
    below = _Use(frozenset(), ordered=use.ordered).reading(columns_read(kept))
    return Rewrite([(node.input, below)], partial(node.on, expressions=tuple(kept)))


def _with_columns(node: WithColumns | Terms, use: _Use) -> Rewrite[_Use]:
    if not (kept := tuple(_needed(node.expressions, node, use))):
        return Rewrite([(node.input, use)], lambda input: input)
    use = use.without(node.named) if node.all_named else _Use(ordered=use.ordered)
    below = use.reading(columns_read(kept))
    if isinstance(node, WithColumns):
        return Rewrite([(node.input, below)], partial(node.on, expressions=kept))
    if isinstance(node, Window):
        below = below.reading(node.reads)
    return _exactly(node, [below._replace(ordered=True)], expressions=kept)


def _with_aggregates(node: WithAggregates, use: _Use) -> Rewrite[_Use]:
    rows, aggregates = node.inputs
    below = use.without(node.added) if aggregates.all_seen else _Use(ordered=use.ordered)
    return Rewrite([(rows, below), (aggregates, _Use())], node.on)


def _rename(node: Rename, use: _Use) -> Rewrite[_Use]:
    def before(names: Iterable[str]) -> frozenset[str]:
        return frozenset(s.copies or "" for name in names if (s := node.source_of(name)))

    below = _Use(use.wanted and before(use.wanted), before(use.required), use.ordered)
    named = [old for old, _ in node.names]
    if below.wanted is not None and all(name in node.input.columns for name in named):
        return Rewrite([(node.input, below)], partial(node.on, strict=False))
    below = below._replace(wanted=None) if node.verb == "drop" else below
    return Rewrite([(node.input, below.reading(named))], node.on)


def _aggregate(node: Aggregate, use: _Use) -> Rewrite[_Use]:
    aggregation = node.aggregation
    if node.all_seen:
        check_required(use.required, node.columns, "the aggregation before it")
    kept = _needed(aggregation.expressions, node, use) if node.schema else aggregation.expressions
    kept = kept or ([] if aggregation.keys else aggregation.expressions[:1])
    aggregation = replace(aggregation, expressions=tuple(kept))
    below = _NOTHING.reading(aggregation.keys).reading(columns_read(aggregation.expressions))
    return _exactly(node, [below], aggregation=aggregation)


def _as_of_join(join: AsOfJoin, use: _Use) -> Rewrite[_Use]:
    bases = {name.removesuffix(join.asof.suffix) for name in use.wanted or ()}
    both = _Use(use.wanted and use.wanted | bases, ordered=False)
    uses = [both.reading(join.asof.keys(side)) for side in (LEFT, RIGHT)]
    return _checking(_exactly(join, [uses[LEFT]._replace(ordered=use.ordered), uses[RIGHT]]), use)


def _join(join: Join, use: _Use) -> Rewrite[_Use]:
    together = join.together and use.ordered
    use = use.reading(columns_read(join.predicates))
    wanted: list[set[str]] = [set(join.assumed), set()]
    required: list[set[str]] = [set(), set()]
    for name in use.wanted or use.required:
        origin, base = join.origin(name), name.removesuffix(join.type.suffix)
        if origin and (origin[0] == LEFT or join.input.schema):
            wanted[origin[0]].add(origin[1])
            required[origin[0]].update([origin[1]] * (name in use.required))
        else:
            wanted = [names | {name, base} for names in wanted]
        wanted[LEFT].add(base)  # `a_right` gets its name only while the left side has an `a`.
    uses = [
        _Use(None if use.wanted is None else frozenset(names), frozenset(needed), False)
        for names, needed in zip(wanted, required, strict=True)
    ]
    uses[LEFT] = uses[LEFT]._replace(ordered=join.ordered and use.ordered)
    if join.type.how in ("semi", "anti"):
        uses[RIGHT] = _NOTHING
    uses = [each.reading(on) for each, on in zip(uses, join.type.on, strict=True)]
    return _exactly(join, uses, together=together)
