"""Giving rows a table's types with no value changed, and refusing those that break its rules."""

from collections.abc import Sequence

import polars as pl

from cmr.errors import DataError, UsageError
from cmr.frames.nesting import items_of, leaves, nested_types
from cmr.frames.schemas import conform
from cmr.lake.fields import Field, schema_of


def fitted(frame: pl.DataFrame, fields: Sequence[Field], table: object) -> pl.DataFrame:
    schema = schema_of(fields)
    if frame.width and set(frame.columns) != set(schema):
        extra = [name for name in frame.columns if name not in schema]
        lacking = [name for name in schema if name not in frame.columns]
        faults = [f"have the columns {extra}, which it lacks"] * bool(extra)
        faults += [f"lack its columns {lacking}"] * bool(lacking)
        raise UsageError(f"These rows do not fit {table}: they {', and '.join(faults)}.")
    try:
        converted = conform(frame, schema)
        for field in fields if frame.height else ():
            _require_no_rounding(frame.get_column(field.name).alias("values"), field)
            _check(converted.get_column(field.name).alias("values"), field, field.name)
    except DataError as error:
        raise DataError(f"These rows do not fit {table}. {error}") from None
    return converted


def _require_no_rounding(column: pl.Series, field: Field) -> None:
    narrow = {path for path, dtype in nested_types(field.dtype) if dtype == pl.Float32}
    for path, values in leaves(column) if narrow else ():
        if path in narrow and values.dtype == pl.Float64:
            rounded = values.filter(values.cast(pl.Float32).cast(pl.Float64) != values)
            if len(rounded):
                raise DataError(
                    f"Column {field.name!r} is Float32, which cannot hold {rounded[0]!r} exactly. "
                    "Cast it, if it may be rounded."
                )


def _check(column: pl.Series, field: Field, name: str) -> None:
    if field.required and column.null_count():
        raise DataError(f"Column {name!r} may not be null.")
    if field.fixed_bytes and (column.bin.size() != field.fixed_bytes).any():
        raise DataError(f"Each value of column {name!r} must have {field.fixed_bytes} bytes.")
    if field.dtype == pl.Time and (column.to_physical() % 1000 != 0).any():
        raise DataError(f"Column {name!r} holds microseconds, and these times have nanoseconds.")
    if not any(map(_has_rules, (inner for child in field.children for inner in child.walk()))):
        return
    present = column.drop_nulls()
    inner = present.struct.unnest() if field.dtype == pl.Struct else items_of(present)[:1]
    for values, child in zip(inner, field.children, strict=True):
        _check(values.alias("values"), child, f"{name}.{child.name}")


def _has_rules(field: Field) -> bool:
    return bool(field.required or field.fixed_bytes or field.dtype == pl.Time)
