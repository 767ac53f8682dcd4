"""Putting back in order the rows that a shuffle has displaced."""

from dataclasses import replace
from functools import partial

from cmr.execute import positions, routes, sort
from cmr.execute.positions import POSITION, Positioned
from cmr.frames.sorting import Order
from cmr.lowering.shuffles import shuffled
from cmr.lowering.stages import Pipeline, Stages


def positioned(rows: Pipeline) -> Pipeline:
    """Ready to leave their order."""
    return rows if rows.displaced else rows.through(Positioned(rows.operator), displaced=True)


def restored(rows: Pipeline, stages: Stages) -> Pipeline:
    return unpositioned(by_position(in_even_ranges(rows, POSITION, "back into order", stages)))


def in_even_ranges(rows: Pipeline, name: str, why: str, stages: Stages) -> Pipeline:
    if rows.single:
        return rows
    sizing, route = stages.job.sizing, partial(positions.in_even_ranges, name)
    decide = partial(routes.as_measured, route, rows.operator, sizing, False)
    moved = shuffled(
        rows, decide, sizing.partitions(rows.load.size_bytes), f"shuffle {why}", stages
    )
    return replace(moved, displaced=rows.displaced)


def by_position(rows: Pipeline) -> Pipeline:
    return rows.then("", partial(sort.sorted_rows, Order.by([POSITION])))


def unpositioned(rows: Pipeline) -> Pipeline:
    if not rows.displaced:
        return rows
    return rows.then("", partial(positions.dropped, POSITION), displaced=False)
