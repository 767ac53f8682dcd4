"""Structs, lists, arrays and maps: the types and the columns inside them."""

from collections.abc import Callable, Iterator
from typing import Any

import polars as pl

Path = tuple[str | None, ...]
"""The way to a nested value: a field's name, or `None` for the items of a list, array or map."""

SEQUENCES = (pl.List, pl.Array, pl.Map)


def item_type(dtype: Any) -> pl.DataType:
    """The items of a map are its entries."""
    if isinstance(dtype, pl.Map):
        return pl.Struct({"key": dtype.key, "value": dtype.value})
    return _instance(dtype.inner)


def inner_types(dtype: pl.DataType | None) -> dict[str | None, pl.DataType]:
    if isinstance(dtype, pl.Struct):
        return {field.name: _instance(field.dtype) for field in dtype.fields}
    return {None: item_type(dtype)} if isinstance(dtype, SEQUENCES) else {}


def nested_types(dtype: pl.DataType, path: Path = ()) -> Iterator[tuple[Path, pl.DataType]]:
    """The type itself, and those at every depth within it."""
    yield path, dtype
    for step, inner in inner_types(dtype).items():
        yield from nested_types(inner, (*path, step))


def retyped(
    dtype: pl.DataType, change: Callable[[Path, pl.DataType], pl.DataType], path: Path = ()
) -> pl.DataType:
    """With `change` applied at every depth, the innermost first."""
    inner: Any = {s: retyped(t, change, (*path, s)) for s, t in inner_types(dtype).items()}
    if isinstance(dtype, pl.Struct):
        dtype = pl.Struct(inner)
    elif inner:
        dtype = with_items(dtype, inner[None])
    return change(path, dtype)


def with_items(dtype: pl.DataType, items: pl.DataType) -> pl.DataType:
    """The same kind of list, array or map, of other items."""
    if isinstance(dtype, pl.Map):
        return pl.Map(*inner_types(items).values())
    return pl.Array(items, dtype.size) if isinstance(dtype, pl.Array) else pl.List(items)


def leaves(column: pl.Series, path: Path = ()) -> Iterator[tuple[Path, pl.Series]]:
    if isinstance(column.dtype, pl.Struct):
        for field in column.struct.unnest():
            yield from leaves(field, (*path, field.name))
    elif isinstance(column.dtype, SEQUENCES):
        yield from leaves(items_of(column)[0], (*path, None))
    else:
        yield path, column


def items_of(column: pl.Series) -> tuple[pl.Series, pl.Series]:
    """The items of all its lists, arrays or maps, and how many each has."""
    lists = column.alias("").cast(pl.List(item_type(column.dtype)))
    lengths = lists.list.len()
    return lists.filter(lengths > 0).explode().alias(column.name), lengths.alias(column.name)


def lists_of(items: pl.Series, lengths: pl.Series) -> pl.Series:
    """Consecutive items gathered into lists of those lengths. A null length gives a null."""
    rows = pl.DataFrame({"length": lengths}).with_row_index("row")
    owners = rows.filter(pl.col("length") > 0).select(pl.col("row").repeat_by("length").explode())
    lists = owners.with_columns(items=items).group_by("row").agg("items")
    empty = pl.lit(pl.Series([[]], dtype=pl.List(items.dtype))).first()
    column = pl.when(pl.col("length") == 0).then(empty).otherwise("items").alias(lengths.name)
    return rows.join(lists, "row", "left", maintain_order="left").select(column).to_series()


def _instance(dtype: pl.DataType | pl.datatypes.DataTypeClass) -> pl.DataType:
    return dtype if isinstance(dtype, pl.DataType) else dtype()
