"""The cap on a Lambda fleet: numbered concurrency leases in the ledger, one for each invocation.

A lease is reserved before the function is invoked, so a duplicate or late invocation cannot acquire
it, and ends. Each lease can be reserved only so often, which bounds any chain of invocations.
"""

import asyncio
from collections.abc import Callable
from typing import Annotated

from pydantic import Field

from cmr.fleet import records
from cmr.fleet.account import Account
from cmr.fleet.records import FleetRow
from cmr.protocol.rows import delete_group
from cmr.services.interfaces import LedgerKey
from cmr.services.records import Model, VersionedModel, read, update
from cmr.services.workspace import Workspace

SCALER = 0
"""The lease of the invocation that runs for the whole job, and starts others when tasks wait."""
TRIAL = "none"
"""The ticket of the invocation that shows whether a new function can start. It gets no lease."""
LEASE_SECONDS = 30
MAX_INVOCATIONS_PER_LEASE = 2000
_RESERVATION_SECONDS = 60


class ScalerProgress(Model):
    """Whether tasks are finishing. It is kept in the scaler's lease, for the next scaler."""

    remaining: Annotated[str, Field(alias="left")] = ""
    """A digest of what was left to do when the last scaler ended."""
    stalled_invocations: Annotated[int, Field(alias="barren_turns")] = 0
    """How many scalers in a row have ended with the same work left."""


class LeaseRow(VersionedModel):
    ticket: str
    """Names the reservation. Only the invocation that carries it can acquire the lease."""
    until: float
    holder: str | None = None
    """`None` while the invocation is on its way."""
    invocations: Annotated[int, Field(alias="calls")]
    counted_for: float
    """The fleet's `until`. A user who asks for the fleet again starts the count afresh."""
    declined: dict[str, str] = Field(default_factory=dict)
    progress: Annotated[ScalerProgress, Field(alias="headway")] = ScalerProgress()


class InvocationEvent(VersionedModel):
    """The payload of an invocation."""

    lease: Annotated[int, Field(alias="seat")]
    ticket: str
    progress: Annotated[ScalerProgress, Field(alias="headway")] = ScalerProgress()


class ConcurrencyLeases:
    def __init__(
        self, workspace: Workspace, fleet: str, invoke: Callable[[InvocationEvent], None]
    ) -> None:
        self._workspace, self._fleet, self._invoke = workspace, fleet, invoke

    async def live_fleet(self) -> FleetRow | None:
        fleet = await records.find(self._workspace, self._fleet)
        return None if fleet is None or fleet.why_ended(self._workspace.now()) else fleet

    async def start(self, fleet: FleetRow, lease: int) -> None:
        """Reserve a lease and invoke the function with it, unless the lease is taken."""
        now, ticket = self._workspace.now(), self._workspace.new_id()

        def reserve(old: LeaseRow | None) -> LeaseRow | None:
            if old and old.until > now:
                return None
            new = LeaseRow(
                ticket=ticket,
                until=now + _RESERVATION_SECONDS,
                invocations=1,
                counted_for=fleet.until,
            )
            if old and old.counted_for == fleet.until:
                return new.changed(invocations=old.invocations + 1, progress=old.progress)
            return new

        row = await self._update(lease, reserve)
        if row is None or row.ticket != ticket:
            return
        if row.invocations > MAX_INVOCATIONS_PER_LEASE:
            reason = f"one of its workers was invoked {MAX_INVOCATIONS_PER_LEASE:,} times"
            await records.end(self._workspace, fleet.id, reason)
            return
        event = InvocationEvent(lease=lease, ticket=ticket, progress=row.progress)
        await asyncio.to_thread(self._invoke, event)

    async def acquire(self, event: InvocationEvent, holder: str) -> bool:
        """Acquire or renew the lease. Once it lapses, Lambda's retry of the event may have it."""
        now = self._workspace.now()

        def take(row: LeaseRow | None) -> LeaseRow | None:
            if (
                row
                and row.ticket == event.ticket
                and (row.holder in (None, holder) or row.until < now)
            ):
                return row.changed(holder=holder, until=now + LEASE_SECONDS)
            return None

        row = await self._update(event.lease, take)
        return row is not None and (row.ticket, row.holder) == (event.ticket, holder)

    async def release(
        self,
        event: InvocationEvent,
        holder: str,
        declined: dict[str, str],
        progress: ScalerProgress,
    ) -> None:
        def leave(row: LeaseRow | None) -> LeaseRow | None:
            if row and (row.ticket, row.holder) == (event.ticket, holder):
                return row.changed(
                    ticket="", holder=None, until=0, declined=declined, progress=progress
                )
            return None

        await self._update(event.lease, leave)

    async def _update(
        self, lease: int, change: Callable[[LeaseRow | None], LeaseRow | None]
    ) -> LeaseRow | None:
        return await update(self._workspace.ledger, _key(self._fleet, lease), LeaseRow, change)


def invoker(account: Account, fleet: str) -> Callable[[InvocationEvent], None]:
    name = account.name_for(fleet)

    def invoke(event: InvocationEvent) -> None:
        request = {"FunctionName": name, "InvocationType": "Event", "Payload": event.dump()}
        # If the function is not found, `fleet stop` has removed it.
        account.call(
            "lambda:InvokeFunction", name, ignore=("ResourceNotFoundException",), **request
        )

    return invoke


async def wake(workspace: Workspace, account: Account, fleet: FleetRow) -> None:
    """Start a scaler unless one is running. Call this after storing or resuming a job."""
    await ConcurrencyLeases(workspace, fleet.id, invoker(account, fleet.id)).start(fleet, SCALER)


async def extend_reservation(workspace: Workspace, fleet: str, event: InvocationEvent) -> bool:
    """For an invocation that is slow to start. Gives whether the lease still awaits it."""
    now = workspace.now()

    def extend(row: LeaseRow | None) -> LeaseRow | None:
        if row and row.ticket == event.ticket and (row.holder is None or row.until < now):
            return row.changed(holder=None, until=now + _RESERVATION_SECONDS)
        return None

    row = await update(workspace.ledger, _key(fleet, event.lease), LeaseRow, extend)
    return row is not None and (row.ticket, row.holder) == (event.ticket, None)


async def taken(workspace: Workspace, fleet: str) -> set[int]:
    rows = await workspace.ledger.rows(_key(fleet, SCALER).group)
    return {
        int(lease) for lease, text in rows.items() if LeaseRow.load(text).until > workspace.now()
    }


async def declined(workspace: Workspace, fleet: str) -> dict[str, str]:
    """The jobs that the last scaler could not run, and why."""
    row = await read(workspace.ledger, _key(fleet, SCALER), LeaseRow)
    return row.declined if row else {}


async def clear(workspace: Workspace, fleet: str) -> None:
    await delete_group(workspace, _key(fleet, SCALER).group)


def _key(fleet: str, lease: int) -> LedgerKey:
    # The prefix is part of the stored format.
    return LedgerKey(f"seats/{fleet}", str(lease))
