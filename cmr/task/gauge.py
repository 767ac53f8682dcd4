"""What a running task and its supervisor tell each other, without either having to listen.

It lies in memory that they share, so it outlasts a crash. No answer depends on it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

GAUGE_BYTES = 8 * 12


class _Field:
    def __init__(self, place: int) -> None:
        self._place = place

    def __get__(self, gauge: "Gauge", kind: type) -> float:
        value: float = gauge.numbers[self._place]
        return value

    def __set__(self, gauge: "Gauge", value: float) -> None:
        gauge.numbers[self._place] = value


class Gauge:
    gate = _Field(0)
    position = _Field(1)
    horizon = _Field(2)
    """The records in hand are those at that gate from `position` up to this."""
    may_split = _Field(3)
    """The task has done some work, and could stop."""
    record_seconds = _Field(4)
    """The task's time for each record. 0 until it has proved worth splitting."""
    loading = _Field(5)
    """A `per_process` loader is running, so a death is no fault of the record."""
    met_an_outage = _Field(6)
    """The task has waited for a service, so a timeout is no fault of the record."""
    throttled_seconds = _Field(7)
    """Spent waiting for `calls_per_second`, which no time limit counts."""
    records_done = _Field(8)
    records_expected = _Field(9)
    """For displays. 0 if that is unknown."""

    # The supervisor writes these.
    idle_slots = _Field(10)
    must_stop = _Field(11)

    def __init__(self, memory: memoryview | None = None) -> None:
        self.numbers: Any = memoryview(memory or bytearray(GAUGE_BYTES)).cast("d")

    @contextmanager
    def moved_to(self, shared: "Gauge") -> Iterator[None]:
        own, self.numbers = self.numbers, shared.numbers
        self.numbers[:] = own
        try:
            yield
        finally:
            own[:], self.numbers = self.numbers, own
