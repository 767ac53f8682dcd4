"""Sorting: a chunk, the top k of one, or the table by ranges that a sample of its keys decides."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import Any

import polars as pl

from cmr.execute.operators import Operator
from cmr.execute.positions import POSITION
from cmr.execute.shuffle import Partitioning
from cmr.frames.batches import Frames, batch_bytes, rebatch, size_of, working_bytes
from cmr.frames.checks import polars_errors, require
from cmr.frames.sorting import Order, initials, shared_start, sorted_frames
from cmr.task.context import Part, Task
from cmr.task.sizing import Sizing
from cmr.words import size

_RANGE = "__cmr_range"
_TIE = "__cmr_tie"
WORTH_SHARING_BYTES = 128 << 20
_SAMPLES_PER_RANGE = 100
_MOST_SAMPLES = 1_000_000


def sorted_rows(order: Order, frames: Frames, task: Task) -> Frames:
    first = next(frames)
    if not first.width:
        yield first
        return
    require(order.columns, first.columns, "sort")
    with polars_errors("sort"):
        yield from sorted_frames(chain([first], frames), order, working_bytes(task))


def top_k(order: Order, k: int, frames: Frames, task: Task) -> Frames:
    """Of rows that tie, the earlier win, as in a stable sort."""
    best = next(frames)
    if not best.width:
        yield best
        return
    require(order.columns, best.columns, "sort")
    with polars_errors("sort"):
        best = order.first(best, k)
        for batch in (batches := rebatch(frames, batch_bytes(task) // 4)):
            best = order.first(pl.concat([best, batch]), k)
            if size_of(best) > working_bytes(task):  # Rows this large are sorted on disk.
                yield from sorted_rows(order, chain([best], batches), task)
                return
    yield best


@dataclass
class Sample:
    """Keys from the first frame of each part. A poor sample costs balance, never the order."""

    input: Operator
    order: Order
    sizing: Sizing
    shares_keys: bool = False

    def plan(self, task: Task) -> Sequence[Part]:
        size_bytes = self.input.size_bytes(task)
        task.note = count = self.sizing.partitions(size_bytes)
        if count == 1:
            task.decisions.append(f"{size(size_bytes)} to sort: one task does it, with no shuffle")
            return []
        rows = min(count * _SAMPLES_PER_RANGE, _MOST_SAMPLES)
        shares = self.shares_keys and size_bytes >= WORTH_SHARING_BYTES
        detail = rows, size_bytes if shares else 0
        return [part._replace(detail=(part.detail, *detail)) for part in self.input.plan(task)]

    def run(self, detail: tuple[Any, int, int], task: Task) -> None:
        inner, rows, shared_bytes = detail
        for frame in islice((f for f in self.input.read(inner, task) if f.height), 1):
            require(self.order.columns, frame.columns, "sort")
            every = max(1, frame.height * task.request.task_count // rows)
            keys = frame[:, list(self.order.columns)]
            if shared_bytes:
                keys = _with_ties(frame, task)[:, [*keys.columns, _TIE]]
            task.note = keys.gather_every(every, every // 2), shared_bytes


def by_ranges(order: Order, sample: int, task: Task) -> Partitioning | None:
    if (count := task.plan_note(sample)) == 1:
        return None
    bounds = None
    if samples := [note for note in task.notes(sample) if note is not None]:
        keys, shared_bytes = pl.concat(keys for keys, _ in samples), samples[0][1]
        keys = (order.then(_TIE) if shared_bytes else order).sort(keys)
        places = [keys.height * n // count for n in range(1, count)]
        bounds = keys[places][:, list(order.columns)]
        if shared_bytes:
            share = max(WORTH_SHARING_BYTES / shared_bytes, 2 / count)
            if (ties := _ties_of_huge_keys(keys, share).gather(places)).is_not_null().any():
                order, bounds = order.then(_TIE), bounds.with_columns(ties)
    return Partitioning(partial(_ranges, order, bounds), count)


def _with_ties(frame: pl.DataFrame, task: Task) -> pl.DataFrame:
    """A number that never falls from one row to the next, so that a cut by it keeps the order."""
    tie = pl.col(POSITION) if POSITION in frame.columns else pl.lit(task.id.number)
    return frame.with_columns(tie.cast(pl.UInt64).alias(_TIE))


def _ties_of_huge_keys(keys: pl.DataFrame, share: float) -> pl.Series:
    """Null for the others, which puts a bound before all the rows of its key."""
    huge = pl.len().over(pl.nth(range(keys.width - 1))) >= share * keys.height
    return keys.select(pl.when(huge).then(_TIE)).to_series()


def _ranges(
    order: Order, bounds: pl.DataFrame | None, frame: pl.DataFrame, count: int, task: Task
) -> pl.Series:
    return range_numbers(order, bounds, _with_ties(frame, task) if _TIE in order.columns else frame)


def range_numbers(order: Order, bounds: pl.DataFrame | None, frame: pl.DataFrame) -> pl.Series:
    """How many bounds sort before each row, or are equal to it."""
    if bounds is None or not bounds.height or not frame.height:
        return pl.zeros(frame.height, pl.UInt32, eager=True)
    key, first = frame[bounds.columns[0]], bounds.to_series()
    simple = (key.dtype == pl.String or key.dtype.is_integer()) and order.descending == (False,)
    if simple and not key.has_nulls() and not first.has_nulls():
        return _bounds_passed(first, key)
    # Otherwise the sort itself says, so that the two cannot disagree.
    keys = pl.concat([bounds, frame[:, bounds.columns]]).with_row_index(_RANGE)
    positions = order.sort(keys)[_RANGE]
    passed = (positions < bounds.height).cum_sum()
    return pl.zeros(keys.height, pl.UInt32, eager=True).scatter(positions, passed)[bounds.height :]


def _bounds_passed(bounds: pl.Series, keys: pl.Series) -> pl.Series:
    if keys.dtype != pl.String:
        return bounds.search_sorted(keys, side="right")
    start = shared_start(pl.concat([bounds, keys]))
    edges, numbers = initials(bounds, start), initials(keys, start)
    passed = edges.search_sorted(numbers, side="right")
    tied = (passed != edges.search_sorted(numbers, side="left")).arg_true()
    return passed.scatter(tied, bounds.search_sorted(keys.gather(tied), side="right"))
