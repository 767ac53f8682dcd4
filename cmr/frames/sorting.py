"""A stable sort of any amount. It is the one way in which a task outgrows its memory."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import polars as pl

from cmr.frames.batches import regrouped, size_of, slices
from cmr.frames.spool import Spool

_ROW = "__cmr_row"
_PLACE = "__cmr_place"
_WORTH_COUNTING_ROWS = 10_000
_FAN_IN = 64


@dataclass(frozen=True)
class Order:
    columns: tuple[str, ...]
    descending: tuple[bool, ...]

    @classmethod
    def by(cls, columns: Sequence[str]) -> "Order":
        return cls(tuple(columns), (False,) * len(columns))

    def then(self, column: str) -> "Order":
        return Order((*self.columns, column), (*self.descending, False))

    def sort(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Polars is slow to sort text that repeats, so then only the distinct keys are sorted."""
        if self._is_repeated_text(frame):
            rows = frame.lazy().select(self.columns).with_row_index(_PLACE)
            groups = self._sorted(rows.group_by(self.columns).agg(_PLACE))
            return frame[groups.select(pl.col(_PLACE).explode()).collect().to_series()]
        return self._sorted(frame.lazy()).collect(engine="streaming")

    def _sorted(self, rows: pl.LazyFrame) -> pl.LazyFrame:
        return rows.sort(self.columns, descending=self.descending, maintain_order=True)

    def _is_repeated_text(self, frame: pl.DataFrame) -> bool:
        keys = frame[:, list(self.columns)]
        texts = [dtype in (pl.String, pl.Binary) for dtype in keys.dtypes]
        if frame.height < _WORTH_COUNTING_ROWS or not any(texts):
            return False
        plain = all(text or key.dtype.is_integer() for text, key in zip(texts, keys, strict=True))
        distinct: Any = keys.hash_rows().approx_n_unique() if plain else frame.height
        return bool(distinct < frame.height // 4)


@dataclass
class _Run:
    blocks: Spool
    firsts: pl.DataFrame
    """The first key of each block."""


def sorted_frames(
    frames: Iterable[pl.DataFrame], order: Order, limit_bytes: int
) -> Iterator[pl.DataFrame]:
    batches = regrouped(frames, limit_bytes)
    runs: list[_Run] = []
    rows = 0
    unique = order.then(_ROW)
    for batch in batches:
        if not runs and (size_of(batch) < limit_bytes or not batch.height):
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


def _write_run(frames: Iterable[pl.DataFrame], order: Order, limit_bytes: int) -> _Run:
    blocks, firsts = Spool(0), Spool(0)
    for block in chain.from_iterable(slices(f, limit_bytes // (2 * _FAN_IN)) for f in frames):
        blocks.add(block)
        firsts.add(block.head(1).select(order.columns))  # Through disk, to let go of the block.
    return _Run(blocks, firsts.whole().rechunk())


def _merge(runs: list[_Run], order: Order) -> Iterator[pl.DataFrame]:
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
