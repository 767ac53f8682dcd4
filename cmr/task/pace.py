"""When a task should split, and into how many. Bytes say nothing of that, so it goes by time."""

from math import ceil, inf

from cmr.task.gauge import Gauge

SLICE_SECONDS = 20
"""A task of slow records commits this often, which bounds what a death can waste."""
LEAST_SECONDS = 0.5
_MOST_CHILDREN = 64
_CHILD_SHARE_OF_A_SLICE = 0.75
_SLOW_RECORD_SECONDS = 1e-4
_LEAST_SECONDS_IF_CHEAP = 3
_WORK_FOR_A_READING = 5
"""Each child reads past the records before its own, so it must have this many times more to do."""
_CALL_ROUNDS_IN_A_SLICE = 4


class Pace:
    """The rate of the records at one gate."""

    def __init__(self, gauge: Gauge, now: float, limit_seconds: float | None) -> None:
        self._gauge, self._opened = gauge, now
        self._limit_seconds = (limit_seconds or inf) / 2
        self._began: float | None = None
        self._warm: tuple[float, int] | None = None
        """The time and the count after its first records, which may have had a model to load."""
        self._seconds = self._reading_seconds = self.record_seconds = 0.0
        self.in_flight = 0
        """The records whose calls overlap. A split waits for them, so it must be worth more."""

    def note_reading(self, seconds: float) -> None:
        if self._began is not None:  # All the time before that is counted as reading.
            self._reading_seconds += seconds

    def measure(self, now: float, done: int) -> bool:
        """Whether it has run for long enough to tell."""
        if self._began is None:
            self._began, self._reading_seconds = now, now - self._opened
            return False
        self._warm = self._warm or (now, done)
        self._seconds = now - self._began
        if not done or self._seconds < min(LEAST_SECONDS, self._limit_seconds):
            return False
        since, before = self._warm if done > self._warm[1] else (self._began, 0)
        self.record_seconds = (now - since) / (done - before)
        self._gauge.may_split = True
        if self._is_worth_it:
            self._gauge.record_seconds = self.record_seconds
        return True

    def is_due(self, now: float, done: int, left: float, unit: int) -> bool:
        gauge, left_seconds = self._gauge, left * self.record_seconds
        if gauge.must_stop or now - self._opened - gauge.throttled_seconds >= self._limit_seconds:
            return True
        if not self._is_worth_it or done < self.in_flight:
            return False
        if self._useful_idle_slots and left > max(unit, self.in_flight):
            return left_seconds >= 2 * self._least_seconds
        overdue = (
            self._seconds >= SLICE_SECONDS and done >= _CALL_ROUNDS_IN_A_SLICE * self.in_flight
        )
        return self._is_slow and overdue and left_seconds >= SLICE_SECONDS / 4

    def ways(self, left: int) -> int:
        """How many children to make. At least two, or repeated splits could nest without end."""
        seconds = left * self.record_seconds
        child_seconds = _CHILD_SHARE_OF_A_SLICE * min(SLICE_SECONDS, self._limit_seconds)
        wanted = max(ceil(seconds / child_seconds) * self._is_slow, self._useful_idle_slots + 1)
        most = min(seconds / self._least_seconds, left / max(self.in_flight, 1), _MOST_CHILDREN)
        return max(int(min(wanted, most)), 2)

    @property
    def _useful_idle_slots(self) -> float:
        """More slots are no help against a rate limit."""
        return self._gauge.idle_slots * (self._gauge.throttled_seconds <= self._seconds / 2)

    @property
    def _is_slow(self) -> bool:
        return self.record_seconds >= _SLOW_RECORD_SECONDS

    @property
    def _is_worth_it(self) -> bool:
        return self._seconds >= max(
            self._least_seconds, _LEAST_SECONDS_IF_CHEAP * (not self._is_slow)
        )

    @property
    def _least_seconds(self) -> float:
        return max(LEAST_SECONDS, _WORK_FOR_A_READING * self._reading_seconds)
