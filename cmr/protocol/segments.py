"""The shuffle's queues. Every segment is also in its spill, so a lost message costs only time."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from cmr.errors import MissingError, ServiceError
from cmr.protocol import names
from cmr.protocol.calls import for_each
from cmr.protocol.records import Segment, Want
from cmr.protocol.view import JobView
from cmr.services.records import Record

INLINE_SEGMENT_BYTES = 16 << 10
MAX_REDUCE_QUEUES = 4096
"""A wider shuffle has none: the whole fleet would wait for minutes while they were made."""
_EMPTY_POLLS = 2
_RECEIVED_AT_MOST = 100_000  # SQS goes quiet near 120,000 messages in flight.
_HIDE_SECONDS = 3600


class Parcel(NamedTuple):
    """A segment on its way to a reducer. A small one carries its bytes."""

    partition: int
    segment: Segment
    data: bytes | None


class SegmentMessage(Record):
    segment: Segment
    data: bytes | None = None


def _queues(job: JobView, stage: int) -> list[str]:
    partitions = range(_queue_count(job, stage))
    return [names.reduce_queue(job.id, stage, partition) for partition in partitions]


def _queue_count(job: JobView, stage: int) -> int:
    partitions = job.graph.stages[stage].partitions
    return partitions if partitions <= MAX_REDUCE_QUEUES else 0


async def create_queues(job: JobView, stage: int) -> None:
    await for_each(job.workspace.queues.create, _queues(job, stage))


async def drop_queues(job: JobView, stages: Sequence[int]) -> None:
    await for_each(job.workspace.queues.drop, (q for stage in stages for q in _queues(job, stage)))


async def send_parcels(job: JobView, stage: int, parcels: Sequence[Parcel]) -> None:
    async def send(parcel: Parcel) -> None:
        body = SegmentMessage(segment=parcel.segment, data=parcel.data).dump()
        await job.workspace.queues.send(queues[parcel.partition], [body])

    if queues := _queues(job, stage):
        # After one failure the rest are left to the spills, as each might take seconds to fail.
        with suppress(MissingError, ServiceError):
            await for_each(send, parcels)


async def drain(job: JobView, want: Want) -> dict[Segment, bytes | None]:
    """The wanted segments that the queue yields, without duplicates and losers' segments.

    It deletes nothing, so two reducers of one partition need no agreement.
    """
    if not _queue_count(job, want.stage):
        return {}
    queue = names.reduce_queue(job.id, want.stage, want.partition)
    wanted = set(want.segments)
    found: dict[Segment, bytes | None] = {}
    empty_polls = received = 0
    with suppress(MissingError, ServiceError):
        while len(found) < len(wanted) and empty_polls < _EMPTY_POLLS:
            messages = await job.workspace.queues.receive(
                queue, 10, wait_seconds=1, hide_seconds=_HIDE_SECONDS
            )
            empty_polls = 0 if messages else empty_polls + 1
            for parcel in (SegmentMessage.load(message.body) for message in messages):
                if parcel.segment in wanted:
                    found[parcel.segment] = parcel.data
            received += len(messages)
            if received >= _RECEIVED_AT_MOST:
                break
    return found
