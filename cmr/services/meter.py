"""Counting requests as AWS bills them. The embedded services count what theirs would have been."""

from collections.abc import Iterable
from contextvars import ContextVar
from operator import sub
from typing import NamedTuple

QUEUE_UNIT_BYTES = 64 << 10
LEDGER_READ_UNIT_BYTES = 4 << 10
LEDGER_WRITE_UNIT_BYTES = 1 << 10
ITEM_OVERHEAD_BYTES = 64
"""About what a ledger row's key and the names of its attributes take."""


class Usage(NamedTuple):
    """It is stored as a list, so a new field goes last."""

    queue_requests: int = 0
    queue_units: int = 0
    ledger_reads: int = 0
    ledger_read_units: int = 0
    ledger_writes: int = 0
    ledger_write_units: int = 0
    store_reads: int = 0
    """GET and HEAD."""
    store_writes: int = 0
    """PUT, COPY and LIST, which have one price."""
    store_deletes: int = 0
    bytes_read: int = 0
    bytes_written: int = 0

    @property
    def requests(self) -> int:
        return sum(self.by_service().values())

    def by_service(self) -> dict[str, int]:
        return {
            "SQS": self.queue_requests,
            "DynamoDB": self.ledger_reads + self.ledger_writes,
            "S3": self.store_reads + self.store_writes + self.store_deletes,
        }


def total(usages: Iterable[Usage]) -> Usage:
    return Usage(*map(sum, zip(*usages, strict=True)))


_PLACES = {name: place for place, name in enumerate(Usage._fields)}
METER_BYTES = 8 * len(_PLACES)


class Meter:
    """Its counts only rise, so one process may read them while another writes."""

    def __init__(self, memory: memoryview | None = None) -> None:
        self._counts = memoryview(memory or bytearray(METER_BYTES)).cast("q")
        self._taken = Usage()

    def add(self, amounts: dict[str, int]) -> None:
        # No lock, which a fork could leave held. The GIL is not given up inside this addition.
        for name, amount in amounts.items():
            self._counts[_PLACES[name]] += amount

    def read(self) -> Usage:
        return Usage._make(self._counts)

    def take(self) -> Usage:
        """What was counted since the last `take`."""
        before, self._taken = self._taken, self.read()
        return Usage._make(map(sub, self._taken, before))


process = Meter()
"""Counts what no context has a meter for: all that a script or a task process asks."""
_charged: ContextVar[Meter | None] = ContextVar("charged", default=None)


def charge(meter: Meter) -> None:
    """Count the later requests of this asyncio task there, and those of the tasks it starts."""
    _charged.set(meter)


def count(**amounts: int) -> None:
    (_charged.get() or process).add(amounts)


def units(size: int, unit: int) -> int:
    return max(1, -(-size // unit))


def read_units(size_bytes: int) -> int:
    """For one item, even if it is missing, or for one page of a query."""
    return units(size_bytes + ITEM_OVERHEAD_BYTES, LEDGER_READ_UNIT_BYTES)


def write_units(size_bytes: int) -> int:
    return units(size_bytes + ITEM_OVERHEAD_BYTES, LEDGER_WRITE_UNIT_BYTES)
