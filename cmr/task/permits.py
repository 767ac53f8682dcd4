"""A task's share of `calls_per_second`. It books a few calls at a time, and spaces them out."""

import threading
import time
from collections import deque

from cmr.protocol import rates
from cmr.task.context import Task

_LONGEST_BOOKING_SECONDS = 0.1
_LATEST_USE_SECONDS = 0.25
"""A permit that is used later than this would crowd the calls of others."""


class Permits:
    def __init__(self, per_second: float, step: str, task: Task) -> None:
        self._gap_seconds, self._step, self._task = 1 / per_second, step, task
        self._most = max(1, int(per_second * _LONGEST_BOOKING_SECONDS))
        self._times: deque[float] = deque()
        self._turn = threading.Lock()

    def wait(self, wanted: int = 1) -> None:
        """Until one call may begin. `wanted` is how many could begin now."""
        with self._turn:
            while True:
                self._times = self._times or self._book(min(wanted, self._most))
                due = self._times.popleft()
                self._task.link.gauge.throttled_seconds += (
                    seconds := max(due - time.monotonic(), 0)
                )
                time.sleep(seconds)
                if time.monotonic() - due <= _LATEST_USE_SECONDS:
                    return

    def _book(self, count: int) -> deque[float]:
        task, gap = self._task, self._gap_seconds
        seconds = task.link.call(rates.reserve, task.id.job, self._step, count * gap)
        # A ledger that is slow to answer must not spoil every booking.
        start = time.monotonic() + max(seconds, -_LATEST_USE_SECONDS / 2)
        return deque(start + number * gap for number in range(count))
