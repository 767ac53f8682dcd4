"""Moving a job forward. Any worker may do so, at any time, any number of times."""

import asyncio
from collections.abc import Sequence
from functools import partial
from math import inf

from cmr.protocol import jobs, names
from cmr.protocol.calls import persist
from cmr.protocol.records import PLAN, Commit, Failure, JobRow, TaskId, TaskMessage, TaskRow
from cmr.protocol.view import JobView
from cmr.services.interfaces import INPUT_QUEUE, MASTER_REDUCE_QUEUE, is_remote

# Every task begins by reading its job's row, and DynamoDB serves one key 3,000 times a second.
_MESSAGES_PER_SECOND = 1600
_MESSAGES_AT_ONCE = 160


async def begin(job: JobView) -> None:
    """Send the first tasks of a new job."""
    for number, stage in enumerate(job.graph.stages):
        if not stage.parents:
            await persist(partial(send, job, job.tasks(number, [PLAN])))


async def after_commit(job: JobView, row: JobRow, task: TaskId, commit: Commit) -> None:
    """Tally a committed task, and send whatever was waiting only for that."""
    if commit.tasks:
        return await _send_once(job, task, job.tasks(task.stage, range(commit.tasks)))
    if commit.children:
        await _send_once(job, task, task.children(commit.children))
        (done,) = await job.workspace.ledger.members([names.children_key(task)])
        if len(done) < commit.children:
            return None
    if task.number != PLAN and not await _tally(job, task):
        return None
    children = job.children(task.stage)
    for child in children:
        if await job.all_finished(job.graph.stages[child].parents):
            await send(job, job.tasks(child, [PLAN]))
    if not children and await job.all_finished(s for s in job.stages if not job.children(s)):
        await _succeed(job, row)
    return None


async def _tally(job: JobView, task: TaskId) -> bool:
    """Whether its shard is then full. The last child to be tallied tallies its parent."""
    ledger = job.workspace.ledger
    # Add, and only then look: of two tasks that end together, one must see both.
    while task.path:
        done = await ledger.add(names.children_key(task.parent), task.path[-1])
        if len(done) < (await job.commit_of(task := task.parent)).children:
            return False
    shard, full = await job.shard_of(task)
    return len(await ledger.add(shard, task.number)) == len(full)


async def restart(job: JobView, row: JobRow) -> None:
    """Send every task that the job waits for, whether or not it was sent before."""
    ready = await job.ready_stages()
    for stage, numbers in ready.items():
        await send(job, await job.awaited(stage, numbers))
    if not any(ready.values()):
        await _succeed(job, row)


async def send(job: JobView, tasks: Sequence[TaskId], *, backup: bool = False) -> None:
    """Send a message for each task. The tasks must all be of one stage."""
    for start in range(0, len(tasks), _MESSAGES_AT_ONCE):
        if start and is_remote(job.workspace.url):
            await asyncio.sleep(_MESSAGES_AT_ONCE / _MESSAGES_PER_SECOND)
        batch = tasks[start : start + _MESSAGES_AT_ONCE]
        reducing = job.graph.stages[batch[0].stage].reduces and batch[0].number != PLAN
        messages = [TaskMessage.of(task, backup=backup).dump() for task in batch]
        queue = MASTER_REDUCE_QUEUE if reducing else INPUT_QUEUE
        await job.workspace.queues.send(queue, messages, job.id)


def seconds_left_to_send(planner: TaskRow, now: float) -> float:
    """How long the winner of a plan may still need for its messages. Others must not join in."""
    assert planner.commit
    committed = max((attempt.until for attempt in planner.attempts), default=-inf)
    return committed + 2 * (planner.commit.tasks - _MESSAGES_AT_ONCE) / _MESSAGES_PER_SECOND - now


async def too_many_skipped(job: JobView) -> Failure | None:
    """Each task knows only its own bad records, so the job's are counted between stages."""
    allowed = job.graph.limits.max_bad_records
    commits = [commit for commit in await job.commits() if commit.skipped] if allowed else []
    count = sum(commit.skipped for commit in commits)
    if count <= allowed:
        return None
    (result,) = await job.results(commits[:1])
    first = result.skipped[0]
    message = f"{count:,} bad records, and max_bad_records is {allowed:,}. The first: {first.error}"
    return Failure(kind="refusal", message=message, place=first.place, record=first.record)


async def _send_once(job: JobView, sender: TaskId, tasks: Sequence[TaskId]) -> None:
    # Without the mark, each duplicate of a planner's message would send the whole stage again.
    ledger, key = job.workspace.ledger, names.sent_key(sender)
    if await ledger.get([key]) == [None]:
        await send(job, tasks)
        await ledger.swap(key, None, "sent")  # Mark last: a crash repeats the send.


async def _succeed(job: JobView, row: JobRow) -> None:
    failure = await too_many_skipped(job)
    await jobs.end(job.workspace, row, "failed" if failure else "succeeded", failure)
