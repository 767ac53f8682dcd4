"""Lowering the steps of a table, but for joins and groups."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import polars as pl

from cmr.execute import native, routes, sort
from cmr.execute.frame_chunks import FrameChunks
from cmr.execute.frame_gates import FrameGate
from cmr.execute.functions import Caller, only_frames
from cmr.execute.groups import each_group
from cmr.execute.limit import FOUND
from cmr.execute.native import NativeRun
from cmr.execute.operators import Piped
from cmr.execute.positions import POSITION
from cmr.expressions.expression import column
from cmr.frames.buffering import Emitted, gathered
from cmr.frames.checks import fitted
from cmr.frames.sorting import Order
from cmr.lowering.calls import gated
from cmr.lowering.groups import in_whole_groups, together
from cmr.lowering.lower import in_waves, lower, rereadable, stored
from cmr.lowering.positions import in_even_ranges, unpositioned
from cmr.lowering.shuffles import distributed, shuffled, unless_in_place, with_chunks
from cmr.lowering.stages import Load, Pipeline, Stages
from cmr.plan.groups import MapGroups
from cmr.plan.joins import Join
from cmr.plan.nodes import Node
from cmr.plan.projections import Computed, Filter, Projection, Prune, Rename
from cmr.plan.tables import Call, FromRecords, Output, Repartition, Sort, Until, UserFunction
from cmr.plan.transforms import Reshape
from cmr.task.context import Task


@lower.register
def _native(node: Projection | Filter, inputs: list[Pipeline], stages: Stages) -> Pipeline:
    (rows,) = inputs
    run, source = _run_of(node), rows.operator
    if isinstance(source, Piped) and isinstance(source.step, NativeRun) and source.step.takes(run):
        run, source = replace(run, steps=[*source.step.steps, *run.steps]), source.input
        rows = replace(rows, depth=rows.depth - 1)
    expressions = node.expressions if isinstance(node, Computed | Filter) else ()
    only_copies = isinstance(node, Projection) and node.only_copies
    rows = rows.through(
        Piped(source, run),
        str(node),
        rereadable=rows.rereadable and only_copies,
        repeatable=rows.repeatable and all(expression.is_repeatable for expression in expressions),
        gates=rows.gates,
    )
    if not isinstance(node, Projection):
        return rows
    columns = node.renamed(rows.index.columns if rows.index else None)
    index = rows.index.changed(columns=columns) if rows.index and columns else None
    clustered_by, grouped_by = map(node.renamed, (rows.clustered_by, rows.grouped_by))
    return replace(rows, index=index, clustered_by=clustered_by, grouped_by=grouped_by)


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
def _reshape(node: Reshape, inputs: list[Pipeline], stages: Stages) -> Pipeline:
    (rows,) = inputs
    return replace(
        rows.row_by_row(str(node), partial(native.reshaped, node.transform)).unplaced(),
        index=rows.index if rows.index and node.keeps(rows.index.columns) else None,
        grouped_by=rows.grouped_by if node.keeps(rows.grouped_by) else None,
    )


@lower.register
def _sort(node: Sort, inputs: list[Pipeline], stages: Stages) -> Pipeline:
    (rows,) = inputs
    order = node.order.then(POSITION) if rows.displaced else node.order
    if node.limit is not None:
        return unpositioned(_top_k(node, order, rows, stages))
    if node.per:
        rows = together(rows, list(map(column, node.per)), stages)
    elif node.uniform:
        rows = in_even_ranges(rows, order.columns[0], f"shuffle in ranges by {node.order}", stages)
    elif not node.within_chunks:
        leading = node.order.leading(node.together or len(order.columns))
        rows = _in_ranges(rows, leading, stages, shares_keys=node.shares_keys and not node.together)
    if not (node.per or node.within_chunks):
        rows = replace(rows, index=None, grouped_by=order.columns[: node.together] or None)
    line = f"sort each chunk by {node.order}"
    return unpositioned(rows.then(line, partial(sort.sorted_rows, order)))


def _top_k(node: Sort, order: Order, rows: Pipeline, stages: Stages) -> Pipeline:
    k, displaced = node.limit or 0, rows.displaced
    step, rows = partial(sort.top_k, order, k), replace(rows, index=None)
    if not rows.single:
        rows = stored(rows.then(str(node), step), stages).coalesced()
    load = Load(1, min(rows.load.size_bytes, k << 10), rows.load.reads, rows.load.shuffles)
    return rows.then(str(node), step, load=load, displaced=displaced)


def _in_ranges(rows: Pipeline, order: Order, stages: Stages, *, shares_keys: bool) -> Pipeline:
    if rows.single:
        return rows
    sizing, displaced = stages.job.sizing, rows.displaced
    rows = rereadable(replace(rows, index=None), stages)
    count = sizing.partitions(rows.load.size_bytes)
    load = rows.load if count > 1 else Load()
    sampling = sort.Sample(rows.operator, order, sizing, shares_keys)
    sample = stages.add("map", sampling, rows, "sample the keys", load=load)
    decide, line = partial(sort.by_ranges, order, sample), f"shuffle in ranges by {order}"
    keys = partial(routes.values_in, order.columns)
    moved = shuffled(rows, decide, count, line, stages, keys=keys, after=[sample], likely=count > 1)
    return replace(unless_in_place(moved, rows.coalesced()), displaced=displaced)


@lower.register
def _repartition(node: Repartition, inputs: list[Pipeline], stages: Stages) -> Pipeline:
    return distributed(inputs[0], with_chunks(node.index, inputs[0], stages), stages)


@lower.register
def _call(node: Call, inputs: list[Pipeline], stages: Stages) -> Pipeline:
    (rows,), until, function = inputs, node.until, node.function
    if not (isinstance(node.input, Join) and node.input.pairs):
        size, batch = function.batch_size, function.batch
        calls = {"batch": batch, "height": size, "growing": until is not None}
        rows = gated(rows, stages, function.options, size, FrameGate, **calls)
    rows = _called(rows.row_by_row(str(node), Caller(function)), function, until, stages)
    return rereadable(rows, stages) if node.ends_stage else rows


@lower.register
def _map_groups(node: MapGroups, inputs: list[Pipeline], stages: Stages) -> Pipeline:
    rows, line = in_whole_groups(node, inputs[0], stages)
    rows = rows.then("", partial(each_group, node.keys)).then(line, Caller(node.function))
    return _called(rows, node.function, None, stages)


def _called(
    rows: Pipeline, function: UserFunction, until: Until | None, stages: Stages
) -> Pipeline:
    if "" in function.schemas:
        return rows.unplaced().row_by_row("", only_frames)
    return _typed(rows.unplaced(), until, stages)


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
    rows = inputs[0].as_table(str(node), partial(_gathered, pl.Schema(node.stated)))
    return rows.row_by_row("", only_frames) if node.stated else _typed(rows, node.until, stages)


def _gathered(stated: pl.Schema, records: Iterator[Any], task: Task) -> Iterator[Emitted]:
    if stated:
        yield "", stated.to_frame()
    for output, frame in gathered(records, "from_dataset", stated):
        fits = stated and isinstance(frame, pl.DataFrame)
        yield output, fitted(frame, stated, "from_dataset") if fits else frame
