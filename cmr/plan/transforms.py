"""Steps such as `explode`, which change the number or shape of rows, one batch at a time."""

import pickle
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import polars as pl

from cmr.errors import UsageError
from cmr.expressions.expression import column
from cmr.frames.checks import polars_errors
from cmr.hidden import HIDDEN
from cmr.plan.nodes import Node, Schema, node

Transform = Callable[[pl.DataFrame], pl.DataFrame]
"""It compares by value, and its `str` is its name."""
EARLIEST, LOWER, UPPER = (HIDDEN + name for name in ("earliest", "lower", "upper"))
_ROW = f"{HIDDEN}windowed"


@dataclass(frozen=True)
class Method:
    """A call of a LazyFrame's method, frozen when it is declared."""

    name: str
    pickled: bytes

    @classmethod
    def of(cls, name: str, /, *arguments: Any, **options: Any) -> Self:
        try:
            return cls(name, pickle.dumps((arguments, options)))
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise UsageError(f"{name} cannot be sent to the workers: {error}") from None

    def __str__(self) -> str:
        return self.name

    def on(self, rows: pl.LazyFrame, *others: pl.LazyFrame, **more: Any) -> Any:
        arguments, options = pickle.loads(self.pickled)
        try:
            return getattr(rows, self.name)(*others, *arguments, **options, **more)
        except (TypeError, ValueError) as error:
            raise UsageError(f"{self.name}: {error}") from None

    def __call__(self, frame: pl.DataFrame) -> pl.DataFrame:
        result: pl.DataFrame = self.on(frame.lazy()).collect(engine="in-memory")
        return result


@dataclass(frozen=True)
class TimeWindows:
    """Each row once for each window that holds it, with that window's bounds.

    Windows are counted from the `EARLIEST` time of a group, so Polars is shown that too.
    """

    group_by_dynamic: Method
    time: str
    keys: tuple[str, ...]

    def __str__(self) -> str:
        return "group_by_dynamic"

    def __call__(self, frame: pl.DataFrame) -> pl.DataFrame:
        keys = [column(name).polars.alias(f"key{n}") for n, name in enumerate(self.keys)]
        starts = frame.lazy().select(*keys, time=EARLIEST).unique()
        rows = frame.lazy().select(*keys, time=column(self.time).polars).with_row_index(_ROW)
        both = pl.concat([starts, rows], how="diagonal").sort("time").collect()
        by = both.columns[: len(keys)] or None
        windows = self.group_by_dynamic.on(both.lazy(), index_column="time", group_by=by)
        members: pl.DataFrame = windows.agg(pl.col(_ROW).drop_nulls()).collect(engine="in-memory")
        members = members.explode(_ROW, empty_as_null=False)
        bounds = members["_lower_boundary"].alias(LOWER), members["_upper_boundary"].alias(UPPER)
        return frame[members[_ROW]].hstack(list(bounds))


@node
class Reshape(Node):
    transform: Transform
    reads: frozenset[str] | None
    """The columns that it needs or changes. `None` for all."""
    passes_on: bool = True
    """It keeps the other columns as they are."""
    fallible: bool = False

    def __str__(self) -> str:
        return " ".join([str(self.transform), ", ".join(sorted(self.reads or ()))]).strip()

    def keeps(self, names: Collection[str] | None) -> bool:
        untouched = self.passes_on and self.reads is not None and self.reads.isdisjoint(names or ())
        return bool(names and untouched and all(name in self.input.columns for name in names))

    @cached_property
    def schema(self) -> Schema | None:
        with polars_errors(str(self.transform)):
            return (
                self.input.schema and self.transform(pl.DataFrame(schema=self.input.schema)).schema
            )

    @cached_property
    def columns(self) -> Collection[str]:
        return self.schema or dict.fromkeys(n for n in self.input.columns if self.keeps([n]))

    @cached_property
    def indexed_by(self) -> tuple[str, ...] | None:
        return self.input.indexed_by if self.keeps(self.input.indexed_by) else None

    @property
    def calls_user(self) -> bool:
        return False

    @property
    def scrambles(self) -> bool:
        return not self.passes_on

    @property
    def can_raise(self) -> bool:
        return self.fallible
