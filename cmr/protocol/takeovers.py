"""Ending a job whose script was killed, so that a rerun can have its destination."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from cmr.errors import ServiceError
from cmr.protocol import jobs, names, presence
from cmr.protocol.records import ActiveRow, Failure, JobRow, Waiter
from cmr.services.records import read, update
from cmr.services.workspace import Workspace

_RENEWALS_PER_LEASE = 3
_LOOK_SECONDS = 1


async def keep_waiting(workspace: Workspace, job: str, lease_seconds: float) -> None:
    """Renew this script's place as the job's waiter, until cancelled."""
    me = workspace.processes.mine()

    def renewed(waiter: Waiter | None) -> Waiter | None:
        now = workspace.now()
        if waiter and waiter.process != me and not workspace.is_gone(waiter.process, waiter.until):
            return waiter
        fresh = waiter and waiter.process == me and waiter.until > now + 0.75 * lease_seconds
        return waiter if fresh else Waiter(process=me, until=now + lease_seconds)

    while True:
        await _change_waiter(workspace, job, renewed)
        await asyncio.sleep(lease_seconds / _RENEWALS_PER_LEASE)


async def stop_waiting(workspace: Workspace, job: str) -> None:
    """A script that ends by itself leaves its job to others on purpose."""
    me = workspace.processes.mine()
    await _change_waiter(workspace, job, lambda w: None if w and w.process == me else w)


async def take_over(workspace: Workspace, destination: str, successor: str) -> str | None:
    """End the job that holds a destination, if it is abandoned, and give its id."""
    holder = await jobs.holder_of(workspace, destination)
    row = await jobs.find(workspace, holder) if holder else None
    if row is None or row.state != "running" or not await _is_abandoned(workspace, row):
        return None
    if row.publishing and destination.startswith("queue "):
        return None  # Outside readers may have its messages, and would get ours under other ids.
    message = f"Its script was gone and no worker had it, so job {successor} took its place."
    await jobs.end(workspace, row, "failed", Failure(kind="lost", message=message))
    return row.id


async def _is_abandoned(workspace: Workspace, row: JobRow) -> bool:
    waiter = await _waiter(workspace, row)
    if waiter is None or row.detached:
        return False
    if workspace.processes.is_alive(waiter.process):  # Even if it is suspended.
        return False
    while not workspace.is_gone(waiter.process, waiter.until):
        # Of a script on another machine, only its next renewal or its silence tells.
        if await _waiter(workspace, row) != waiter:
            return False
        await asyncio.sleep(_LOOK_SECONDS)
    workers = await presence.live_workers(workspace, row.id)
    return all(row.id in w.declined or w.process == waiter.process for w in workers)


async def _waiter(workspace: Workspace, row: JobRow) -> Waiter | None:
    active = await read(workspace.ledger, names.active_key(row.id, row.epoch), ActiveRow)
    return active.waiter if active else None


async def _change_waiter(
    workspace: Workspace, job: str, change: Callable[[Waiter | None], Waiter | None]
) -> None:
    def changed(active: ActiveRow | None) -> ActiveRow | None:
        return active and active.changed(waiter=change(active.waiter))

    with suppress(ServiceError):  # At worst a rerun takes over, or is refused.
        if row := await jobs.find(workspace, job):
            await update(workspace.ledger, names.active_key(job, row.epoch), ActiveRow, changed)
