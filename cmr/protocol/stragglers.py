"""When a running attempt should ask for a backup. Its own supervisor decides."""

from statistics import median

from cmr.protocol.records import PLAN, TaskId
from cmr.protocol.view import JobView

FIRST_LOOK_SECONDS = 0.3
_SLOWER_THAN_MEDIAN = 1.25
_SECONDS_WITHOUT_PEERS = 20
_SAMPLE = 7


async def is_straggling(job: JobView, task: TaskId, seconds: float) -> bool:
    """True if it is slower than its peers were, and no task still waits for a worker."""
    if job.graph.stages[task.stage].publishes:
        return False
    if task.number == PLAN:
        return seconds > _SECONDS_WITHOUT_PEERS
    # A shard is an even sample of its stage, so this costs the same at any size.
    shard, peers = await job.shard_of(task)
    if len(peers) == 1:
        return seconds > _SECONDS_WITHOUT_PEERS
    (done,) = await job.workspace.ledger.members([shard])
    if not done:
        return False
    left = [number for number in reversed(peers) if number not in done][:_SAMPLE]
    sample = job.workspace.random.sample(sorted(done), min(len(done), _SAMPLE))
    rows = await job.rows(task.stage, [*left, *sample])
    durations = [row.commit.seconds for row in rows if row.commit]
    all_begun = all(row.attempts for row in rows)
    return all_begun and bool(durations) and seconds > _SLOWER_THAN_MEDIAN * median(durations)
