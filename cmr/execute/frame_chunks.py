"""Frames kept between stages. Reading them is where differing schemas become one."""

import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from typing import Any

import polars as pl

from cmr.execute.chunks import Chunks, ChunkWriter
from cmr.execute.positions import POSITION
from cmr.frames.batches import Frames, batch_bytes, decode, encode, rebatch, size_of
from cmr.frames.buffering import Emitted
from cmr.frames.inference import Inference
from cmr.frames.schemas import conform
from cmr.protocol.records import File, Result
from cmr.task.context import Part, Task, this_task
from cmr.task.files import Piece, put_pieces
from cmr.task.shared import Shared, share

_DECODED_AT_ONCE = 4


class FrameWriter(ChunkWriter):
    """It takes frames, or what a function has emitted. Beside its files it notes their types."""

    def write_at(
        self, url_of: Callable[[Task, int], str], batches: Iterator[pl.DataFrame | Emitted]
    ) -> list[Any]:
        emitted = (("", b) if isinstance(b, pl.DataFrame) else b for b in batches)
        found, task = dict[str, Inference](), this_task()
        return [*put_pieces(_to_pieces(emitted, found, task), task, url_of), found]


def _to_pieces(
    frames: Iterator[Emitted], found: dict[str, Inference], task: Task
) -> Iterator[Piece]:
    """The frames of each output may differ in schema. `found` learns what holds them all."""
    held: dict[str, list[pl.DataFrame]] = {}
    size = 0

    def flush() -> Iterator[Piece]:
        for output, batch in held.items():
            for frame in rebatch(batch, size + 1):
                yield Piece(encode(frame, task), frame.height, output, size_of(frame))
        held.clear()

    for output, frame in frames:
        inference = found.setdefault(output, Inference())
        if isinstance(frame, Inference):
            inference.merge(frame)
            continue
        inference.add(frame)
        if frame.height:
            held.setdefault(output, []).append(frame)
            size += size_of(frame)
        if size >= batch_bytes(task):
            yield from flush()
            size = 0
    yield from flush()


def schema_of(results: Iterable[Result], output: str = "") -> pl.Schema:
    notes = dict.fromkeys(result.note for result in results if result.note)
    return Inference.merged(
        pickle.loads(note)[0].get(output, Inference()) for note in notes
    ).schema()


def frames_of(results: Iterable[Result], output: str, pieces: Iterator[bytes]) -> Frames:
    yield (schema := schema_of(results, output)).to_frame()
    with ThreadPoolExecutor() as threads:
        while some := list(islice(pieces, _DECODED_AT_ONCE)):
            yield from (conform(frame, schema) for frame in threads.map(decode, some))


def in_one_frame(frames: Frames) -> pl.DataFrame:
    rows = pl.concat(frames)
    if POSITION not in rows.columns:
        return rows
    return rows.drop(POSITION).rechunk()[rows[POSITION].arg_sort()]


@dataclass
class FrameChunks(Chunks):
    def parts(self, groups: Sequence[list[File]], task: Task) -> list[Part]:
        results = (result for stage in self.stages for result in task.results(stage, self.job))
        schema = share(schema_of(results, self.output), task)
        return [part._replace(detail=(part.detail, schema)) for part in super().parts(groups, task)]

    def read(self, detail: Any, task: Task) -> Frames:
        return self.read_several([detail], task)

    def read_several(
        self, details: Sequence[tuple[list[File], Shared[pl.Schema]]], task: Task
    ) -> Frames:
        files, schema = [file for some, _ in details for file in some], details[0][1].load(task)
        if not files:
            yield schema.to_frame()
        for data in self.contents(files, task):
            yield conform(decode(data), schema)
