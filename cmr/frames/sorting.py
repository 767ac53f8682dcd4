"""A stable sort of any amount. It spills sorted runs to disk when memory is short."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import polars as pl

from cmr.frames.batches import rebatch, size_of, slices
from cmr.frames.spool import Spool

_ROW = "__cmr_row"
_PLACE = "__cmr_place"
_WORTH_SHORTCUTS_ROWS = 10_000
_TEXTS = (pl.String, pl.Binary)
_FAN_IN = 64


@dataclass(frozen=True)
class Order:
    columns: tuple[str, ...]
    descending: tuple[bool, ...]
    nulls_last: tuple[bool, ...]

    @classmethod
    def by(cls, columns: Sequence[str]) -> "Order":
        return cls(tuple(columns), (False,) * len(columns), (False,) * len(columns))

    def __str__(self) -> str:
        each = zip(self.columns, self.descending, self.nulls_last, strict=True)
        return ", ".join(name + " descending" * d + " with nulls last" * n for name, d, n in each)

    def then(self, column: str) -> "Order":
        return Order((*self.columns, column), (*self.descending, False), (*self.nulls_last, False))

    def leading(self, count: int) -> "Order":
        return Order(self.columns[:count], self.descending[:count], self.nulls_last[:count])

    def sort(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Polars is slow to compare text, so it is given as little of that as can be."""
        keys = frame[:, list(self.columns)]
        if frame.height < _WORTH_SHORTCUTS_ROWS or not any(t in _TEXTS for t in keys.dtypes):
            return self._compared(frame)
        frame = frame.rechunk()  # Gathering from one chunk is many times quicker.
        keys = frame[:, keys.columns]
        return frame[self._by_groups(keys) if _repeat_often(keys) else self._by_prefix(keys)]

    def first(self, frame: pl.DataFrame, k: int) -> pl.DataFrame:
        """The first k in order, found from the keys alone."""
        keys = frame[:, list(self.columns)]
        keys.columns = [str(number) for number in range(keys.width)]
        order = replace(self, columns=tuple(keys.columns)).then(_PLACE)
        rows = order._lazily(keys.with_row_index(_PLACE), stable=False)
        return frame[rows.head(k).collect()[_PLACE]]

    def _lazily(self, frame: pl.DataFrame, *, stable: bool) -> pl.LazyFrame:
        flags: dict[str, Any] = {"descending": self.descending, "nulls_last": self.nulls_last}
        return frame.lazy().sort(self.columns, **flags, maintain_order=stable)

    def _compared(self, frame: pl.DataFrame) -> pl.DataFrame:
        return self._lazily(frame, stable=True).collect(engine="streaming")

    def _by_groups(self, keys: pl.DataFrame) -> pl.Series:
        """The rows' positions in order, found by sorting only the distinct keys."""
        groups = keys.lazy().with_row_index(_PLACE).group_by(self.columns).agg(_PLACE).collect()
        groups = groups.rechunk()
        return groups[_PLACE].gather(self._by_prefix(groups.drop(_PLACE))).explode()

    def _by_prefix(self, keys: pl.DataFrame) -> pl.Series:
        """The same, by a number made of the first key. Only rows that it leaves tied compare."""
        first, rows = keys.to_series(), keys.with_row_index(_PLACE)
        if first.dtype not in _TEXTS or first.has_nulls():
            return self._compared(rows)[_PLACE]
        numbered = pl.DataFrame({"number": initials(first, shared_start(first))})
        places, numbers = numbered.with_row_index().sort(
            "number", descending=self.descending[0], maintain_order=True
        )
        tied = (
            numbers.eq_missing(numbers.shift(1)) | numbers.eq_missing(numbers.shift(-1))
        ).arg_true()
        return places.scatter(tied, self._compared(rows[places.gather(tied)])[_PLACE])


def _repeat_often(keys: pl.DataFrame) -> bool:
    plain = all(dtype in _TEXTS or dtype.is_integer() for dtype in keys.dtypes)
    distinct: Any = keys.hash_rows().approx_n_unique() if plain else keys.height
    return bool(distinct < keys.height // 4)


def shared_start(texts: pl.Series) -> int:
    """How many bytes all of them begin with."""
    binary: Any = texts.cast(pl.Binary)
    least, most = binary.min(), binary.max()
    return next((n for n, byte in enumerate(least) if byte != most[n]), len(least))


def initials(texts: pl.Series, start: int = 0) -> pl.Series:
    """An 8-byte prefix of each text as a number. Where two differ, they order the texts."""
    cut = texts.cast(pl.Binary).bin.slice(start, 8)
    if (cut.bin.size() < 8).any():
        cut = (cut + pl.Series([bytes(8)])).bin.head(8)
    return cut.bin.reinterpret(dtype=pl.UInt64, endianness="big")


@dataclass
class _SortedRun:
    blocks: Spool
    firsts: pl.DataFrame
    """The first key of each block."""


def sorted_frames(
    frames: Iterable[pl.DataFrame], order: Order, limit_bytes: int
) -> Iterator[pl.DataFrame]:
    ended = False

    def noting_the_end() -> Iterator[pl.DataFrame]:
        nonlocal ended
        yield from frames
        ended = True

    runs: list[_SortedRun] = []
    rows = 0
    unique = order.then(_ROW)
    for batch in rebatch(noting_the_end(), limit_bytes):
        if ended and not runs:
            yield order.sort(batch)
            return
        numbered = batch.with_columns(pl.int_range(rows, rows + batch.height).alias(_ROW))
        rows += batch.height
        if batch.height:
            runs.append(_write_run([order.sort(numbered)], unique, limit_bytes))
        del batch, numbered
    while len(runs) > _FAN_IN:
        merged = _merge(runs[:_FAN_IN], unique)
        runs = [*runs[_FAN_IN:], _write_run(merged, unique, limit_bytes)]
    if runs:
        yield from (frame.drop(_ROW) for frame in _merge(runs, unique))


def _write_run(frames: Iterable[pl.DataFrame], order: Order, limit_bytes: int) -> _SortedRun:
    blocks, firsts = Spool(0), Spool(0)
    for block in chain.from_iterable(slices(f, limit_bytes // (2 * _FAN_IN)) for f in frames):
        blocks.add(block)
        firsts.add(block.head(1).select(order.columns))  # Through disk, to let go of the block.
    return _SortedRun(blocks, firsts.whole().rechunk())


def _merge(runs: list[_SortedRun], order: Order) -> Iterator[pl.DataFrame]:
    """Load blocks in the order of their first keys. What sorts before the latest is final."""
    blocks = [(run.blocks, number) for run in runs for number in range(run.firsts.height)]
    firsts = order.sort(pl.concat(run.firsts for run in runs).with_row_index("__cmr_block"))
    left_over = Spool(0)
    for group in firsts.iter_slices(_FAN_IN):
        loaded = [spool[number] for spool, number in map(blocks.__getitem__, group["__cmr_block"])]
        merged = order.sort(pl.concat([*left_over, *loaded]))
        final = merged[_ROW].index_of(group[_ROW][-1])
        assert final is not None
        # Through disk, or one lingering row would keep a whole block's strings alive.
        left_over = Spool(0, [merged.slice(final)])
        del loaded
        if final:
            yield merged.head(final)
        del merged
    yield from left_over


def run_starts(frame: pl.DataFrame, keys: Sequence[str]) -> pl.Series:
    """The position of each row whose key differs from that of the row before."""
    changes = pl.any_horizontal(pl.nth(frame.get_column_index(k)).pipe(_differs) for k in keys)
    return frame.select((changes | (pl.int_range(pl.len()) == 0)).arg_true()).to_series()


def _differs(column: pl.Expr) -> pl.Expr:
    return column.ne_missing(column.shift())


def whole_groups(
    frames: Iterable[pl.DataFrame], keys: Sequence[str], limit_bytes: int
) -> Iterator[Spool]:
    """Sorted frames, cut only between keys. A spool that does not fit holds a single key."""
    last: Spool | None = None
    last_key = pl.DataFrame()
    for frame in (frame for frame in frames if frame.height):
        starts = run_starts(frame, keys)
        if last is not None:
            if frame.head(1).select(keys).equals(last_key):
                starts = starts[1:]
                last.add(frame.head(starts[0]) if len(starts) else frame)
            if starts.is_empty():
                continue
            yield last
        if len(starts) > 1:
            yield Spool(size_of(frame), [frame[starts[0] : starts[-1]]])
        last, last_key = Spool(limit_bytes, [frame[starts[-1] :]]), frame.tail(1).select(keys)
    if last is not None:
        yield last
