"""Cartesian: every pair, once. The smaller side is read whole by each task of the larger."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, product
from typing import Any

import polars as pl

from cmr.dataflow.builder import Builder, Demand, Node, Stream
from cmr.dataflow.flows import Flow
from cmr.frames.batches import batch_bytes, python_slices, regrouped, size_of, working_bytes
from cmr.frames.spool import Spool
from cmr.task.context import Part, Task
from gridbatch_ops.operators.base import Frames
from gridbatch_ops.operators.calling import Calling
from gridbatch_ops.operators.functions import LinedUp, UserFunction
from gridbatch_ops.operators.records import Record, only_looks_up_fields, to_records
from gridbatch_ops.operators.sides import Paired, for_many_readers, merged, share_out
from gridbatch_ops.operators.sieve import Sieve

_SIFTED_PAIRS = 1 << 20
_TYPICAL_ROW_BYTES = 32
_WORTH_A_TASK_BYTES = 32 << 20


@dataclass(eq=False)
class Cartesian(Calling):
    inputs: tuple[Node, Node] = field()
    function: UserFunction | None = field()

    def schema(self, builder: Builder, *inputs: pl.Schema) -> pl.Schema | None:
        left, right = (schema.to_frame().get_columns() for schema in inputs)
        return None if self.function else merged(left, right).schema

    def demands(self, builder: Builder, demand: Demand) -> list[Demand]:
        wanted = Demand() if self.function else demand
        return share_out(wanted, *(builder.schemas[node] for node in self.inputs))

    def compile(self, builder: Builder, inputs: list[Stream], demand: Demand) -> Stream:
        inputs = self.narrowed(builder, inputs, demand)
        held = int(inputs[1].size_bytes <= inputs[0].size_bytes)
        small, large = for_many_readers(builder, self, inputs[held]), inputs[1 - held]
        size_bytes = large.size_bytes * max(1, small.size_bytes // _TYPICAL_ROW_BYTES)
        # Two small tables can still make a great many pairs.
        ways = min(4 * builder.slots, size_bytes // _WORTH_A_TASK_BYTES) // (large.parts or 10**9)
        flow, parts = large.flow, large.parts
        if parts and ways > 1:
            flow, parts = Shared(for_many_readers(builder, self, large).flow, ways), None
        line = f"cartesian: broadcast the {('left', 'right')[held]} side"
        rows = Stream(
            Paired(flow, small.flow, True, partial(_pairs, held), line), size_bytes, parts=parts
        )
        return self.called(builder, rows, "call") if self.function else rows.then("", _merged_rows)


@dataclass
class Shared(Flow[pl.DataFrame]):
    """Each part of a flow shared by several tasks, which take a slice of every frame."""

    source: Flow[pl.DataFrame]
    ways: int

    def plan(self, task: Task) -> list[Part]:
        parts = self.source.plan(task)
        return [p._replace(detail=(p.detail, way)) for p in parts for way in range(self.ways)]

    def read(self, detail: tuple[Any, int], task: Task) -> Frames:
        inner, way = detail
        for frame in self.source.read(inner, task):
            yield frame[frame.height * way // self.ways : frame.height * (way + 1) // self.ways]

    def explain(self) -> list[str]:
        return [*self.source.explain(), f"share each part between {self.ways} tasks"]

    def inputs(self) -> Sequence[Flow[Any]]:
        return (self.source,)


class Product(LinedUp):
    """Every row of one frame with every row of another. It is spelt out only a batch at a time."""

    def __init__(self, left: pl.DataFrame, right: pl.DataFrame, limit_bytes: int) -> None:
        super().__init__([left, right])
        self._limit_bytes = limit_bytes

    def batches(self) -> Iterator[Sequence[pl.DataFrame]]:
        left, right = self.frames
        pairs, step = left.height * right.height, self._pairs_per_batch()
        for start in range(0, pairs, step):
            numbers = pl.int_range(start, min(start + step, pairs), eager=True)
            yield left[numbers // right.height], right[numbers % right.height]

    def sifted(self, function: object) -> Iterator[LinedUp]:
        left, right = self.frames
        sieve = Sieve.of(function, self.frames) if left.height and right.height else None
        if sieve is None:
            yield self
            return

        def tested(argument: int, frame: pl.DataFrame) -> pl.LazyFrame:
            places = pl.int_range(frame.height, dtype=pl.UInt32, eager=True).alias(str(argument))
            return pl.LazyFrame([places, *sieve.columns(argument, frame)])

        for rows in left.iter_slices(max(1, _SIFTED_PAIRS // right.height)):
            pairs = tested(0, rows).join(tested(1, right), how="cross", maintain_order="left_right")
            needed = pairs.filter(sieve.needs_call).select("0", "1").collect(engine="streaming")
            # A pair that is spelt out costs about one needless call for each of its fields.
            if needed.height * (left.width + right.width) > rows.height * right.height:
                yield Product(rows, right, self._limit_bytes)
                continue
            for some in needed.iter_slices(self._pairs_per_batch()):
                yield LinedUp([rows[some["0"]], right[some["1"]]])

    def _pairs_per_batch(self) -> int:
        pair_bytes = sum(size_of(frame) // max(frame.height, 1) for frame in self.frames) + 16
        return max(1, self._limit_bytes // pair_bytes)

    def calls(self, function: object) -> Iterable[tuple[Record | None, ...]]:
        if any(dtype.is_nested() for frame in self.frames for dtype in frame.dtypes):
            return chain.from_iterable(LinedUp(frames).calls(function) for frames in self.batches())
        blocks = product(*map(python_slices, self.frames))
        pairs = chain.from_iterable(product(to_records(x), to_records(y)) for x, y in blocks)
        return pairs if only_looks_up_fields(function) else ((x.copy(), y.copy()) for x, y in pairs)


def _pairs(held_side: int, streamed: Frames, held: Frames, task: Task) -> Iterator[Product]:
    spool = Spool(working_bytes(task), regrouped(held, batch_bytes(task)))
    for frame in streamed:
        for other in spool:
            left, right = (frame, other) if held_side else (other, frame)
            yield Product(left, right, batch_bytes(task))


def _merged_rows(products: Iterator[Product], task: Task) -> Frames:
    for rows in products:
        if not all(frame.width for frame in rows.frames):
            yield pl.DataFrame()
            continue
        for left, right in chain([[frame.clear() for frame in rows.frames]], rows.batches()):
            yield merged(left.get_columns(), right.get_columns())
