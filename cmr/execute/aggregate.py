"""Aggregating: partial results in each task, a shuffle if need be, and then the answers.

Both halves decide from the input's schema whether partial results are possible. So `partials`
yields an empty frame of that schema first, which a shuffle passes on.
"""

from itertools import chain

import polars as pl

from cmr.execute.groups import Group, whole_keys
from cmr.execute.large_groups import aggregated, merged
from cmr.expressions.expression import columns_read
from cmr.frames.batches import Frames, batch_bytes, rebatch, size_of, working_bytes
from cmr.frames.checks import polars_errors
from cmr.frames.schemas import conform, side_by_side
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
                yield from merged((steps.grouped(f, steps.partial) for f in rows), steps, task)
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
        for rows in whole_keys(held, aggregation.keys, task):
            if isinstance(rows, Group):
                yield _of_large_group(rows, steps)
            else:
                yield steps.answers(steps.grouped(rows, steps.merge) if merges else rows)


def _shrinks(trial: pl.DataFrame, steps: Steps) -> bool:
    if trial.height < _TRIAL_ROWS // 8:  # Too few to tell.
        return True
    grouped = steps.grouped(trial, steps.partial)
    return grouped.height == 1 or size_of(grouped) < 0.9 * size_of(trial)


def _of_large_group(group: Group, steps: Steps) -> pl.DataFrame:
    aggregation = steps.aggregation
    if steps.in_parts:
        partials = pl.concat(merged(iter(group.rows), steps, group.task))
        return steps.answers(steps.grouped(partials, steps.merge))
    read = columns_read(aggregation.expressions)
    needed = group.within(
        working_bytes(group.task), None if read is None else read.union(group.keys)
    )
    if isinstance(needed, pl.DataFrame):
        return steps.answers(needed)
    first = next(frame for frame in group.rows if frame.height).head(1)
    keys = (first[k].alias(n) for k, n in zip(aggregation.keys, aggregation.key_names, strict=True))
    row = side_by_side([*keys, *aggregated(aggregation.expressions, group)])
    return conform(row, steps.schema)
