"""Sort: inside each chunk, or across the table by ranges that a sample of the keys decides."""

import pickle
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice
from typing import Any

import polars as pl

from cmr.dataflow.builder import Builder, Demand, Node, Stream
from cmr.dataflow.flows import Flow
from cmr.frames.batches import working_bytes
from cmr.frames.sorting import Order, initials, shared_start, sorted_frames
from cmr.services.interfaces import Span
from cmr.shuffle.rounds import shuffle
from cmr.task.context import Part, Task
from gridbatch_ops.operators.base import Frames, Operator, key_of, polars_errors, require
from gridbatch_ops.operators.sides import for_many_readers

_RANGE = "__cmr_range"
_SAMPLES_PER_RANGE = 100
_MOST_SAMPLES = 1_000_000


@dataclass(eq=False)
class Sort(Operator):
    inputs: tuple[Node] = field()
    order: Order
    within_chunks: bool

    def key(self, builder: Builder) -> tuple[str, ...] | None:
        return key_of(builder, self.inputs[0]) if self.within_chunks else None

    def schema(self, builder: Builder, *inputs: pl.Schema) -> pl.Schema:
        require(self.order.columns, inputs[0], "sort")
        return inputs[0]

    def demands(self, builder: Builder, demand: Demand) -> list[Demand]:
        # Within chunks, it can still be seen whether a join left equal keys in one chunk.
        ordered = self.within_chunks and demand.ordered
        return [replace(demand.needing(self.order.columns), ordered=ordered, whole=True)]

    def compile(self, builder: Builder, inputs: list[Stream], demand: Demand) -> Stream:
        (stream,) = self.narrowed(builder, inputs, demand)
        by = f"by {', '.join(self.order.columns)}"
        if not self.within_chunks:
            stream = replace(stream, layout=None)
            if stream.parts != 1:
                stream = self._in_ranges(builder, stream, by)
        return stream.then(f"sort each chunk {by}", partial(_sorted, self.order))

    def _in_ranges(self, builder: Builder, stream: Stream, by: str) -> Stream:
        count = builder.partitions(stream.size_bytes)
        stream = for_many_readers(builder, self, stream)
        sample = Sample(stream.flow, self.order, min(count * _SAMPLES_PER_RANGE, _MOST_SAMPLES))
        stage = builder.add_stage("map", sample, stream.flow, "sample the keys")
        ranged = replace(stream, flow=Ranged(stream.flow, stage, self.order, count))
        shuffled = shuffle(builder, ranged, _to_range, count, f"in ranges {by}")
        return Stream(shuffled, stream.size_bytes, parts=count)


def _sorted(order: Order, frames: Frames, task: Task) -> Frames:
    first = next(frames)
    if not first.width:
        yield first
        return
    require(order.columns, first.columns, "sort")
    with polars_errors("sort"):
        yield from sorted_frames(chain([first], frames), order, working_bytes(task))


@dataclass
class Sample:
    """Keys from the first frame of each part. A poor sample costs balance, never the order."""

    flow: Flow[pl.DataFrame]
    order: Order
    rows: int

    def plan(self, task: Task) -> Sequence[Part]:
        return self.flow.plan(task)

    def run(self, detail: Any, task: Task) -> None:
        for frame in islice((f for f in self.flow.read(detail, task) if f.height), 1):
            require(self.order.columns, frame.columns, "sort")
            every = max(1, frame.height * task.request.task_count // self.rows)
            task.note = frame[:, list(self.order.columns)].gather_every(every, every // 2)


@dataclass
class Ranged(Flow[pl.DataFrame]):
    """A flow whose rows each carry the number of their range."""

    source: Flow[pl.DataFrame]
    sample: int
    order: Order
    count: int

    def plan(self, task: Task) -> list[Part]:
        samples = [note for note in task.notes(self.sample) if note is not None]
        bounds = None
        if samples:
            keys = self.order.sort(pl.concat(samples))
            bounds = keys[[keys.height * n // self.count for n in range(1, self.count)]]
        url = f"{task.folder}/bounds"
        task.store.put(url, pickle.dumps(bounds))
        return [part._replace(detail=(part.detail, url)) for part in self.source.plan(task)]

    def read(self, detail: tuple[Any, str], task: Task) -> Iterator[pl.DataFrame]:
        bounds = pickle.loads(task.store.get(Span(detail[1])))
        for frame in self.source.read(detail[0], task):
            yield (
                frame.with_columns(self._ranges(frame, bounds).alias(_RANGE))
                if frame.width
                else frame
            )

    def _ranges(self, frame: pl.DataFrame, bounds: pl.DataFrame | None) -> pl.Series:
        """How many bounds sort before each row, or are equal to it."""
        if bounds is None or not bounds.height or not frame.height:
            return pl.zeros(frame.height, pl.UInt32, eager=True)
        key, first = frame[bounds.columns[0]], bounds.to_series()
        simple = (key.dtype == pl.String or key.dtype.is_integer()) and self.order.descending == (
            False,
        )
        if simple and not key.has_nulls() and not first.has_nulls():
            return _bounds_passed(first, key)
        # Otherwise the sort itself says, so that the two cannot disagree.
        keys = pl.concat([bounds, frame[:, bounds.columns]]).with_row_index(_RANGE)
        positions = self.order.sort(keys)[_RANGE]
        passed = (positions < bounds.height).cum_sum()
        return pl.zeros(keys.height, pl.UInt32, eager=True).scatter(positions, passed)[
            bounds.height :
        ]

    def explain(self) -> list[str]:
        return self.source.explain()

    def inputs(self) -> Sequence[Flow[Any]]:
        return (self.source,)

    def stages(self) -> set[int]:
        return {self.sample, *self.source.stages()}


def _bounds_passed(bounds: pl.Series, keys: pl.Series) -> pl.Series:
    if keys.dtype != pl.String:
        return bounds.search_sorted(keys, side="right")
    start = shared_start(pl.concat([bounds, keys]))
    edges, numbers = initials(bounds, start), initials(keys, start)
    passed = edges.search_sorted(numbers, side="right")
    tied = (passed != edges.search_sorted(numbers, side="left")).arg_true()
    return passed.scatter(tied, bounds.search_sorted(keys.gather(tied), side="right"))


def _to_range(frame: pl.DataFrame, task: Task) -> tuple[pl.DataFrame, pl.Series]:
    return frame.drop(_RANGE), frame[_RANGE]
