"""Keys and values as columns, and back again with the same types.

Values of one simple type become a typed column, and tuples of one length a column for each field:
`v`, or `v.0` and `v.1`. Anything else is pickled into `v!`. A pickled key also gets `k#`, whose
bytes sort and compare as the keys do.
"""

import datetime as dt
import pickle
from collections.abc import Iterable, Sequence
from contextlib import suppress
from operator import itemgetter
from types import NoneType
from typing import Any

import polars as pl

from cmr.mapreduce.keys import canonical
from cmr.mapreduce.ordering import sort_key
from cmr.shipping.capture import freeze
from cmr.shuffle.hashing import buckets, key_bytes
from cmr.task.results import IMMUTABLE

KEY, VALUE, PICKLED_VALUE = "k", "v", "v!"
_KEY_TYPES: dict[type, pl.DataType] = {
    str: pl.String(),
    int: pl.Int64(),
    bool: pl.Boolean(),
    bytes: pl.Binary(),
    dt.date: pl.Date(),
}
_VALUE_TYPES = {**_KEY_TYPES, float: pl.Float64()}
_MOST_FIELDS = 32


class Frozen(bytes):
    """A value that could change, pickled when it was yielded."""

    __slots__ = ()


def snapshot(value: Any) -> tuple[Any, int]:
    """The value as it is now, and the bytes of its text or its pickle."""
    kind = type(value)
    if kind is str or kind is bytes:
        return value, len(value)
    if kind is tuple:
        size = 0
        for field in value:
            if (kind := type(field)) is str or kind is bytes:
                size += len(field)
            elif kind not in IMMUTABLE:
                break
        else:
            return value, size
    elif kind in IMMUTABLE:
        return value, 0
    frozen = Frozen(freeze(value))
    return frozen, len(frozen)


def to_columns(name: str, items: list[Any], kinds: set[type] | None = None) -> list[pl.Series]:
    kinds = set(map(type, items)) if kinds is None else kinds
    if kinds == {tuple} and len(lengths := set(map(len, items))) == 1 and len(name) < _MOST_FIELDS:
        if 0 < (length := lengths.pop()) <= _MOST_FIELDS:
            fields = (list(map(itemgetter(n), items)) for n in range(length))
            return [c for n, field in enumerate(fields) for c in to_columns(f"{name}.{n}", field)]
    elif len(present := kinds - {NoneType}) <= 1:
        types = _KEY_TYPES if name.startswith(KEY) else _VALUE_TYPES
        if dtype := types.get(present.pop()) if present else pl.Null():
            with suppress(TypeError, OverflowError, UnicodeError):  # A huge int, a lone surrogate.
                return [pl.Series(name, items, dtype)]
    return _pickled(name, items)


def _pickled(name: str, items: list[Any]) -> list[pl.Series]:
    columns = []
    if name.startswith(KEY):
        identities = list(map(sort_key, map(canonical, items)))
        columns.append(pl.Series(f"{name}#", identities, pl.Binary))
    pickles = [item if type(item) is Frozen else freeze(item) for item in items]
    return [*columns, pl.Series(f"{name}!", pickles, pl.Binary)]


def from_columns(name: str, frame: pl.DataFrame) -> list[Any]:
    names = frame.columns
    if name in names:
        return frame[name].to_list()
    if f"{name}!" in names:
        return list(map(pickle.loads, frame[f"{name}!"].to_list()))
    fields = dict.fromkeys(
        other[len(name) + 1 :].partition(".")[0].rstrip("#!")
        for other in names
        if other.startswith(f"{name}.")
    )
    return list(zip(*(from_columns(f"{name}.{field}", frame) for field in fields), strict=True))


def columns_of(name: str, columns: Iterable[str]) -> list[str]:
    return [column for column in columns if column.startswith(name)]


def grouping_columns(frame: pl.DataFrame) -> list[str]:
    return [column for column in columns_of(KEY, frame.columns) if not column.endswith("!")]


def key_buckets(frame: pl.DataFrame, count: int) -> pl.Series:
    leaves = [
        pl.Series(
            [key_bytes(canonical(k)) for k in from_columns(name[:-1], frame)], dtype=pl.Binary
        )
        if name.endswith("#")
        else frame[name]
        for name in grouping_columns(frame)
    ]
    return buckets(leaves, count)


def common_schema(schemas: Sequence[pl.Schema]) -> pl.Schema:
    """Keys, or values, that were encoded in different ways all become pickles."""
    common: dict[str, pl.DataType] = {}
    for name, pickled in ((KEY, ("k#", "k!")), (VALUE, (PICKLED_VALUE,))):
        shapes = {tuple(columns_of(name, schema)) for schema in schemas}
        types = {c: {s.get(c) for s in schemas} - {pl.Null()} for c in next(iter(shapes))}
        if len(shapes) == 1 and all(len(dtypes) <= 1 for dtypes in types.values()):
            common |= {
                column: next(iter(dtypes), None) or pl.Null() for column, dtypes in types.items()
            }
        else:
            common |= dict.fromkeys(pickled, pl.Binary())
    return pl.Schema(common)


def aligned(frame: pl.DataFrame, schema: pl.Schema) -> pl.DataFrame:
    if frame.schema == schema:
        return frame
    columns: list[pl.Series] = []
    for name in (KEY, VALUE):
        wanted = columns_of(name, schema)
        if wanted == columns_of(name, frame.columns):
            columns += [frame[column].cast(schema[column]) for column in wanted]
        else:
            columns += _pickled(name, from_columns(name, frame))
    return pl.DataFrame(columns)
