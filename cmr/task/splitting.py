"""When a task stops between two records, and how it cuts up the rest.

Bytes say nothing about the cost of a user's function, so a task goes by its own pace.
"""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from math import ceil, inf
from typing import TypeVar

from cmr.task.gauge import Gauge
from cmr.task.request import Link, Request

T = TypeVar("T")

SLICE_SECONDS = 20
"""A task of dear records commits this often, which bounds what a death can waste."""
LEAST_SECONDS = 0.5
MOST_CHILDREN = 64
RESULTS_AHEAD = 8
"""Results wait for a slow call before them, up to this many times the calls in flight."""
_CHILD_SHARE_OF_A_SLICE = 0.75
_DEAR_RECORD_SECONDS = 1e-4
_LEAST_SECONDS_IF_CHEAP = 3
_WORK_FOR_A_READING = 5
"""Each child reads past the records before its own, so it must have this many times more to do."""
_WAVES_IN_A_SLICE = 4
_WAYS_TO_NARROW = 8
_SINGLE_STEPS = 256
_LONGEST_STRIDE = 64
_QUICK_STRIDE_SECONDS = 0.002


class Splitter:
    def __init__(self, request: Request, link: Link, *, repeatable: bool) -> None:
        self._gauge: Gauge = link.gauge
        self._clock = link.clock
        self.start = request.share.start if request.share else 0
        self.stop = request.share.stop if request.share else None
        self.position = self.start
        self.stopped = False
        self.suspects = self._suspects(request, repeatable)
        self._unit, self._in_flight, self._held = 1, 0, 0
        self._limit_seconds = (request.limit_seconds or inf) / 2
        self._slice_seconds = min(SLICE_SECONDS, self._limit_seconds)
        self._stride = 1
        self._opened = self._stepped = self._clock()
        self._began: float | None = None
        self._warm: tuple[float, int] | None = None
        """The time and position after its first records, which may have had a model to load."""
        self._reading_seconds = self.record_seconds = 0.0

    def allow_for(self, batch_size: int, calls_in_flight: int) -> None:
        """For a later step that holds records back."""
        self._unit = self._unit if self._unit > 1 else batch_size
        in_flight = batch_size * calls_in_flight * (calls_in_flight > 1)
        self._in_flight += in_flight
        self._held += RESULTS_AHEAD * in_flight + batch_size - 1

    def paced(self, records: Iterator[T], unread: list[T]) -> Iterator[T]:
        """Those that the task should do. If it stops, the one in hand is put in `unread`."""
        return chain.from_iterable(self._strides(records, unread))

    def _strides(self, records: Iterator[T], unread: list[T]) -> Iterator[Iterable[T]]:
        """Cheap records pass many at a time, so that they cost next to nothing here."""
        while True:
            asked = self._clock()
            if not (first := list(islice(records, 1))):
                return
            quick = asked - self._stepped < _QUICK_STRIDE_SECONDS
            # One reading stands for those of its stride, which are not timed.
            self.note_reading((self._clock() - asked) * self._stride)
            settled = quick and self.position - self.start >= _SINGLE_STEPS
            self._stride = min(2 * self._stride, _LONGEST_STRIDE) if settled else 1
            if not (count := self.admit(max(self._stride, self._unit))):
                unread += first
                return
            yield first
            yield islice(records, count - 1)

    def note_reading(self, seconds: float) -> None:
        if self._began is not None:  # All the time before that is counted as reading.
            self._reading_seconds += seconds

    def admit(self, count: int) -> int:
        """How many of the next records to do. With none, the task has stopped."""
        self._stepped = now = self._clock()
        if self._began is None:
            self._began, self._reading_seconds = now, now - self._opened
        if self.suspects:
            count = min(count, self.suspects[0] - self.position)
        gauge = self._gauge
        if count <= 0 or (self.position > self.start and self._is_due(now)):
            self.stopped, count = True, 0
        gauge.position = max(self.position - self._held, self.start)
        gauge.horizon = self.position = self.position + count
        return count

    def _is_due(self, now: float) -> bool:
        assert self._began is not None
        self._warm = self._warm or (now, self.position)
        if (seconds := now - self._began) < min(LEAST_SECONDS, self._limit_seconds):
            return False
        since, first = self._warm if self.position > self._warm[1] else (self._began, self.start)
        pace = self.record_seconds = (now - since) / (self.position - first)
        dear, gauge = pace >= _DEAR_RECORD_SECONDS, self._gauge
        worth = seconds >= max(self._least_seconds, 0 if dear else _LEAST_SECONDS_IF_CHEAP)
        gauge.may_split, gauge.record_seconds = True, pace * worth
        if gauge.must_stop or now - self._opened >= self._limit_seconds:
            return True
        done, left = self.position - self.start, (self.stop or inf) - self.position
        if not worth or done < self._in_flight:
            return False
        if gauge.idle_slots and left > max(self._unit, self._in_flight):
            return left * pace >= 2 * self._least_seconds
        overdue = seconds >= self._slice_seconds and done >= _WAVES_IN_A_SLICE * self._in_flight
        return dear and overdue and left * pace >= self._slice_seconds / 4

    @property
    def _least_seconds(self) -> float:
        return max(LEAST_SECONDS, _WORK_FOR_A_READING * self._reading_seconds)

    def cuts(self, end: int, reading_seconds: float) -> tuple[int, ...]:
        """For the records from its position to `end`, which took that long to count."""
        self._reading_seconds += reading_seconds
        at, narrow = self.position, []
        if self.suspects and at == self.suspects[0] and self.suspects[1] > at:
            at = min(self.suspects[1], end)
            narrow = _evenly(self.position, at, _WAYS_TO_NARROW, 1)
        seconds = (end - at) * self.record_seconds
        by_time = ceil(seconds / (_CHILD_SHARE_OF_A_SLICE * self._slice_seconds))
        ways = min(
            max(
                by_time * (self.record_seconds >= _DEAR_RECORD_SECONDS), self._gauge.idle_slots + 1
            ),
            seconds / self._least_seconds,
            (end - at) / max(self._in_flight, 1),
            MOST_CHILDREN,
        )
        # Never just one, or a task that is stopped again and again would have a path without end.
        return (*narrow, *_evenly(at, end, max(int(ways), 2), self._unit), end)

    def _suspects(self, request: Request, repeatable: bool) -> tuple[int, int] | None:
        """The records that an earlier attempt failed on, if it helps to stop before them."""
        failure = request.earlier_failure
        if not (failure and failure.suspects) or self.stop == self.start + 1:
            return None
        if not (repeatable or request.share):  # Its children will have records that stay put.
            return (0, 0) if failure.is_death else None
        first, end = failure.suspects
        if failure.is_death:
            return first, end
        return (first, first) if first > self.start else None


def _evenly(start: int, stop: int, ways: int, unit: int) -> list[int]:
    """Where each of that many ranges of whole units starts."""
    units = -(-(stop - start) // unit)
    return sorted({start + units * way // ways * unit for way in range(ways) if units})
