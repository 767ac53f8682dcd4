"""The as-of join: each left row beside the right row that is nearest to it in time."""

from collections.abc import Collection
from functools import cached_property
from typing import NamedTuple

import polars as pl

from cmr.frames.checks import polars_errors, require
from cmr.plan.joins import LEFT, RIGHT, Columns
from cmr.plan.nodes import Node, Schema, Size, listed, node
from cmr.plan.transforms import Method


class AsOf(NamedTuple):
    on: tuple[str, str]
    by: tuple[Columns, Columns]
    suffix: str
    method: Method
    """With the options that choose among rows."""

    def keys(self, side: int) -> Columns:
        return *self.by[side], self.on[side]

    def joined(self, left: pl.DataFrame, right: pl.DataFrame) -> pl.DataFrame:
        """Both must be in order of time within each group."""
        for side, frame in enumerate((left, right)):
            require(self.keys(side), frame.columns, "join_asof")
        keys = {"left_on": self.on[LEFT], "right_on": self.on[RIGHT]}
        by = {"by_left": list(self.by[LEFT]) or None, "by_right": list(self.by[RIGHT]) or None}
        with polars_errors("join_asof"):
            rows: pl.LazyFrame = self.method.on(
                left.lazy(), right.lazy(), **keys, **by, suffix=self.suffix, check_sortedness=False
            )
            return rows.collect(engine="in-memory")


@node
class AsOfJoin(Node):
    asof: AsOf
    ordered: bool = True
    """Its rows must come out in the left side's order."""

    reads_all = True

    def __str__(self) -> str:
        by = self.asof.by[LEFT]
        return f"as-of join on {self.asof.on[LEFT]}" + (f" by {listed(by)}" if by else "")

    @cached_property
    def schema(self) -> Schema | None:
        left, right = (input.schema for input in self.inputs)
        if not (left and right):
            return None
        return self.asof.joined(pl.DataFrame(schema=left), pl.DataFrame(schema=right)).schema

    @cached_property
    def columns(self) -> Collection[str]:
        return self.schema or self.input.columns

    @cached_property
    def size(self) -> Size:
        return self.input.size

    @property
    def calls_user(self) -> bool:
        return False
