"""Lowering the steps of a table, but for joins."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from cmr.execute import aggregate, native, routes, sort
from cmr.execute.frame_chunks import FrameChunks
from cmr.execute.functions import Caller, one_by_one, only_frames
from cmr.execute.limit import FOUND
from cmr.execute.native import NativeRun
from cmr.execute.operators import Piped
from cmr.execute.shuffle import Partitioning, ShuffleReader
from cmr.frames.buffering import Emitted, gathered
from cmr.lowering.lower import in_waves, lower, rereadable, stored
from cmr.lowering.shuffles import distributed, shuffled, unless_in_place, with_chunks
from cmr.lowering.stages import Load, Pipeline, Stages
from cmr.plan.joins import Join
from cmr.plan.nodes import Node
from cmr.plan.projections import Computed, Filter, Projection, Prune, Rename
from cmr.plan.tables import Aggregate, Call, FromRecords, Output, Repartition, Sort, Until
from cmr.task.context import Task


@lower.register
def _native(node: Projection | Filter, inputs: list[Pipeline], stages: Stages) -> Pipeline:
    (rows,) = inputs
    run, source = _run_of(node), rows.operator
    if isinstance(source, Piped) and isinstance(source.step, NativeRun) and source.step.takes(run):
        run, source = replace(run, steps=[*source.step.steps, *run.steps]), source.input
        rows = replace(rows, depth=rows.depth - 1)
    only_copies = isinstance(node, Projection) and node.only_copies
    rows = rows.through(Piped(source, run), str(node), rereadable=rows.rereadable and only_copies)
    if not isinstance(node, Projection):
        return rows
    columns = node.renamed(rows.index.columns if rows.index else None)
    index = rows.index.changed(columns=columns) if rows.index and columns else None
    return replace(rows, index=index, clustered_by=node.renamed(rows.clustered_by))


def _run_of(node: Node) -> NativeRun:
    match node:
        case Computed() | Filter():
            step = partial(native.computing, node.verb, node.expressions)
            return NativeRun([step], node.verb, node.can_raise)
        case Rename():
            return NativeRun([partial(native.renamed, node.names, node.strict)], node.verb, False)
    assert isinstance(node, Prune)
    return NativeRun([partial(native.pruned, node.wanted, node.required)], "select", False)


@lower.register
def _aggregate(node: Aggregate, inputs: list[Pipeline], stages: Stages) -> Pipeline:
    aggregation, keys, sizing = node.aggregation, node.aggregation.keys, stages.job.sizing
    in_parts = not node.input.schema or aggregation.steps(node.input.schema).in_parts
    line = f"partial aggregation {aggregation.by}" * in_parts
    rows = inputs[0].then(line, partial(aggregate.partials, aggregation))
    line, route = f"aggregate {aggregation.by}", partial(routes.by_hash, "group_by", keys)
    if rows.keeps_together(keys):
        line += ", with no rows moved"
    elif not keys:
        decide = partial(routes.as_declared, Partitioning(route, 1))
        rows = replace(shuffled(rows, decide, 1, "shuffle all results", stages), single=True)
    else:
        size_bytes = rows.load.size_bytes
        count = sizing.partitions(routes.once_combined(size_bytes) if in_parts else size_bytes)
        measured = partial(routes.as_measured, route, rows.operator, sizing, in_parts)
        if rows.clustered_by and set(rows.clustered_by) <= set(keys):
            why = f"shuffle {aggregation.by}, unless equal keys are together already"
            unless = partial(routes.unless_clustered, rows.operator, measured)
            rows = unless_in_place(shuffled(rows, unless, count, why, stages), rows)
        else:
            rows = shuffled(rows, measured, count, f"shuffle {aggregation.by}", stages)
    kept = set(keys) & set(aggregation.key_names)
    return rows.then(
        line,
        partial(aggregate.answers, aggregation),
        index=rows.index if rows.index and set(rows.index.columns) <= kept else None,
        clustered_by=aggregation.key_names if isinstance(rows.operator, ShuffleReader) else None,
        load=rows.load if keys else rows.load._replace(size_bytes=1 << 10),
        bounded=rows.bounded or not keys,
    )


@lower.register
def _sort(node: Sort, inputs: list[Pipeline], stages: Stages) -> Pipeline:
    (rows,), order, sizing = inputs, node.order, stages.job.sizing
    if not node.within_chunks:
        rows = replace(rows, index=None, clustered_by=None)
    if node.limit is not None:
        step = partial(sort.top_k, order, node.limit)
        if not rows.single:
            rows = stored(rows.then(str(node), step), stages).coalesced()
        load = Load(
            1, min(rows.load.size_bytes, node.limit << 10), rows.load.reads, rows.load.shuffles
        )
        return rows.then(str(node), step, load=load)
    if not (node.within_chunks or rows.single):
        rows = rereadable(rows, stages)
        count = sizing.partitions(rows.load.size_bytes)
        load = rows.load if count > 1 else Load()
        sampling = sort.Sample(rows.operator, order, sizing)
        sample = stages.add("map", sampling, rows, "sample the keys", load=load)
        decide, line = partial(sort.by_ranges, order, sample), f"shuffle in ranges by {order}"
        moved = shuffled(rows, decide, count, line, stages, after=[sample], likely=count > 1)
        rows = unless_in_place(moved, rows.coalesced())
    return rows.then(f"sort each chunk by {order}", partial(sort.sorted_rows, order))


@lower.register
def _repartition(node: Repartition, inputs: list[Pipeline], stages: Stages) -> Pipeline:
    return distributed(inputs[0], with_chunks(node.index, inputs[0], stages), stages)


@lower.register
def _call(node: Call, inputs: list[Pipeline], stages: Stages) -> Pipeline:
    (rows,), until = inputs, node.until
    if not (isinstance(node.input, Join) and node.input.pairs):
        rows = rows.then("", partial(one_by_one, until is not None))
    rows = rows.then(str(node), Caller(node.function)).unplaced()
    if "" in node.function.schemas:
        return rows.then("", only_frames)
    return _typed(rows, until, stages)


def _typed(rows: Pipeline, until: Until | None, stages: Stages) -> Pipeline:
    """Types that emitted values decide are known only once the tasks that emit them are done."""
    if until is None:
        return stored(rows, stages)
    rows = rows.then("", partial(native.until_enough, until.n, list(map(_run_of, until.steps))))
    if rows.single:
        return stored(rows, stages)
    found = in_waves(rows, until.n, stages, FOUND)
    return found if any(step.drops_rows for step in until.steps) else found.coalesced()


@lower.register
def _output(node: Output, inputs: list[Pipeline], stages: Stages) -> Pipeline:
    (rows,) = inputs
    assert isinstance(rows.operator, FrameChunks)
    lines = tuple(f"{line}, output {node.name!r}" for line in rows.lines)
    return replace(rows, operator=replace(rows.operator, output=node.name), lines=lines)


@lower.register
def _from_records(node: FromRecords, inputs: list[Pipeline], stages: Stages) -> Pipeline:
    return _typed(inputs[0].then(str(node), _gathered, tabular=True), node.until, stages)


def _gathered(records: Iterator[Any], task: Task) -> Iterator[Emitted]:
    return gathered(records, "from_dataset")
