"""When a running attempt should ask for a backup. Its own supervisor decides."""

from math import inf
from statistics import median

from cmr.protocol.records import PLAN, TaskId
from cmr.protocol.view import JobView

FIRST_LOOK_SECONDS = 0.3
_SLOWER_THAN_MEDIAN = 1.25
_SECONDS_WITHOUT_PEERS = 20
_SAMPLE = 7


async def seconds_allowed(job: JobView, task: TaskId, age_seconds: float) -> float:
    """The age past which it straggles: slower than its peers were, with no task still waiting.

    Where it is too early to tell, that is its present age. Ask again when the answer has passed.
    """
    if job.graph.stages[task.stage].publishes:
        return inf
    if task.number == PLAN:
        return _SECONDS_WITHOUT_PEERS
    # A shard is an even sample of its stage, so this costs the same at any size.
    shard, peers = await job.shard_of(task)
    if len(peers) == 1:
        return _SECONDS_WITHOUT_PEERS
    (done,) = await job.workspace.ledger.members([shard])
    if not done:
        return age_seconds
    left = [number for number in reversed(peers) if number not in done][:_SAMPLE]
    sample = job.workspace.random.sample(sorted(done), min(len(done), _SAMPLE))
    rows = await job.rows(task.stage, [*left, *sample])
    durations = [row.commit.seconds for row in rows if row.commit] or [age_seconds]
    allowed = _SLOWER_THAN_MEDIAN * median(durations)
    return allowed if all(row.attempts for row in rows) else max(allowed, age_seconds)
