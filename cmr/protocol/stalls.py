"""What idle workers do for a job whose messages were lost, or never sent."""

from collections.abc import Awaitable, Callable
from contextlib import suppress

from cmr.errors import DataError
from cmr.protocol import attempts, jobs, names
from cmr.protocol.records import ActiveRow
from cmr.protocol.view import JobView, task_rows
from cmr.services.workspace import Workspace

Opener = Callable[[str], Awaitable[JobView]]
_MAX_DOUBLINGS = 3
_TASKS_LOOKED_AT = 100


async def nudge_stalled(
    workspace: Workspace, open_job: Opener, lease_seconds: float, takes: Callable[[str], bool]
) -> None:
    """Send `start` for each job with no task running, and no more done than at the last look."""
    for text in (await workspace.ledger.rows(names.ACTIVE)).values():
        with suppress(DataError):  # gc is removing this job, or a newer cmr wrote it.
            active = ActiveRow.load(text)
            if active.due <= workspace.now() and takes(active.job):
                await _look_at(workspace, text, open_job, lease_seconds)


async def _look_at(workspace: Workspace, text: str, open_job: Opener, lease_seconds: float) -> None:
    active = ActiveRow.load(text)
    key = names.active_key(active.job, active.epoch)
    row = await jobs.find(workspace, active.job)
    if row is None or row.expired or row.epoch < active.epoch:
        return  # Its submitter has not got that far, and may never.
    if row.epoch > active.epoch:
        await workspace.ledger.delete([key])
        return
    job = await open_job(row.id)
    ready = await job.ready_stages()
    done = sum([1 + (await job.task_count(s) or 0) - len(left) for s, left in ready.items()])
    moving = done != active.tasks_done or await _has_a_live_lease(job, ready)
    quiet = 0 if moving else active.quiet_checks + 1
    due = workspace.now() + lease_seconds * 2 ** min(quiet, _MAX_DOUBLINGS)
    checked = active.changed(due=due, tasks_done=done, quiet_checks=quiet)
    # Of all the idle workers, only the one that wins this write sends.
    won = await workspace.ledger.swap(key, text, checked.dump())
    if won and (quiet or row.state != "running"):
        await jobs.start(workspace, row.id)


async def _has_a_live_lease(job: JobView, ready: dict[int, list[int]]) -> bool:
    for stage, left in ready.items():
        awaited = await job.awaited(stage, left[:_TASKS_LOOKED_AT])
        for row in await task_rows(job.workspace, awaited[:_TASKS_LOOKED_AT]):
            if any(attempt.until > job.workspace.now() for attempt in attempts.running(row)):
                return True
    return False
