"""Putting back in order the rows that a shuffle has displaced."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from cmr.execute import positions, routes, sort
from cmr.execute.positions import POSITION, Positioned
from cmr.execute.shuffle import Partitioning
from cmr.frames.sorting import Order
from cmr.lowering.shuffles import shuffled, unless_in_place
from cmr.lowering.stages import Pipeline, Stages
from cmr.task.context import Task

_BY_POSITION = partial(sort.sorted_rows, Order.by([POSITION]))


def positioned(rows: Pipeline) -> Pipeline:
    """The rows with a position column, so that their order can be restored after a shuffle."""
    return rows if rows.displaced else rows.through(Positioned(rows.operator), displaced=True)


def restored(rows: Pipeline, stages: Stages) -> Pipeline:
    if rows.single:
        return unpositioned(by_position(rows))
    decide = partial(routes.if_displaced, rows.operator, _evenly(rows, POSITION, stages))
    count = stages.job.sizing.partitions(rows.load.size_bytes)
    moved = shuffled(rows, decide, count, "shuffle back into order", stages)
    return unpositioned(replace(unless_in_place(moved, rows, _BY_POSITION), displaced=True))


def in_even_ranges(rows: Pipeline, name: str, line: str, stages: Stages) -> Pipeline:
    if rows.single:
        return rows
    count = stages.job.sizing.partitions(rows.load.size_bytes)
    moved = shuffled(rows, _evenly(rows, name, stages), count, line, stages)
    return replace(moved, displaced=rows.displaced)


def _evenly(rows: Pipeline, name: str, stages: Stages) -> Callable[[Task], Partitioning]:
    route = partial(positions.in_even_ranges, name)
    return partial(routes.as_measured, route, rows.operator, stages.job.sizing, False)


def by_position(rows: Pipeline) -> Pipeline:
    return rows.then("", _BY_POSITION)


def unpositioned(rows: Pipeline) -> Pipeline:
    if not rows.displaced:
        return rows
    return rows.then("", partial(positions.dropped, POSITION), displaced=False)
