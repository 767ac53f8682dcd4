"""Iceberg's schemas, partition specs and single values, in our terms."""

import datetime as dt
import struct
from collections.abc import Sequence
from decimal import Decimal
from typing import Any
from uuid import UUID

import polars as pl
from pyiceberg import types
from pyiceberg.partitioning import PartitionSpec
from pyiceberg.table.name_mapping import MappedField

from cmr.lake.failures import unsupported
from cmr.lake.fields import Field, entry_of, schema_of
from cmr.lake.partitioning import PartitionField, twos_complement
from cmr.shuffle.hashing import ticks

_TYPES: dict[str, pl.DataType] = {
    "boolean": pl.Boolean(),
    "int": pl.Int32(),
    "long": pl.Int64(),
    "float": pl.Float32(),
    "double": pl.Float64(),
    "date": pl.Date(),
    "time": pl.Time(),
    "timestamp": pl.Datetime("us"),
    "timestamptz": pl.Datetime("us", "UTC"),
    "timestamp_ns": pl.Datetime("ns"),
    "timestamptz_ns": pl.Datetime("ns", "UTC"),
    "string": pl.String(),
    "binary": pl.Binary(),
    "uuid": pl.Binary(),
    "unknown": pl.Null(),
}


def fields_of(
    members: Sequence[types.NestedField], mapping: Sequence[MappedField], table: object
) -> tuple[Field, ...]:
    """`mapping` names the columns of files that have no field ids."""
    mapped = {each.field_id: each for each in mapping}
    unmapped = MappedField(names=[])
    return tuple(_field(member, mapped.get(member.field_id, unmapped), table) for member in members)


def _field(member: types.NestedField, mapped: MappedField, table: object) -> Field:
    kind, inner = member.field_type, mapped.fields
    children, fixed_bytes = tuple[Field, ...](), 16 * isinstance(kind, types.UUIDType)
    dtype: pl.DataType
    if isinstance(kind, types.StructType):
        children = fields_of(kind.fields, inner, table)
        dtype = pl.Struct(schema_of(children))
    elif isinstance(kind, types.ListType):
        children = fields_of([kind.element_field], inner, table)
        dtype = pl.List(children[0].dtype)
    elif isinstance(kind, types.MapType):
        key, value = fields_of([kind.key_field, kind.value_field], inner, table)
        children, dtype = (entry_of(key, value),), pl.Map(key.dtype, value.dtype)
    elif isinstance(kind, types.DecimalType):
        dtype = pl.Decimal(kind.precision, kind.scale)
    elif isinstance(kind, types.FixedType):
        dtype, fixed_bytes = pl.Binary(), len(kind)
    elif str(kind) in _TYPES:
        dtype = _TYPES[str(kind)]
    else:
        raise unsupported(table, f"the type {kind} in {member.name!r}", "open")
    default = member.initial_default
    if default is not None and (children or getattr(dtype, "time_unit", "") == "ns"):
        raise unsupported(table, f"a default value for {member.name!r}, which is {dtype}", "open")
    return Field(
        *(member.name, dtype, member.field_id, tuple(mapped.names), member.required, children),
        *(raw_value(default, dtype), fixed_bytes),
    )


def partitioning_of(spec: PartitionSpec, fields: Sequence[Field]) -> list[PartitionField]:
    """A partition field whose source column has been dropped gets an empty path."""
    paths = _paths(fields)
    return [
        PartitionField(each.name, paths.get(each.source_id, ()), kind, int(width.rstrip("]") or 0))
        for each in spec.fields
        for kind, _, width in [str(each.transform).partition("[")]
    ]


def _paths(fields: Sequence[Field]) -> dict[int | None, tuple[str, ...]]:
    paths: dict[int | None, tuple[str, ...]] = {field.id: (field.name,) for field in fields}
    for field in fields:
        if field.dtype == pl.Struct:
            paths |= {id: (field.name, *path) for id, path in _paths(field.children).items()}
    return paths


def raw_value(value: Any, dtype: pl.DataType | None = None) -> Any:
    """From a value as PyIceberg gives it."""
    if isinstance(value, Decimal):
        numerator, denominator = value.as_integer_ratio()
        scale = dtype.scale if isinstance(dtype, pl.Decimal) else -int(value.as_tuple().exponent)
        return numerator * 10**scale // denominator
    if isinstance(value, dt.date | dt.time):
        return ticks(value)
    return value.bytes if isinstance(value, UUID) else value


def bound_bytes(value: Any, dtype: pl.DataType) -> bytes:
    if isinstance(value, str):
        return value.encode()
    return twos_complement(value) if dtype.is_decimal() else struct.pack(_form(dtype), value)


def bound_value(data: bytes | None, dtype: pl.DataType) -> Any:
    """`None` in any doubt. The file may be from before its column was widened."""
    if data is None:
        return None
    if dtype == pl.String:
        text = data.decode(errors="replace")
        return text if text.encode() == data else None
    if dtype.is_decimal():
        return int.from_bytes(data, "big", signed=True)
    narrow = "<i" if dtype == pl.Int64 else "<f" if dtype == pl.Float64 else None
    form = narrow if narrow and len(data) == 4 else _form(dtype)
    value = struct.unpack(form, data)[0] if len(data) == struct.calcsize(form) else None
    return value if value == value else None


def _form(dtype: pl.DataType) -> str:
    if dtype.is_float():
        return "<f" if dtype == pl.Float32 else "<d"
    return "<?" if dtype == pl.Boolean else "<i" if dtype in (pl.Int32, pl.Date) else "<q"
