"""Columns that were computed elsewhere, sent back to lie beside the rows that they came from."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import polars as pl

from cmr.errors import DataError
from cmr.execute.operators import Operator, Unary
from cmr.execute.positions import POSITION, POSITIONS
from cmr.execute.shuffle import Partitioning, ShuffleReader
from cmr.execute.sort import sorted_rows
from cmr.frames.batches import Frames
from cmr.frames.sorting import Order
from cmr.shuffle.reading import ShuffleSlice
from cmr.task.context import Part, Task
from cmr.task.sizing import MAX_PARTITIONS


def to_their_parts(rows: Operator, task: Task) -> Partitioning:
    parts = len(rows.plan(task))
    return Partitioning(partial(_route, parts), min(parts, MAX_PARTITIONS))


def _route(parts: int, frame: pl.DataFrame, count: int, task: Task) -> pl.Series:
    return _part_numbers(frame, parts) * count // parts


def _part_numbers(frame: pl.DataFrame, parts: int) -> pl.Series:
    return frame[POSITION] // pl.Series([POSITIONS // parts], dtype=pl.UInt64)


@dataclass
class Rejoined(Unary):
    """Its input can be read again, and gives the same parts."""

    columns: ShuffleReader

    def plan(self, task: Task) -> list[Part]:
        parts, rejoined = self.input.plan(task), []
        count = min(len(parts), MAX_PARTITIONS)
        for number, part in enumerate(parts):
            own = number * count // len(parts)
            columns = self.columns.part(ShuffleSlice(own, own + 1, alone=count == len(parts)), task)
            rejoined.append(part._replace(detail=(part.detail, columns.detail, number, len(parts))))
        return rejoined

    def read(self, detail: tuple[Any, Any, int, int], task: Task) -> Frames:
        inner, sent, number, parts = detail
        frames = self.columns.read(sent, task)
        if parts > MAX_PARTITIONS:
            frames = (f.filter(_part_numbers(f, parts) == number) if f.width else f for f in frames)
        ordered = sorted_rows(Order.by([POSITION]), frames, task)
        return beside(
            self.input.read(inner, task), (f.drop(POSITION, strict=False) for f in ordered)
        )


def beside(frames: Iterable[pl.DataFrame], columns: Frames) -> Frames:
    """The same rows in the same order, though they may be cut differently."""
    held = next(columns)
    for frame in frames:
        while held.height < frame.height and (more := next(columns, None)) is not None:
            held = pl.concat([held, more])
        if held.height < frame.height:
            break
        yield frame.hstack(held.head(frame.height)) if frame.width else frame
        held = held.slice(frame.height)
    else:
        if not held.height and not any(more.height for more in columns):
            return
    raise DataError("An input gave other rows when it was read again. Run the job again.")
