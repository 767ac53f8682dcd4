"""Delta's schemas, which are JSON, as fields and back."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import polars as pl

from cmr.errors import UsageError
from cmr.frames.checks import require
from cmr.frames.nesting import item_type
from cmr.frames.schemas import is_text
from cmr.lake.failures import unsupported
from cmr.lake.fields import Field, entry_of, nested_type, schema_of
from cmr.lake.partitioning import PartitionField
from cmr.lake.tables import TableLocation, WriteSpec

Json = Mapping[str, Any]

_TYPES: dict[str, pl.DataType] = {
    "boolean": pl.Boolean(),
    "byte": pl.Int8(),
    "short": pl.Int16(),
    "integer": pl.Int32(),
    "long": pl.Int64(),
    "float": pl.Float32(),
    "double": pl.Float64(),
    "string": pl.String(),
    "binary": pl.Binary(),
    "date": pl.Date(),
    "timestamp": pl.Datetime("us", "UTC"),
    "timestamp_ntz": pl.Datetime("us"),
}
_NAMES: dict[object, str] = {dtype: name for name, dtype in _TYPES.items()}
_NAMES |= {pl.UInt8(): "short", pl.UInt16(): "integer", pl.UInt32(): "long", pl.UInt64(): "long"}
_NAMES |= {pl.Int128(): "decimal(38,0)", pl.UInt128(): "decimal(38,0)", pl.Float16(): "float"}


def fields_of(struct: Json, mapping: str, table: object) -> tuple[Field, ...]:
    """`mapping` is the table's mode of column mapping."""

    def member(found: Json) -> Field:
        field, noted = typed(found["name"], found["type"], found["nullable"]), found["metadata"]
        if mapping == "none":
            return field._replace(stored_names=(field.name,))
        physical = noted["delta.columnMapping.physicalName"]
        return field._replace(id=noted["delta.columnMapping.id"], stored_names=(physical,))

    def typed(name: str, kind: Any, nullable: bool) -> Field:
        if isinstance(kind, str):
            return Field(name, _primitive(kind, name, table), required=not nullable)
        if kind["type"] == "struct":
            children = tuple(map(member, kind["fields"]))
            dtype: pl.DataType = pl.Struct(schema_of(children))
        elif kind["type"] == "array":
            children = (typed("element", kind["elementType"], kind["containsNull"]),)
            dtype = pl.List(children[0].dtype)
        else:
            key = typed("key", kind["keyType"], False)
            value = typed("value", kind["valueType"], kind["valueContainsNull"])
            children, dtype = (entry_of(key, value),), pl.Map(key.dtype, value.dtype)
        return Field(name, dtype, required=not nullable, children=children)

    return tuple(map(member, struct["fields"]))


def _primitive(kind: str, name: str, table: object) -> pl.DataType:
    if digits := re.fullmatch(r"decimal\((\d+), *(\d+)\)", kind):
        return pl.Decimal(int(digits[1]), int(digits[2]))
    if kind not in _TYPES:
        raise unsupported(table, f"the type {kind} in {name!r}", "open")
    return _TYPES[kind]


def notes_in(kind: Any) -> Iterator[tuple[str, Json]]:
    """The name and the metadata of each field, at every depth."""
    if not isinstance(kind, str):
        for field in kind.get("fields", ()):
            yield field["name"], field["metadata"]
            yield from notes_in(field["type"])
        for inner in ("elementType", "keyType", "valueType"):
            yield from notes_in(kind.get(inner, ""))


def layout_of(
    table: TableLocation, fields: Sequence[Field], partition_by: Sequence[str]
) -> WriteSpec:
    for name, dtype in schema_of(fields).items():
        if name in partition_by and (dtype.is_nested() or dtype.is_float() or dtype == pl.Binary):
            raise unsupported(table, f"a partition column {name!r} of {dtype}", "write to")
    partitioning = tuple(PartitionField(name, (name,)) for name in partition_by)
    stored = tuple(None if field.name in partition_by else _as_stored(field) for field in fields)
    if not any(stored):
        raise UsageError(f"Cannot write to {table}: every column is a partition column.")
    return WriteSpec(table.name, tuple(fields), partitioning, stored)


def _as_stored(field: Field) -> Field:
    children = tuple(map(_as_stored, field.children))
    dtype = nested_type(field.dtype, children) if children else field.dtype
    name = field.stored_names[0] if field.stored_names else field.name
    return field._replace(name=name, dtype=dtype, children=children)


def new_layout(
    table: TableLocation, schema: pl.Schema, partitioning: Sequence[PartitionField]
) -> WriteSpec:
    partition_by = [field.name for field in partitioning]
    require(partition_by, schema, "partition_by")
    return layout_of(table, fields_of(as_json(schema), "none", table), partition_by)


def as_json(schema: Mapping[str, Any], column: str | None = None) -> Json:
    """The nearest types that Delta has. Everything may be null."""
    folded: dict[str, str] = {}
    for name in schema:
        if folded.setdefault(name.lower(), name) != name:
            raise UsageError(
                f"Delta takes {folded[name.lower()]!r} and {name!r} for one name. Rename one."
            )
    fields = [
        {"name": name, "type": _kind(dtype, column or name), "nullable": True, "metadata": {}}
        for name, dtype in schema.items()
    ]
    return {"type": "struct", "fields": fields}


def _kind(dtype: Any, column: str) -> Any:
    if isinstance(dtype, pl.Struct) and dtype.fields:
        return as_json(dtype.to_schema(), column)
    if isinstance(dtype, pl.Map):
        key, value = _kind(dtype.key, column), _kind(dtype.value, column)
        return {"type": "map", "keyType": key, "valueType": value, "valueContainsNull": True}
    if isinstance(dtype, pl.List | pl.Array):
        element = _kind(item_type(dtype), column)
        return {"type": "array", "elementType": element, "containsNull": True}
    if isinstance(dtype, pl.Decimal):
        return f"decimal({dtype.precision},{dtype.scale})"
    if isinstance(dtype, pl.Datetime):
        return "timestamp" if dtype.time_zone else "timestamp_ntz"
    if name := "string" if is_text(dtype) else _NAMES.get(dtype):
        return name
    raise UsageError(f"Column {column!r} holds {dtype}, for which Delta has no type. Cast it.")
