"""Predicate pushdown: filters move towards the scans, and a join's keys become a filter too.

A filter that must stay above a step that can raise still goes on down as a hint, which lets a
scan skip whole files and row groups. Nothing passes a user's function.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import polars as pl

from cmr.expressions.expression import Expression, all_of, any_of, column
from cmr.expressions.predicates import equated, implied, in_any_type, tells_zeros_apart
from cmr.plan.asof import AsOfJoin
from cmr.plan.groups import GroupLimit
from cmr.plan.joins import LEFT, RIGHT, Join, JoinType, KeyFilter
from cmr.plan.nodes import KeyHint, Materialize, Node, Scan, Schema, Union
from cmr.plan.projections import Filter, Projection, Select
from cmr.plan.rewriting import Plan, Rewrite, top_down
from cmr.plan.tables import Aggregate, Repartition, Sort
from cmr.plan.transforms import Reshape
from cmr.plan.windows import Position, Window, WithAggregates

_MOST_KEY_FILTERS = 4
_MOST_HINTS = 64
_LIKELY_BROADCAST_BYTES = 32 << 20
_LARGEST_BUILD_BYTES = 2 << 30
_LARGEST_DERIVED_BYTES = 20_000


@dataclass(frozen=True, eq=False)
class _Predicate:
    expression: Expression
    """The condition. For a filter by a join's keys, just the column that must match them."""
    hint: bool = False
    build: "tuple[Node, Predicates] | None" = None
    build_column: str = ""
    idle: bool = False
    """A filter by a join's keys that is not yet below a join or shuffle, so it saves no work."""

    @property
    def as_hint(self) -> "_Predicate":
        return replace(self, hint=True)


Predicates = tuple[_Predicate, ...]
_NONE: Predicates = ()
Routes = tuple[list[tuple[int, _Predicate]], bool]
"""What a predicate asks of each input, by its number, and whether that is all of it."""


def push_filters(plan: Plan) -> Plan:
    return top_down(plan, _NONE, _lifting_filters, _either, _applied_above)


def push_join_keys(plan: Plan) -> Plan:
    """Each join's likely smaller side is measured first, and its keys narrow the other."""
    return top_down(plan, _NONE, _choosing_builds, lambda _: _NONE, _applied_above)


def _lifting_filters(node: Node, predicates: Predicates) -> Rewrite[Predicates]:
    if isinstance(node, Filter) and not node.calls_user:
        stays = node.can_raise
        own = tuple(_Predicate(e, hint=stays) for e in node.expressions)
        if not stays:
            return Rewrite([(node.input, own + predicates)], lambda input: input)
        below = own + tuple(predicate.as_hint for predicate in predicates)
        return _applying(predicates, Rewrite([(node.input, below)], node.on))
    if isinstance(node, Join) and node.type.how == "cross" and not node.pairs:
        return _into_cross_join(node, predicates)
    return _pushed(node, predicates)


def _choosing_builds(node: Node, predicates: Predicates) -> Rewrite[Predicates]:
    pushed = _pushed(node, predicates)
    if not isinstance(node, Join) or (build := _build_side(node)) is None:
        return pushed
    requests, probe = list(pushed.requests), 1 - build
    needs_a_match = not (node.type.keeps_unmatched(probe) or node.type.nulls_equal)
    if needs_a_match and _may_narrow(node.inputs[build], node.inputs[probe]):
        idle = node.type.can_broadcast(build) and not node.together
        keys = tuple(
            _Predicate(column(own), False, requests[build], other, idle)
            for own, other in zip(node.type.on[probe], node.type.on[build], strict=True)
        )
        requests[probe] = node.inputs[probe], (*requests[probe][1], *keys)[-_MOST_KEY_FILTERS:]

    def measuring(*inputs: Node) -> Node:
        return pushed.build(*inputs[:build], Materialize((inputs[build],)), *inputs[build + 1 :])

    return Rewrite(requests, measuring)


def _may_narrow(build: Node, probe: Node) -> bool:
    """An unfiltered build side most likely has every key, unless it is far the smaller."""
    while build.row_by_row and not build.drops_rows:
        build = build.input
    return not isinstance(build, Scan) or build.size.bytes < max(probe.size.bytes / 50, 1 << 20)


def _build_side(join: Join) -> int | None:
    sizes = [input.size.bytes for input in join.inputs]
    side = int(sizes[RIGHT] <= sizes[LEFT])
    side = RIGHT if join.ordered else side
    if join.type.can_broadcast(1 - side) and not join.type.can_broadcast(side):
        side = 1 - side if sizes[1 - side] < _LIKELY_BROADCAST_BYTES else side
    keyed = zip(join.inputs, join.type.on, strict=True)
    in_place = all(input.indexed_by and set(input.indexed_by) <= set(on) for input, on in keyed)
    # A side that will be shuffled whatever its size is worth keeping only for its keys.
    selective = join.inputs[side].size.selectivity < 1 or 8 * sizes[side] < sizes[1 - side]
    of_use = selective or not join.together or join.type.how == "cross"
    fits = sizes[side] <= _LARGEST_BUILD_BYTES and join.type.how != "full"
    return side if of_use and fits and not in_place else None


def _pushed(node: Node, predicates: Predicates) -> Rewrite[Predicates]:
    if isinstance(node, Scan):
        return _into_scan(node, predicates)
    below: list[list[_Predicate]] = [[] for _ in node.inputs]
    staying, blocks = [], bool(predicates) and node.can_raise
    for predicate in predicates:
        routes, all_of_it = ([], False) if node.calls_user else _routes(node, predicate)
        for number, routed in routes:
            passed_work = not (node.row_by_row or isinstance(node, Union))
            routed = replace(routed, idle=False) if passed_work else routed
            below[number].append(routed.as_hint if blocks else routed)
        if blocks or not all_of_it:
            staying.append(predicate)
    build: Callable[..., Node] = node.on
    if isinstance(node, Join):
        named = (name for p in predicates if not p.build for name in p.expression.columns or ())
        assumed = set(filter(node.rests_on_a_sample, named) if below[RIGHT] else ())
        build = partial(node.on, assumed=node.assumed | assumed)
    requests = [(input, _distinct(some)) for input, some in zip(node.inputs, below, strict=True)]
    return _applying(staying, Rewrite(requests, build))


def _routes(node: Node, predicate: _Predicate) -> Routes:
    names = predicate.expression.columns
    if not names:
        return [], False
    match node:
        case Projection() if not node.drops_rows:
            return _through_projection(node, predicate, names)
        case Join() if not node.pairs:
            return _through_join(node, predicate, names)
        case Union():
            return _through_union(node, predicate, names)
        case Aggregate():
            keys = dict(zip(node.aggregation.key_names, node.aggregation.keys, strict=True))
            return _through_groups(node, predicate, names, keys)
        case Window() | GroupLimit():
            return _through_groups(node, predicate, names, {n: n for n in node.key_names or ()})
        case Filter() | Repartition() | Sort(limit=None):
            return [(0, predicate)], True
        case AsOfJoin() | WithAggregates() | Position() | Reshape():
            kept = (n for n in names if n in node.input.columns)
            own = {n: n for n in kept if not isinstance(node, Reshape) or node.keeps([n])}
            implied = _renamed(predicate, own)
            return [(0, implied)] if implied else [], len(own) == len(names)
    return [], False


def _through_groups(
    node: Node, predicate: _Predicate, names: frozenset[str], keys: dict[str, str]
) -> Routes:
    implied, schema = _renamed(predicate, keys), node.input.schema or {}
    if not _treats_keys_alike(predicate, (schema.get(keys.get(name, "")) for name in names)):
        return [], False
    return [(0, implied)] if implied else [], names <= keys.keys()


def _through_projection(node: Projection, predicate: _Predicate, names: frozenset[str]) -> Routes:
    sources = {name: source for name in names if (source := node.source_of(name))}
    copies = {name: source.copies for name, source in sources.items() if source.copies is not None}
    computed = {
        name: source.typed((node.schema or {}).get(name))
        for name, source in sources.items()
        if source.columns and not source.can_raise(node.input.schema)
    }
    if len(copies) < len(names) == len(computed) and not predicate.build:
        whole = predicate.expression.substituted({n: e for n, e in computed.items() if e})
        if all(computed.values()) and whole.size_bytes <= _LARGEST_DERIVED_BYTES:
            return [(0, replace(predicate, expression=whole))], True
    if not sources and isinstance(node, Select) and node.only_selects_or_names:
        return [(0, predicate.as_hint)], False  # If a selector keeps them, it is unchanged.
    implied = _renamed(predicate, copies)
    return [(0, implied)] if implied else [], len(copies) == len(names)


def _through_join(join: Join, predicate: _Predicate, names: frozenset[str]) -> Routes:
    origins = {name: origin for name in names if (origin := join.origin(name))}
    if predicate.build and any(map(join.rests_on_a_sample, names)):
        return [], False  # The user did not write this filter, so it must not fail the job.
    routes, all_of_it = [], False
    for side, other in ((LEFT, RIGHT), (RIGHT, LEFT)):
        own = {name: old for name, (its_side, old) in origins.items() if its_side == side}
        # A row of nulls for an unmatched row is not there to be tested before the join.
        if join.type.keeps_unmatched(other) or not (implied := _renamed(predicate, own)):
            continue
        routes.append((side, implied))
        all_of_it |= len(own) == len(names)
        keys = dict(zip(join.type.on[side], join.type.on[other], strict=True))
        if mirrored := _renamed(implied, keys):
            schemas = join.inputs[side].schema, join.inputs[other].schema
            routes += [(other, p) for p in _in_other_types(mirrored, keys, *schemas)]
    if (
        not origins
        and not join.type.keeps_unmatched(RIGHT)
        and not any(n in join.inputs[RIGHT].columns for n in names)
    ):
        # If the left side turns out to have these columns, they are its own.
        routes += [(LEFT, predicate.as_hint)] * (
            not any(n.endswith(join.type.suffix) for n in names)
        )
    return routes, all_of_it


def _through_union(union: Union, predicate: _Predicate, names: frozenset[str]) -> Routes:
    same = {name: name for name in names}
    routes = [
        (number, routed)
        for number, input in enumerate(union.inputs)
        for routed in _in_other_types(predicate, same, union.schema, input.schema)
    ]
    return routes, sum(not routed.hint for _, routed in routes) == len(union.inputs)


def _in_other_types(
    predicate: _Predicate, names: dict[str, str], old: Schema | None, new: Schema | None
) -> list[_Predicate]:
    """The predicate, or a hint from it, for columns with equal values and perhaps other types."""
    read = predicate.expression.columns or ()
    pairs = [((old or {}).get(a), (new or {}).get(b)) for a, b in names.items() if b in read]
    if all(a is not None and a == b for a, b in pairs):
        return [predicate] * _treats_keys_alike(predicate, (a for a, _ in pairs))
    if predicate.build:
        return [predicate.as_hint]
    hint = in_any_type(predicate.expression)
    times = any(isinstance(t, pl.Datetime | pl.Duration) for pair in pairs for t in pair)
    return [replace(predicate, expression=hint, hint=True)] if hint and not times else []


def _treats_keys_alike(predicate: _Predicate, dtypes: Iterable[pl.DataType | None]) -> bool:
    floats = any(dtype is None or dtype.is_float() or dtype.is_nested() for dtype in dtypes)
    return not (floats and tells_zeros_apart(predicate.expression))


def _renamed(predicate: _Predicate, names: dict[str, str]) -> _Predicate | None:
    """What it implies about those columns, under their other names."""
    if not (own := implied(predicate.expression, names)):
        return None
    others = {name: column(names[name]) for name in own.columns or ()}
    return replace(predicate, expression=own.substituted(others))


def _into_scan(scan: Scan, predicates: Predicates) -> Rewrite[Predicates]:
    keys = [predicate for predicate in predicates if predicate.build and scan.reader.skips_rows]
    given = [predicate.expression for predicate in predicates if not predicate.build]
    if scan.schema:  # A hint from a union or a join may be about another input's columns.
        keys = [key for key in keys if key.expression.copies in scan.schema]
        given = [own for hint in given if (own := implied(hint, scan.schema))]
    hints = tuple(dict.fromkeys([*scan.hints, *given]))
    key_hints = tuple(KeyHint(key.expression.copies or "", key.build_column) for key in keys)

    def hinted(*builds: Node) -> Node:
        measured = (Materialize((build,)) for build in builds)
        return scan.on(*measured, hints=hints[:_MOST_HINTS], key_hints=key_hints)

    return _applying(predicates, Rewrite([key.build for key in keys if key.build], hinted))


def _into_cross_join(join: Join, predicates: Predicates) -> Rewrite[Predicates]:
    """An equality between the sides makes it an inner join. It tests the rest pair by pair."""
    on: list[list[str]] = [[], []]
    rest = []
    for predicate in predicates:
        pair = sorted(filter(None, map(join.origin, equated(predicate.expression) or ())))
        types = [(join.inputs[side].schema or {}).get(name) for side, name in pair]
        keyed = [side for side, _ in pair] == [LEFT, RIGHT] and not predicate.hint
        if (
            keyed
            and _equal_as_keys(join, *types)
            and all(name not in on[side] for side, name in pair)
        ):
            on = [[*on[side], name] for side, name in pair]
        else:
            rest.append(predicate)
    if on[LEFT]:
        inner = JoinType("inner", (tuple(on[LEFT]), tuple(on[RIGHT])), False, join.type.suffix)
        return _pushed(join.on(*join.inputs, type=inner, together=False), tuple(rest))
    pushed = _pushed(join, predicates)

    def fused(*inputs: Node) -> Node:
        top = pushed.build(*inputs)
        if isinstance(top, Filter):
            return top.input.on(*top.input.inputs, predicates=top.expressions)
        return top

    return Rewrite(pushed.requests, fused)


def _equal_as_keys(join: Join, left: pl.DataType | None, right: pl.DataType | None) -> bool:
    """Whether `==` and a join would agree on which values of these types are equal."""
    if left is None or right is None:
        return join.equates
    return (left == right and not left.is_nested()) or (left.is_integer() and right.is_integer())


def _either(asked: Sequence[Predicates]) -> Predicates:
    """What holds for every row that some reader of a shared node wants."""
    real = [[p.expression for p in some if not p.hint] for some in asked]
    common = [e for e in real[0] if all(e in others for others in real[1:])]
    rest = [[e for e in some if e not in common] for some in real]
    every = [[p.expression for p in some if p.expression not in common] for some in asked]
    found = list(map(_Predicate, common))
    if all(each := rest if all(rest) else every):
        either = any_of([option for some in each for option in all_of(some).disjuncts()])
        if either.size_bytes <= _LARGEST_DERIVED_BYTES:
            found.append(_Predicate(either, hint=not all(rest)))
    return tuple(found)


def _applied_above(node: Node, own: Predicates, common: Predicates) -> Rewrite[Predicates]:
    done = {predicate.expression for predicate in common if not predicate.hint}
    left = [predicate for predicate in own if predicate.expression not in done]
    return _applying(left, Rewrite([], lambda shared: shared))


def _applying(predicates: Iterable[_Predicate], inner: Rewrite[Predicates]) -> Rewrite[Predicates]:
    real = [predicate for predicate in predicates if not predicate.hint]
    filters = tuple(dict.fromkeys(p.expression for p in real if not p.build))
    keys = [p for p in real if p.build]
    if all(key.idle for key in keys):
        keys = []
    keys.sort(key=lambda key: key.build[0].size.selectivity if key.build else 1)

    def build(*built: Node) -> Node:
        split = len(built) - len(keys)
        node = inner.build(*built[:split])
        node = Filter((node,), filters) if filters else node
        for key, side in zip(keys, built[split:], strict=True):
            own = key.expression.copies or ""
            node = KeyFilter((node, Materialize((side,))), own, key.build_column)
        return node

    return Rewrite([*inner.requests, *(key.build for key in keys if key.build)], build)


def _distinct(predicates: Iterable[_Predicate]) -> Predicates:
    found = {(p.expression, p.hint, p.build and id(p.build), p.build_column): p for p in predicates}
    hints = [predicate for predicate in found.values() if predicate.hint]
    return tuple(chain((p for p in found.values() if not p.hint), hints[:_MOST_HINTS]))
