"""The shuffle's queues. Each spill has an index of its own, so a lost message costs only time."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from cmr.errors import MissingError, ServiceError
from cmr.protocol import names
from cmr.protocol.calls import for_each
from cmr.protocol.view import JobView
from cmr.services.records import VersionedModel
from cmr.services.workspace import Workspace

INLINE_SEGMENT_BYTES = 16 << 10
MAX_REDUCE_QUEUES = 4096
"""A wider shuffle has none: the whole fleet would wait for minutes while they were made."""
_EMPTY_POLLS = 2
_RECEIVED_AT_MOST = 100_000  # SQS goes quiet near 120,000 messages in flight.
_HIDE_SECONDS = 3600

SpillId = tuple[str, int]
"""An attempt, and the number of one of its spills."""


class Segment(NamedTuple):
    """Where one partition's piece of a spill is. A small one carries its bytes."""

    partition: int
    spill: SpillId
    start: int
    stop: int
    rows: int
    data: bytes | None = None


class SegmentMessage(VersionedModel):
    format: int = 2
    segment: Segment


def queue_count(partitions: int) -> int:
    return partitions if partitions <= MAX_REDUCE_QUEUES else 0


def _queues(job: JobView, stage: int, partitions: int) -> list[str]:
    return [names.reduce_queue(job.id, stage, number) for number in range(queue_count(partitions))]


async def create_queues(job: JobView, stage: int, partitions: int) -> None:
    await for_each(job.workspace.queues.create, _queues(job, stage, partitions))


async def drop_queues(job: JobView, stages: Sequence[int]) -> None:
    counts = await for_each(job.partitions, stages)
    queues = (q for pair in zip(stages, counts, strict=True) for q in _queues(job, *pair))
    await for_each(job.workspace.queues.drop, queues)


async def send(job: JobView, stage: int, segments: Sequence[Segment]) -> None:
    async def send_one(segment: Segment) -> None:
        queue = names.reduce_queue(job.id, stage, segment.partition)
        await job.workspace.queues.send(queue, [SegmentMessage(segment=segment).dump()])

    if queue_count(await job.partitions(stage)):
        # After one failure the rest are left to the spills, as each might take seconds to fail.
        with suppress(MissingError, ServiceError):
            await for_each(send_one, segments)


async def drain(
    workspace: Workspace, job: str, stage: int, winners: Mapping[int, set[SpillId]]
) -> list[Segment]:
    """For each partition, those spills' segments that its queue yields, once each.

    It deletes nothing, so two reducers of one partition need no agreement.
    """

    async def drain_one(partition: int) -> list[Segment]:
        queue, wanted = names.reduce_queue(job, stage, partition), winners[partition]
        found: dict[SpillId, Segment] = {}
        empty_polls = received = 0
        with suppress(MissingError, ServiceError):
            while len(found) < len(wanted) and empty_polls < _EMPTY_POLLS:
                messages = await workspace.queues.receive(
                    queue, 10, wait_seconds=1, hide_seconds=_HIDE_SECONDS
                )
                empty_polls = 0 if messages else empty_polls + 1
                for segment in (SegmentMessage.load(m.body).segment for m in messages):
                    if segment.spill in wanted:
                        found[segment.spill] = segment
                received += len(messages)
                if received >= _RECEIVED_AT_MOST:
                    break
        return list(found.values())

    return [segment for found in await for_each(drain_one, winners) for segment in found]
