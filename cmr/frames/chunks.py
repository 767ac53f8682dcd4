"""Frames kept between stages. Reading them is where differing schemas become one."""

import pickle
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import polars as pl

from cmr.dataflow.builder import Builder, Node, Stream
from cmr.dataflow.chunks import Chunks, Piece, write
from cmr.dataflow.flows import Flow
from cmr.frames.batches import batch_bytes, decode, encode, regrouped, size_of
from cmr.frames.inference import Inference
from cmr.frames.schemas import conform
from cmr.protocol.records import File, Result
from cmr.task.context import Part, Task

Named = tuple[str, pl.DataFrame]
"""A frame, and the output that it belongs to."""
Emitted = tuple[str, pl.DataFrame | Inference]
"""The same, or what its maker knows about the output's types."""


class TableNode(Node):
    """A node whose flow yields frames."""

    def store(self, builder: Builder, stream: Stream) -> Stream:
        stage = write(builder, stream.flow.then("", unnamed).then("", to_pieces))
        return read_back(stream, stage)


def read_back(stream: Stream, stage: int, output: str = "") -> Stream:
    aligned = stream.layout is not None or stream.parts == 1
    flow = FrameChunks([Chunks(stage, output, aligned)])
    return replace(stream, flow=flow, parts=stream.parts if aligned else None)


def unnamed(frames: Iterator[pl.DataFrame], task: Task) -> Iterator[Named]:
    return (("", frame) for frame in frames)


def to_pieces(frames: Iterator[Emitted], task: Task) -> Iterator[Piece]:
    """The frames of each output may differ in schema. The task's note says what holds them all."""
    found: dict[str, Inference] = {}
    held: dict[str, list[pl.DataFrame]] = {}
    size = 0

    def flush() -> Iterator[Piece]:
        for output, batch in held.items():
            for frame in regrouped(batch, size + 1):
                yield Piece(encode(frame, task), frame.height, output)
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
    task.note = found


def schema_of(results: Iterable[Result], output: str = "") -> pl.Schema:
    return Inference.merged(_inferences(results, output)).schema()


def _inferences(results: Iterable[Result], output: str) -> Iterator[Inference]:
    notes = dict.fromkeys(result.note for result in results if result.note)
    return (pickle.loads(note).get(output, Inference()) for note in notes)


@dataclass
class FrameChunks(Flow[pl.DataFrame]):
    """With several sources, part i holds the chunks of part i of each in turn."""

    sources: Sequence[Chunks]
    rereadable = True

    def plan(self, task: Task) -> list[Part]:
        found = (i for c in self.sources for i in _inferences(task.results(c.stage), c.output))
        schema = Inference.merged(found).schema()
        return [
            Part(([file for part in parts for file in part.detail], schema), parts[0].label)
            for parts in zip(*(chunks.plan(task) for chunks in self.sources), strict=True)
        ]

    def read(self, detail: tuple[list[File], pl.Schema], task: Task) -> Iterator[pl.DataFrame]:
        files, schema = detail
        if not files:
            yield schema.to_frame()
        for data in self.sources[0].read(files, task):
            yield conform(decode(data), schema)

    def explain(self) -> list[str]:
        return [line for chunks in self.sources for line in chunks.explain()]

    def inputs(self) -> Sequence[Flow[Any]]:
        return self.sources
