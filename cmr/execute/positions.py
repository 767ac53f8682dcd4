"""Rows that leave their order, and come back to it by a column that says where they were."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import polars as pl

from cmr.execute.operators import Unary
from cmr.frames.batches import Frames, size_of, working_bytes
from cmr.frames.sorting import Order, sorted_frames
from cmr.hidden import HIDDEN
from cmr.task.context import Part, Task

POSITION = f"{HIDDEN}position"
POSITIONS = 2**64 - 1
_MOST_ROWS_IN_A_PART = 2**40


@dataclass
class Positioned(Unary):
    """Each part has a range of positions, so no task need know how many rows another has."""

    name: str = POSITION

    def plan(self, task: Task) -> list[Part]:
        parts = self.input.plan(task)
        width, part_bytes = (n // len(parts) for n in (POSITIONS, self.size_bytes(task)))
        return [
            part._replace(detail=(part.detail, number * width, width, part_bytes))
            for number, part in enumerate(parts)
        ]

    def read(self, detail: tuple[Any, int, int, int], task: Task) -> Frames:
        inner, start, width, part_bytes = detail
        end = start + width - _MOST_ROWS_IN_A_PART
        for frame in self.input.read(inner, task):
            # Spread out, so that a large part can be shared among the tasks that sort it back.
            share = min(size_of(frame) / (part_bytes + 1), 0.5)
            step = max(int((end - start) * share) // (frame.height + 1), 1)
            places = pl.int_range(frame.height, dtype=pl.UInt64, eager=True) * step + start
            start += frame.height * step
            yield frame.with_columns(places.alias(self.name)) if frame.width else frame


def in_even_ranges(name: str, frame: pl.DataFrame, count: int, task: Task) -> pl.Series:
    numbers = frame[name] // pl.Series([POSITIONS // count], dtype=pl.UInt64)
    return numbers.clip(upper_bound=count - 1)


def dropped(name: str, frames: Frames, task: Task) -> Frames:
    return (frame.drop(name, strict=False) for frame in frames)


def numbered(frames: Iterable[pl.DataFrame], name: str) -> Frames:
    start = 0
    for frame in frames:
        yield frame.with_columns(pl.int_range(start, start := start + frame.height).alias(name))


def keeping_order(
    step: Callable[[Frames], Frames], frames: Iterable[pl.DataFrame], name: str, task: Task
) -> Frames:
    """For a step that sorts its rows on disk, inside one task."""
    back = sorted_frames(step(numbered(frames, name)), Order.by([name]), working_bytes(task))
    return dropped(name, back, task)
