"""Spills: the files of a shuffle. Each begins with its own index, and then holds its segments.

A row belongs to a bucket, and a partition is `fan` neighbouring buckets. A task that makes far
more than was planned cuts its segments between buckets, so that reducers can share a partition.
"""

import struct
from array import array
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import polars as pl

from cmr.errors import DataError
from cmr.frames.batches import batch_bytes, decode, encode, partitioned, size_of
from cmr.protocol.records import MapOutput, Spill
from cmr.protocol.segments import INLINE_SEGMENT_BYTES, Segment
from cmr.task.context import Task
from cmr.task.sizing import Sizing, spill_bytes

FAN = 256
BUCKET = "__cmr_bucket"
"""A row's bucket within its partition, where a partition has several."""
ENTRY = struct.Struct("<QQ")
"""Of an index: an offset in the spill, and how many rows come before it."""
WORTH_SPLITTING_BYTES = 8 << 20
_WORTH_A_BLOCK_BYTES = 256 << 10
_LENGTH = struct.Struct("<Q")


class Target(NamedTuple):
    """The run of partitions that one task writes to."""

    first: int
    partitions: int
    fan: int = 1


class SpillWriter:
    def __init__(self, task: Task, target: Target, sizing: Sizing, all_partitions: int) -> None:
        self._task, self._target, self._sizing = task, target, sizing
        self._all_partitions = all_partitions
        self._spill_bytes = spill_bytes(task.budget_bytes, sizing.remote)
        self._blocks: defaultdict[int, list[bytes]] = defaultdict(list)
        self._rows: defaultdict[int, int] = defaultdict(int)
        self._sizes = [0] * target.partitions
        self._spills: list[Spill] = []
        self._cuts, self._held_bytes, self._seen_bytes = 1, 0, 0

    @property
    def batch_bytes(self) -> int:
        """How much to add at once. Each partition gets a block of it, at a fixed cost."""
        wanted = self._target.partitions * _WORTH_A_BLOCK_BYTES
        return max(batch_bytes(self._task), min(wanted, self._spill_bytes // 2))

    def add(self, frame: pl.DataFrame, buckets: pl.Series) -> Iterator[tuple[str, bytes]]:
        """Buckets count from the target's first. It yields the spills that are now due."""
        fan = self._target.fan
        self._seen_bytes += size_of(frame)
        if (cuts := self._cuts_needed()) > self._cuts:
            yield from self._spill()
            self._cuts = cuts
        if fan > 1:
            frame = frame.with_columns((buckets % fan).cast(pl.UInt8).alias(BUCKET))
            buckets //= fan // self._cuts
        for cut, piece in partitioned(frame, buckets):
            block = encode(piece, self._task)
            self._blocks[cut] += (_LENGTH.pack(len(block)), block)
            self._rows[cut] += piece.height
            self._sizes[cut // self._cuts] += size_of(piece)
            self._held_bytes += len(block)
        if self._held_bytes >= self._spill_bytes:
            yield from self._spill()

    def close(self) -> Iterator[tuple[str, bytes]]:
        yield from self._spill()
        self._task.shuffled = MapOutput(
            attempt=self._task.request.attempt,
            first=self._target.first,
            packed_sizes=array("f", self._sizes).tobytes(),
            spills=self._spills,
        )

    def _cuts_needed(self) -> int:
        """How many pieces to cut each partition into, if every task makes as much as this one."""
        total_bytes = self._seen_bytes * self._task.request.task_count
        reducers = min(self._sizing.partitions(total_bytes), total_bytes // WORTH_SPLITTING_BYTES)
        return min(power_of_two(reducers / self._all_partitions), self._target.fan)

    def _spill(self) -> Iterator[tuple[str, bytes]]:
        """Segments may be sent before their spill is stored: only a commit makes anyone read it."""
        if not self._blocks:
            return
        task, cuts, partitions = self._task, self._cuts, self._target.partitions
        spill = task.request.attempt, len(self._spills)
        entries = [(ENTRY.size * (partitions * cuts + 1), 0)]
        blocks: list[bytes] = []
        for cut in range(partitions * cuts):
            blocks += (own := self._blocks.pop(cut, []))
            offset, rows = entries[-1]
            entries.append((offset + sum(map(len, own)), rows + self._rows.pop(cut, 0)))
        data = b"".join([*(ENTRY.pack(*entry) for entry in entries), *blocks])
        del blocks, own
        segments, filled = [], 0
        for number in range(partitions):
            (start, before), (stop, after) = entries[number * cuts], entries[(number + 1) * cuts]
            if after > before:
                inline = data[start:stop] if stop - start <= INLINE_SEGMENT_BYTES else None
                partition = self._target.first + number
                segments.append(Segment(partition, spill, start, stop, after - before, inline))
                filled |= 1 << number
        task.link.send(segments)
        size, rows = len(data) - entries[0][0], entries[-1][1]
        task.metrics.update(shuffle_bytes=size, shuffle_records=rows, segments_sent=len(segments))
        self._spills.append(Spill(filled.to_bytes(-(-partitions // 8), "little"), cuts))
        self._held_bytes = 0
        yield task.paths.spill(*spill), data


def power_of_two(at_most: float) -> int:
    return 1 << max(int(at_most).bit_length() - 1, 0)


def frames_in(data: bytes, segment: Segment) -> Iterator[pl.DataFrame]:
    start = rows = 0
    while start < len(data) == segment.stop - segment.start:
        (size,) = _LENGTH.unpack_from(data, start)
        start += _LENGTH.size + size
        frame = decode(data[start - size : start])
        rows += frame.height
        yield frame
    if rows != segment.rows:
        raise damaged(f"gave {rows:,} rows where {segment.rows:,} were written")


def damaged(how: str) -> DataError:
    return DataError(
        f"A spill {how}. Something has changed the workspace's scratch files. Run the job again."
    )
