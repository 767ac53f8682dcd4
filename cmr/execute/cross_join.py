"""Every pair, once. The smaller side is read whole by each task of the larger."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from inspect import isgeneratorfunction
from itertools import chain, product, starmap
from typing import Any

import polars as pl

from cmr.execute.functions import Called, LinedUp
from cmr.execute.hash_join import check_assumed, merged
from cmr.execute.lending import Lender
from cmr.execute.operators import Operator, Unary
from cmr.expressions.expression import Expression, all_of, columns_read
from cmr.frames.batches import Frames, batch_bytes, python_slices, rebatch, size_of, working_bytes
from cmr.frames.checks import polars_errors
from cmr.frames.records import Record, to_records
from cmr.frames.spool import Spool
from cmr.plan.joins import JoinType
from cmr.plan.projections import checked
from cmr.task.context import Part, Task
from cmr.task.sizing import Sizing

WORTH_A_TASK_BYTES = 32 << 20
_TYPICAL_ROW_BYTES = 32
_PASSING_PAIRS = 1 << 21
_ROWS = ("__cmr_left", "__cmr_right")


@dataclass
class SharedParts(Unary):
    """Two small tables can make a great many pairs. Then several tasks share each part."""

    other: Operator
    sizing: Sizing

    def plan(self, task: Task) -> list[Part]:
        parts = self.input.plan(task)
        pair_bytes = self.size_bytes(task) * (self.other.size_bytes(task) // _TYPICAL_ROW_BYTES)
        ways = min(4 * self.sizing.slots, pair_bytes // WORTH_A_TASK_BYTES) // len(parts) or 1
        if ways > 1:
            task.decisions.append(f"{ways} tasks share each part")
        return [p._replace(detail=(p.detail, way, ways)) for p in parts for way in range(ways)]

    def read(self, detail: tuple[Any, int, int], task: Task) -> Frames:
        inner, way, ways = detail
        for frame in self.input.read(inner, task):
            yield frame[frame.height * way // ways : frame.height * (way + 1) // ways]


class Product(LinedUp):
    """Every row of one frame with every row of another. It is spelt out only a batch at a time."""

    def __init__(self, left: pl.DataFrame, right: pl.DataFrame, limit_bytes: int) -> None:
        super().__init__([left, right])
        pair_bytes = sum(size_of(frame) // max(frame.height, 1) for frame in self.frames) + 16
        self._batch_pairs = max(1, limit_bytes // pair_bytes)

    def batches(self) -> Iterator[Sequence[pl.DataFrame]]:
        left, right = self.frames
        pairs, step = left.height * right.height, self._batch_pairs
        for start in range(0, pairs, step):
            numbers = pl.int_range(start, min(start + step, pairs), eager=True)
            yield left[numbers // right.height], right[numbers % right.height]

    def passing(self, type: JoinType, predicate: Expression) -> Iterator[Sequence[pl.DataFrame]]:
        """Only the columns that are tested are paired. The rest are fetched for what passes."""
        left, right = self.frames
        names = type.merged_names(left.columns, right.columns)

        def tested(side: int, frame: pl.DataFrame) -> pl.LazyFrame:
            read = (name for name in columns_read([predicate]) or names if names[name][0] == side)
            columns = [frame[names[name][1]].alias(name) for name in read]
            rows = pl.int_range(frame.height, dtype=pl.UInt32, eager=True).alias(_ROWS[side])
            return rows.to_frame().hstack(columns).lazy()

        others, start, length = tested(1, right), 0, left.height
        while start < left.height:
            # Polars finds the pairs that pass an inequality by sorting, so more rows cost little.
            rows = left.slice(start, length)
            pairs = tested(0, rows).join(others, how="cross").filter(predicate.polars).select(_ROWS)
            most = max(_PASSING_PAIRS, right.height)
            with polars_errors("filter"):
                passed = pairs.head(most + 1).collect(engine="streaming")
            if passed.height > most:
                length = max(length // 8, 1)
                continue
            start, length = start + length, length * (2 if 4 * passed.height < most else 1)
            for some in passed.iter_slices(self._batch_pairs):
                yield rows[some[_ROWS[0]]], right[some[_ROWS[1]]]

    def calls(self) -> Iterable[tuple[Record | None, ...]]:
        return chain.from_iterable(starmap(product, self._blocks()))

    def results(self, function: Callable[..., Any], task: Task, *, protected: bool) -> Called:
        """Its records are always protected, since each goes to several calls."""
        if not self.flat or isgeneratorfunction(function):
            return super().results(function, task, protected=True)
        return chain.from_iterable(starmap(Lender(function, task).results, self._blocks()))

    def _blocks(self) -> Iterator[tuple[list[Record], list[Record]]]:
        for left, right in product(*map(python_slices, self.frames)):
            yield to_records(left), to_records(right)


def products(
    build: int, broadcast: bool, probe: Frames, held: Frames, task: Task
) -> Iterator[Product]:
    spool = Spool(working_bytes(task), rebatch(held, batch_bytes(task)))
    for frame in probe:
        for other in spool:
            left, right = (frame, other) if build else (other, frame)
            yield Product(left, right, batch_bytes(task))


def merged_products(
    type: JoinType,
    predicates: Sequence[Expression],
    assumed: frozenset[str],
    pairs: Iterator[Product],
    task: Task,
) -> Frames:
    for rows in pairs:
        left, right = rows.frames
        if not (left.width and right.width):
            yield pl.DataFrame()
            continue
        check_assumed(assumed, left.columns)
        yield (blank := merged(type, left.clear(), right.clear()))
        checked("filter", predicates, blank.schema)
        for frames in rows.passing(type, all_of(predicates)) if predicates else rows.batches():
            yield merged(type, *frames)
