"""The memory that a task process shares with its supervisor, which can read it after a kill."""

import mmap
import tempfile

from cmr.services import meter
from cmr.task.gauge import GAUGE_BYTES, Gauge

_BYTES = GAUGE_BYTES + meter.METER_BYTES


class SharedMemory:
    def __init__(self, descriptor: int | None = None) -> None:
        self.file = tempfile.TemporaryFile() if descriptor is None else open(descriptor, "r+b")  # noqa: SIM115
        self.file.truncate(_BYTES)
        memory = memoryview(mmap.mmap(self.file.fileno(), _BYTES))
        self.gauge, self.meter = Gauge(memory[:GAUGE_BYTES]), meter.Meter(memory[GAUGE_BYTES:])

    def pass_on_usage(self) -> None:
        """In the supervisor: count the task's latest requests as its own."""
        meter.count(**self.meter.take()._asdict())
