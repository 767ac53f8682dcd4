"""Joining two streams of frames inside one task, in bounded memory.

One side is held and the other streams past it. If the held side does not fit, both are sorted
by key on disk and joined a few keys at a time.
"""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple
from weakref import WeakKeyDictionary

import polars as pl

from cmr.errors import DataError, UsageError
from cmr.frames.batches import batch_bytes, regrouped, size_of, working_bytes
from cmr.frames.schemas import common_type, convert, is_text
from cmr.frames.sorting import Order, sorted_frames, whole_groups
from cmr.frames.spool import Spool
from cmr.task.context import Task
from gridbatch_ops.operators.base import Frames, require
from gridbatch_ops.operators.directory import Directory

STREAMED, HELD = "__cmr_s", "__cmr_h"
"""The prefix of each side's columns. Alone, it names one that is null where the side is absent."""
_COUNT = "__cmr_count"


class Keep(NamedTuple):
    """Which rows a join gives."""

    pairs: bool = True
    """False for semi and anti joins, which give a streamed row at most once."""
    lone_streamed: bool = False
    lone_held: bool = False


class _Held(NamedTuple):
    """A held side that fits in memory, ready to be probed."""

    rows: pl.DataFrame
    repeats: pl.DataFrame | None = None
    directory: Directory | None = None


# A broadcast side is the same for each task of a stage, so a process keeps it until the next.
_broadcasts: WeakKeyDictionary["Matcher", tuple[object, list[pl.DataType], _Held]] = (
    WeakKeyDictionary()
)


@dataclass(frozen=True, eq=False)
class Matcher:
    streamed_on: tuple[str, ...]
    held_on: tuple[str, ...]
    keep: Keep
    together: bool
    broadcast: bool
    placed_by_user: tuple[str, ...]
    """The streamed keys that a user's partitioner saw, if that is what brought the sides here."""

    @property
    def _keys(self) -> list[str]:
        return [f"__cmr_key{number}" for number in range(len(self.held_on))]

    def __call__(self, streamed: Frames, held: Frames, task: Task) -> Frames:
        limit_bytes, first = working_bytes(task), next(streamed)
        for matcher, (stage, _, _) in list(_broadcasts.items()):
            if stage != task.id[:2]:
                del _broadcasts[matcher]
        if self in _broadcasts:
            _, types, right = _broadcasts[self]
            lefts = self._keyed(chain([first], streamed), STREAMED, self.streamed_on, types)
        else:
            spool = Spool(limit_bytes, held)
            types = self._key_types(first.schema, spool[0].schema)
            lefts = self._keyed(chain([first], streamed), STREAMED, self.streamed_on, types)
            rights = self._keyed(spool, HELD, self.held_on, types)
            if not spool.fits:
                return self._in_key_order(lefts, rights, task)
            right = self._hold(pl.concat(rights, rechunk=True), limit_bytes)
            if self.broadcast:
                _broadcasts[self] = task.id[:2], types, right
        if self.together:
            own = [f"{STREAMED}:{name}" for name in self.streamed_on]
            lefts = sorted_frames(lefts, Order.by(own if first.width else self._keys), limit_bytes)
        if not right.directory or self.keep.lone_held:
            # Each join builds its table anew, so give it enough rows to be worth that.
            worthwhile = min(max(batch_bytes(task), 4 * size_of(right.rows)), limit_bytes)
            lefts = regrouped(lefts, worthwhile)
        return self._probe(lefts, right, self.keep, limit_bytes)

    def _hold(self, rows: pl.DataFrame, limit_bytes: int) -> _Held:
        first_key, *other_keys = rows[:, self._keys]
        if not other_keys and (directory := Directory.of(first_key, limit_bytes)):
            return _Held(rows, directory=directory)
        if not self.keep.pairs or first_key.n_unique() == rows.height:
            return _Held(rows)
        counts = rows.lazy().group_by(self._keys).len(_COUNT)
        repeats = counts.filter(pl.col(_COUNT) > 1).collect()
        return _Held(rows, repeats if repeats.height else None)

    def _key_types(self, streamed: pl.Schema, held: pl.Schema) -> list[pl.DataType]:
        for schema, on in ((streamed, self.streamed_on), (held, self.held_on)):
            if schema:
                require(on, schema, "join")
        types = []
        for left, right in zip(self.streamed_on, self.held_on, strict=True):
            first, second = streamed.get(left, pl.Null()), held.get(right, pl.Null())
            types.append(key_type(first, second, left, right))
            if left in self.placed_by_user and not look_alike(first, second):
                raise UsageError(
                    f"join: the partitioner saw {left!r} as {first} and {right!r} as {second}, and "
                    "may have placed equal keys apart. Cast one of them before distribute."
                )
        return types

    def _keyed(
        self,
        frames: Iterable[pl.DataFrame],
        side: str,
        on: tuple[str, ...],
        types: list[pl.DataType],
    ) -> Frames:
        for frame in frames:
            keys = [
                _as_key(frame.get_column(name, default=pl.Series()).alias(key), dtype)
                for name, dtype, key in zip(on, types, self._keys, strict=True)
            ]
            present = pl.repeat(True, frame.height, eager=True).alias(side)
            yield pl.DataFrame([*keys, present, *(c.alias(f"{side}:{c.name}") for c in frame)])

    def _probe(
        self, lefts: Iterable[pl.DataFrame], held: _Held, keep: Keep, limit_bytes: int
    ) -> Frames:
        keys, right = self._keys, held.rows
        lone = right if keep.lone_held else right.clear()
        for left in lefts:
            for piece in _bounded(left, held, keys, limit_bytes):
                yield self._joined(piece, held, keep)
            if lone.height:
                lone = lone.join(left, keys, "anti", maintain_order="left")
        if lone.height:
            lone = lone.sort(keys, maintain_order=True)
            yield pl.concat([left.clear(), lone], how="diagonal")

    def _joined(self, left: pl.DataFrame, held: _Held, keep: Keep) -> pl.DataFrame:
        if held.directory:
            return _looked_up(left, held.directory.find(left[self._keys[0]]), held.rows, keep)
        how: pl._typing.JoinStrategy = "left" if keep.lone_streamed else "inner"
        if not keep.pairs:
            how = "anti" if keep.lone_streamed else "semi"
        order: pl._typing.MaintainOrderJoin = "left_right" if self.together else "none"
        joined = left.lazy().join(held.rows.lazy(), self._keys, how, maintain_order=order)
        return joined.collect(engine="streaming")

    def _in_key_order(self, lefts: Frames, rights: Frames, task: Task) -> Frames:
        limit_bytes = working_bytes(task)
        left, right = next(lefts), next(rights)
        yield from self._probe([left.clear()], _Held(right.clear()), self.keep, limit_bytes)
        blank = pl.concat([left.clear(), right.clear()], how="diagonal")
        both = (
            pl.concat([blank, f], how="diagonal") for f in chain([right], rights, [left], lefts)
        )
        ordered = sorted_frames(both, Order.by(self._keys), limit_bytes)
        for group in whole_groups(ordered, self._keys, limit_bytes):
            streamed = Spool(limit_bytes // 2, (f.filter(STREAMED)[:, left.columns] for f in group))
            held = (frame.filter(HELD)[:, right.columns] for frame in group)
            keep = self.keep
            # A group with several blocks is one key, so any block tells whether it has a match.
            for block in regrouped(held, limit_bytes // 2):
                if block.height or keep is self.keep:
                    yield from self._probe(
                        streamed, self._hold(block, limit_bytes // 2), keep, limit_bytes
                    )
                    keep = keep._replace(lone_streamed=False)
                if not keep.pairs:
                    break


def _looked_up(
    left: pl.DataFrame, places: pl.Series, right: pl.DataFrame, keep: Keep
) -> pl.DataFrame:
    if not keep.pairs:
        return left.filter(places.is_null() if keep.lone_streamed else places.is_not_null())
    if places.has_nulls() and not keep.lone_streamed:
        left, places = left.filter(places.is_not_null()), places.drop_nulls()
    return left.hstack([c.gather(places) for c in right if c.name not in left.columns])


def key_type(left: pl.DataType, right: pl.DataType, left_name: str, right_name: str) -> pl.DataType:
    """A type in which two keys are equal exactly when their values are."""
    others = [dtype for dtype in (left, right) if not dtype.is_float()]
    if len(others) == 1 and others[0].is_integer():
        return common_type(others[0], pl.Int64(), left_name)
    if not (len(others) == 1 and others[0].is_decimal()):  # 0.1 is not Decimal("0.1").
        with suppress(DataError):
            common = common_type(left, right, left_name)
            return pl.Boolean() if common == pl.Null else common
    raise UsageError(
        f"join: {left_name!r} is {left} and {right_name!r} is {right}, which cannot be compared. "
        "Cast one of them first."
    )


def look_alike(first: pl.DataType, second: pl.DataType) -> bool:
    """Whether equal values of these types are the same to Python, unlike 1 and 1.0."""
    same_kind = any(is_kind(first) and is_kind(second) for is_kind in (_is_integer, is_text))
    return same_kind or first == second or pl.Null in (first, second)


def _is_integer(dtype: pl.DataType) -> bool:
    return dtype.is_integer()


def _as_key(column: pl.Series, dtype: pl.DataType) -> pl.Series:
    if column.dtype.is_float() and dtype.is_integer():  # Only a whole float can match.
        whole = pl.when(column == column.floor()).then(column)
        return pl.select(whole.cast(dtype, strict=False).alias(column.name)).to_series()
    return convert(column, dtype)


def _bounded(left: pl.DataFrame, held: _Held, keys: list[str], limit_bytes: int) -> Frames:
    """Slices of the streamed side whose pairs will fit in memory."""
    right, counts = held.rows, held.repeats
    if counts is None or not left.height:
        yield left
        return
    pair_bytes = size_of(left) // left.height + size_of(right) // right.height + 1
    matches = left[:, keys].join(counts, keys, "left", maintain_order="left")[_COUNT]
    pieces = matches.fill_null(1).cast(pl.Int64).cum_sum() // max(limit_bytes // 2 // pair_bytes, 1)
    start = 0
    for length in pieces.rle().struct.field("len"):
        yield left.slice(start, length)
        start += length
