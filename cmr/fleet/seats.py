"""The cap on a Lambda fleet. It has numbered seats in the ledger, and an invocation needs one.

A seat is reserved before its function is invoked, so a repeated or late invocation finds that it
has none, and ends. Each seat allows only so many reservations, which bounds any chain of calls.
"""

import asyncio
from collections.abc import Callable

from pydantic import Field

from cmr.fleet import records
from cmr.fleet.account import Account
from cmr.fleet.records import FleetRow
from cmr.services.interfaces import Key
from cmr.services.records import Model, Record, read, update
from cmr.services.workspace import Workspace

KEEPER = 0
"""The seat that stays filled while a job runs, and fills the others as its phases bring work."""
HOLD_SECONDS = 30
CALLS_PER_SEAT = 2000
_ARRIVAL_SECONDS = 60


class Headway(Model):
    """Kept in the keeper's seat, so that it is the same whoever fills that next."""

    left: str = ""
    """A digest of what was left to do when the keeper last handed over."""
    barren_turns: int = 0


class SeatRow(Record):
    ticket: str
    until: float
    holder: str | None = None
    """`None` while the invocation is on its way."""
    calls: int
    counted_for: float
    """The fleet's `until`. A user who asks for the fleet again starts the count afresh."""
    declined: dict[str, str] = Field(default_factory=dict)
    headway: Headway = Headway()


class Call(Record):
    """The payload of an invocation."""

    seat: int
    ticket: str
    headway: Headway = Headway()


class Seats:
    def __init__(self, workspace: Workspace, fleet: str, invoke: Callable[[Call], None]) -> None:
        self._workspace, self._fleet, self._invoke = workspace, fleet, invoke

    async def live_fleet(self) -> FleetRow | None:
        fleet = await records.find(self._workspace, self._fleet)
        return None if fleet is None or fleet.why_over(self._workspace.now()) else fleet

    async def fill(self, fleet: FleetRow, seat: int) -> None:
        """Invoke the function for a seat, unless that is taken."""
        now, ticket = self._workspace.now(), self._workspace.new_id()

        def reserve(old: SeatRow | None) -> SeatRow | None:
            if old and old.until > now:
                return None
            new = SeatRow(
                ticket=ticket, until=now + _ARRIVAL_SECONDS, calls=1, counted_for=fleet.until
            )
            if old and old.counted_for == fleet.until:
                return new.changed(calls=old.calls + 1, headway=old.headway)
            return new

        row = await self._update(seat, reserve)
        if row is None or row.ticket != ticket:
            return
        if row.calls > CALLS_PER_SEAT:
            reason = f"one of its workers was invoked {CALLS_PER_SEAT:,} times"
            await records.end(self._workspace, fleet.id, reason)
            return
        call = Call(seat=seat, ticket=ticket, headway=row.headway)
        await asyncio.to_thread(self._invoke, call)

    async def hold(self, call: Call, holder: str) -> bool:
        """Take the seat, or keep it. Once it lapses, Lambda's retry of the call may take it."""
        now = self._workspace.now()

        def take(row: SeatRow | None) -> SeatRow | None:
            if (
                row
                and row.ticket == call.ticket
                and (row.holder in (None, holder) or row.until < now)
            ):
                return row.changed(holder=holder, until=now + HOLD_SECONDS)
            return None

        row = await self._update(call.seat, take)
        return row is not None and (row.ticket, row.holder) == (call.ticket, holder)

    async def vacate(
        self, call: Call, holder: str, declined: dict[str, str], headway: Headway
    ) -> None:
        def leave(row: SeatRow | None) -> SeatRow | None:
            if row and (row.ticket, row.holder) == (call.ticket, holder):
                return row.changed(
                    ticket="", holder=None, until=0, declined=declined, headway=headway
                )
            return None

        await self._update(call.seat, leave)

    async def _update(
        self, seat: int, change: Callable[[SeatRow | None], SeatRow | None]
    ) -> SeatRow | None:
        return await update(self._workspace.ledger, _key(self._fleet, seat), SeatRow, change)


def invoker(account: Account, fleet: str) -> Callable[[Call], None]:
    name = f"{account.name}-{fleet}"

    def invoke(call: Call) -> None:
        request = {"FunctionName": name, "InvocationType": "Event", "Payload": call.dump()}
        # If it is not found, `fleet stop` has removed it.
        account.call(
            "lambda:InvokeFunction", name, ignore=("ResourceNotFoundException",), **request
        )

    return invoke


async def wake(workspace: Workspace, account: Account, fleet: FleetRow) -> None:
    """For whoever has just stored or resumed a job."""
    await Seats(workspace, fleet.id, invoker(account, fleet.id)).fill(fleet, KEEPER)


async def taken(workspace: Workspace, fleet: str) -> set[int]:
    rows = await workspace.ledger.rows(_key(fleet, KEEPER).group)
    return {int(seat) for seat, text in rows.items() if SeatRow.load(text).until > workspace.now()}


async def declined(workspace: Workspace, fleet: str) -> dict[str, str]:
    """The jobs that the last keeper could not run, and why."""
    row = await read(workspace.ledger, _key(fleet, KEEPER), SeatRow)
    return row.declined if row else {}


async def clear(workspace: Workspace, fleet: str) -> None:
    rows = await workspace.ledger.rows(_key(fleet, KEEPER).group)
    await workspace.ledger.delete([_key(fleet, int(seat)) for seat in rows])


def _key(fleet: str, seat: int) -> Key:
    return Key(f"seats/{fleet}", str(seat))
