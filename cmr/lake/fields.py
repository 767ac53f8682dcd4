"""A table's columns, in terms that both formats share."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import polars as pl

from cmr.frames.nesting import with_items


class Field(NamedTuple):
    """A column, or a part of one. A list has one child, and a map has one with two of its own."""

    name: str
    dtype: pl.DataType
    id: int | None = None
    """If a file numbers its columns, this finds the field there."""
    stored_names: tuple[str, ...] = ()
    """Otherwise one of these does."""
    required: bool = False
    children: tuple["Field", ...] = ()
    default: Any = None
    """Its raw value in files that lack it."""
    fixed_bytes: int = 0

    @property
    def key(self) -> int | str:
        """What it keeps when it is renamed."""
        return self.name if self.id is None else self.id

    def walk(self) -> Iterator["Field"]:
        yield self
        for child in self.children:
            yield from child.walk()


def schema_of(fields: Sequence[Field]) -> pl.Schema:
    return pl.Schema({field.name: field.dtype for field in fields})


def nested_type(kind: pl.DataType, children: Sequence[Field]) -> pl.DataType:
    """The same kind of struct, list or map, of those."""
    if isinstance(kind, pl.Struct):
        return pl.Struct(schema_of(children))
    return with_items(kind, children[0].dtype)


def entry_of(key: Field, value: Field) -> Field:
    """The child of a map."""
    return Field("entries", pl.Struct(schema_of([key, value])), None, (), True, (key, value))


def raw(column: pl.Series) -> pl.Series:
    """With dates, times and decimals as the integers that are stored. A time is in microseconds."""
    return column.to_physical() // 1000 if column.dtype == pl.Time else column.to_physical()


def from_raw(values: Sequence[Any], dtype: pl.DataType) -> pl.Series:
    if isinstance(dtype, pl.Decimal):
        texts = [None if value is None else f"{value}e-{dtype.scale}" for value in values]
        return pl.Series(values=texts, dtype=pl.String).cast(dtype)
    if dtype.is_temporal():
        ticks = pl.Series(values=values, dtype=pl.Int64)
        return (ticks * 1000 if dtype == pl.Time else ticks).cast(dtype)
    return pl.Series(values=values, dtype=dtype)
