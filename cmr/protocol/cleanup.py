"""Removing what a job no longer needs: when it ends, and for good by `cmr gc`."""

import asyncio
import re
from contextlib import suppress
from dataclasses import dataclass, field

from cmr.errors import DataError
from cmr.protocol import (
    bookmarks,
    checkpoints,
    jobs,
    names,
    outputs,
    presence,
    secrets,
    segments,
)
from cmr.protocol.calls import for_each
from cmr.protocol.records import PLAN, ActiveRow, JobRow, TaskId
from cmr.protocol.rows import delete_group
from cmr.protocol.view import JobView, rows_with_children
from cmr.services.interfaces import LedgerKey, Store
from cmr.services.workspace import Workspace

# A submitter writes a job's files before its row. One that is silent for this long has died.
ORPHAN_SECONDS = 24 * 3600


@dataclass
class Swept:
    jobs: list[str] = field(default_factory=list)
    queues: int = 0
    files: int = 0
    size_bytes: int = 0


async def clean_up(job: JobView, row: JobRow) -> None:
    """For a job that has ended. One that can be resumed keeps its data."""
    workspace, active = job.workspace, names.active_key(row.id, row.epoch)
    if await workspace.ledger.get([active]) == [None]:
        return
    started = job.stages if row.state == "succeeded" else await job.ready_stages()
    await segments.drop_queues(job, list(started))
    if row.state == "succeeded" and job.graph.environment.secret:
        await secrets.discard(workspace, row.id)
    if row.state == "succeeded":
        await asyncio.to_thread(workspace.store.delete_folder, job.paths.scratch)
    await workspace.ledger.delete([active])  # Last, so that an idle worker finishes after a crash.


async def collect_garbage(workspace: Workspace, older_than_seconds: float) -> Swept:
    """Remove the jobs that ended that long ago, and whatever zombies left of any ended job."""
    swept = Swept()
    # List first and read the rows second, so that nothing listed belongs to a job not yet seen.
    queues = await workspace.queues.names(names.REDUCE_QUEUE_PREFIX)
    rows = {row.id: row for row in await jobs.all_jobs(workspace)}
    cutoff = workspace.now() - older_than_seconds
    needed = await outputs.jobs_with_unread_output(workspace)
    needed.update(pin for row in rows.values() if row.may_run for pin in row.pins)
    needed.update(checkpoint.job for checkpoint in (await checkpoints.by_name(workspace)).values())
    needed.update(
        filter(None, (row.claimant for row in (await bookmarks.by_name(workspace)).values()))
    )
    orphaned = workspace.now() - ORPHAN_SECONDS
    old = [job for job, row in rows.items() if row.ended is not None and row.ended <= cutoff]
    waiting = [job for job in old if job not in needed]
    while free := [job for job in waiting if not _has_adopters(rows[job], rows, orphaned)]:
        for job in free:
            rows[job] = await jobs.expire(workspace, rows[job])
        waiting = sorted({*waiting} - {*free})

    running = {job for job, row in rows.items() if row.state == "running"}
    unused = [queue for queue in queues if names.job_of_reduce_queue(queue) not in running]
    swept.queues = len(await for_each(workspace.queues.drop, unused))
    swept.jobs = [job for job, row in rows.items() if row.expired]
    for job in swept.jobs:
        await _delete_task_rows(workspace, job)
        await delete_group(workspace, names.usage_group(job))
        await delete_group(workspace, names.rates_group(job))
    await asyncio.to_thread(_sweep_files, workspace.store, workspace.url, rows, orphaned, swept)
    await asyncio.to_thread(workspace.store.delete, await bookmarks.stale_files(workspace))
    await secrets.sweep(workspace, rows, orphaned)  # While the rows still say which have expired.
    await _delete_job_rows(workspace, rows, orphaned)
    await presence.forget_silent(workspace)
    return swept


def _has_adopters(row: JobRow, rows: dict[str, JobRow], orphaned: float) -> bool:
    """An adopting job is listed before it has a row, so a recent one with no row counts."""
    return any(
        not rows[job].expired if job in rows else job > jobs.first_id_at(orphaned)
        for job in row.adopted_by
    )


async def _delete_task_rows(workspace: Workspace, job_id: str) -> None:
    with suppress(DataError):  # An earlier gc got as far as the graph, or a loss of power did.
        job = await JobView.open(workspace, job_id)
        for stage in job.stages:
            count, planner = await job.task_count(stage) or 0, TaskId(job_id, stage, PLAN)
            keys = [*job.tally_keys(stage, count), names.sent_key(planner)]
            tasks = job.tasks(stage, range(count))
            if job.graph.stages[stage].gates:
                tasks = list(await rows_with_children(workspace, tasks))
                for parent in (task.parent for task in tasks if task.path[-1:] == (0,)):
                    keys += [names.children_key(parent), names.sent_key(parent)]
            await workspace.ledger.delete(keys)
            # A row says which others there are, so it goes after them.
            for depth in sorted({len(task.path) for task in tasks}, reverse=True):
                level = [names.task_key(task) for task in tasks if len(task.path) == depth]
                await workspace.ledger.delete(level)
            await workspace.ledger.delete([names.task_key(planner)])
        await workspace.ledger.delete([names.deaths_key(job_id)])


def _sweep_files(
    store: Store, workspace: str, rows: dict[str, JobRow], orphaned: float, swept: Swept
) -> None:
    for area in ("scratch", "jobs"):
        folder = f"{workspace}/{area}/"
        # An expired job may have no file left but old versions, which a walk does not show.
        by_job: dict[str, list[tuple[int, float]]] = {j: [] for j in rows if rows[j].expired}
        for entry in store.walk(folder):
            if ours := re.match(f"({names.JOB_ID})/", entry.url.removeprefix(folder)):
                by_job.setdefault(ours[1], []).append((entry.size, entry.modified))
        for job, files in by_job.items():
            if row := rows.get(job):
                unwanted = row.expired or (area == "scratch" and row.state == "succeeded")
            else:
                unwanted = all(modified < orphaned for _, modified in files)
            if unwanted:
                store.delete_folder(folder + job)
                swept.files += len(files)
                swept.size_bytes += sum(size for size, _ in files)


async def _delete_job_rows(workspace: Workspace, rows: dict[str, JobRow], orphaned: float) -> None:
    keys: list[LedgerKey] = []
    for active in map(ActiveRow.load, (await workspace.ledger.rows(names.ACTIVE)).values()):
        row = rows.get(active.job)
        if row.expired if row else active.due < orphaned:
            keys.append(names.active_key(active.job, active.epoch))
    await workspace.ledger.delete(keys)
    await workspace.ledger.delete([names.job_key(job) for job, row in rows.items() if row.expired])
