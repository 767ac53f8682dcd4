"""How long a stage will still take. Only displays read this."""

from collections.abc import Mapping
from itertools import pairwise
from statistics import fmean

from cmr.protocol.records import PLAN, Attempt, Commit, TaskId

_START_UP_SECONDS = 1


class TimeLeft:
    def __init__(self) -> None:
        self._seconds, self._count = 0.0, 0
        """Of the planned tasks that have committed, with the work that they left to children."""
        self._children: dict[TaskId, float] = {}
        """What each that has not committed should take."""

    def note(self, task: TaskId, commit: Commit) -> None:
        if commit.result and (left := commit.result.remainder):
            each = [(stop - start) * left.record_seconds for start, stop in pairwise(left.cuts)]
        else:
            each = [commit.seconds] * commit.children
        self._children.pop(task, None)
        self._children.update(zip(task.children(commit.children), each, strict=True))
        if task.number != PLAN and not task.path:
            self._seconds, self._count = self._seconds + commit.seconds + sum(each), self._count + 1

    def of_task(self, task: TaskId, attempt: Attempt, now: float) -> float | None:
        """`None` once it has run far longer than its peers did, unless it says so itself."""
        if attempt.progress and (end := attempt.progress.end) and end > now:
            return end - now
        usual, age = self._children.get(task, self._mean), now - attempt.started
        if usual is None or age > 2 * usual + _START_UP_SECONDS:
            return None
        return max(usual - age, age / 4)

    def of_stage(
        self, planned: int, running: Mapping[TaskId, Attempt], slots: int, now: float
    ) -> float | None:
        lefts = {task: self.of_task(task, attempt, now) for task, attempt in running.items()}
        ages = {task: now - attempt.started for task, attempt in running.items()}
        foreseen = [ages[task] + left for task, left in lefts.items() if left]
        mean = fmean(foreseen) if self._mean is None and foreseen else self._mean
        if mean is None or not slots:
            return None
        unbegun = [seconds for task, seconds in self._children.items() if task not in running]
        count = planned - self._count - sum(not task.path for task in running)
        waiting_seconds = sum(unbegun) + count * mean
        if any(left is None and ages[t] > waiting_seconds / slots for t, left in lefts.items()):
            return None  # The stage may well end with that one.
        each = [ages[task] if left is None else left for task, left in lefts.items()]
        longest = max([*each, *unbegun, mean if count else 0])
        return max((waiting_seconds + sum(each)) / slots, longest)

    @property
    def _mean(self) -> float | None:
        return self._seconds / self._count if self._count else None
