"""A job's row. Every change is a compare-and-set, and success is final."""

import asyncio
import time
from collections.abc import Callable

from cmr.errors import UsageError
from cmr.protocol import names
from cmr.protocol.calls import persist
from cmr.protocol.records import ActiveRow, Failure, Graph, JobRow, State, TaskMessage, Waiter
from cmr.services.interfaces import INPUT_QUEUE, LedgerKey
from cmr.services.records import VersionedModel, read, update_from
from cmr.services.workspace import Workspace

_DEFAULT_LEASE_SECONDS = 30
_YEAR_2000 = 946_684_800


class DestinationRow(VersionedModel):
    job: str
    publishing: bool
    """Set before the job first lists the destination. That also fails another job's stale swap."""


async def new_id(workspace: Workspace) -> str:
    """Ids sort by the time that they were made."""
    return first_id_at(workspace.now()) + workspace.new_id()[:10]


def first_id_at(moment: float) -> str:
    return time.strftime("%y%m%d-%H%M%S-", time.gmtime(max(moment, _YEAR_2000)))


async def find(workspace: Workspace, job: str) -> JobRow | None:
    return await read(workspace.ledger, names.job_key(job), JobRow)


async def get(workspace: Workspace, job: str) -> JobRow:
    row = await find(workspace, job) if job else None
    if row is None:
        raise UsageError(f"There is no job {job!r} in {workspace.url}. `cmr jobs` lists them.")
    return row


async def all_jobs(workspace: Workspace) -> list[JobRow]:
    rows = map(JobRow.load, (await workspace.ledger.rows(names.JOBS)).values())
    return sorted(rows, key=lambda row: row.created)


async def create(workspace: Workspace, row: JobRow, graph: Graph) -> None:
    """Enter a job whose files are stored. The submitter begins it, or else an idle worker."""
    for destination in row.destinations:
        await take_destination(workspace, destination, row.id)
    lease_seconds = graph.limits.lease_seconds or _DEFAULT_LEASE_SECONDS
    waiter = Waiter(process=workspace.processes.mine(), until=workspace.now() + lease_seconds)
    await _mark_active(workspace, row, lease_seconds, waiter)
    await persist(lambda: workspace.ledger.swap(names.job_key(row.id), None, row.dump()))


async def start(workspace: Workspace, job: str) -> None:
    """Have a worker do whatever the job needs next. Safe at any time and in any state."""
    await persist(lambda: workspace.queues.send(INPUT_QUEUE, [TaskMessage(job=job).dump()], job))


async def end(
    workspace: Workspace, seen: JobRow, state: State, failure: Failure | None = None
) -> JobRow:
    """End the epoch that the caller saw, unless it is over already."""

    def change(row: JobRow) -> JobRow | None:
        if (row.state, row.epoch) != ("running", seen.epoch):
            return None
        if state == "cancelled" and row.publishing:
            return None
        return row.changed(state=state, ended=workspace.now(), failure=failure)

    row = await _update(workspace, seen, change)
    await start(workspace, row.id)  # For a job that has ended, that means clean up.
    return row


async def begin_publishing(workspace: Workspace, seen: JobRow) -> JobRow:
    def change(row: JobRow) -> JobRow | None:
        return row.changed(publishing=True) if row.state == "running" else None

    return seen if seen.publishing else await _update(workspace, seen, change)


async def cancel(workspace: Workspace, job: str) -> JobRow:
    row = await get(workspace, job)
    while row.state == "running":
        if row.publishing:
            raise UsageError(f"Job {job} is already publishing its output, so it will finish.")
        row = await end(workspace, row, "cancelled")
    return row


async def resume(workspace: Workspace, job: str) -> JobRow:
    """Begin a new epoch, with fresh retry budgets and every commit kept."""
    row = seen = await get(workspace, job)

    def change(row: JobRow) -> JobRow | None:
        if row.epoch != seen.epoch or row.expired or row.adopted_by:
            return None
        return row.changed(state="running", epoch=row.epoch + 1, ended=None, failure=None)

    if seen.state in ("failed", "cancelled") and not seen.adopted_by:
        await _mark_active(workspace, seen.changed(epoch=seen.epoch + 1), _DEFAULT_LEASE_SECONDS)
        row = await _update(workspace, seen, change)
    if row.adopted_by:
        raise UsageError(f"Job {row.adopted_by[-1]} has taken over the work of job {job}.")
    if row.expired and row.state != "succeeded":
        raise UsageError(
            f"Job {job} cannot be resumed: gc has removed its data, or a later job has taken "
            "over its half-written output. Run it again."
        )
    await start(workspace, job)
    return row


async def expire(workspace: Workspace, seen: JobRow) -> JobRow:
    """Put an ended job past resuming, unless it was resumed or adopted since the caller looked."""

    def change(row: JobRow) -> JobRow | None:
        untouched = (row.epoch, row.adopted_by) == (seen.epoch, seen.adopted_by)
        return row.changed(expired=True) if untouched else None

    return seen if seen.state == "running" else await _update(workspace, seen, change)


async def hand_over(workspace: Workspace, seen: JobRow, adopter: str, *, output: bool) -> None:
    """Let a new job adopt the commits of one that has failed or was cancelled."""

    def change(row: JobRow) -> JobRow | None:
        if row.expired or row.epoch != seen.epoch or (output and not row.has_its_output):
            return None
        return row.changed(
            adopted_by=tuple(dict.fromkeys([*row.adopted_by, adopter])),
            output_adopted_by=adopter if output else row.output_adopted_by,
        )

    if adopter not in (await _update(workspace, seen, change)).adopted_by:
        raise UsageError(f"Job {seen.id} has just been resumed or removed. Try again.")


async def take_destination(
    workspace: Workspace, destination: str, job: str, *, publishing: bool = False
) -> None:
    """Only one running job may write to a folder or an output queue."""
    key = LedgerKey(names.DESTINATIONS, destination)
    mine = DestinationRow(job=job, publishing=publishing).dump()
    while (text := (await workspace.ledger.get([key]))[0]) != mine:
        if publishing and (await get(workspace, job)).state != "running":  # We are a zombie.
            raise UsageError(f"Job {job} has ended.")
        if text and (held := DestinationRow.load(text)).job != job:
            await _evict(workspace, held, destination)
        await workspace.ledger.swap(key, text, mine)


async def holder_of(workspace: Workspace, destination: str) -> str | None:
    """The job that took a destination last."""
    held = await read(workspace.ledger, LedgerKey(names.DESTINATIONS, destination), DestinationRow)
    return held.job if held else None


async def _evict(workspace: Workspace, held: DestinationRow, destination: str) -> None:
    holder = await find(workspace, held.job)
    while holder and holder.may_run:
        if holder.state == "running":
            raise UsageError(
                f"Job {holder.id} is still writing to {destination}. "
                f"Finish it with `cmr resume {holder.id}`, or run `cmr cancel {holder.id}`."
            )
        if not held.publishing:
            return
        if holder.adopted_by:  # It is past resuming already, and they need its other files.
            break
        holder = await expire(workspace, holder)
    if holder and holder.state != "succeeded":
        await _delete_staged(workspace, holder)


async def _delete_staged(workspace: Workspace, job: JobRow) -> None:
    """Delete a job's staged files, adopted ones too, so that its zombies cannot publish them."""
    store, scratch = workspace.store, names.JobPaths(workspace.url, job.id).scratch
    files = await asyncio.to_thread(lambda: [entry.url for entry in store.walk(scratch)])
    await asyncio.to_thread(store.delete, [f for f in files if job.expired or names.is_staged(f)])
    earlier = await find(workspace, job.adopts_from) if job.adopts_from else None
    if earlier and earlier.output_adopted_by == job.id:
        await _delete_staged(workspace, earlier)


async def _mark_active(
    workspace: Workspace, row: JobRow, lease_seconds: float, waiter: Waiter | None = None
) -> None:
    # Written before the job's row, so no crash leaves a running job that nobody looks after.
    due = workspace.now() + lease_seconds
    active = ActiveRow(job=row.id, epoch=row.epoch, due=due, waiter=waiter).dump()
    await persist(lambda: workspace.ledger.swap(names.active_key(row.id, row.epoch), None, active))


async def _update(
    workspace: Workspace, seen: JobRow, change: Callable[[JobRow], JobRow | None]
) -> JobRow:
    ledger, key = workspace.ledger, names.job_key(seen.id)
    row = await persist(lambda: update_from(ledger, key, JobRow, lambda r: r and change(r), seen))
    # Only gc deletes a row, and only that of a job that has ended.
    gone = "cancelled" if seen.state == "running" else seen.state
    return row or seen.changed(state=gone, expired=True)
