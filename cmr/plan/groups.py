"""The steps that need all of a group's rows in one task, and give more than a row for it."""

from collections.abc import Collection
from functools import cached_property

import polars as pl

from cmr.expressions.expression import Expression, columns_read, expanded
from cmr.frames.checks import polars_errors, require
from cmr.frames.sorting import Order
from cmr.plan.nodes import Node, SameRows, Schema, listed, node
from cmr.plan.tables import UserFunction
from cmr.plan.transforms import Transform

Keys = tuple[Expression, ...]
"""Columns or, until the schema is known, selectors."""


@node
class Grouped(Node):
    keys: Keys
    ordered: bool
    """Its rows must come out in their present order. Each group's always do."""

    reads_all = True

    @property
    def takes_displaced(self) -> bool:
        return True

    @property
    def by(self) -> str:
        return f"by {listed(self.keys)}" if self.keys else "over the whole table"

    @property
    def key_names(self) -> tuple[str, ...] | None:
        names = [key.copies for key in self.keys]
        return None if None in names else tuple(name or "" for name in names)

    @property
    def stays(self) -> bool:
        """Whether the input's index already keeps each group in one chunk, so no row need move."""
        index = self.input.indexed_by
        return bool(index and set(index) <= set(self.key_names or ()))

    @property
    def scrambles(self) -> bool:
        return not self.ordered

    @property
    def reads(self) -> frozenset[str] | None:
        """The columns that it needs, beside those that it passes on. `None` for all."""
        return None

    @property
    def ignores_order(self) -> bool:
        return False

    @property
    def calls_user(self) -> bool:
        return False


@node
class GroupedRows(Grouped, SameRows):
    """It passes on its input's rows, and needs their keys to group them."""

    @cached_property
    def indexed_by(self) -> tuple[str, ...] | None:
        return self.input.indexed_by if self.stays else None

    @property
    def reads(self) -> frozenset[str] | None:
        return columns_read(self.keys)


@node
class GroupLimit(GroupedRows):
    """The first or the last `n` rows of each group."""

    n: int
    keep: str
    """ "first" or "last". With "none", a group of more than `n` is dropped whole."""

    def __str__(self) -> str:
        which = "groups of at most" if self.keep == "none" else self.keep
        return f"take the {which} {self.n:,} {self.by}"

    @cached_property
    def schema(self) -> Schema | None:
        if self.input.schema:
            names_of_keys(self.keys, self.input.schema, "unique")
        return self.input.schema


@node
class Thin(SameRows):
    """Before a shuffle, it may drop rows that a `GroupLimit` after this order would drop."""

    keys: Keys
    n: int
    keep: str
    order: Order | None

    def __str__(self) -> str:
        return f"thin each batch to {self.n:,} by {listed(self.keys)}"

    @property
    def reads(self) -> frozenset[str] | None:
        names = columns_read(self.keys)
        return names and names.union(self.order.columns if self.order else ())


@node
class PerGroup(Grouped):
    """A Polars transform, applied to frames that hold whole groups."""

    transform: Transform

    def __str__(self) -> str:
        return f"{self.transform} {self.by}"

    @cached_property
    def schema(self) -> Schema | None:
        with polars_errors(str(self.transform)):
            return (
                self.input.schema and self.transform(pl.DataFrame(schema=self.input.schema)).schema
            )

    @property
    def can_raise(self) -> bool:
        return True


@node
class MapGroups(Grouped):
    """If it is `ordered`, a sort before it has brought its groups together."""

    function: UserFunction

    def __str__(self) -> str:
        return f"call {self.function} on each group {self.by}"

    @cached_property
    def schema(self) -> Schema | None:
        if self.input.schema:
            names_of_keys(self.keys, self.input.schema, "group_by")
        return self.function.schema_of()

    @property
    def calls_user(self) -> bool:
        return True


def names_of_keys(keys: Collection[Expression], schema: Schema, step: str) -> list[str]:
    with polars_errors(step):
        names = [name for key in expanded(keys, schema) for name in key.columns or ()]
    require(names, schema, step)
    return list(dict.fromkeys(names))
