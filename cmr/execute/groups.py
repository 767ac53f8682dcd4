"""Whole groups: a task's rows, cut only between keys, and the steps that work on them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, Protocol

import polars as pl

from cmr.errors import DataError
from cmr.execute.functions import WholeGroup
from cmr.execute.limit import first_rows, without_first_rows
from cmr.execute.positions import keeping_order
from cmr.expressions.expression import Expression, column
from cmr.frames.batches import Frames, batch_bytes, rebatch, size_of, slices_or_empty, working_bytes
from cmr.frames.checks import polars_errors, require
from cmr.frames.sorting import Order, sorted_frames, whole_groups
from cmr.frames.spool import Spool
from cmr.hidden import HIDDEN, is_hidden, shown
from cmr.plan.groups import names_of_keys
from cmr.plan.transforms import Transform
from cmr.task.context import Task
from cmr.task.failures import show
from cmr.words import size

_ROW, _PLACE = f"{HIDDEN}in_frame", f"{HIDDEN}in_task"
_ALWAYS_FITS_BYTES = 128 << 20  # No task is killed below four times this.


class Group(NamedTuple):
    """The rows of one key, which are too many to work on in memory as a matter of course."""

    rows: Spool
    keys: Sequence[str]
    task: Task

    def __str__(self) -> str:
        return name_of_group(next(frame for frame in self.rows if frame.height), self.keys)

    def within(self, limit_bytes: int, columns: Iterable[str] | None) -> pl.DataFrame | int:
        """Those columns in one frame, or else their size."""
        held, size_bytes = [], 0
        for frame in self.rows:
            frame = of_columns(frame, columns)
            if (size_bytes := size_bytes + size_of(frame)) <= limit_bytes:
                held.append(frame)
            else:
                held.clear()
        return pl.concat(held) if size_bytes <= limit_bytes else size_bytes

    def whole(
        self, need: object, columns: Iterable[str] | None = None, exactly: bool = False
    ) -> pl.DataFrame:
        """The group in one frame. Unless `exactly`, it may exceed a very small budget."""
        spare_bytes = 0 if exactly else _ALWAYS_FITS_BYTES
        found = self.within(max(self.task.budget_bytes, spare_bytes), columns)
        if isinstance(found, int):
            raise DataError(
                f"{need} needs a whole group in memory, and {self} has {self.rows.rows:,} rows and "
                f"{size(found)}, where a slot has {size(self.task.budget_bytes)}. Use more keys or "
                "fewer columns, or raise memory_bytes."
            )
        return found


def of_columns(frame: pl.DataFrame, columns: Iterable[str] | None) -> pl.DataFrame:
    """Those columns, and at least one, so that the frame keeps its height."""
    return frame if columns is None else frame[:, sorted(columns) or frame.columns[:1]]


def name_of_group(frame: pl.DataFrame, keys: Sequence[str]) -> str:
    named = (key for key in keys if not (is_hidden(key) and key.endswith("_position")))
    values = (f"{shown(key).lstrip('#')}={show(frame[key][0])}" for key in named)
    return f"the group {', '.join(values)}" if keys else "the whole table"


def whole_keys(held: Spool, keys: Sequence[str], task: Task) -> Iterator[pl.DataFrame | Group]:
    return (
        _cut_between_keys(held, keys, task)
        if keys and not held.fits
        else _whole([held], keys, task)
    )


def _cut_between_keys(
    frames: Iterable[pl.DataFrame], keys: Sequence[str], task: Task
) -> Iterator[pl.DataFrame | Group]:
    ordered = sorted_frames(frames, Order.by(keys), working_bytes(task))
    return _whole(whole_groups(ordered, keys, working_bytes(task)), keys, task)


def _whole(
    spools: Iterable[Spool], keys: Sequence[str], task: Task
) -> Iterator[pl.DataFrame | Group]:
    return (spool.whole() if spool.fits else Group(spool, keys, task) for spool in spools)


class GroupWork(Protocol):
    """Work on groups in memory or on disk. Both give the same rows, in their input order."""

    def on_groups(self, frame: pl.DataFrame, keys: Sequence[str]) -> pl.DataFrame: ...

    def on_large_group(self, group: Group) -> Iterable[pl.DataFrame]: ...


@dataclass(frozen=True)
class ByGroup:
    """A step on whole groups. It keeps the order of each group's rows."""

    verb: str
    keys: Sequence[Expression]
    work: GroupWork
    keeps_order: bool
    """Keep the order of all the task's rows, even if they must be sorted by key on disk."""

    def __call__(self, frames: Frames, task: Task) -> Frames:
        first = next(frames)
        if not first.width:
            yield first
            return
        keys = names_of_keys(self.keys, first.schema, self.verb)
        held = Spool(working_bytes(task), chain([first], frames))

        def results(pieces: Iterable[pl.DataFrame | Group]) -> Frames:
            for piece in pieces:
                if isinstance(piece, Group):
                    yield from self.work.on_large_group(piece)
                else:
                    result = self.work.on_groups(piece, keys)
                    yield from slices_or_empty(result, batch_bytes(task))

        with polars_errors(self.verb):
            if self.keeps_order and keys and not held.fits:
                cut = partial(_cut_between_keys, keys=keys, task=task)
                yield from keeping_order(lambda rows: results(cut(rows)), held, _PLACE, task)
            else:
                yield from results(whole_keys(held, keys, task))


@dataclass(frozen=True)
class Limiting:
    n: int
    keep: str

    def on_groups(self, frame: pl.DataFrame, keys: Sequence[str]) -> pl.DataFrame:
        row, by = pl.col(_ROW), [column(key).polars for key in keys] or [pl.lit(0)]
        groups = frame.lazy().with_row_index(_ROW).group_by(by)
        if self.keep == "none":
            kept = groups.having(pl.len() <= self.n).agg(row)
        elif self.n == 1:
            kept = groups.agg(row.last() if self.keep == "last" else row.first())
        else:
            kept = groups.agg(row.tail(self.n) if self.keep == "last" else row.head(self.n))
        places = kept.select(row).collect(engine="in-memory").to_series()
        places = places.explode(empty_as_null=False) if places.dtype == pl.List else places
        return frame if len(places) == frame.height else frame.rechunk()[places.sort()]

    def on_large_group(self, group: Group) -> Frames:
        excess = max(group.rows.rows - self.n, 0)
        if self.keep == "last":
            return without_first_rows(excess, iter(group.rows))
        n = 0 if self.keep == "none" and excess else self.n
        return first_rows(n, iter(group.rows), group.task)

    def thinned(
        self, keys: Sequence[Expression], order: Order | None, frames: Frames, task: Task
    ) -> Frames:
        """Each batch by itself, where that would at least halve it."""
        for batch in rebatch(frames, batch_bytes(task)):
            if batch.height:
                names = names_of_keys(keys, batch.schema, "unique")
                require(order.columns if order else (), batch.columns, "sort")
                with polars_errors("unique"):
                    groups: Any = batch[:, names].hash_rows().approx_n_unique() if names else 1
                    if 2 * self.n * groups < batch.height:
                        batch = self.on_groups(order.sort(batch) if order else batch, names)
            yield batch


@dataclass(frozen=True)
class Transforming:
    transform: Transform

    def on_groups(self, frame: pl.DataFrame, keys: Sequence[str]) -> pl.DataFrame:
        return self.transform(frame)

    def on_large_group(self, group: Group) -> Frames:
        yield self.transform(group.whole(self.transform))


def each_group(keys: Sequence[Expression], frames: Frames, task: Task) -> Iterator[WholeGroup]:
    if not (first := next(frames)).width:
        return
    names = names_of_keys(keys, first.schema, "group_by")
    visible = [name for name in first.columns if not is_hidden(name)]
    for piece in whole_keys(Spool(working_bytes(task), chain([first], frames)), names, task):
        if isinstance(piece, Group):
            whole = piece.whole("map_groups", exactly=True)
            yield WholeGroup([whole[:, visible]], name=partial(str, piece))
        elif piece.height:
            by = [column(name).polars for name in names] or [pl.lit(0)]
            places = piece.with_row_index(_ROW).group_by(by, maintain_order=True).agg(_ROW)[_ROW]
            piece = piece.rechunk()[places.explode()]
            rows, start = piece[:, visible], 0
            for length in places.list.len():
                name = partial(_name_at, piece, start, names)
                yield WholeGroup([rows.slice(start, length)], name=name)
                start += length


def _name_at(frame: pl.DataFrame, row: int, keys: Sequence[str]) -> str:
    return name_of_group(frame.slice(row, 1), keys)
