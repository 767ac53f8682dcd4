"""Aggregating: partial results in each task, a shuffle if need be, and then the answers.

Both halves decide from the input's schema whether partial results are possible. So `partials`
yields an empty frame of that schema first, which a shuffle passes on.
"""

from collections.abc import Iterator
from itertools import chain

import polars as pl

from cmr.frames.batches import Frames, batch_bytes, rebatch, size_of, working_bytes
from cmr.frames.checks import polars_errors
from cmr.frames.sorting import Order, sorted_frames, whole_groups
from cmr.frames.spool import Spool
from cmr.plan.aggregates import Aggregation, Steps
from cmr.task.context import Task

_TRIAL_ROWS = 32_768


def partials(aggregation: Aggregation, frames: Frames, task: Task) -> Frames:
    """Partial results, or the rows themselves where those would be no more to send."""
    first = next(frames)
    yield first.clear()
    if not first.width:
        return
    with polars_errors("agg"):
        steps = aggregation.steps(first.schema)
        batches = rebatch((f for f in chain([first], frames) if f.height), batch_bytes(task))
        for batch in batches:
            rows = chain([batch], batches)
            if steps.in_parts and _shrinks(batch.head(_TRIAL_ROWS), steps):
                yield from _merged((steps.grouped(f, steps.partial) for f in rows), steps, task)
            else:
                yield from rows


def answers(aggregation: Aggregation, frames: Frames, task: Task) -> Frames:
    blank, limit_bytes = next(frames), working_bytes(task)
    if not blank.width:
        yield blank if aggregation.keys else aggregation.of_nothing()
        return
    with polars_errors("agg"):
        steps = aggregation.steps(blank.schema)
        held = Spool(limit_bytes)
        batches = rebatch((frame for frame in frames if frame.height), limit_bytes)
        rows_only = []
        for batch in chain([next(batches, blank)], batches):
            rows_only.append(batch.schema == blank.schema)
            held.add(
                steps.grouped(batch, steps.partial) if steps.in_parts and rows_only[-1] else batch
            )
        del batch
        # One batch of rows has just been grouped, and there is nothing to merge it with.
        merges = steps.in_parts and rows_only != [True]
        for frame in _whole_keys(held, steps, task):
            yield steps.answers(steps.grouped(frame, steps.merge) if merges else frame)


def _shrinks(trial: pl.DataFrame, steps: Steps) -> bool:
    if trial.height < _TRIAL_ROWS // 8:  # Too few to tell.
        return True
    grouped = steps.grouped(trial, steps.partial)
    return grouped.height == 1 or size_of(grouped) < 0.9 * size_of(trial)


def _whole_keys(held: Spool, steps: Steps, task: Task) -> Frames:
    groups: Iterator[Spool] = iter([held])
    if (keys := steps.aggregation.keys) and not held.fits:
        ordered = sorted_frames(held, Order.by(keys), working_bytes(task))
        groups = whole_groups(ordered, keys, working_bytes(task))
    for group in groups:
        shrinks = steps.in_parts and not group.fits
        yield pl.concat(_merged(iter(group), steps, task) if shrinks else group)


def _merged(partials: Frames, steps: Steps, task: Task) -> Frames:
    """Merge partial results as they gather, for as long as that makes them fewer."""
    held: list[pl.DataFrame] = []
    for frame in partials:
        held.append(frame)
        if (size := sum(map(size_of, held))) > batch_bytes(task):
            merged = steps.grouped(pl.concat(held), steps.merge) if held[1:] else frame
            held = [merged]
            if size_of(merged) > size // 2:
                yield held.pop()
                yield from partials
    yield from held
