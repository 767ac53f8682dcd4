"""Neighbor: every window of k rows.

Each task does the windows inside its chunk, and keeps the k - 1 rows at either end. A second,
small task for each chunk does the windows that begin in it and end beyond it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain

import polars as pl

from cmr.execute.functions import Caller, LinedUp
from cmr.execute.operators import Operator
from cmr.frames.batches import Frames, decode
from cmr.frames.buffering import Emitted
from cmr.lowering.lower import chunks_of, keep, lower
from cmr.lowering.stages import Load, Pipeline, Stages
from cmr.plan.nodes import Node, Schema, node
from cmr.plan.tables import UserFunction
from cmr.protocol.records import File
from cmr.task.context import Part, Task
from cmr.task.files import read_files

_HEAD, _TAIL = "__cmr_head", "__cmr_tail"


@node
class Neighbor(Node):
    function: UserFunction
    k: int

    def __str__(self) -> str:
        return f"neighbor {self.function} on windows of {self.k}"

    @cached_property
    def schema(self) -> Schema | None:
        return self.function.schema_of()


@lower.register
def _neighbor(node: Neighbor, inputs: list[Pipeline], stages: Stages) -> Pipeline:
    caller, k = Caller(node.function), node.k
    inside = inputs[0].then(str(node), partial(_inside, caller, k)).unplaced()
    written = [keep(inside, stages)]
    if k > 1 and not inside.single:
        line = f"read the rows around each chunk edge of stage {written[0] + 1}"
        load = Load(inside.load.tasks, reads=2 * inside.load.tasks)
        seams = Pipeline(Seams(written[0], k), True, load, (line,), frozenset(written))
        written.append(keep(seams.then("", partial(_windows, k)).then(str(node), caller), stages))
    return chunks_of(written, inside, stages, aligned=True)


def _windows(k: int, frames: Frames, task: Task) -> Iterator[LinedUp]:
    carried: list[pl.DataFrame] = []
    for frame in (frame for frame in frames if frame.height):
        rows = pl.concat([*carried, frame])
        if rows.height >= k:
            yield LinedUp([rows.slice(start, rows.height - k + 1) for start in range(k)])
        carried = [rows.tail(k - 1)]


def _inside(caller: Caller, k: int, frames: Frames, task: Task) -> Iterator[Emitted]:
    ends: dict[str, pl.DataFrame] = {}

    def noting_ends() -> Frames:
        for frame in frames:
            ends[_HEAD] = pl.concat([ends.get(_HEAD, frame.clear()), frame.head(k - 1)]).head(k - 1)
            ends[_TAIL] = pl.concat([ends.get(_TAIL, frame.clear()), frame]).tail(k - 1)
            yield frame

    yield from caller(_windows(k, noting_ends(), task), task)
    yield from ends.items()


@dataclass
class Seams(Operator):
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

    def size_bytes(self, task: Task) -> int:
        return 0
