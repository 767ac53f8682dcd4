"""Lowering a join: what is certain is settled here, and the rest is left to a planner."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import polars as pl

from cmr.execute import cross_join, routes
from cmr.execute.asof_join import AsOfMatcher
from cmr.execute.hash_join import HashJoin, look_alike
from cmr.execute.join import Broadcast, ChooseMethod, Combine, FollowFirst, JoinInputs
from cmr.execute.key_filter import BuildKeys, KeyFiltered, ScanPredicate
from cmr.execute.shuffle import ShuffleReader
from cmr.expressions.expression import all_of
from cmr.lowering.lower import lower, rereadable
from cmr.lowering.positions import by_position, positioned, unpositioned
from cmr.lowering.shuffles import shuffled
from cmr.lowering.stages import Load, Pipeline, Stages, branches
from cmr.plan.asof import AsOfJoin
from cmr.plan.joins import LEFT, RIGHT, SIDE_NAMES, Join, JoinType, KeyFilter
from cmr.plan.nodes import Materialize, Scan, listed
from cmr.shuffle.index import Index, can_place
from cmr.task.context import Task
from cmr.task.sizing import Sizing

_LARGEST_CHUNK_BYTES = 2 << 30
_LEAST_SELECTIVITY = 0.125
_SURELY_SMALL_SHARE = 8
"""A source's size is an estimate. One this many times under the limit need not be measured."""


class _Method(NamedTuple):
    line: str
    chosen: Broadcast | int | None = None
    """A broadcast that is certain, or the stage whose planner has the last word."""
    layout: list[Index] | None = None
    """The index that a side keeps, in the column names of each side."""
    moved: Sequence[Pipeline | None] = (None, None)
    likely_in_place: bool = False


def scan_predicates(scan: Scan, builds: Sequence[Pipeline]) -> tuple[pl.Expr | None, ScanPredicate]:
    """What is known now, and what the scan's planner will tell its source."""
    safe = [hint for hint in scan.hints if not hint.can_raise(scan.schema)]
    keys = [
        (column, (scan.schema or {}).get(column), BuildKeys(build.operator, build_column))
        for (column, build_column), build in zip(scan.key_hints, builds, strict=True)
    ]
    return all_of(scan.hints).polars if scan.hints else None, ScanPredicate(safe, keys)


@lower.register
def _key_filter(node: KeyFilter, inputs: list[Pipeline], stages: Stages) -> Pipeline:
    rows, build = inputs
    operator = KeyFiltered(rows.operator, node.column, BuildKeys(build.operator, node.build_column))
    return rows.through(operator, str(node), after=rows.after | build.after)


@lower.register
def _join(join: Join, inputs: list[Pipeline], stages: Stages) -> Pipeline:
    if join.type.how == "cross":
        return _cross(join, inputs, stages)
    return (_in_left_order if join.ordered else _by_keys)(join, inputs, stages)


@lower.register
def _as_of_join(node: AsOfJoin, inputs: list[Pipeline], stages: Stages) -> Pipeline:
    """Its sides meet as those of a left join by its groups would."""
    join = Join(node.inputs, JoinType("left", node.asof.by), together=False)
    rows = (_in_left_order if node.ordered else _by_keys)(
        join, inputs, stages, AsOfMatcher(node.asof)
    )
    lines = (rows.lines[0].replace(str(join), str(node), 1), *rows.lines[1:])
    return replace(rows, lines=lines)


def _in_left_order(
    join: Join, inputs: list[Pipeline], stages: Stages, combine: Combine | None = None
) -> Pipeline:
    left = replace(positioned(inputs[LEFT]), rereadable=inputs[LEFT].rereadable)
    rows = replace(_by_keys(join, [left, inputs[RIGHT]], stages, combine), displaced=True)
    sides = rows.operator
    assert isinstance(sides, JoinInputs)
    if sides.method == Broadcast(RIGHT):
        return unpositioned(rows)
    if rows.index and not sides.shuffled[LEFT]:
        return unpositioned(by_position(rows))
    return replace(rows, index=None, single=False)


def _by_keys(
    join: Join, inputs: list[Pipeline], stages: Stages, combine: Combine | None = None
) -> Pipeline:
    rows = _by_best_method(join, inputs, stages)
    assert isinstance(rows.operator, JoinInputs)
    return replace(rows, operator=replace(rows.operator, combine=combine)) if combine else rows


def _by_best_method(join: Join, inputs: list[Pipeline], stages: Stages) -> Pipeline:
    sizing, on = stages.job.sizing, join.type.on
    indexes = [_seen_from_both(join, side, rows.index) for side, rows in enumerate(inputs)]
    left, right = (pair and pair[RIGHT] for pair in indexes)
    if left and right and left.columns == right.columns and left.places_like(right):
        method = _Method("both sides are laid out alike, so nothing moves", layout=indexes[LEFT])
        return _joined(join, inputs, method, stages)

    allowed = []
    for side in (smaller := _smaller(join), 1 - smaller):
        rows, other = inputs[side], inputs[1 - side]
        asked = bool(rows.index and rows.index.everywhere)
        unseen = not join.together or other.keeps_together(on[1 - side])
        if join.type.can_broadcast(side) and (asked or unseen):
            limit_bytes = sizing.broadcast_bytes(other.load.size_bytes) // _SURELY_SMALL_SHARE
            small = rows.bounded and rows.load.size_bytes <= limit_bytes
            if asked or (small and (side == smaller or not join.type.can_broadcast(smaller))):
                return _broadcast(join, inputs, side, stages)
            allowed.append(side)
    return _joined(join, inputs, _shuffles(join, inputs, allowed, indexes, stages), stages)


def _broadcast(join: Join, inputs: list[Pipeline], side: int, stages: Stages) -> Pipeline:
    inputs = [rereadable(rows, stages) if n == side else rows for n, rows in enumerate(inputs)]
    method = _Method(f"broadcast the {SIDE_NAMES[side]} side", Broadcast(side))
    return _joined(join, inputs, method, stages)


def _shuffles(
    join: Join,
    inputs: list[Pipeline],
    allowed: list[int],
    indexes: Sequence[list[Index] | None],
    stages: Stages,
) -> _Method:
    """A stage for each side that may move. Either's planner may broadcast an `allowed` side."""
    sizing, sizes = _sizing(stages), [int(input.size.bytes) for input in join.inputs]
    total_bytes, smaller = sum(rows.load.size_bytes for rows in inputs), _smaller(join)
    measured = [side for side in allowed if inputs[side].rereadable]
    likely = [s for s in measured if sizes[s] <= sizing.broadcast_bytes(sizes[1 - s])][:1]
    can_stay = (s for s in (1 - smaller, smaller) if _can_stay(join, indexes[s], total_bytes))
    staying = next((side for side in can_stay if side not in likely), None)
    index = None if staying is None else indexes[staying]
    # A side of unknown size goes first, since its shuffle measures it.
    moving = sorted({smaller, 1 - smaller} - {staying}, key=lambda s: (s in measured, s != smaller))
    first, allowed = moving[0], [side for side in allowed if side in moving]
    by = [partial(routes.by_hash, "join", keys) for keys in join.type.on]
    decide: Callable[[Task], object] = ChooseMethod(
        [rows.operator for rows in inputs],
        [side for side in measured if side in moving],
        [
            1 if rows.rereadable else max(node.size.selectivity, _LEAST_SELECTIVITY)
            for rows, node in zip(inputs, join.inputs, strict=True)
        ],
        by[first],
        sizing,
        routes.into_index(index[first]) if index else None,
    )
    count = index[LEFT].chunks if index else sizing.partitions(total_bytes)
    moved: list[Pipeline | None] = [None, None]
    after = inputs[LEFT].after | inputs[RIGHT].after
    for side in moving:
        line = f"shuffle by {listed(join.type.on[side])} for a join"
        line += ", unless a side is broadcast" if allowed else ""
        rows = replace(inputs[side], lines=()) if likely else inputs[side]
        keys = partial(routes.values_in, join.type.on[side])
        moved[side] = done = shuffled(
            rows,
            decide,
            count,
            line,
            stages,
            keys=keys,
            after=after,
            likely=not likely,
            sizing=sizing,
        )
        reader = done.operator
        assert isinstance(reader, ShuffleReader)
        unmeasured = side if side in allowed and side not in measured else None
        decide = FollowFirst(reader, unmeasured, inputs[1 - side].operator, by[1 - side])
        after, decide_in = done.after, reader.stage
    line = f"distribute the {SIDE_NAMES[first]} side only" if index else "distribute both sides"
    if options := likely or [side for side in allowed if side in measured or not index]:
        line = f"broadcast the {SIDE_NAMES[options[0]]} side if it proves small, or else {line}"
    elif join.together and any(map(join.type.can_broadcast, moving)):
        line += " (together=False would allow a broadcast)"
    return _Method(line, decide_in, index, moved, likely_in_place=bool(likely))


def _joined(join: Join, inputs: list[Pipeline], method: _Method, stages: Stages) -> Pipeline:
    on, (line, chosen, index, moved, likely_in_place) = join.type.on[LEFT], method
    combine: Combine = cross_join.products
    if join.type.how != "cross":
        by_user = index[LEFT].columns if index and index[LEFT].partitioner else ()
        places = list(map(on.index, by_user))
        combine = HashJoin(join.type, join.together, bool(join.pairs), join.assumed, places)
    readers = [m.operator if m and isinstance(m.operator, ShuffleReader) else None for m in moved]
    sides, sizing = [rows.operator for rows in inputs], _sizing(stages)
    read = inputs if likely_in_place else [m or x for m, x in zip(moved, inputs, strict=True)]
    probe = inputs[1 - chosen.side] if isinstance(chosen, Broadcast) else None
    tasks = probe.load.tasks if probe else max(rows.load.tasks for rows in read)
    keeps_left = not (join.pairs or join.type.keeps_unmatched(RIGHT) or chosen == Broadcast(LEFT))
    layout = (index[LEFT] if index else None) if moved[LEFT] else inputs[LEFT].index
    return Pipeline(
        JoinInputs(join.type, sides, combine, sizing, chosen, readers, join.together),
        tabular=True,
        load=Load.of_all([rows.load for rows in read], tasks),
        lines=(f"{join}: {line}", *branches(read)),
        after=frozenset[int]().union(*(rows.after for rows in [*inputs, *filter(None, moved)])),
        depth=1 + max(rows.depth for rows in inputs),
        single=bool(probe and probe.single),
        index=layout if keeps_left else None,
        clustered_by=on if keeps_left and all(moved) else None,
    )


def _sizing(stages: Stages) -> Sizing:
    return replace(stages.job.sizing, joining=True)


def _smaller(join: Join) -> int:
    return int(join.inputs[RIGHT].size.bytes <= join.inputs[LEFT].size.bytes)


def _cross(join: Join, inputs: list[Pipeline], stages: Stages) -> Pipeline:
    measured = [isinstance(input, Materialize) for input in join.inputs]
    build = measured.index(True) if any(measured) else _smaller(join)
    small, large, sizing = rereadable(inputs[build], stages), inputs[1 - build], stages.job.sizing
    many_pairs = join.on(*join.inputs, predicates=()).size.bytes > 2 * cross_join.WORTH_A_TASK_BYTES
    if many_pairs and (large.rereadable or large.load.tasks <= 2 * sizing.slots):
        large = rereadable(large, stages)
        shared = cross_join.SharedParts(large.operator, small.operator, sizing)
        large = large.through(shared, single=False)
    inputs = [small, large] if build == LEFT else [large, small]
    rows = _broadcast(join, inputs, build, stages).unplaced()
    merging = partial(cross_join.merged_products, join.type, join.predicates, join.assumed)
    return rows if join.pairs else rows.then("", merging)


def _seen_from_both(join: Join, side: int, index: Index | None) -> list[Index] | None:
    """One side's index in the column names of each side, if it is by join keys alone."""
    own = join.type.on[side]
    if index is None or not set(index.columns) <= set(own):
        return None
    places = [own.index(name) for name in index.columns]
    pair = [index.changed(columns=tuple(names[p] for p in places)) for names in join.type.on]
    left, right = (input.schema for input in join.inputs)
    if index.partitioner and left and right:  # It might tell 1 from 1.0.
        columns = zip(pair[LEFT].columns, pair[RIGHT].columns, strict=True)
        return pair if all(look_alike(left[a], right[b]) for a, b in columns) else None
    return pair


def _can_stay(join: Join, pair: list[Index] | None, total_bytes: int) -> bool:
    """Whether the other side can be shuffled into this side's chunks."""
    if pair is None or not can_place(pair[LEFT]):
        return False
    known = all(input.schema for input in join.inputs) or not pair[LEFT].partitioner
    return known and total_bytes // pair[LEFT].chunks <= _LARGEST_CHUNK_BYTES
