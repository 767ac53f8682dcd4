"""An as-of join inside one task, in bounded memory. Neither side need be sorted.

The right side is held. If it does not fit, both are sorted on disk, and go past each other.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

import polars as pl

from cmr.execute import broadcasts
from cmr.execute.positions import POSITION
from cmr.execute.sort import range_numbers
from cmr.frames.batches import Frames, batch_bytes, rebatch, size_of, working_bytes
from cmr.frames.sorting import Order, run_starts, sorted_frames, whole_groups
from cmr.frames.spool import Spool
from cmr.hidden import HIDDEN
from cmr.plan.asof import AsOf
from cmr.plan.joins import LEFT, RIGHT
from cmr.task.context import Task

_ROW = f"{HIDDEN}left_row"


@dataclass(frozen=True, eq=False)
class AsOfMatcher:
    asof: AsOf

    def __call__(
        self, side: int, broadcast: bool, probe: Frames, build: Frames, task: Task
    ) -> Frames:
        lefts, rights = (probe, build) if side == RIGHT else (build, probe)
        lefts, limit_bytes = chain([first := next(lefts)], lefts), working_bytes(task)
        if (right := broadcasts.kept(self, task)) is None:
            held = Spool(limit_bytes, rights)
            if not (first.width and held[0].width):
                return lefts
            blank = self.asof.joined(first.clear(), held[0].clear())
            timed = (frame.filter(frame[self.asof.on[RIGHT]].is_not_null()) for frame in held)
            if not held.fits:
                rows = chain([blank], self._merged(timed, task, lefts))
                in_order = broadcast and POSITION in first.columns
                return sorted_frames(rows, Order.by([POSITION]), limit_bytes) if in_order else rows
            right = self._by_time(pl.concat(timed, rechunk=True), RIGHT)
            if broadcast:
                broadcasts.keep(self, right, task)
        # Each join groups the right side anew, so give it enough rows to be worth that.
        worthwhile = min(max(batch_bytes(task), 4 * size_of(right)), limit_bytes)
        return (
            self._joined(left, right) if left.width else left for left in rebatch(lefts, worthwhile)
        )

    def _by_time(self, frame: pl.DataFrame, side: int) -> pl.DataFrame:
        time = self.asof.on[side]
        return frame if frame[time].is_sorted() else Order.by([time]).sort(frame)

    def _joined(self, left: pl.DataFrame, right: pl.DataFrame) -> pl.DataFrame:
        """Only the left side's keys are sorted, and the matches are then put in its order."""
        keys = left[:, list(dict.fromkeys(self.asof.keys(LEFT)))].rechunk()
        if keys[self.asof.on[LEFT]].is_sorted():
            return self.asof.joined(left.rechunk(), right)
        keys = self._by_time(keys.with_row_index(_ROW), LEFT)
        matches = self.asof.joined(keys, right)[:, keys.width :]
        if not matches.width:
            return left
        matches.columns = self.asof.joined(left.clear(), right.clear()).columns[left.width :]
        places = pl.int_range(left.height, dtype=pl.UInt32, eager=True)
        return left.hstack(matches[places.clone().scatter(keys[_ROW], places)])

    def _merged(self, rights: Frames, task: Task, lefts: Frames) -> Frames:
        order, limit_bytes = (
            Order.by(list(dict.fromkeys(self.asof.keys(LEFT)))),
            working_bytes(task),
        )
        blocks, firsts = Spool(0), Spool(0)
        for block in rebatch(self._ends_of_runs(rights, task), limit_bytes // 4):
            blocks.add(block)
            firsts.add(block.head(1)[:, list(self.asof.keys(RIGHT))])
        bounds = firsts.whole()[1:]
        bounds.columns = list(order.columns)
        for left in sorted_frames(lefts, order, limit_bytes):
            start = 0
            for length, number in range_numbers(order, bounds, left).rle().struct.unnest().rows():
                # Blocks are cut between times, so a match is at most a time beyond its own.
                before = [blocks[number - 1].tail(1)] if number else []
                after = [blocks[number + 1].head(2)] if number < bounds.height else []
                right = pl.concat([*before, blocks[number], *after], rechunk=True)
                yield self._joined(left.slice(start, length), self._by_time(right, RIGHT))
                start += length

    def _ends_of_runs(self, rights: Frames, task: Task) -> Iterator[pl.DataFrame]:
        """In order. Of rows with one key and time, only the first or the last can be a match."""
        keys, limit_bytes = self.asof.keys(RIGHT), working_bytes(task)
        yield (first := next(rights)).clear()
        ordered = sorted_frames(chain([first], rights), Order.by(keys), limit_bytes // 4)
        for group in whole_groups(ordered, keys, limit_bytes // 4):
            ends = [group[0].head(1), group[-1].tail(1)]
            rows = group.whole() if group.fits else pl.concat(ends)
            starts = run_starts(rows, keys).cast(pl.Int64)
            lasts = starts.shift(-1, fill_value=rows.height) - 1
            yield rows[pl.concat([starts, lasts]).unique().sort()]
