"""Lowering a join: what is certain is settled here, and the rest is left to a planner."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import polars as pl

from cmr.execute import cross_join, routes
from cmr.execute.hash_join import HashJoin, look_alike
from cmr.execute.join import Broadcast, ChooseMethod, Combine, JoinInputs, like_the_first
from cmr.execute.key_filter import BuildKeys, KeyFiltered, ScanPredicate
from cmr.execute.shuffle import ShuffleReader
from cmr.frames.expressions import all_of
from cmr.lowering.lower import lower, rereadable
from cmr.lowering.shuffles import shuffled
from cmr.lowering.stages import Load, Pipeline, Stages, branches
from cmr.plan.joins import LEFT, RIGHT, SIDE_NAMES, Join, KeyFilter
from cmr.plan.nodes import Materialize, Scan
from cmr.shuffle.index import Index, can_place

_LARGEST_CHUNK_BYTES = 2 << 30
_SURELY_SMALL_SHARE = 8
"""A source's size is an estimate. One this many times under the limit need not be measured."""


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
    sizing, on = stages.job.sizing, join.type.on
    sizes = [input.size.bytes for input in join.inputs]
    smaller = int(sizes[RIGHT] <= sizes[LEFT])
    indexes = [_seen_from_both(join, side, rows.index) for side, rows in enumerate(inputs)]
    left, right = indexes
    if (
        left
        and right
        and left[RIGHT].columns == right[RIGHT].columns
        and left[RIGHT].places_like(right[RIGHT])
    ):
        return _joined(
            join, inputs, stages, None, "both sides are laid out alike, so nothing moves", left
        )

    candidates = []
    for side in (smaller, 1 - smaller):
        rows, other = inputs[side], inputs[1 - side]
        asked = bool(rows.index and rows.index.everywhere)
        unseen = not join.together or other.keeps_together(on[1 - side])
        if join.type.can_broadcast(side) and (asked or unseen):
            limit_bytes = sizing.broadcast_bytes(other.load.size_bytes) // _SURELY_SMALL_SHARE
            small = rows.bounded and rows.load.size_bytes <= limit_bytes
            if asked or (small and (side == smaller or not join.type.can_broadcast(smaller))):
                inputs = [rereadable(x, stages) if n == side else x for n, x in enumerate(inputs)]
                return _joined(
                    join, inputs, stages, Broadcast(side), f"broadcast the {SIDE_NAMES[side]} side"
                )
            candidates += [side] * rows.rereadable
    return _shuffled(join, inputs, stages, candidates, indexes)


def _shuffled(
    join: Join,
    inputs: list[Pipeline],
    stages: Stages,
    candidates: list[int],
    indexes: Sequence[list[Index] | None],
) -> Pipeline:
    """The first stage's planner may still broadcast a candidate. Then no stage has work."""
    sizing, sizes = stages.job.sizing, [int(input.size.bytes) for input in join.inputs]
    total_bytes = sum(rows.load.size_bytes for rows in inputs)
    likely = [s for s in candidates if sizes[s] <= sizing.broadcast_bytes(sizes[1 - s])][:1]
    staying = [
        side
        for side in sorted((LEFT, RIGHT), key=sizes.__getitem__, reverse=True)
        if side not in likely and _can_stay(join, indexes[side], total_bytes)
    ][:1]
    moving = [side for side in (LEFT, RIGHT) if side not in staying]
    index = indexes[staying[0]] if staying else None
    candidates = [side for side in candidates if side in moving]
    by = [partial(routes.by_hash, "join", keys) for keys in join.type.on]
    into_index = routes.into_index(index[moving[0]]) if index else None
    count = 0 if likely else index[LEFT].chunks if index else sizing.partitions(total_bytes)
    choose = ChooseMethod(
        [x.operator for x in inputs], candidates, by[moving[0]], sizing, into_index
    )
    moved: list[Pipeline | None] = [None, None]
    first, after = len(stages.all), inputs[LEFT].after | inputs[RIGHT].after
    for side in moving:
        decide = choose if side == moving[0] else partial(like_the_first, first, by[side])
        line = (
            f"shuffle by {', '.join(join.type.on[side])} for a join"
            + ", unless a side is broadcast" * bool(candidates)
        )
        rows = replace(inputs[side], lines=()) if likely else inputs[side]
        moved[side] = shuffled(rows, decide, count, line, stages, after=after)
        after = frozenset([first])
    method = (
        f"distribute the {SIDE_NAMES[moving[0]]} side only" if staying else "distribute both sides"
    )
    if candidates:
        which = f"the {SIDE_NAMES[(likely or candidates)[0]]} side"
        method = f"broadcast {which} if it proves small, or else {method}"
    elif join.together and any(map(join.type.can_broadcast, moving)):
        method += " (together=False would allow a broadcast)"
    return _joined(join, inputs, stages, first, method, index, moved, bool(likely))


def _joined(
    join: Join,
    inputs: list[Pipeline],
    stages: Stages,
    method: Broadcast | int | None,
    how: str,
    index: list[Index] | None = None,
    moved: Sequence[Pipeline | None] = (None, None),
    likely_in_place: bool = False,
) -> Pipeline:
    on = join.type.on[LEFT]
    by_user = (
        [on.index(n) for n in index[LEFT].columns] if index and index[LEFT].partitioner else []
    )
    combine: Combine = HashJoin(join.type, join.together, bool(join.pairs), join.assumed, by_user)
    if join.type.how == "cross":
        combine = cross_join.products
    readers = [m.operator if m and isinstance(m.operator, ShuffleReader) else None for m in moved]
    operator = JoinInputs(
        join.type,
        [x.operator for x in inputs],
        combine,
        stages.job.sizing,
        method,
        readers,
        join.together,
    )
    read = inputs if likely_in_place else [m or x for m, x in zip(moved, inputs, strict=True)]
    probe = inputs[1 - method.side] if isinstance(method, Broadcast) else None
    tasks = (probe or max(read, key=lambda rows: rows.load.tasks)).load.tasks
    keeps_left = not (join.pairs or join.type.keeps_unmatched(RIGHT))
    # A side that stays is not broadcast. But one that is broadcast takes no layout with it.
    layout = inputs[LEFT].index if method != Broadcast(LEFT) and not moved[LEFT] else None
    if index and moved[LEFT]:
        layout = index[LEFT]
    return Pipeline(
        operator,
        tabular=True,
        load=Load.of_all([rows.load for rows in read], tasks),
        lines=(f"{join}: {how}", *branches(read)),
        after=frozenset[int]().union(*(rows.after for rows in [*inputs, *filter(None, moved)])),
        depth=1 + max(rows.depth for rows in inputs),
        single=bool(probe and probe.single),
        index=layout if keeps_left else None,
        clustered_by=on if keeps_left and all(moved) else None,
    )


def _cross(join: Join, inputs: list[Pipeline], stages: Stages) -> Pipeline:
    measured = [isinstance(input, Materialize) for input in join.inputs]
    sizes = [input.size.bytes for input in join.inputs]
    build = measured.index(True) if any(measured) else int(sizes[RIGHT] <= sizes[LEFT])
    small, large, sizing = rereadable(inputs[build], stages), inputs[1 - build], stages.job.sizing
    many_pairs = join.on(*join.inputs, predicates=()).size.bytes > 2 * cross_join.WORTH_A_TASK_BYTES
    if many_pairs and (large.rereadable or large.load.tasks <= 2 * sizing.slots):
        large = rereadable(large, stages)
        shared = cross_join.SharedParts(large.operator, small.operator, sizing)
        large = large.through(shared, single=False)
    inputs = [small, large] if build == LEFT else [large, small]
    how = f"broadcast the {SIDE_NAMES[build]} side"
    rows = _joined(join, inputs, stages, Broadcast(build), how).unplaced()
    merging = partial(cross_join.merged_products, join.predicates, join.assumed)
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
