"""When an attempt will end, going by how its gauge has moved lately."""

from cmr.protocol.records import Progress
from cmr.task.gauge import Gauge


class Forecast:
    def __init__(self, gauge: Gauge) -> None:
        self._gauge = gauge
        self._since: tuple[float, float] | None = None
        """A time, and the records done by then. The first may have had a model to load."""

    def look(self, now: float) -> None:
        if not self._since and self._gauge.records_done:
            self._since = now, self._gauge.records_done

    def report(self, now: float) -> Progress | None:
        """It goes by the pace since the report before."""
        if not self._since:
            return None
        done, expected = int(self._gauge.records_done), int(self._gauge.records_expected)
        (then, before), self._since = self._since, (now, done)
        if not before < done < expected:
            return Progress(done, expected, None)
        return Progress(done, expected, now + (expected - done) * (now - then) / (done - before))
