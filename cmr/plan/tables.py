"""The steps of a table that need a shuffle, and those that call a user's function."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Self

import polars as pl

from cmr.frames.checks import require, schema_from
from cmr.frames.sorting import Order
from cmr.plan.aggregates import Aggregation
from cmr.plan.nodes import Node, SameRows, Schema, Size, listed, node
from cmr.shipping.capture import Function
from cmr.shuffle.index import Index
from cmr.task.options import CallOptions

_ROW_BYTES = 256
_GROUPS_FOR_A_ROW = 0.25


@node
class Aggregate(Node):
    aggregation: Aggregation

    reads_all = True

    def __str__(self) -> str:
        return (
            f"aggregate {self.aggregation.by}: {listed(self.aggregation.expressions) or 'the keys'}"
        )

    @cached_property
    def schema(self) -> Schema | None:
        return self.input.schema and self.aggregation.steps(self.input.schema).schema

    @cached_property
    def columns(self) -> Collection[str]:
        named = (e.name for e in self.aggregation.expressions if e.name is not None)
        return self.schema or dict.fromkeys([*self.aggregation.key_names, *named])

    @cached_property
    def all_seen(self) -> bool:
        return bool(self.schema) or all(e.name is not None for e in self.aggregation.expressions)

    @cached_property
    def size(self) -> Size:
        size = self.input.size
        return size._replace(bytes=size.bytes * _GROUPS_FOR_A_ROW if self.aggregation.keys else 1)

    @property
    def scrambles(self) -> bool:
        return bool(self.aggregation.keys)

    @property
    def calls_user(self) -> bool:
        return any(expression.calls_user for expression in self.aggregation.expressions)

    @property
    def can_raise(self) -> bool:
        schema = self.input.schema
        return any(e.can_raise(schema, overflow=False) for e in self.aggregation.expressions)


@node
class Sort(SameRows):
    order: Order
    within_chunks: bool = False
    limit: int | None = None
    """With a limit, the sort is a top-k."""
    per: tuple[str, ...] = ()
    """Group keys. If there are any, rows need be in order only within each group."""
    together: int = 0
    """Rows that are equal in this many of its first columns must come out in one part."""
    uniform: bool = False
    """Its key is spread over the range of a `UInt64`, and so needs no sample."""
    shares_keys: bool = False
    """The rows of a key that is too large for one part may be cut between several."""

    reads_all = True

    def __str__(self) -> str:
        verb = "sort each chunk" if self.within_chunks else "sort"
        verb = f"sort each group of {listed(self.per)}" if self.per else verb
        return f"{verb if self.limit is None else f'top {self.limit:,}'} by {self.order}"

    @property
    def takes_displaced(self) -> bool:
        return not self.within_chunks

    @property
    def scrambles(self) -> bool:
        return self.within_chunks

    @cached_property
    def schema(self) -> Schema | None:
        if self.input.schema:
            verb = "partition_by" if self.shares_keys else "sort"
            require(self.order.columns, self.input.schema, verb)
        return self.input.schema

    @cached_property
    def indexed_by(self) -> tuple[str, ...] | None:
        return self.input.indexed_by if self.within_chunks else None

    @cached_property
    def size(self) -> Size:
        size = self.input.size
        return size.times(min((self.limit or size.bytes) * _ROW_BYTES / (size.bytes + 1), 1))


@node
class Repartition(SameRows):
    index: Index
    """Its number of chunks is 0 if the engine is to choose it."""

    reads_all = True

    def __str__(self) -> str:
        return f"distribute by {listed(self.index.columns)}"

    @cached_property
    def schema(self) -> Schema | None:
        if self.input.schema:
            require(self.index.columns, self.input.schema, "distribute")
        return self.input.schema

    @cached_property
    def indexed_by(self) -> tuple[str, ...]:
        return self.index.columns

    @property
    def calls_user(self) -> bool:
        return self.index.partitioner is not None

    @property
    def states_parts(self) -> bool:
        return True

    @property
    def scrambles(self) -> bool:
        return True


@dataclass(frozen=True, eq=False)
class UserFunction:
    """Each declaration is a step of its own, since a function may be random."""

    captured: Function
    batch: bool = False
    outputs: tuple[str, ...] = ("",)
    schemas: Mapping[str, pl.Schema] = field(default_factory=dict)
    merges: bool = False
    """The function is also called on its own results, so none of them may be skipped as bad."""
    whole_groups: bool = False
    options: CallOptions | None = None
    batch_size: int | None = None
    batch_format: str = "polars"

    def __str__(self) -> str:
        return self.captured.name

    @property
    def named(self) -> bool:
        return self.outputs != ("",)

    def schema_of(self, output: str = "") -> Schema | None:
        return self.schemas.get(output) or None


class Until(NamedTuple):
    """A function may stop once this many of its rows have come through these native steps."""

    n: int
    steps: tuple[Node, ...] = ()

    def __cmr_digest__(self) -> object:
        return self.n, [step.parameters for step in self.steps]


@node
class Call(Node):
    """A user's function. Its input is a table, or a join that gives pairs of rows."""

    function: UserFunction
    until: Until | None = None
    ends_stage: bool = False
    """The calls are expensive, so their results are stored: a later failure repeats none."""

    def stopping_early(self) -> Self:
        return self.on(self.input, ends_stage=False)

    def __str__(self) -> str:
        until = f", until {self.until.n:,} rows are found" if self.until else ""
        return f"call {self.function}{self.function.options or ''}{until}"

    def stopping_after(self, n: int, steps: tuple[Node, ...]) -> Self:
        return self if self.function.named else self.on(self.input, until=Until(n, steps))

    @cached_property
    def schema(self) -> Schema | None:
        return self.function.schema_of()


@node
class Output(Node):
    """One of several outputs of a function, which runs once for all."""

    function: UserFunction
    name: str

    def __str__(self) -> str:
        return f"its output {self.name!r}"

    @cached_property
    def schema(self) -> Schema | None:
        return self.function.schema_of(self.name)


@node
class FromRecords(Node):
    stated: tuple[tuple[str, pl.DataType], ...] = ()
    """Its schema, if that is not left to the records."""
    until: Until | None = None

    @cached_property
    def schema(self) -> Schema | None:
        return dict(self.stated) or None

    def stopping_after(self, n: int, steps: tuple[Node, ...]) -> Self:
        return self.on(self.input, until=Until(n, steps))

    def __str__(self) -> str:
        return "gather records into frames"

    @cached_property
    def tabular(self) -> bool:
        return True


def from_records(records: Node, schema: Mapping[str, Any] | None) -> Node:
    return FromRecords((records,), () if schema is None else tuple(schema_from(schema).items()))
