"""Lowering the steps that need rows with equal keys in one task, or the rows around each row."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

from cmr.execute import aggregate, native, routes, running, windows
from cmr.execute.groups import ByGroup, GroupWork, Limiting, Transforming
from cmr.execute.native import NativeRun
from cmr.execute.positions import Positioned
from cmr.execute.rejoining import Rejoined, to_their_parts
from cmr.execute.shuffle import Partitioning, ShuffleReader
from cmr.expressions.expression import Expression, column
from cmr.lowering.lower import lower, rereadable
from cmr.lowering.positions import by_position, positioned, unpositioned
from cmr.lowering.shuffles import shuffled, unless_in_place
from cmr.lowering.stages import Pipeline, Stages
from cmr.plan.groups import Grouped, GroupLimit, PerGroup, Thin
from cmr.plan.nodes import listed
from cmr.plan.tables import Aggregate
from cmr.plan.windows import Position, Running, Window, WithAggregates


def together(
    rows: Pipeline, keys: Sequence[Expression], stages: Stages, *, combined: bool = False
) -> Pipeline:
    """The exchange: rows that are equal in those keys in one part, in their present order."""
    names = _names(keys)
    if rows.keeps_together(names):
        return rows
    sizing, route, by = stages.job.sizing, partial(routes.by_keys, keys), f"by {listed(keys)}"
    size_bytes = routes.once_combined(rows.load.size_bytes) if combined else rows.load.size_bytes
    count = sizing.partitions(size_bytes)
    measured = partial(routes.as_measured, route, rows.operator, sizing, combined)
    named = partial(routes.values_of, keys)
    if not keys:
        decide = partial(routes.as_declared, Partitioning(route, 1))
        moved = replace(shuffled(rows, decide, 1, "shuffle all to one task", stages), single=True)
    elif rows.clustered_by and set(rows.clustered_by) <= set(names):
        why = f"shuffle {by}, unless equal keys are together already"
        unless = partial(routes.unless_clustered, rows.operator, measured)
        moved = unless_in_place(shuffled(rows, unless, count, why, stages, keys=named), rows)
    else:
        moved = shuffled(rows, measured, count, f"shuffle {by}", stages, keys=named)
    grouped_by = names if len(names) == len(keys) else None
    return replace(moved, grouped_by=grouped_by or None, displaced=rows.displaced)


def _names(keys: Sequence[Expression]) -> tuple[str, ...]:
    return tuple(key.copies for key in keys if key.copies is not None)


@lower.register
def _aggregate(node: Aggregate, inputs: list[Pipeline], stages: Stages) -> Pipeline:
    aggregation, keys = node.aggregation, node.aggregation.keys
    in_parts = not node.input.schema or aggregation.steps(node.input.schema).in_parts
    line = f"partial aggregation {aggregation.by}" * in_parts
    partials = inputs[0].row_by_row(line, partial(aggregate.partials, aggregation))
    rows = together(partials, list(map(column, keys)), stages, combined=in_parts)
    kept = set(keys) & set(aggregation.key_names)
    return rows.then(
        f"aggregate {aggregation.by}" + ", with no rows moved" * (rows is partials),
        partial(aggregate.answers, aggregation),
        index=rows.index if rows.index and set(rows.index.columns) <= kept else None,
        clustered_by=None,
        grouped_by=aggregation.key_names or None,
        load=rows.load if keys else rows.load._replace(size_bytes=1 << 10),
        bounded=rows.bounded or not keys,
    )


def in_whole_groups(node: Grouped, rows: Pipeline, stages: Stages) -> tuple[Pipeline, str]:
    """Its input in whole groups, and its line. Rows that must go back have their positions."""
    if rows.keeps_together(_names(node.keys)):
        return rows if node.ordered else unpositioned(rows), f"{node}, with no rows moved"
    goes_back = node.ordered and bool(node.keys)
    moved = together(positioned(rows) if goes_back else rows, node.keys, stages)
    moved = by_position(moved) if rows.displaced else moved
    return moved if goes_back else unpositioned(moved), str(node)


def _by_group(
    node: Grouped, verb: str, work: GroupWork, rows: Pipeline, stages: Stages
) -> Pipeline:
    rows, line = in_whole_groups(node, rows, stages)
    # Displaced rows are in order within the groups that they were shuffled by, and must stay so.
    free = rows.displaced and set(rows.grouped_by or _names(node.keys)) == set(_names(node.keys))
    return rows.then(line, ByGroup(verb, node.keys, work, node.ordered and not free))


@lower.register
def _window(node: Window, inputs: list[Pipeline], stages: Stages) -> Pipeline:
    (rows,), work, read = inputs, windows.Windowing(node.expressions), node.narrow
    if read is None or rows.displaced or rows.keeps_together(_names(node.keys)):
        return _by_group(node, "over", work, rows, stages)
    rows = rereadable(rows, stages)
    narrow = rows.then(f"keep {listed(sorted(read))}", _keeping(read))
    load = rows.load._replace(size_bytes=rows.load.size_bytes // 2)
    terms = _by_group(node, "over", work, replace(narrow, load=load), stages)
    decide, line = partial(to_their_parts, rows.operator), "shuffle the results back to their rows"
    back = shuffled(terms.then("", _keeping(node.named)), decide, load.tasks, line, stages)
    assert isinstance(back.operator, ShuffleReader)
    return rows.through(
        Rejoined(rows.operator, back.operator),
        f"{back.lines[0]}, for each row's results",
        after=rows.after | back.after,
        load=rows.load._replace(shuffles=back.load.shuffles),
    )


def _keeping(names: Iterable[str]) -> NativeRun:
    return NativeRun([partial(native.pruned, frozenset(names), frozenset())], "over", False)


@lower.register
def _group_limit(node: GroupLimit, inputs: list[Pipeline], stages: Stages) -> Pipeline:
    return _by_group(node, "unique", Limiting(node.n, node.keep), inputs[0], stages)


@lower.register
def _per_group(node: PerGroup, inputs: list[Pipeline], stages: Stages) -> Pipeline:
    work = Transforming(node.transform)
    return _by_group(node, str(node.transform), work, inputs[0], stages).unplaced()


@lower.register
def _thin(node: Thin, inputs: list[Pipeline], stages: Stages) -> Pipeline:
    (rows,) = inputs
    if rows.keeps_together(_names(node.keys)):
        return rows
    return rows.then(str(node), partial(Limiting(node.n, node.keep).thinned, node.keys, node.order))


@lower.register
def _position(node: Position, inputs: list[Pipeline], stages: Stages) -> Pipeline:
    return inputs[0].through(Positioned(inputs[0].operator, node.name))


@lower.register
def _with_aggregates(node: WithAggregates, inputs: list[Pipeline], stages: Stages) -> Pipeline:
    rows, row = inputs[0], rereadable(inputs[1], stages)
    operator = windows.BesideOneRow(rows.operator, row.operator)
    return rows.through(
        operator, str(node), after=rows.after | row.after, rereadable=rows.rereadable
    )


@lower.register
def _running(node: Running, inputs: list[Pipeline], stages: Stages) -> Pipeline:
    (rows,) = inputs
    if rows.single:
        return rows.then(str(node), partial(running.with_running, node.expressions))
    rows = rereadable(rows, stages)
    find = running.FindEdges(rows.operator, node.expressions)
    stage = stages.add("map", find, rows, "keep what other parts need of each part's rows")
    operator = running.AcrossParts(rows.operator, node.expressions, stage)
    return rows.through(operator, str(node), after=rows.after | {stage})
