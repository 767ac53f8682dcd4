"""The keys of a join's build side, used to drop rows of the other side as early as can be."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import polars as pl

from cmr.execute.directory import offsets
from cmr.execute.operators import Operator, Unary
from cmr.expressions.expression import Expression, all_of, column
from cmr.frames.batches import Frames
from cmr.task.context import Part, Task
from cmr.task.shared import Shared, share
from cmr.words import several

_LARGEST_BUILD_BYTES = 64 << 20
_MOST_LISTED_KEYS = 100
_MOST_FLAGS = 1 << 27
_MOST_HASHED_KEYS = 200_000
_TRIAL_ROWS = 100_000
_WORTH_KEEPING_SHARE = 0.6


@dataclass(eq=False)
class BuildKeys:
    build: Operator
    """It can be read again, cheaply."""
    column: str

    def find(self, planner: Task) -> pl.Series | None:
        """The distinct keys. `None` if they are too many, or of a type that compares loosely."""
        return planner.once((id(self.build), self.column), partial(self._read, planner))

    def _read(self, task: Task) -> pl.Series | None:
        if self.build.size_bytes(task) > min(_LARGEST_BUILD_BYTES, task.budget_bytes // 16):
            return None
        counted = task.metrics.copy()
        frames = self.build.read_several([part.detail for part in self.build.plan(task)], task)
        found = [
            frame[self.column].alias("key") for frame in frames if self.column in frame.columns
        ]
        task.metrics = counted  # The join's own tasks count them.
        keys = pl.concat(found).drop_nulls().unique() if found else pl.Series()
        exact = keys.dtype.is_integer() or keys.dtype in (pl.String, pl.Date)
        return keys if exact else None


@dataclass
class ScanPredicate:
    """What a source is told: the plan's own filters, and the range or the list of joins' keys."""

    filters: Sequence[Expression]
    keys: Sequence[tuple[str, pl.DataType | None, BuildKeys]]
    """Each with the scan's column, and its type if that is known."""

    def __call__(self, planner: Task) -> pl.Expr | None:
        terms = list(self.filters)
        for name, dtype, build in self.keys:
            keys, own = build.find(planner), column(name).polars
            if keys is None or not (dtype is None or _compare_exactly(dtype, keys.dtype)):
                continue
            if keys.is_empty():
                test = own.is_in(keys.implode())
            else:
                least, most = (pl.lit(end, keys.dtype) for end in (keys.min(), keys.max()))
                test = own.is_between(least, most)
                if len(keys) <= _MOST_LISTED_KEYS and dtype in (None, keys.dtype):
                    test &= own.is_in(keys.implode())
            terms.append(Expression.of(test))
        return all_of(terms).polars if terms else None


@dataclass
class KeyFiltered(Unary):
    """Drops rows whose keys the build side lacks. It gives up on a part where it drops little."""

    column: str
    keys: BuildKeys

    def plan(self, task: Task) -> list[Part]:
        keys = self.keys.find(task)
        test = None if keys is None else _test_for(keys)
        if keys is not None and test:
            task.decisions.append(f"filter {self.column} by {several(len(keys), 'key')} of a join")
        shared = share(test, task)
        return [part._replace(detail=(part.detail, shared)) for part in self.input.plan(task)]

    def read(self, detail: tuple[object, "Shared[_Test | None]"], task: Task) -> Frames:
        test, seen, kept = detail[1].load(task), 0, 0
        for frame in self.input.read(detail[0], task):
            worthwhile = seen < _TRIAL_ROWS or kept < _WORTH_KEEPING_SHARE * seen
            if test and worthwhile and self.column in frame.columns:
                seen += frame.height
                if (matches := test(frame[self.column].alias("key"))) is not None:
                    frame = frame.filter(matches)
                kept += frame.height
            yield frame


_Test = Callable[[pl.Series], pl.Series | None]


def _test_for(keys: pl.Series) -> _Test | None:
    """Polars looks through a list for each frame, so flags are quicker for a long one."""
    if len(keys) <= _MOST_HASHED_KEYS:
        return _Listed(keys)
    if keys.dtype in (pl.Int32, pl.Int64, pl.UInt32):
        least, most = keys.min(), keys.max()
        assert isinstance(least, int)
        assert isinstance(most, int)
        if most - least < _MOST_FLAGS:
            flags = pl.zeros(most - least + 1, pl.Boolean, eager=True)
            return partial(_flagged, least, flags.scatter(keys.cast(pl.Int64) - least, True))
    return None


def _flagged(least: int, flags: pl.Series, values: pl.Series) -> pl.Series | None:
    if values.dtype not in (pl.Int32, pl.Int64, pl.UInt32):
        return None
    return flags.gather(offsets(values.cast(pl.Int64), least, len(flags)))


class _Listed:
    def __init__(self, keys: pl.Series) -> None:
        self._keys = keys
        self._lists: dict[pl.DataType, pl.Series] = {}

    def __call__(self, values: pl.Series) -> pl.Series | None:
        dtype, own = values.dtype, self._keys.dtype
        if not (dtype == own or (dtype.is_integer() and own.is_integer())):
            return None
        if dtype not in self._lists:  # A key that does not fit matches nothing.
            self._lists[dtype] = self._keys.cast(dtype, strict=False).implode()
        return values.is_in(self._lists[dtype])


def _compare_exactly(first: pl.DataType, second: pl.DataType) -> bool:
    return first == second or (first.is_signed_integer() and second.is_signed_integer())
