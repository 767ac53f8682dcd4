"""Rows by their numbers. The first n are found in waves, so that a job reads little more."""

from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, islice, pairwise
from typing import Any

from cmr.execute.chunks import Chunks
from cmr.execute.operators import Unary
from cmr.execute.writing import WriteStage
from cmr.task.context import Part, Task

FOUND = "head_records"
"""The metric for a function's rows that will reach a `head`."""
WAVES = (slice(0, 1), slice(1, 17), slice(17, None))


@dataclass
class Wave(WriteStage):
    """Some of the parts, unless the earlier waves have found enough. The first lists them all."""

    metric: str
    wanted: int
    earlier: tuple[int, ...]

    def plan(self, task: Task) -> Sequence[Part]:
        if not self.earlier:
            parts = task.note = self.input.plan(task)
            return parts[WAVES[0]]
        results = (result for stage in self.earlier for result in task.results(stage))
        if sum(result.metrics.get(self.metric, 0) for result in results) >= self.wanted:
            return []
        listed: list[Part] = task.plan_note(self.earlier[0])
        return listed[WAVES[len(self.earlier)]]


@dataclass
class RowRanges(Unary):
    """Chunks say how many rows they hold, so their planner can cut them anywhere."""

    input: Chunks
    tabular: bool
    offset: int
    length: int | None
    parts: int | None

    def plan(self, task: Task) -> list[Part]:
        groups = self.input.groups(task)
        files = list(chain(*groups))
        *starts, rows = accumulate((file.rows for file in files), initial=0)
        start = self.offset + rows * (self.offset < 0)
        stop = rows if self.length is None else start + self.length
        start, stop = (min(max(end, 0), rows) for end in (start, stop))
        count = self.parts or len(groups) * (stop - start) // (rows + 1) + 1
        ranges = list(pairwise(start + (stop - start) * n // count for n in range(count + 1)))
        spans = [(max(bisect_right(starts, a) - 1, 0), bisect_left(starts, b)) for a, b in ranges]
        parts = self.input.parts([files[first:end] for first, end in spans], task)
        return [
            Part((part.detail, a - starts[first] if starts else 0, b - a), f"rows {a:,} to {b:,}")
            for part, (a, b), (first, _) in zip(parts, ranges, spans, strict=True)
        ]

    def read(self, detail: tuple[Any, int, int], task: Task) -> Iterator[Any]:
        inner, skipped, length = detail
        rows = self.input.read(inner, task)
        if self.tabular:
            return first_rows(length, without_first_rows(skipped, rows), task)
        return islice(rows, skipped, skipped + length)


def without_first_rows(n: int, frames: Iterator[Any]) -> Iterator[Any]:
    for frame in frames:
        yield frame.slice(n)
        n = max(n - frame.height, 0)


def last_rows(n: int, frames: Iterator[Any], task: Task) -> Iterator[Any]:
    held: deque[Any] = deque()
    rows = 0
    for frame in frames:
        held.append(frame)
        rows += frame.height
        while len(held) > 1 and rows - held[0].height >= n:
            rows -= held.popleft().height
    return without_first_rows(max(rows - n, 0), iter(held))


def first_records(n: int, records: Iterator[Any], task: Task) -> Iterator[Any]:
    return islice(records, n)


def first_rows(n: int, frames: Iterator[Any], task: Task) -> Iterator[Any]:
    for frame in frames:
        yield frame.head(n)
        if (n := n - frame.height) <= 0:
            return
