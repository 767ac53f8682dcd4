"""What a running task and its supervisor tell each other, without either having to listen.

It lies in memory that they share, so it outlasts a crash. No answer depends on it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

GAUGE_BYTES = 8 * 7


class _Reading:
    def __init__(self, place: int) -> None:
        self._place = place

    def __get__(self, gauge: "Gauge", kind: type) -> float:
        value: float = gauge.numbers[self._place]
        return value

    def __set__(self, gauge: "Gauge", value: float) -> None:
        gauge.numbers[self._place] = value


class Gauge:
    position = _Reading(0)
    """The records before this one are done."""
    horizon = _Reading(1)
    """Those before this one have been begun."""
    record_seconds = _Reading(2)
    """Set while the task is worth splitting."""
    loading = _Reading(3)
    """A `per_process` loader is running, so a crash is no fault of the record."""
    may_split = _Reading(4)
    """It has done some work, and could stop."""

    idle_slots = _Reading(5)
    must_stop = _Reading(6)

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
