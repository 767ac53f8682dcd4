"""Finding a table's fields in a file from before some were renamed, added or widened."""

from collections.abc import Sequence
from typing import NamedTuple

import polars as pl

from cmr.errors import DataError
from cmr.formats.parquet.schema import SchemaNode
from cmr.frames.nesting import SEQUENCES, inner_types, item_type, items_of, lists_of
from cmr.frames.schemas import convert, side_by_side
from cmr.lake.fields import Field, from_raw


class FieldProjection(NamedTuple):
    """How to make a field's values."""

    field: Field
    source: str | None
    """The name of the column or struct field that holds them, if any does."""
    children: tuple["FieldProjection", ...] = ()
    """Left out where the source has the right shape already."""


def projections(
    fields: Sequence[Field], root: SchemaNode, schema: pl.Schema
) -> list[FieldProjection]:
    """For a Parquet file with that tree of columns, which Polars reads as that schema."""
    by_id = any(node.field_id is not None for node in root.children)
    has_names = any(field.stored_names for field in fields)
    if not by_id and not has_names and any(field.id is not None for field in fields):
        raise DataError("Its columns have no field ids, and the table has no names for them.")
    return _among(fields, root, schema, by_id)


def _among(
    fields: Sequence[Field], parent: SchemaNode, schema: pl.Schema, by_id: bool
) -> list[FieldProjection]:
    ids = {node.field_id: node for node in parent.children}
    exact = {node.name: node for node in parent.children}
    folded = {node.name.lower(): node for node in parent.children}

    def find(field: Field) -> SchemaNode | None:
        if by_id and field.id is not None:
            return ids.get(field.id)
        found = [exact.get(name) for name in field.stored_names]
        if field.id is None:  # Delta's names ignore case.
            found += (folded.get(name.lower()) for name in field.stored_names)
        return next(filter(None, found), None)

    return [
        _of(field, node, schema[node.name], by_id) if node else FieldProjection(field, None)
        for field, node in zip(fields, map(find, fields), strict=True)
    ]


def _of(field: Field, node: SchemaNode, dtype: pl.DataType, by_id: bool) -> FieldProjection:
    children = list[FieldProjection]()
    if isinstance(field.dtype, pl.Struct) and isinstance(dtype, pl.Struct):
        children = _among(field.children, node, pl.Schema(dtype.to_schema()), by_id)
        if [child.source for child in children] != [child.name for child in field.children]:
            return FieldProjection(field, node.name, tuple(children))
    elif isinstance(field.dtype, pl.Map) and isinstance(dtype, pl.Map):
        (entry,), types = field.children, inner_types(item_type(dtype)).values()
        pairs = zip(entry.children, node.item.children, types, strict=True)
        parts = (_of(part, n, t, by_id)._replace(source=part.name) for part, n, t in pairs)
        children = [FieldProjection(entry, "", tuple(parts))]
        if dtype == field.dtype and not any(part.children for part in children[0].children):
            children = []
    elif isinstance(field.dtype, pl.List) and isinstance(dtype, SEQUENCES):
        children = [_of(field.children[0], node.item, item_type(dtype), by_id)]
    alike = dtype == field.dtype and not any(child.children for child in children)
    return FieldProjection(field, node.name, () if alike else tuple(children))


def by_position(field: Field, source: Field) -> FieldProjection:
    """From a field that differs only in its names."""
    children = map(by_position, field.children, source.children)
    return FieldProjection(
        field, source.name, () if field.dtype == source.dtype else tuple(children)
    )


def project(frame: pl.DataFrame, each: Sequence[FieldProjection]) -> pl.DataFrame:
    return side_by_side(
        constant(one.field, one.field.default, frame.height)
        if one.source is None
        else _values(frame.get_column(one.source), one).alias(one.field.name)
        for one in each
    )


def constant(field: Field, value: object, rows: int) -> pl.Series:
    if value is None:
        return pl.Series(field.name, dtype=field.dtype).clear(rows)
    return from_raw([value], field.dtype).new_from_index(0, rows).alias(field.name)


def _values(column: pl.Series, projection: FieldProjection) -> pl.Series:
    field, _, children = projection
    if not children:
        return column if column.dtype == field.dtype else _widened(column.alias("values"), field)
    column = column.alias("values")  # Polars would read a name such as `^a$` as a pattern.
    if isinstance(field.dtype, pl.Struct):
        values = project(column.struct.unnest(), children).to_struct()
        return pl.select(pl.when(column.is_not_null()).then(values)).to_series()
    items, lengths = items_of(column)
    return lists_of(_values(items, children[0]), lengths).cast(field.dtype)


def _widened(column: pl.Series, field: Field) -> pl.Series:
    found, wanted = column.dtype, field.dtype
    if isinstance(wanted, pl.Datetime) and isinstance(found, pl.Datetime):
        # Only the table says whether these are instants: Spark's INT96 has no zone.
        column = column.to_physical().cast(pl.Datetime(found.time_unit, wanted.time_zone))
    elif isinstance(wanted, pl.Datetime) and found == pl.Date:
        column = column.cast(wanted)
    elif {found, wanted} == {pl.Binary(), pl.String()}:
        try:
            column = column.cast(wanted)
        except pl.exceptions.PolarsError:
            raise DataError(f"Column {field.name!r} holds bytes that are not UTF-8.") from None
    return convert(column, wanted, field.name)
