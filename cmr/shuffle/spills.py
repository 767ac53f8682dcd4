"""The two ends of a shuffle: cutting frames into spills, and reading a partition's segments."""

import pickle
import struct
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import polars as pl

from cmr.dataflow.flows import Flow
from cmr.errors import DataError
from cmr.frames.batches import batch_bytes, decode, encode, partitioned, regrouped
from cmr.protocol.records import Segment, Want
from cmr.protocol.segments import INLINE_SEGMENT_BYTES, Parcel
from cmr.services.interfaces import Span, is_remote
from cmr.task.context import Part, Task

Route = Callable[[pl.DataFrame, Task], tuple[pl.DataFrame, pl.Series]]
"""Gives the frame to send, and the partition of each of its rows."""

_LENGTH = struct.Struct("<Q")
_LOCAL_SPILL_BYTES = 64 << 20
_REMOTE_SPILL_BYTES = 512 << 20


def spill_bytes(budget_bytes: int, workspace: str) -> int:
    """On AWS every segment costs requests, so spills are as large as memory allows."""
    largest = _REMOTE_SPILL_BYTES if is_remote(workspace) else _LOCAL_SPILL_BYTES
    return min(budget_bytes // 5, largest)


@dataclass
class Scatter:
    """The program of a stage that feeds reduce queues. Its note is the schemas that it saw."""

    flow: Flow[pl.DataFrame]
    route: Route
    reach: int | None = None
    """How many partitions one task sends to, if not all. Only a dry run reads it."""

    def plan(self, task: Task) -> Sequence[Part]:
        return self.flow.plan(task)

    def run(self, detail: Any, task: Task) -> None:
        task.store.put_all(self._spills(self.flow.read(detail, task), task))

    def _spills(self, frames: Iterator[pl.DataFrame], task: Task) -> Iterator[tuple[str, bytes]]:
        schemas: list[pl.Schema] = []
        buffer = _Buffer(task)
        for batch in regrouped(frames, batch_bytes(task)):
            frame, partitions = self.route(batch, task) if batch.width else (batch, pl.Series())
            if frame.width and frame.schema not in schemas:
                schemas.append(frame.schema)
            if frame.height:
                buffer.add(frame, partitions)
            if buffer.size_bytes >= spill_bytes(task.budget_bytes, task.request.workspace):
                yield buffer.spill()
        if buffer.size_bytes:
            yield buffer.spill()
        task.note = schemas


class _Buffer:
    def __init__(self, task: Task) -> None:
        self._task = task
        self._blocks: defaultdict[int, list[bytes]] = defaultdict(list)
        self._rows: defaultdict[int, int] = defaultdict(int)
        self._spills = self.size_bytes = 0

    def add(self, frame: pl.DataFrame, partitions: pl.Series) -> None:
        for partition, piece in partitioned(frame, partitions):
            block = encode(piece, self._task)
            self._blocks[partition] += (_LENGTH.pack(len(block)), block)
            self._rows[partition] += piece.height
            self.size_bytes += len(block)

    def spill(self) -> tuple[str, bytes]:
        """Segments may be sent before their spill is stored: only a commit makes anyone read it."""
        task, attempt = self._task, self._task.request.attempt
        parcels, start = [], 0
        for partition, blocks in self._blocks.items():
            size = sum(map(len, blocks))
            rows = self._rows[partition]
            segment = Segment(task.id.number, attempt, self._spills, start, size, rows)
            task.segments.setdefault(partition, []).append(segment)
            inline = b"".join(blocks) if size <= INLINE_SEGMENT_BYTES else None
            parcels.append(Parcel(partition, segment, inline))
            start += size
        task.link.send(parcels)
        rows = sum(self._rows.values())
        task.metrics.update(shuffle_bytes=start, shuffle_records=rows, segments_sent=len(parcels))
        url = task.paths.spill(attempt, self._spills)
        data = b"".join(block for blocks in self._blocks.values() for block in blocks)
        self._blocks.clear()
        self._rows.clear()
        self._spills, self.size_bytes = self._spills + 1, 0
        return url, data


class Share(NamedTuple):
    partition: int
    schemas: list[pl.Schema]


@dataclass
class Partitions(Flow[pl.DataFrame]):
    """What a stage shuffled: one part for each partition, with its rows in input order.

    A part begins with an empty frame of each schema that the stage saw, in any partition.
    """

    stage: int
    count: int

    def plan(self, task: Task) -> list[Part]:
        segments: list[list[Segment]] = [[] for _ in range(self.count)]
        for result in task.results(self.stage):
            for partition, made in result.segments.items():
                segments[partition] += made
        schemas: list[pl.Schema] = []
        for note in dict.fromkeys(result.note for result in task.results(self.stage)):
            schemas += [schema for schema in pickle.loads(note) if schema not in schemas]
        return [
            Part(
                Share(partition, schemas),
                f"partition {partition} of stage {self.stage + 1}",
                (Want(stage=self.stage, partition=partition, segments=wanted),),
            )
            for partition, wanted in enumerate(segments)
        ]

    def read(self, detail: Share, task: Task) -> Iterator[pl.DataFrame]:
        task.file, task.place = None, lambda: task.request.label
        wanted = task.request.wanted[self.stage, detail.partition]
        delivered = task.request.delivered
        queued = sum(segment in delivered for segment in wanted)
        task.metrics.update(segments_from_queue=queued, segments_from_store=len(wanted) - queued)
        yield from (schema.to_frame() for schema in detail.schemas or [pl.Schema()])
        fetched = task.store.get_all(
            Span(task.paths.spill(s.attempt, s.spill), s.start, s.start + s.size)
            for s in wanted
            if not delivered.get(s)
        )
        for segment in wanted:
            yield from _frames_in(delivered.get(segment) or next(fetched), segment)

    def explain(self) -> list[str]:
        return [f"read the {self.count} reduce queues of stage {self.stage + 1}"]

    def stages(self) -> set[int]:
        return {self.stage}


def _frames_in(data: bytes, segment: Segment) -> Iterator[pl.DataFrame]:
    start = rows = 0
    while start < len(data) == segment.size:
        (size,) = _LENGTH.unpack_from(data, start)
        start += _LENGTH.size + size
        frame = decode(data[start - size : start])
        rows += frame.height
        yield frame
    if rows != segment.rows:
        raise DataError(
            f"A segment of task {segment.task} gave {rows:,} rows where {segment.rows:,} were "
            "committed. Something has changed the workspace's scratch files. Run the job again."
        )
