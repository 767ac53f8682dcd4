"""Keys and values as columns, and back again with the same types.

Values of one simple type become a typed column, and tuples of one length a column for each field:
`v`, or `v.0` and `v.1`. Anything else is pickled into `v!`. A pickled key also gets `k#`, whose
bytes are equal exactly when the keys are.
"""

import datetime as dt
import marshal
import pickle
from collections.abc import Iterable, Sequence
from contextlib import suppress
from decimal import Decimal
from numbers import Complex, Integral, Real
from operator import itemgetter
from types import NoneType
from typing import Any

import polars as pl

from cmr.shipping.capture import freeze
from cmr.shuffle.hashing import buckets, key_bytes, not_a_key, ticks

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

IMMUTABLE = frozenset(
    {*_VALUE_TYPES, NoneType, complex, Decimal, dt.datetime, dt.time, dt.timedelta}
)


class Frozen(bytes):
    """A value that could change, pickled when it was yielded."""

    __slots__ = ()


def snapshot(value: Any) -> Any:
    flat = type(value) in IMMUTABLE or (
        type(value) is tuple and IMMUTABLE.issuperset(map(type, value))
    )
    return value if flat else Frozen(freeze(value))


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
        # Version 2 is the last whose bytes do not depend on which objects are shared.
        identities = [marshal.dumps(_identity(key), 2) for key in items]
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
        pl.Series([key_bytes(key) for key in from_columns(name[:-1], frame)], dtype=pl.Binary)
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


def _identity(key: Any) -> Any:
    """Plain values that are identical exactly when two keys are equal, all NaNs being so."""
    if key is None or type(key) in (str, int, bytes):
        return key
    if isinstance(key, tuple):
        return tuple(map(_identity, key))
    if isinstance(key, str | bytes):
        return "".join(key) if isinstance(key, str) else bytes(key)
    if isinstance(key, dt.datetime | dt.time):
        return [isinstance(key, dt.time), key.utcoffset() is None, ticks(key)]
    if isinstance(key, dt.date | dt.timedelta):
        return ["date" if isinstance(key, dt.date) else "duration", ticks(key)]
    if isinstance(key, Integral):
        return int(key)
    if isinstance(key, Real | Decimal):
        return _number_identity(key)
    if isinstance(key, Complex):
        real = _identity(key.real)
        return ["complex", real, _identity(key.imag)] if key.imag else real
    raise not_a_key(key)


def _number_identity(number: Any) -> Any:
    try:
        numerator, denominator = number.as_integer_ratio()
    except (OverflowError, ValueError):
        return ["nan" if number != number else "inf" if number > 0 else "-inf"]
    return numerator if denominator == 1 else [numerator, denominator]
