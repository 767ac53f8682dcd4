"""A column as Python values, with nothing lost that `rows.column_of` needs to rebuild it."""

from itertools import islice
from typing import Any

import polars as pl

from cmr.errors import DataError
from cmr.frames.nanoseconds import with_nanoseconds
from cmr.frames.nesting import SEQUENCES, items_of, nested_types


class MapValue(dict[Any, Any]):
    """A value of a map column. A plain dict would come back as a struct."""

    __slots__ = ()


class _StructKey(dict[str, Any]):
    __slots__ = ()

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(map(_hashable, self.values())))


def holds_maps(dtype: pl.DataType | None) -> bool:
    return dtype is not None and any(isinstance(t, pl.Map) for _, t in nested_types(dtype))


def values_of(column: pl.Series) -> list[Any]:
    try:
        return _values(column)
    except (pl.exceptions.PanicException, OverflowError, ValueError) as error:
        raise DataError(
            f"Column {column.name!r} has a value that Python cannot hold, such as an infinite date "
            f"or one past the year 9999 ({error}). Filter it out, or cast the column, first."
        ) from None


def _values(column: pl.Series) -> list[Any]:
    dtype = column.dtype
    if not any(isinstance(t, pl.Map) or _in_nanoseconds(t) for _, t in nested_types(dtype)):
        return column.to_list()
    if isinstance(dtype, pl.Struct):
        fields = column.struct.unnest()
        names, rows = fields.columns, zip(*map(_values, fields), strict=True)
        return [
            dict(zip(names, row, strict=True)) if present else None
            for row, present in zip(rows, column.is_not_null(), strict=True)
        ]
    if isinstance(dtype, SEQUENCES):
        inside, lengths = items_of(column)
        kind: Any = list
        if isinstance(dtype, pl.Map):
            keys, values = map(_values, inside.struct.unnest())
            keys = list(map(_hashable, keys)) if dtype.key.is_nested() else keys
            kind, items = MapValue, zip(keys, values, strict=True)
        else:
            items = iter(_values(inside))  # type: ignore[assignment]
        return [None if n is None else kind(islice(items, n)) for n in lengths.to_list()]
    return _times(column.alias(""))


def _hashable(key: Any) -> Any:
    if isinstance(key, list):
        return tuple(map(_hashable, key))
    return _StructKey(key) if isinstance(key, dict) else key


def _in_nanoseconds(dtype: pl.DataType) -> bool:
    return dtype == pl.Time or getattr(dtype, "time_unit", None) == "ns"


def _times(column: pl.Series) -> list[Any]:
    ticks = column.to_physical()
    beyond = ticks % 1000
    if not beyond.max():
        return column.to_list()
    if isinstance(column.dtype, pl.Duration):  # Polars would round a negative one up.
        column = (ticks // 1000).cast(pl.Duration("us"))
    pairs = zip(column.to_list(), beyond.to_list(), strict=True)
    return [with_nanoseconds(value, extra) if extra else value for value, extra in pairs]
