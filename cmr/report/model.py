"""The requests that a calm job makes, from its shape. `scripts/cost_model.py` checks it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from cmr.protocol.attempts import INLINE_RESULT_BYTES
from cmr.protocol.segments import INLINE_SEGMENT_BYTES, queue_count
from cmr.protocol.stragglers import FIRST_LOOK_SECONDS
from cmr.protocol.view import TASKS_PER_SHARD
from cmr.services import meter
from cmr.services.meter import Usage, total
from cmr.task.execute import PAGE_BYTES
from cmr.task.shared import INLINE_SHARED_BYTES
from cmr.worker.attempt import RENEWALS_PER_LEASE

_BATCH_MESSAGES = 10
_BATCH_ROWS = 100
_PAGE_FILES = 1000
_ROW_BYTES = 500
_FILE_JSON_BYTES = 130
_ASSIGNMENT_BYTES = 400
_WINNER_BYTES = 40
_SIZE_JSON_BYTES = 6
_STRAGGLER_ROWS = 14
_PROGRESS_ROWS = 64
_IDLE_POLL_SECONDS = 2


@dataclass(frozen=True)
class Shuffle:
    partitions: int
    spills: int
    segments: int
    size_bytes: int

    @property
    def queues(self) -> int:
        return queue_count(self.partitions)

    @property
    def inline_bytes(self) -> int:
        """What one message carries of its segment: all, in base64, or nothing."""
        size = self.size_bytes // max(self.segments, 1)
        return size * 4 // 3 if self.queues and size <= INLINE_SEGMENT_BYTES else 0


@dataclass(frozen=True)
class StageShape:
    tasks: int
    task_seconds: float
    size_bytes: int
    reads: int = 0
    """Of input and of earlier stages' chunks."""
    writes: int = 0
    """Files that it puts or copies."""
    drains: tuple[Shuffle, ...] = ()
    feeds: Shuffle | None = None
    upkeep: int = 0
    """Listings and markers, which cost what a write does."""

    def seconds(self, slots: int) -> float:
        return math.ceil(self.tasks / slots) * self.task_seconds


@dataclass(frozen=True)
class Cluster:
    workers: int
    slots: int
    lease_seconds: float

    @property
    def heartbeat_seconds(self) -> float:
        return self.lease_seconds / RENEWALS_PER_LEASE


def job_usage(stages: Sequence[StageShape], cluster: Cluster) -> Usage:
    return total(
        [*(stage_usage(stage, cluster) for stage in stages), between_tasks(stages, cluster)]
    )


def stage_usage(stage: StageShape, cluster: Cluster) -> Usage:
    own = Usage(store_reads=stage.reads, store_writes=stage.writes + stage.upkeep)
    sides = [*map(_draining, stage.drains), *([_feeding(stage.feeds)] if stage.feeds else [])]
    return total([own, *sides, _planning(stage, cluster), _tasks(stage, cluster)])


def between_tasks(stages: Sequence[StageShape], cluster: Cluster) -> Usage:
    """Submitting, polling, heartbeats, the script's progress bar and cleaning up."""
    seconds = sum(stage.seconds(cluster.slots) for stage in stages)
    shuffles = [stage.feeds for stage in stages if stage.feeds]
    tasks = sum(stage.tasks + 1 for stage in stages)
    files = sum(stage.writes for stage in stages) + sum(shuffle.spills for shuffle in shuffles)
    pages = meter.units(files, _PAGE_FILES)
    heartbeats = cluster.workers * math.ceil(seconds / cluster.heartbeat_seconds)
    # A worker with no free slot does not poll. Each polls both queues when a stage runs out.
    idle_seconds = sum(min(stage.task_seconds, 2 * _IDLE_POLL_SECONDS) for stage in stages)
    idle_polls = cluster.workers * (seconds + idle_seconds) / _IDLE_POLL_SECONDS
    looks, checks = _pauses(seconds, 0.5, 30, 5), _pauses(seconds, 0.2, 50, 2)
    watched = min(tasks / len(stages) / 2, _PROGRESS_ROWS + cluster.slots)
    return total(
        [
            Usage(store_reads=2 + cluster.workers + cluster.slots, store_writes=4 + pages),
            Usage(store_deletes=pages),
            _queue(10 + tasks + idle_polls + sum(shuffle.queues for shuffle in shuffles)),
            _ledger(reads=10 + 2 * heartbeats + checks, writes=8 + 2 * heartbeats),
            _ledger(reads=5 * looks, read_units=looks * (4 + watched) + tasks),
        ]
    )


def _tasks(stage: StageShape, cluster: Cluster) -> Usage:
    """Find the job, claim, renew, look at the peers, commit, tally and acknowledge."""
    tasks, result_bytes = stage.tasks, _result_bytes(stage)
    stored = result_bytes > INLINE_RESULT_BYTES
    commit_units = meter.write_units(_ROW_BYTES + (0 if stored else result_bytes))
    renewals = tasks * (stage.task_seconds // cluster.heartbeat_seconds)
    # The first tasks look for a finished peer again and again. Each then samples its peers once.
    watched_seconds = stage.task_seconds - FIRST_LOOK_SECONDS
    looks = min(cluster.slots, tasks) * _pauses(watched_seconds, FIRST_LOOK_SECONDS, 8)
    samples = tasks if watched_seconds > 0 else 0
    return total(
        [
            Usage(store_writes=tasks * stored),
            _queue(tasks + renewals + tasks / _BATCH_MESSAGES),
            _ledger(reads=tasks + renewals + looks, writes=2 * tasks + renewals),
            _ledger(writes=tasks, write_units=tasks * commit_units),
            _ledger(reads=2 * samples, read_units=(1 + _STRAGGLER_ROWS) * samples),
        ]
    )


def _planning(stage: StageShape, cluster: Cluster) -> Usage:
    """The planner's own life, the reading of its plan, and the next planner's of the results."""
    lists = [shuffle.segments // shuffle.partitions * _WINNER_BYTES for shuffle in stage.drains]
    inline_bytes = sum(size for size in lists if size <= INLINE_SHARED_BYTES)
    stored_lists = sum(size > INLINE_SHARED_BYTES for size in lists)
    plan_bytes = stage.tasks * (_ASSIGNMENT_BYTES + inline_bytes)
    pages = meter.units(plan_bytes, PAGE_BYTES) if plan_bytes > INLINE_RESULT_BYTES else 0
    stored = _result_bytes(stage) > INLINE_RESULT_BYTES
    shards = meter.units(stage.tasks, TASKS_PER_SHARD)
    return total(
        [
            _queue(3),
            _ledger(reads=5 + cluster.workers + 2 * shards, writes=3),
            _ledger(reads=meter.units(stage.tasks, _BATCH_ROWS), read_units=stage.tasks),
            Usage(store_writes=pages, store_reads=min(stage.tasks, pages * cluster.workers)),
            Usage(store_reads=stage.tasks * (stored + stored_lists)),
        ]
    )


def _feeding(shuffle: Shuffle) -> Usage:
    sends = shuffle.segments if shuffle.queues else 0
    return total([Usage(store_writes=shuffle.spills), _queue(shuffle.queues + sends)])


def _draining(shuffle: Shuffle) -> Usage:
    each = shuffle.segments / shuffle.partitions
    receives = shuffle.queues * math.ceil(each / _BATCH_MESSAGES)
    reply_bytes = int(shuffle.inline_bytes * min(each, _BATCH_MESSAGES))
    return Usage(
        queue_requests=receives,
        queue_units=receives * meter.units(reply_bytes, meter.QUEUE_UNIT_BYTES),
        # With no queues, each segment is first found in its spill's index.
        store_reads=0 if shuffle.inline_bytes else shuffle.segments * (1 if shuffle.queues else 2),
    )


def _result_bytes(stage: StageShape) -> int:
    reach = stage.feeds.segments // stage.feeds.spills if stage.feeds else 0
    listed = stage.writes * _FILE_JSON_BYTES // max(stage.tasks, 1)
    return _ROW_BYTES // 2 + listed + reach * _SIZE_JSON_BYTES


def _pauses(seconds: float, shortest: float, share: int, longest: float = math.inf) -> int:
    """How many fit, when each is one `share` of the time so far."""
    count, elapsed = 0, 0.0
    while elapsed < min(seconds, longest * share):
        count, elapsed = count + 1, elapsed + max(shortest, elapsed / share)
    return count + int(max(seconds - elapsed, 0) / longest)


def _queue(requests: float) -> Usage:
    return Usage(queue_requests=round(requests), queue_units=round(requests))


def _ledger(
    reads: float = 0, writes: float = 0, read_units: float = 0, write_units: float = 0
) -> Usage:
    return Usage(
        ledger_reads=round(reads),
        ledger_read_units=round(read_units or reads),
        ledger_writes=round(writes),
        ledger_write_units=round(write_units or writes),
    )
