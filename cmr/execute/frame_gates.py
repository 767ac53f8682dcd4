"""The gate before a table's function. It takes frames, and lines their rows up for the calls."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from cmr.execute.functions import LinedUp
from cmr.execute.gates import Gate
from cmr.execute.limit import first_rows, without_first_rows
from cmr.frames.batches import Frames, batch_bytes, decode, encode, of_height, rebatch
from cmr.frames.records import records_of
from cmr.task.context import Task, this_task
from cmr.task.files import Piece
from cmr.task.splitting import Splitter

_FIRST_BATCH_ROWS = 16


@dataclass
class _PacedRows(LinedUp):
    splitter: Splitter = field(kw_only=True)

    def calls(self) -> Iterable[Any]:
        return self.splitter.paced_rows(iter(super().calls()), self.frames[0].height)


@dataclass
class FrameGate(Gate):
    batch: bool = False
    height: int | None = None
    growing: bool = False
    """Batches that begin small let a `head` stop a batch function early."""

    def __cmr_digest__(self) -> object:
        return self.input, self.height, self.growing

    def passed(self, items: Frames, task: Task) -> Iterator[LinedUp]:
        rows = _FIRST_BATCH_ROWS
        for frame in self._batches(items, []):
            while self.growing and not self.height and frame.height > rows:
                yield LinedUp([frame.head(rows)])
                frame, rows = frame.slice(rows), rows * 8
            yield LinedUp([frame])

    def paced(
        self, items: Frames, unread: list[Any], splitter: Splitter, task: Task
    ) -> Iterator[LinedUp]:
        for frame in self._batches(_timed(items, splitter), unread):
            start = splitter.position
            if not self.batch:
                yield _PacedRows([frame], splitter=splitter)
            elif frame.height:
                yield LinedUp([frame.head(splitter.admit(frame.height, frame))])
            if splitter.stopped:
                unread.insert(0, frame.slice(splitter.position - start))
                return

    def can_leave(self, sample: object) -> bool:
        return True

    def _batches(self, frames: Frames, held: list[pl.DataFrame]) -> Frames:
        return of_height(frames, self.height, held) if self.height else frames

    def between(self, items: Frames, start: int, stop: int) -> Frames:
        return first_rows(stop - start, without_first_rows(start, items), this_task())

    def count(self, items: Iterable[pl.DataFrame]) -> int:
        return sum(map(len, items))

    def shown(self, item: pl.DataFrame) -> object:
        return next(records_of(item))

    def to_pieces(self, items: Frames, task: Task) -> Iterator[Piece]:
        frames = rebatch(items, batch_bytes(task))
        return (Piece(encode(frame, task), frame.height) for frame in frames if frame.height)

    def from_piece(self, data: bytes, task: Task) -> Frames:
        yield decode(data)


def _timed(frames: Frames, splitter: Splitter) -> Frames:
    while found := splitter.read(frames):
        yield from found
