"""Neighbor: every window of k rows.

Each task does the windows inside its chunk, and keeps the k - 1 rows at either end. A second,
small task for each chunk does the windows that begin in it and end beyond it.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import chain

import polars as pl

from cmr.dataflow.builder import Builder, Demand, Node, Stream
from cmr.dataflow.chunks import Chunks, read_files, write
from cmr.dataflow.flows import Flow
from cmr.frames.batches import decode
from cmr.frames.chunks import Emitted, FrameChunks, to_pieces
from cmr.protocol.records import File
from cmr.task.context import Part, Task
from gridbatch_ops.operators.base import Frames
from gridbatch_ops.operators.calling import Calling
from gridbatch_ops.operators.functions import LinedUp, UserFunction

_HEAD, _TAIL = "__cmr_head", "__cmr_tail"


@dataclass(eq=False)
class Neighbor(Calling):
    inputs: tuple[Node] = field()
    function: UserFunction = field()
    k: int

    def compile(self, builder: Builder, inputs: list[Stream], demand: Demand) -> Stream:
        (stream,) = inputs
        name = f"neighbor {self.function.captured.name} on windows of {self.k}"
        inside = stream.flow.then(name, partial(_inside, self.function, self.k))
        stages = [write(builder, inside.then("", to_pieces))]
        if self.k > 1 and stream.parts != 1:
            across = Seams(stages[0], self.k).then("", partial(_windows, self.k))
            stages.append(
                write(builder, across.then(name, self.function.apply).then("", to_pieces))
            )
        flow = FrameChunks([Chunks(stage, aligned=True) for stage in stages])
        return Stream(flow, stream.size_bytes, parts=stream.parts)


def _windows(k: int, frames: Frames, task: Task) -> Iterator[LinedUp]:
    carried: list[pl.DataFrame] = []
    for frame in (frame for frame in frames if frame.height):
        rows = pl.concat([*carried, frame])
        if rows.height >= k:
            yield LinedUp([rows.slice(start, rows.height - k + 1) for start in range(k)])
        carried = [rows.tail(k - 1)]


def _inside(function: UserFunction, k: int, frames: Frames, task: Task) -> Iterator[Emitted]:
    ends: dict[str, pl.DataFrame] = {}

    def noting_ends() -> Frames:
        for frame in frames:
            ends[_HEAD] = pl.concat([ends.get(_HEAD, frame.clear()), frame.head(k - 1)]).head(k - 1)
            ends[_TAIL] = pl.concat([ends.get(_TAIL, frame.clear()), frame]).tail(k - 1)
            yield frame

    yield from function.apply(_windows(k, noting_ends(), task), task)
    yield from ends.items()


@dataclass
class Seams(Flow[pl.DataFrame]):
    """For each chunk, its last k - 1 rows and the k - 1 that follow, from however many chunks."""

    stage: int
    k: int

    def plan(self, task: Task) -> list[Part]:
        parts: list[Part] = []
        following: list[File] = []
        for number, result in reversed(list(enumerate(task.results(self.stage)))):
            tail = [file for file in result.files if file.output == _TAIL]
            files = [*tail, *following] if tail and following else []
            parts.append(Part(files, f"the end of chunk {number} of stage {self.stage + 1}"))
            following[:0] = [file for file in result.files if file.output == _HEAD]
            while sum(file.rows for file in following[:-1]) >= self.k - 1:
                following.pop()
        return parts[::-1]

    def read(self, detail: list[File], task: Task) -> Frames:
        if detail:
            tail, *heads = map(decode, read_files(task.store, detail))
            yield pl.concat(chain([tail], heads)).head(tail.height + self.k - 1)

    def explain(self) -> list[str]:
        return [f"read the rows around each chunk edge of stage {self.stage + 1}"]

    def stages(self) -> set[int]:
        return {self.stage}
