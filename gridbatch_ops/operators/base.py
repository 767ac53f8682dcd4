"""What every operator's node has in common."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import polars as pl

from cmr.dataflow.builder import Builder, Demand, Node, Stream
from cmr.dataflow.flows import Converted
from cmr.errors import DataError, UsageError
from cmr.frames.chunks import TableNode
from cmr.frames.schemas import side_by_side
from cmr.task.context import Task

Frames = Iterator[pl.DataFrame]


class Operator(TableNode):
    def key(self, builder: Builder) -> tuple[str, ...] | None:
        """The columns that the result is indexed by, as far as is known before compiling."""
        return None

    def schema(self, builder: Builder, *inputs: pl.Schema) -> pl.Schema | None:
        """The result's schema, given that those of the inputs are known."""
        return None

    def resolve(self, builder: Builder) -> pl.Schema | None:
        builder.memo[self] = self.key(builder)
        schemas = [builder.schemas[node] for node in self.inputs]
        # One with no columns is an empty table of unknown schema, which every step lets through.
        known = [schema for schema in schemas if schema]
        return self.schema(builder, *known) if len(known) == len(schemas) else None

    def narrowed(self, builder: Builder, inputs: list[Stream], demand: Demand) -> list[Stream]:
        """The inputs without the columns that only earlier steps, or other readers, needed."""
        streams = []
        for stream, needed in zip(inputs, self.demands(builder, demand), strict=True):
            narrow = Converted(stream.flow, partial(_picked, replace(needed, filters=())))
            streams.append(stream if needed.columns is None else replace(stream, flow=narrow))
        return streams


def _picked(demand: Demand, frames: Frames, task: Task) -> Frames:
    return (side_by_side(frame[name] for name in demand.pick(frame.columns)) for frame in frames)


def key_of(builder: Builder, node: Node) -> tuple[str, ...] | None:
    key: tuple[str, ...] | None = builder.memo[node] if isinstance(node, Operator) else None
    return key


def names_of(columns: str | Sequence[str], role: str) -> tuple[str, ...]:
    names = tuple(columns) if isinstance(columns, list | tuple) else (columns,)
    if (
        not names
        or not all(isinstance(name, str) for name in names)
        or len(set(names)) < len(names)
    ):
        raise UsageError(f"{role} takes a column's name or a list of them, not {columns!r}.")
    return names


def require(names: Iterable[str], schema: Iterable[str], step: str) -> None:
    present = list(schema)
    for name in names:
        if name not in present:
            raise UsageError(f"{step}: there is no column {name!r}. The columns are {present}.")


@contextmanager
def polars_errors(step: str) -> Iterator[None]:
    """Polars' own first paragraph says what is wrong. The rest is its plan."""
    try:
        yield
    except pl.exceptions.PolarsError as error:
        kind = UsageError if isinstance(error, pl.exceptions.ColumnNotFoundError) else DataError
        reason = str(error).partition("\n\n")[0]
        raise kind(f"{step}: {reason}") from None


def schema_from(fields: Any) -> pl.Schema:
    try:
        return pl.DataFrame(schema=dict(fields)).schema
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"A schema maps names to types, such as {{'n': pl.Int64}}: {error}"
        ) from None
