"""Letting a task's records through a gate until it is time to stop, and cutting up the rest."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from math import inf
from typing import Any, TypeVar

from cmr.protocol.records import Suspects
from cmr.task import pace
from cmr.task.request import Link, Request

T = TypeVar("T")

RESULTS_AHEAD = 8
"""Results wait for a slow call before them, up to this many times the calls in flight."""
_WAYS_TO_NARROW = 8
_SINGLE_STEPS = 256
_LONGEST_STRIDE = 2048
_UNTIMED_RECORDS = 64
_QUICK_STRIDE_SECONDS = 0.01


class Splitter:
    """One for each gate of a task that counts records of its own. At most one of them stops."""

    def __init__(
        self,
        gate: int,
        request: Request,
        link: Link,
        others: list["Splitter"],
        *,
        repeatable: bool,
        can_leave: Callable[[Any], bool],
    ) -> None:
        """`others` is the task's list of splitters, in pipeline order. This one appends itself."""
        self.gate, self._gauge, self._clock = gate, link.gauge, link.clock
        self.share = request.share if request.share and request.share.gate == gate else None
        self._start = self.share.start if self.share else 0
        self._stop = self.share.stop if self.share else inf
        self.position = self._start
        self.stopped = False
        self._suspects = self._suspects_in(request, repeatable or bool(self.share))
        self._can_leave = can_leave
        self._all, self._before = others, others[-1] if others else None
        others.append(self)
        self._stepped = self._clock()
        self.pace = pace.Pace(link.gauge, self._stepped, request.limit_seconds)
        self._unit, self._held, self._stride = 1, 0, 1
        self._in_hand = 0, 0

    def allow_for(self, batch_size: int, calls_in_flight: int) -> None:
        """Account for a step that buffers records, in batches or in overlapping calls."""
        self._unit = self._unit if self._unit > 1 else batch_size
        in_flight = batch_size * calls_in_flight * (calls_in_flight > 1)
        self.pace.in_flight += in_flight
        self._held += RESULTS_AHEAD * in_flight + batch_size - 1

    def paced(self, records: Iterator[T], unread: list[T]) -> Iterator[T]:
        """The records to do. If the task stops, the one that was read ahead goes in `unread`."""
        return chain.from_iterable(self._strides(records, unread, None))

    def paced_rows(self, rows: Iterator[T], height: int) -> Iterator[T]:
        """The same, for the rows of a frame."""
        return chain.from_iterable(self._strides(rows, [], self.position + height))

    def _strides(
        self, records: Iterator[T], unread: list[T], end: int | None
    ) -> Iterator[Iterable[T]]:
        """Cheap records pass many at a time, so that they cost next to nothing here."""
        while True:
            settled = self.position - self._start >= _SINGLE_STEPS
            quick = settled and self._clock() - self._stepped < _QUICK_STRIDE_SECONDS
            if not (first := self.read(records, self._stride)):
                return
            self._stride = min(2 * self._stride, _LONGEST_STRIDE) if quick else 1
            ends = (end or self._stop, self._suspects.start if self._suspects else inf)
            whole_units = -(-self._stride // self._unit) * self._unit
            wanted = min(whole_units, max(min(ends) - self.position, 1))
            if not (count := self.admit(int(wanted), first)):
                unread += first
                return
            yield first
            step = self._unit * -(-_UNTIMED_RECORDS // self._unit)
            clock, late = self._clock, self._stepped + _QUICK_STRIDE_SECONDS
            runs, odd = divmod(count - 1, step)
            yield islice(records, odd)
            for left in range(runs * step, 0, -step):
                if clock() > late:  # They have turned slow.
                    self.position -= left
                    break
                yield islice(records, step)

    def read(self, items: Iterator[T], standing_for: int = 1) -> list[T]:
        """The next item, if any. Its reading time is counted for `standing_for` items."""
        if self._before:  # If the process dies now, that is for a record of the gate before.
            self._before.show()
        asked, found = self._clock(), list(islice(items, 1))
        self.pace.note_reading((self._clock() - asked) * standing_for)
        return found

    def admit(self, count: int, sample: object) -> int:
        """How many of the next records to do. With fewer than that, the task has stopped."""
        last, self._stepped = self._stepped, self._clock()
        allowed = 0 if self._is_due(last) else count
        if self._suspects:
            allowed = min(allowed, self._suspects.start - self.position)
        if allowed < count:
            if any(other.stopped for other in self._all) or not self._can_leave(sample):
                allowed, self._suspects = count, None
            self.stopped = allowed < count
        self._in_hand = max(self.position - self._held, self._start), self.position + allowed
        self.position += allowed
        self.show()
        return allowed

    def progress(self, expected_records: int) -> tuple[int, int]:
        """The records done, and those expected. A child task knows its total exactly."""
        done = max(self._in_hand[0] - self._start, 0)
        return done, self.share.stop - self._start if self.share else expected_records

    def show(self) -> None:
        """Put its records in hand on the gauge, unless a later step is holding some back."""
        later = self._all[self._all.index(self) + 1 :]
        if not any(other._held and other._in_hand[1] and not other.stopped for other in later):
            self._gauge.gate = self.gate
            self._gauge.position, self._gauge.horizon = self._in_hand

    def cuts(self, end: int) -> tuple[int, ...]:
        """The bounds of the child tasks that share the records from `position` to `end`."""
        at, narrow = self.position, []
        if self._suspects and at == self._suspects.start:
            at = min(self._suspects.stop, end)
            narrow = _evenly(self.position, at, _WAYS_TO_NARROW, 1)
        return (*narrow, *_evenly(at, end, self.pace.ways(end - at), self._unit), end)

    def _is_due(self, last_step: float) -> bool:
        now, done = self._stepped, self.position - self._start
        if not self.pace.measure(now, done):
            return False
        # The gate before is the better place, as it may need no spool, unless it gets no turn.
        if self._before and last_step - self._before._stepped < pace.LEAST_SECONDS:
            return False
        return self.pace.is_due(now, done, self._stop - self.position, self._unit)

    def _suspects_in(self, request: Request, repeatable: bool) -> Suspects | None:
        """The records that an earlier attempt failed on, if it helps to stop before them."""
        suspects = request.earlier_failure.suspects if request.earlier_failure else None
        if not (suspects and suspects.gate == self.gate) or self._stop == self._start + 1:
            return None
        if not suspects.are_blamed:
            return suspects if suspects.start > self._start else None
        # Input that is not repeatable may differ in each attempt. Children read a fixed spool.
        return suspects if repeatable or request.failures == 1 else Suspects(self.gate, 0, 0)


def _evenly(start: int, stop: int, ways: int, unit: int) -> list[int]:
    """Where each of that many ranges of whole units starts."""
    units = -(-(stop - start) // unit)
    return sorted({start + units * way // ways * unit for way in range(ways) if units})
