"""Windows: Polars computes them on whole groups. A group too large for that is streamed."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import polars as pl

from cmr.execute.groups import Group, of_columns
from cmr.execute.large_groups import aggregated
from cmr.execute.operators import Operator, Unary
from cmr.execute.positions import keeping_order
from cmr.execute.rejoining import beside
from cmr.execute.running import with_running
from cmr.expressions.expression import Expression, expanded, require_row_by_row
from cmr.expressions.terms import Layer, Length, Scope, layered, length_of
from cmr.expressions.windows import OneGroup, as_one_group
from cmr.frames.batches import Frames, decode, encode, working_bytes
from cmr.frames.checks import polars_errors
from cmr.frames.sorting import Order, sorted_frames
from cmr.frames.spool import Spool
from cmr.plan.sums import overflow_errors
from cmr.plan.windows import exact
from cmr.task.context import Part, Task
from cmr.task.shared import Shared, share


@dataclass(frozen=True)
class Windowing:
    expressions: Sequence[Expression]

    def on_groups(self, frame: pl.DataFrame, keys: Sequence[str]) -> pl.DataFrame:
        return _with_windows(self.expressions, frame)

    def on_large_group(self, group: Group) -> Frames:
        return _with_large_windows(self.expressions, group, whatever_keys=True)


def _with_windows(expressions: Sequence[Expression], frame: pl.DataFrame) -> pl.DataFrame:
    with overflow_errors("over", expressions):
        rows = (
            frame.rechunk().lazy().with_columns(e.polars for e in exact(expressions, frame.schema))
        )
        return rows.collect(engine="in-memory")


def _with_large_windows(
    expressions: Sequence[Expression], group: Group, *, whatever_keys: bool
) -> Frames:
    for expression in expanded(expressions, group.rows[0].schema):
        rows = _with_window(expression, group, whatever_keys)
        group = group._replace(rows=Spool(working_bytes(group.task), rows))
    return iter(group.rows)


def _with_window(window: Expression, group: Group, whatever_keys: bool) -> Frames:
    one = as_one_group(window, whatever_keys=whatever_keys)
    if one and length_of(one.values) is not Length.ANY and window.name is not None:
        needed = group.within(working_bytes(group.task), window.columns)
        if isinstance(needed, int):
            narrow = (of_columns(frame, window.columns) for frame in group.rows)
            return beside(group.rows, _streamed(window, one, narrow, group))
    else:
        needed = group.whole(window.unnamed(), window.columns)
    return beside(group.rows, iter([_with_windows([window], needed)[:, needed.width :]]))


def _streamed(window: Expression, one: OneGroup, narrow: Frames, group: Group) -> Frames:
    """Its column, as a whole table's would be found, with a pass over the rows for each layer."""
    name, task, limit_bytes = window.name or "", group.task, working_bytes(group.task)
    (dtype,) = exact([window], schema := group.rows[0].schema)[0].outputs(schema).values()
    layers, (final,) = layered([one.values], inside=name)
    row = f"{name}:row"
    by = {f"{name}:by{n}": key.polars for n, key in enumerate(one.order_by)}
    order = Order(tuple(by), (one.descending,) * len(by), (one.nulls_last,) * len(by))

    def computed(frames: Frames) -> Frames:
        if by:
            frames = sorted_frames((f.with_columns(**by) for f in frames), order, limit_bytes)
        rows = Spool(limit_bytes, frames)
        for layer in layers:
            rows = Spool(limit_bytes, _with_layer(layer, group._replace(rows=rows)))
        require_row_by_row("over", [final], rows[0].schema)
        for frame in rows:
            yield frame.with_columns(final.polars.cast(dtype).alias(name))[
                :, [name, row] if by else [name]
            ]

    return keeping_order(computed, narrow, row, task) if by else computed(narrow)


def _with_layer(layer: Layer, group: Group) -> Iterable[pl.DataFrame]:
    terms = layer.terms
    match layer.scope:
        case Scope.ROW:
            require_row_by_row("over", terms, group.rows[0].schema)
            return (frame.with_columns(term.polars for term in terms) for frame in group.rows)
        case Scope.TABLE:
            return map(partial(_with_row, aggregated(terms, group)), group.rows)
        case Scope.NEIGHBORS:
            return with_running(terms, iter(group.rows), group.task)
    return _with_large_windows(terms, group, whatever_keys=False)


def _with_row(row: pl.DataFrame, frame: pl.DataFrame) -> pl.DataFrame:
    return frame.with_columns(pl.lit(column).first() for column in row) if frame.width else frame


@dataclass
class BesideOneRow(Unary):
    """Adds a row of whole-table aggregates to each row. The planner reads it for every task."""

    row: Operator

    def plan(self, task: Task) -> list[Part]:
        counted = task.metrics.copy()
        row = pl.concat(self.row.read_several([part.detail for part in self.row.plan(task)], task))
        task.metrics, shared = counted, share(encode(row), task)
        return [part._replace(detail=(part.detail, shared)) for part in self.input.plan(task)]

    def read(self, detail: tuple[Any, Shared[bytes]], task: Task) -> Frames:
        with polars_errors("with_columns"):
            row = decode(detail[1].load(task))
            yield from map(partial(_with_row, row), self.input.read(detail[0], task))
