"""A reducer's input. Its plan names the winning attempts, and its queues say where to read."""

from collections.abc import Iterator, Sequence
from itertools import tee
from typing import NamedTuple

import polars as pl

from cmr.protocol import segments
from cmr.protocol.names import JobPaths
from cmr.protocol.records import Spill
from cmr.protocol.segments import Segment, SpillId
from cmr.services.interfaces import Span
from cmr.shuffle.spills import BUCKET, ENTRY, Target, damaged, frames_in
from cmr.task.context import Task
from cmr.task.shared import Shared

Winners = list[tuple[str, list[Spill]]]
"""Attempts that wrote to one target, in the order of their tasks."""


class ShuffleSlice(NamedTuple):
    """What one reducer takes of a shuffle: some buckets, from one in `ways` runs of the spills."""

    start: int
    stop: int
    way: int = 0
    ways: int = 1
    alone: bool = True
    """No other reducer reads these partitions, so their messages are this one's to take."""


class ShuffleInput(NamedTuple):
    stage: int
    slice: ShuffleSlice
    winners: list[tuple[Target, Shared[Winners]]]
    job: str
    """The job whose spills these are. A later job may have adopted the plan."""


class _Wanted(NamedTuple):
    """The part of one spill that holds a slice."""

    spill: SpillId
    partitions: list[int]
    entries: range


def read_slice(input: ShuffleInput, task: Task) -> Iterator[pl.DataFrame]:
    """Rows of one bucket come in input order."""
    start, stop, way, ways, alone = input.slice
    wanted = [w for t, won in input.winners for w in _wanted(input.slice, t, won.load(task))]
    wanted = wanted[len(wanted) * way // ways : len(wanted) * (way + 1) // ways]
    queued = _from_queues(input.stage, wanted, task) if alone and task.request.is_first else {}
    # An empty queue proves nothing: the list of winners says what there is.
    lacking = [w for w in wanted if w.spill not in queued]
    paths = JobPaths(task.request.workspace, input.job)
    indexed = _from_indexes(lacking, paths, task)
    count, from_store = (sum(len(w.partitions) for w in some) for some in (wanted, lacking))
    task.metrics.update(segments_from_queue=count - from_store, segments_from_store=from_store)
    found = (queued.get(w.spill) or next(indexed) for w in wanted)
    located, ahead = tee(segment for segment in found if segment.rows)
    fetched = task.store.get_all(
        Span(paths.spill(*s.spill), s.start, s.stop) for s in ahead if not s.data
    )
    for segment in located:
        fan = input.winners[0][0].fan
        for frame in frames_in(segment.data or next(fetched), segment):
            if stop - start < fan:
                frame = frame.filter(frame[BUCKET].is_between(start % fan, (stop - 1) % fan))
            if fan > 1:
                frame.drop_in_place(BUCKET)
            yield frame


def _wanted(slice: ShuffleSlice, target: Target, winners: Winners) -> Iterator[_Wanted]:
    first, partitions, fan = target
    start, stop = max(slice.start - first * fan, 0), min(slice.stop - first * fan, partitions * fan)
    numbers = range(start // fan, -(-stop // fan))
    for attempt, spills in winners:
        for number, (filled, cuts) in enumerate(spills):
            if present := [first + n for n in numbers if filled[n // 8] >> n % 8 & 1]:
                entries = range(start * cuts // fan, -(-stop * cuts // fan))
                yield _Wanted((attempt, number), present, entries)


def _from_queues(stage: int, wanted: Sequence[_Wanted], task: Task) -> dict[SpillId, Segment]:
    """For each spill whose messages have all come. Neighbouring segments are read as one."""
    by_partition: dict[int, set[SpillId]] = {}
    for spill, partitions, _ in wanted:
        for partition in partitions:
            by_partition.setdefault(partition, set()).add(spill)
    drained = task.link.call(segments.drain, task.id.job, stage, by_partition)
    arrived = {(segment.spill, segment.partition): segment for segment in drained}
    found = {}
    for spill, partitions, _ in wanted:
        run = [arrived[spill, p] for p in partitions if (spill, p) in arrived]
        if len(run) == len(partitions):
            inline = [segment.data for segment in run if segment.data]
            data = b"".join(inline) if len(inline) == len(run) else None
            rows = sum(segment.rows for segment in run)
            found[spill] = run[0]._replace(stop=run[-1].stop, rows=rows, data=data)
    return found


def _from_indexes(wanted: Sequence[_Wanted], paths: JobPaths, task: Task) -> Iterator[Segment]:
    """Read spills' indexes lazily, or a fleet would ask for all at once as its stage begins."""
    indexes = task.store.get_all(
        Span(paths.spill(*spill), ENTRY.size * entries.start, ENTRY.size * (entries.stop + 1))
        for spill, _, entries in wanted
    )
    for (spill, partitions, entries), index in zip(wanted, indexes, strict=True):
        if len(index) != ENTRY.size * (len(entries) + 1) or not any(index[: ENTRY.size]):
            raise damaged("has lost its index")
        (start, before), (stop, after) = (
            ENTRY.unpack_from(index),
            ENTRY.unpack(index[-ENTRY.size :]),
        )
        yield Segment(partitions[0], spill, start, stop, after - before)
