"""Joins: their columns, and which of their inputs each column and each unmatched row comes from."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import polars as pl

from cmr.errors import DataError, UsageError
from cmr.expressions.expression import Expression
from cmr.frames.checks import require
from cmr.frames.schemas import common_type
from cmr.plan.nodes import Node, SameRows, Schema, Size, listed, node
from cmr.plan.projections import selectivity
from cmr.plan.tables import UserFunction

HOWS = ("inner", "left", "right", "full", "semi", "anti")
LEFT, RIGHT = 0, 1
SIDE_NAMES = ("left", "right")
_TYPICAL_ROW_BYTES = 32
Columns = tuple[str, ...]


class JoinType(NamedTuple):
    how: str
    """One of `HOWS`, or "cross"."""
    on: tuple[Columns, Columns] = ((), ())
    coalesce: bool = True
    """False keeps both sides' keys."""
    suffix: str = "_right"
    nulls_equal: bool = False

    def keeps_unmatched(self, side: int) -> bool:
        return self.how in (("left", "full", "anti"), ("right", "full"))[side]

    def can_broadcast(self, side: int) -> bool:
        """Whether each task can join its part of the other side, given a full copy of this side."""
        return not self.keeps_unmatched(side) and not (side == LEFT and self.how == "semi")

    def merged_names(self, left: Iterable[str], right: Iterable[str]) -> dict[str, tuple[int, str]]:
        """The columns that Polars would give, each with its side and its name there."""
        if self.how in ("semi", "anti"):
            return {name: (LEFT, name) for name in left}
        loser = None if self.how == "full" or not self.coalesce else int(self.how != "right")
        names = {n: (LEFT, n) for n in left if loser != LEFT or n not in self.on[LEFT]}
        lefts = set(names)
        for name in (n for n in right if loser != RIGHT or n not in self.on[RIGHT]):
            if (new := name + self.suffix if name in lefts else name) in names:
                raise UsageError(f"Two columns would be named {new!r}. Rename one first.")
            names[new] = RIGHT, name
        return names


@node
class Join(Node):
    type: JoinType
    """With no keys, unless it is a cross join, they are left to the inputs' indexes."""
    together: bool = True
    """Equal keys must come out together."""
    pairs: UserFunction | None = None
    """If set, it gives the two rows of each pair to this function, and does not merge them."""
    predicates: tuple[Expression, ...] = ()
    """A cross join tests these before it makes its rows."""
    assumed: frozenset[str] = frozenset()
    """Columns that a rule took to be the right side's, since the left was not seen to have them."""
    ordered: bool = False
    """Its rows must come out in the left side's order. It keeps no unmatched right rows."""
    equates: bool = False
    """For a cross join: an equality between its sides is a key, even if the types are unknown."""

    reads_all = True

    @property
    def scrambles(self) -> bool:
        return True

    def __str__(self) -> str:
        if self.type.how == "cross":
            return "cartesian" + (f" where {listed(self.predicates)}" if self.predicates else "")
        return f"{self.type.how} join on {listed(self.type.on[LEFT])}"

    @cached_property
    def schema(self) -> Schema | None:
        schemas = [input.schema for input in self.inputs]
        for names, schema in zip(self.type.on, schemas, strict=True):
            require(names if schema else (), schema or (), "join")
        left, right = schemas
        if not (left and right):
            return None
        for a, b in zip(*self.type.on, strict=True):
            key_type(left[a], right[b], a, b)
        if self.pairs or not self.has_keys:
            return None
        return {new: (left, right)[side][name] for new, (side, name) in self._origins.items()}

    @property
    def has_keys(self) -> bool:
        return bool(self.type.on[LEFT]) or self.type.how == "cross"

    @cached_property
    def columns(self) -> Collection[str]:
        return self.schema or (self._origins if self.has_keys and not self.pairs else ())

    @cached_property
    def all_seen(self) -> bool:
        return not self.pairs and all(input.all_seen for input in self.inputs)

    def origin(self, name: str) -> tuple[int, str] | None:
        """The side that a column is from, and its name there. `None` if that cannot be told."""
        left, right = self.inputs
        if self.type.how in ("semi", "anti"):
            return LEFT, name
        if origin := self._origins.get(name):  # The left side may yet prove to have this name.
            unsure = origin == (RIGHT, name) and name not in self.type.on[LEFT]
            return None if unsure and not left.all_seen else origin
        if name.endswith(self.type.suffix) or any(name in names for names in self.type.on):
            return None
        return (LEFT, name) if right.schema else (RIGHT, name) if left.schema else None

    def rests_on_a_sample(self, name: str) -> bool:
        """Whether only a sample of the left side's files says that the column is the right's."""
        on_the_right = self.origin(name) == (RIGHT, name) and name not in self.type.on[LEFT]
        return on_the_right and not self.input.schema

    @cached_property
    def _origins(self) -> dict[str, tuple[int, str]]:
        sides = zip(self.inputs, self.type.on, strict=True)
        return self.type.merged_names(*(dict.fromkeys([*i.columns, *on]) for i, on in sides))

    @cached_property
    def indexed_by(self) -> Columns | None:
        key = self.input.indexed_by
        kept = not (self.pairs or self.ordered or self.type.keeps_unmatched(RIGHT))
        return key if kept and key and set(key) <= set(self.type.on[LEFT]) else None

    @cached_property
    def size(self) -> Size:
        left, right = (input.size for input in self.inputs)
        if self.type.how == "cross":
            smaller_bytes, larger_bytes = sorted([left.bytes, right.bytes])
            pairs = Size(larger_bytes * max(smaller_bytes / _TYPICAL_ROW_BYTES, 1))
            return pairs.times(selectivity(self.predicates))
        if self.type.how in ("semi", "anti"):
            return left.times(right.selectivity if self.type.how == "semi" else 0.5)
        # Most joins look up a key of the smaller table for each row of the larger.
        larger = int(right.bytes / right.selectivity > left.bytes / left.selectivity)
        facts, other = self.inputs[larger], self.inputs[1 - larger]
        matched = 1 if self.type.keeps_unmatched(larger) else other.size.selectivity
        wider = max(len(self.columns) / max(len(facts.columns), 1), 1)
        size = facts.size.times(matched)
        return size._replace(bytes=size.bytes * wider)

    @property
    def calls_user(self) -> bool:
        return False


@node
class KeyFilter(SameRows):
    """It may drop rows whose key is not among those of its second input, a join's build side."""

    column: str
    build_column: str

    def __str__(self) -> str:
        return f"filter {self.column} by the keys of a join"

    @cached_property
    def size(self) -> Size:
        return self.input.size.times(max(self.inputs[1].size.selectivity, 0.1))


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
