"""When a running attempt should ask for a backup. Its own supervisor decides."""

from math import inf
from statistics import median

from cmr.protocol.records import PLAN, TaskId
from cmr.protocol.view import JobView

FIRST_LOOK_SECONDS = 0.3
_SLOWER_THAN_MEDIAN = 1.25
_SECONDS_WITHOUT_PEERS = 20
_SAMPLE = 7
_SLOWER_THAN_ITS_RECORDS = 10
_SECONDS_IF_EXPENSIVE = 600


def patience_seconds(record_seconds: float, *, expensive: bool) -> float:
    """How long a task must have stood still before it may straggle, if its records are slow."""
    if not (record_seconds or expensive):
        return 0
    least = _SECONDS_IF_EXPENSIVE if expensive else _SECONDS_WITHOUT_PEERS
    return max(least, _SLOWER_THAN_ITS_RECORDS * record_seconds)


async def seconds_allowed(job: JobView, task: TaskId, age_seconds: float) -> float:
    """The age past which it straggles: slower than its peers were, with no task still waiting.

    Where it is too early to tell, that is its present age. Ask again when the answer has passed.
    """
    if job.graph.stages[task.stage].publishes:
        return inf
    if task.number == PLAN or task.path:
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
    durations = [row.commit.seconds for row in rows if row.commit and not row.commit.children]
    allowed = _SLOWER_THAN_MEDIAN * median(durations or [age_seconds])
    return allowed if all(row.attempts or row.commit for row in rows) else max(allowed, age_seconds)
