"""What the ledger knows of fleets."""

from collections.abc import Sequence
from hashlib import sha256
from typing import Literal

from pydantic import Field

from cmr.protocol.presence import WorkerRow
from cmr.protocol.records import Resources
from cmr.services.interfaces import LedgerKey
from cmr.services.records import VersionedModel, read, update
from cmr.services.workspace import Workspace

FLEETS = "fleets"
Kind = Literal["ec2", "lambda"]


class FleetRow(VersionedModel):
    id: str
    kind: Kind
    description: str
    size: int = 0
    """How many workers it may have at once."""
    slots: int
    """Of each worker."""
    has: Resources = Field(default_factory=Resources)
    """The least that each worker should have, which is known before any has joined."""
    until: float
    """When it ends, whatever work is left."""
    ended: str | None = None
    """Why it ended before that."""

    def why_ended(self, now: float) -> str | None:
        return self.ended or (None if now < self.until else "it reached its max_hours")


def fleet_id(kind: Kind, *traits: object) -> str:
    """The same for the same request, so that repeating one makes no second fleet."""
    return f"{kind}-{sha256(repr(traits).encode()).hexdigest()[:8]}"


def fleet_folder(workspace: str, fleet: str) -> str:
    return f"{workspace}/fleet/{fleet}"


def scaling_key(fleet: str) -> LedgerKey:
    return LedgerKey(f"scaling/{fleet}")


def upgrade_advice(workspace: str) -> str:
    return f"If the stack is older than this cmr, `cmr init {workspace}` updates its policies."


async def find(workspace: Workspace, fleet: str) -> FleetRow | None:
    return await read(workspace.ledger, LedgerKey(FLEETS, fleet), FleetRow)


async def all_fleets(workspace: Workspace) -> list[FleetRow]:
    return [FleetRow.load(text) for text in (await workspace.ledger.rows(FLEETS)).values()]


async def slots_in_reserve(workspace: Workspace, workers: Sequence[WorkerRow]) -> int:
    """What the fleets of those workers would add if there were work for it."""
    reserve = 0
    for fleet in await all_fleets(workspace):
        present = sum(worker.id.startswith(f"{fleet.id}-") for worker in workers)
        if present and not fleet.why_ended(workspace.now()):
            reserve += max(fleet.size - present, 0) * fleet.slots
    return reserve


async def put(workspace: Workspace, fleet: FleetRow) -> None:
    await update(workspace.ledger, LedgerKey(FLEETS, fleet.id), FleetRow, lambda _: fleet)


async def end(workspace: Workspace, fleet: str, reason: str) -> None:
    key = LedgerKey(FLEETS, fleet)
    await update(workspace.ledger, key, FleetRow, lambda row: row and row.changed(ended=reason))


async def forget(workspace: Workspace, fleet: str) -> None:
    await workspace.ledger.delete([LedgerKey(FLEETS, fleet), scaling_key(fleet)])
