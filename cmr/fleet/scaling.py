"""When an EC2 fleet grows, and which of its instances may leave. Nothing here does I/O.

One instance at a time holds the scaler's lease. It stays, says how many should stay with it, and
grows the group. If it is lost, AWS replaces it and any instance takes the lease. The others leave
one by one, each after adding itself to the same ledger row, so too many cannot leave at once.
"""

from math import ceil
from typing import NamedTuple

from cmr.fleet.records import FleetRow
from cmr.services.records import VersionedModel

LEASE_SECONDS = 45
BOOT_SECONDS = 180
"""About how long an instance takes from its launch to its first task."""
BACKLOG_SECONDS = 30
"""How long a backlog is watched before the fleet grows for it."""
BACKOFF_SECONDS = 600
_QUICKEST_FAILURE_SECONDS = 30
_MOST_LEAVING = 100  # Keeps the row small.


class Capacity(NamedTuple):
    """The fleet's group, as Auto Scaling describes it."""

    desired: int
    maximum: int
    instances: frozenset[str]


class ScalingRow(VersionedModel):
    scaler: str = ""
    """The instance that holds the lease."""
    lease_end: float = 0
    counted_for: float = 0
    """The fleet's `until`. A user who asks for the fleet again starts everything below afresh."""
    desired: int = 0
    """The group's desired capacity, when the scaler last looked or set it."""
    leaving: tuple[str, ...] = ()
    """Instances that will each lower that by one."""
    peaks: tuple[tuple[float, int], ...] = ()
    """Until when to keep how many instances. The largest number is first."""
    backlog: tuple[float, float] | None = None
    """When the scaler began to watch more work than the fleet had room for, and how much."""
    grown_from: int = 0
    """The size before the latest growth, until the fleet is back at it."""
    grown_at: float = 0
    setbacks: int = 0
    """How many times in a row the new instances have all gone while they were wanted."""
    limit: tuple[float, int] = (0, 0)
    """Until when the fleet must not grow past what size."""

    @property
    def staying(self) -> int:
        return self.desired - len(self.leaving)

    def scaler_at(self, now: float) -> str | None:
        return self.scaler if now < self.lease_end else None

    def admits_scaler(self, instance: str, now: float) -> bool:
        return instance not in self.leaving and self.scaler_at(now) in (None, instance)


def scale(
    row: ScalingRow,
    instance: str,
    fleet: FleetRow,
    group: Capacity,
    load: float,
    idle_seconds: float,
    now: float,
) -> ScalingRow:
    """The row after `instance` has looked. If it is the scaler, it raises the group to `desired`.

    `load` is how many instances the tasks that are ready or running would fill.
    """
    if not row.admits_scaler(instance, now):
        return row
    leaving = tuple(other for other in row.leaving if other in group.instances)
    if row.counted_for != fleet.until:
        row = ScalingRow(counted_for=fleet.until)
    if row.scaler_at(now) != instance:  # Nobody has watched the load, so suppose that it was high.
        row = _with_peak(row.changed(backlog=None), group.desired, now + idle_seconds)
    row = row.changed(
        scaler=instance,
        lease_end=now + LEASE_SECONDS,
        desired=group.desired,
        leaving=leaving,
        peaks=tuple(peak for peak in row.peaks if peak[0] > now),
    )
    wanted = max(1, min(ceil(load), fleet.size))
    row = _after_growth(_with_peak(row, wanted, now + idle_seconds), wanted, now)
    max_size = _max_size(row, fleet, group, now)
    if wanted <= row.staying or row.desired >= max_size:
        return row.changed(backlog=None)
    since, before = row.backlog or (now, load)
    if now - since < BACKLOG_SECONDS:
        return row.changed(backlog=(since, before))
    # Grow only for what will still be there when new instances are ready.
    drained = max(before - load, 0) / (now - since) * BOOT_SECONDS
    desired = min(ceil(min(before, load) - drained) + len(leaving), max_size)
    if desired <= row.desired:
        return row.changed(backlog=(now, load))
    grown = row.changed(desired=desired, grown_from=row.desired, grown_at=now, backlog=None)
    return _with_peak(grown, grown.staying, now + BOOT_SECONDS + idle_seconds)


def leave(row: ScalingRow, instance: str, now: float) -> ScalingRow:
    """The row after an idle instance has asked to leave. It may, if it is then in `leaving`."""
    if (
        instance in row.leaving
        or row.scaler_at(now) in (None, instance)
        or len(row.leaving) >= _MOST_LEAVING
        or row.staying <= row.peaks[0][1]
    ):
        return row
    return row.changed(leaving=(*row.leaving, instance))


def resign(row: ScalingRow, instance: str) -> ScalingRow:
    return row.changed(lease_end=0) if row.scaler == instance else row


def _with_peak(row: ScalingRow, size: int, until: float) -> ScalingRow:
    """Keep `size` instances until then. A peak is dropped if another is larger and later."""
    peaks: list[tuple[float, int]] = []
    for peak in sorted([*row.peaks, (until, size)], key=lambda p: (-p[1], -p[0])):
        if not peaks or peak[0] > peaks[-1][0]:
            peaks.append(peak)
    return row.changed(peaks=tuple(peaks))


def _after_growth(row: ScalingRow, wanted: int, now: float) -> ScalingRow:
    """An instance that cannot boot lowers the group. Growing again at once would be a loop."""
    if not row.grown_from or row.desired > row.grown_from:
        return row
    if now - row.grown_at < _QUICKEST_FAILURE_SECONDS:  # The call to grow it did not get through.
        return row.changed(grown_from=0)
    if wanted <= row.desired:
        return row.changed(grown_from=0, setbacks=0)
    limit = (now + BACKOFF_SECONDS * 2**row.setbacks, row.desired)
    return row.changed(grown_from=0, setbacks=row.setbacks + 1, limit=limit)


def _max_size(row: ScalingRow, fleet: FleetRow, group: Capacity, now: float) -> int:
    """A group that has been emptied stays so, and none grows just before its end."""
    if not group.desired or fleet.why_ended(now + BOOT_SECONDS):
        return 0
    until, size = row.limit
    return min(fleet.size, group.maximum, size if now < until else fleet.size)
