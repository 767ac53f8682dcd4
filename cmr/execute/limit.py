"""The first n, in waves of parts, so that a job reads little more than it must."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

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


def first_records(n: int, records: Iterator[Any], task: Task) -> Iterator[Any]:
    return islice(records, n)


def first_rows(n: int, frames: Iterator[Any], task: Task) -> Iterator[Any]:
    for frame in frames:
        yield frame.head(n)
        if (n := n - frame.height) <= 0:
            return
