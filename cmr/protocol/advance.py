"""Moving a job forward. Any worker may do so, at any time, any number of times."""

import asyncio
from collections.abc import Sequence
from functools import partial

from cmr.protocol import jobs, names
from cmr.protocol.calls import persist
from cmr.protocol.records import PLAN, Failure, JobRow, TaskId, TaskMessage, TaskRow
from cmr.protocol.view import JobView
from cmr.services.interfaces import INPUT_QUEUE, MASTER_REDUCE_QUEUE, is_remote

# Every task begins by reading its job's row, and DynamoDB serves one key 3,000 times a second.
_ORDERS_PER_SECOND = 1600
_ORDERS_AT_ONCE = 160


async def begin(job: JobView) -> None:
    """Send the first tasks of a new job."""
    for number, stage in enumerate(job.graph.stages):
        if not stage.parents:
            await persist(partial(send, job, number, [PLAN]))


async def after_commit(job: JobView, row: JobRow, task: TaskId) -> None:
    """Tally a committed task, and send whatever was waiting only for that."""
    if task.number == PLAN:
        if count := await job.task_count(task.stage):
            return await _send_once(job, task.stage, count)
    else:
        shard, full = await job.shard_of(task)
        # Add, and only then look: of two tasks that end together, one must see both.
        if len(await job.workspace.ledger.add(shard, task.number)) < len(full):
            return None
    children = job.children(task.stage)
    for child in children:
        if await job.all_finished(job.graph.stages[child].parents):
            await send(job, child, [PLAN])
    if not children and await job.all_finished(s for s in job.stages if not job.children(s)):
        await _succeed(job, row)
    return None


async def restart(job: JobView, row: JobRow) -> None:
    """Send every task that the job waits for, whether or not it was sent before."""
    ready = await job.ready_stages()
    for stage, numbers in ready.items():
        await send(job, stage, numbers)
    if not any(ready.values()):
        await _succeed(job, row)


async def send(job: JobView, stage: int, numbers: Sequence[int], *, backup: bool = False) -> None:
    reducing = job.graph.stages[stage].reduces and PLAN not in numbers[:1]
    queue = MASTER_REDUCE_QUEUE if reducing else INPUT_QUEUE
    for start in range(0, len(numbers), _ORDERS_AT_ONCE):
        if start and is_remote(job.workspace.url):
            await asyncio.sleep(_ORDERS_AT_ONCE / _ORDERS_PER_SECOND)
        batch = numbers[start : start + _ORDERS_AT_ONCE]
        messages = [
            TaskMessage(job=job.id, stage=stage, number=n, backup=backup).dump() for n in batch
        ]
        await job.workspace.queues.send(queue, messages, job.id)


def seconds_left_to_send(planner: TaskRow, now: float) -> float:
    """How long the winner of a plan may still need for its messages. Others must not join in."""
    assert planner.commit
    committed = max((attempt.until for attempt in planner.attempts), default=now)
    return committed + 2 * (planner.commit.tasks - _ORDERS_AT_ONCE) / _ORDERS_PER_SECOND - now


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


async def _send_once(job: JobView, stage: int, count: int) -> None:
    # Without the mark, each duplicate of a planner's message would send the whole stage again.
    ledger, key = job.workspace.ledger, names.sent_key(job.id, stage)
    if await ledger.get([key]) == [None]:
        await send(job, stage, range(count))
        await ledger.swap(key, None, "sent")  # Mark last: a crash repeats the send.


async def _succeed(job: JobView, row: JobRow) -> None:
    failure = await too_many_skipped(job)
    await jobs.end(job.workspace, row, "failed" if failure else "succeeded", failure)
