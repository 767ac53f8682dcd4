"""A frame from the submitter's memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise

import polars as pl

from cmr.dataflow.builder import Builder, Demand, Stream
from cmr.dataflow.flows import Flow
from cmr.frames.batches import decode, encode, size_of, slices
from cmr.services.interfaces import Span
from cmr.task.context import Part, Task
from gridbatch_ops.operators.base import Operator

_LARGEST_PART_BYTES = 32 << 20


@dataclass(eq=False)
class FromFrame(Operator):
    frame: pl.DataFrame

    def schema(self, builder: Builder, *inputs: pl.Schema) -> pl.Schema:
        return self.frame.schema

    def compile(self, builder: Builder, inputs: list[Stream], demand: Demand) -> Stream:
        frame = self.frame[:, demand.pick(self.frame.columns)] if self.frame.width else self.frame
        part_bytes = min(builder.split_bytes(size_of(frame)), _LARGEST_PART_BYTES)
        pieces = [encode(piece) for piece in list(slices(frame, part_bytes)) or [frame]]
        url = builder.attach(lambda: b"".join(pieces))
        spans = [Span(url, *ends) for ends in pairwise(accumulate(map(len, pieces), initial=0))]
        line = f"read {frame.height:,} rows from memory, columns {', '.join(frame.columns)}"
        return Stream(FrameFlow(spans, line), size_of(frame), parts=len(spans))


@dataclass
class FrameFlow(Flow[pl.DataFrame]):
    spans: list[Span]
    line: str
    rereadable = True

    def plan(self, task: Task) -> list[Part]:
        return [Part(span, f"part {n} of a frame") for n, span in enumerate(self.spans)]

    def read(self, detail: Span, task: Task) -> Iterator[pl.DataFrame]:
        yield decode(task.store.get(detail))

    def explain(self) -> list[str]:
        return [self.line]
