"""A limit on calls across the fleet. One row says until when a step's calls are spoken for."""

from cmr.protocol import names
from cmr.protocol.calls import persist
from cmr.services.interfaces import LedgerKey
from cmr.services.records import VersionedModel, update
from cmr.services.workspace import Workspace

_CATCH_UP_SECONDS = 0.1
"""A booking may start this far in the past, so that the ledger's latency does not cut the rate."""


class RateRow(VersionedModel):
    booked_until: float


async def reserve(workspace: Workspace, job: str, step: str, seconds: float) -> float:
    """Book the next free span of that length, and say in how long it begins.

    A booking that is never used, or is made twice after a lost reply, only lowers the rate.
    """

    def book(row: RateRow | None) -> RateRow:
        now = workspace.now()
        start = row.booked_until if row and row.booked_until > now - _CATCH_UP_SECONDS else now
        return RateRow(booked_until=start + seconds)

    key = LedgerKey(names.rates_group(job), step)
    row = await persist(lambda: update(workspace.ledger, key, RateRow, book))
    assert row
    return row.booked_until - seconds - workspace.now()
