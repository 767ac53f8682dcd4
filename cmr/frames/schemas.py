"""One schema that holds every value, and conversion to it that changes none."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from functools import reduce
from typing import Any

import polars as pl

from cmr.errors import DataError, UsageError
from cmr.frames.nesting import SEQUENCES, item_type, items_of, lists_of, nested_types, with_items

_TIME_UNITS = ("ms", "us", "ns")
_UNTYPED = " Nulls and empty lists show no type: state it, or cast the rows that came first."


def unify(schemas: Iterable[Mapping[str, pl.DataType]]) -> pl.Schema:
    return pl.Schema(reduce(_unify_fields, schemas, dict[str, pl.DataType]()))


def unify_by_types(schemas: Sequence[Mapping[str, pl.DataType]]) -> pl.Schema | None:
    """`None` where only the values can tell whether 64 bits hold signed and unsigned integers."""
    distinct = list({tuple(schema.items()): schema for schema in schemas}.values())
    schema = unify(distinct)
    return schema if _wide(schema) <= set().union(*map(_wide, distinct)) else None


def differing_in_case(old: Set[str], new: Set[str]) -> Iterator[tuple[str, str]]:
    """Pairs of names that differ only in case, where each side has only its own.

    Spark and Hive take `ID` and `id` for one column. As two, each would be partly null.
    """
    missing = {name.casefold(): name for name in sorted(old - new)}
    return ((missing[n.casefold()], n) for n in sorted(new - old) if n.casefold() in missing)


def concatenated(schemas: Sequence[Mapping[str, pl.DataType]], how: Any) -> pl.Schema:
    try:
        return pl.concat((pl.DataFrame(schema=schema) for schema in schemas), how=how).schema
    except pl.exceptions.PolarsError as error:
        reason = str(error).partition("\n")[0]
        raise UsageError(f'concat: {reason}. how="diagonal_relaxed" takes any columns.') from None


def _wide(schema: Mapping[str, pl.DataType]) -> set[object]:
    return {path for path, dtype in nested_types(pl.Struct(schema)) if dtype == pl.Int128}


def _unify_fields(
    first: Mapping[str, pl.DataType], second: Mapping[str, pl.DataType], path: str = ""
) -> dict[str, pl.DataType]:
    fields = dict(first)
    for name, dtype in second.items():
        fields[name] = common_type(fields.get(name, pl.Null()), dtype, f"{path}{name}")
    return fields


def common_type(a: pl.DataType, b: pl.DataType, column: str) -> pl.DataType:
    if a == b or b == pl.Null:
        return a
    if a == pl.Null:
        return b
    match a, b:
        case pl.Struct(), pl.Struct():
            fields = (pl.Schema(a.to_schema()), pl.Schema(b.to_schema()))
            return pl.Struct(_unify_fields(*fields, f"{column}."))
        case pl.Array(), pl.Array() if a.size == b.size:
            return with_items(a, common_type(item_type(a), item_type(b), column))
        case pl.List() | pl.Array(), pl.List() | pl.Array():
            return pl.List(common_type(item_type(a), item_type(b), column))
        case pl.Map(), pl.Map():
            return with_items(a, common_type(item_type(a), item_type(b), column))
        case (pl.Map(), pl.Struct(fields=[])) | (pl.Struct(fields=[]), pl.Map()):  # From `{}`.
            return a if isinstance(a, pl.Map) else b
        case pl.Datetime(), pl.Datetime() if (a.time_zone is None) == (b.time_zone is None):
            unit = max(a.time_unit, b.time_unit, key=_TIME_UNITS.index)
            return pl.Datetime(unit, a.time_zone if a.time_zone == b.time_zone else "UTC")
        case pl.Duration(), pl.Duration():
            return pl.Duration(max(a.time_unit, b.time_unit, key=_TIME_UNITS.index))
    if is_text(a) and is_text(b):
        return pl.String()
    if a.is_numeric() and b.is_numeric():
        if a.is_float() or b.is_float():
            return pl.Float64()
        if a.is_decimal() or b.is_decimal():
            return pl.Decimal(38, max(getattr(a, "scale", 0), getattr(b, "scale", 0)))
        for unsigned in (pl.UInt128(), pl.UInt64()):
            if unsigned in (a, b) and a.is_unsigned_integer() and b.is_unsigned_integer():
                return unsigned
        return pl.Int128() if {a, b} & {pl.UInt64(), pl.Int128(), pl.UInt128()} else pl.Int64()
    raise DataError(f"Column {column!r} holds both {a} and {b}. Convert one to the other.")


def is_text(dtype: pl.DataType) -> bool:
    return isinstance(dtype, pl.String | pl.Categorical | pl.Enum)


def side_by_side(columns: Iterable[pl.Series]) -> pl.DataFrame:
    """`pl.DataFrame(columns)` would rename a column whose name is empty."""
    named: dict[str, pl.Series] = {}
    for column in columns:
        if column.name in named:
            raise UsageError(f"Two columns would be named {column.name!r}. Rename one first.")
        named[column.name] = column
    return pl.DataFrame(named)


def conform(frame: pl.DataFrame, schema: Mapping[str, pl.DataType]) -> pl.DataFrame:
    """The frame with exactly those columns. One that it lacks is null."""
    present = frame.schema
    if list(present.items()) == list(schema.items()):
        return frame
    return side_by_side(
        convert(frame[name], dtype)
        if name in present
        else pl.Series(name, dtype=dtype).clear(frame.height)
        for name, dtype in schema.items()
    )


def convert(column: pl.Series, dtype: pl.DataType, name: str | None = None) -> pl.Series:
    """Polars' cast, but an error wherever that would round, cut, parse or drop something."""
    if column.dtype == dtype:
        return column
    name = column.name if name is None else name
    values = column.alias("values")  # Polars would read a name such as `^a$` as a pattern.
    if values.null_count() == len(values):
        converted = pl.Series(dtype=dtype).clear(len(values))
    elif isinstance(values.dtype, pl.Struct) and isinstance(dtype, pl.Struct):
        converted = _convert_struct(values, pl.Schema(dtype.to_schema()), name)
    elif isinstance(values.dtype, SEQUENCES) and isinstance(dtype, SEQUENCES):
        converted = _convert_items(values, dtype, name)
    elif isinstance(dtype, pl.Extension) and not isinstance(values.dtype, pl.Extension):
        storage: Any = dtype.ext_storage()  # Parquet is read without extension types.
        converted = convert(values, storage, name).ext.to(dtype)
    elif values.dtype == pl.Struct({}) and isinstance(dtype, pl.Map):
        converted = pl.Series(
            [{} if present else None for present in values.is_not_null()], dtype=dtype
        )
    else:
        converted = _cast_exactly(values, dtype, name)
    return converted.alias(column.name)


def _cast_exactly(values: pl.Series, dtype: pl.DataType, name: str) -> pl.Series:
    try:
        common_type(values.dtype, dtype, name)
        converted = values.cast(dtype, strict=False)
        changed = converted.is_null() & values.is_not_null()
        if values.dtype.is_float() and dtype.is_float():  # To ask for Float32 is to ask to round.
            changed |= converted.is_infinite() & values.is_finite()
        else:
            changed |= converted.cast(values.dtype, strict=False).ne_missing(values)
    except (DataError, pl.exceptions.PolarsError):
        changed = values.is_not_null()
    if changed.any():
        first = values.filter(changed).head(1)
        # Python's own types have no nanoseconds, and no year past 9999.
        as_text = isinstance(first.dtype, pl.Datetime | pl.Duration)
        value = first.dt.to_string()[0] if as_text else repr(first.to_list()[0])
        advice = _UNTYPED * (dtype == pl.Null)
        raise DataError(f"Column {name!r} is {dtype}, which cannot hold {value} exactly.{advice}")
    return converted


def _convert_struct(values: pl.Series, fields: pl.Schema, name: str) -> pl.Series:
    frame = values.struct.unnest()
    if extra := [field for field in frame.columns if field not in fields]:
        raise DataError(f"Column {name!r} has a field {extra[0]!r} that its type lacks.")
    converted = conform(frame, fields).to_struct()
    return pl.select(pl.when(values.is_not_null()).then(converted)).to_series()


def _convert_items(values: pl.Series, dtype: pl.DataType, name: str) -> pl.Series:
    items, lengths = items_of(values)
    if isinstance(dtype, pl.Map) and not isinstance(values.dtype, pl.Map):  # Keys may repeat.
        raise DataError(f"Column {name!r} is {dtype}, which holds dicts and not lists.")
    if isinstance(dtype, pl.Array) and len(unfit := lengths.filter(lengths != dtype.size)):
        raise DataError(f"Column {name!r} is {dtype}, which cannot hold {unfit[0]} items.")
    return lists_of(convert(items, item_type(dtype), name), lengths).cast(dtype)
