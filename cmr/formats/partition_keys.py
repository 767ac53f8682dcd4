"""The columns that a folder's name can hold, and their values as text."""

from collections.abc import Mapping, Sequence

import polars as pl

from cmr.errors import DataError, UsageError
from cmr.frames.checks import require
from cmr.frames.schemas import is_text

_INTEGERS = (pl.Int8, pl.Int16, pl.Int32, pl.Int64, pl.UInt8, pl.UInt16, pl.UInt32, pl.UInt64)
KEY_TYPES: Mapping[str, pl.DataType] = {
    **{kind.__name__: kind() for kind in (pl.String, pl.Boolean, pl.Date, *_INTEGERS)},
    "Datetime_ms": pl.Datetime("ms"),
    "Datetime_us": pl.Datetime("us"),
    "Datetime_ns": pl.Datetime("ns"),
}
"""By the names that markers give them."""


def key_types(schema: Mapping[str, pl.DataType], keys: Sequence[str]) -> tuple[str, ...]:
    """The names of their types. Raises if the table cannot be partitioned so."""
    require(keys, schema, "partition_by")
    if len(keys) == len(schema):
        raise UsageError("partition_by names every column, which leaves none for the files.")
    return tuple(_type_name(key, schema[key]) for key in keys)


def _type_name(key: str, dtype: pl.DataType) -> str:
    if is_text(dtype) or dtype == pl.Null:
        return "String"
    for name, known in KEY_TYPES.items():
        if dtype == known:
            return name
    raise UsageError(
        f"The partition column {key!r} is {dtype}. A folder's name holds text, an integer, a truth "
        "value, a date, or a time with no zone. Cast it, or derive such a column."
    )


def keys_as_text(frame: pl.DataFrame, keys: Sequence[str]) -> pl.DataFrame:
    return frame.with_columns([_as_text(frame[key]) for key in keys])


def _as_text(column: pl.Series) -> pl.Series:
    values = column.alias("")  # Polars takes some names for patterns.
    if not values.dtype.is_temporal():
        return values.cast(pl.String).alias(column.name)
    runs = values.rle()  # They are sorted, so few need formatting.
    distinct = runs.struct["value"].alias("")
    if not distinct.dt.year().is_between(1, 9999).fill_null(distinct.is_null()).all():
        raise DataError(f"The partition column {column.name!r} holds a year outside 1 to 9999.")
    text = distinct.dt.to_string("%F" if values.dtype == pl.Date else "%F %T%.f")
    return text.gather(values.rle_id()).alias(column.name)
