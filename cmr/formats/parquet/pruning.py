"""Ruling out row groups by their least and greatest values. In any doubt, a group is read."""

import struct
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import accumulate, pairwise
from typing import Any

import polars as pl

from cmr.expressions.bounds import may_pass
from cmr.expressions.expression import Expression
from cmr.formats.parquet.footer import Footer, RowGroup

_SIGNED = (pl.Int8, pl.Int16, pl.Int32, pl.Int64, pl.Date)


def groups_to_read(
    footer: Footer,
    groups: Sequence[RowGroup],
    schema: Mapping[str, pl.DataType],
    conditions: Sequence[Expression],
    stored_as: Mapping[str, str] | None = None,
) -> list[bool]:
    """`stored_as` gives the file's name for each column, where it may have another."""

    def bounds_of(name: str) -> list[pl.Series]:
        # Bounds of one type say little about comparisons that are made in another.
        own = name if stored_as is None else stored_as.get(name)
        if own is None or name not in schema or own not in footer.schema:
            return []
        return _legible_bounds(footer, groups, own) if schema[name] == footer.schema[own] else []

    return may_pass(conditions, len(groups), bounds_of)


def _legible_bounds(footer: Footer, groups: Sequence[RowGroup], name: str) -> list[pl.Series]:
    """Garbled statistics do not make a file damaged, since its rows can be read without them."""
    with suppress(AttributeError, OverflowError, TypeError, ValueError, struct.error):
        return _bounds(footer, groups, name)
    return []


def _bounds(footer: Footer, groups: Sequence[RowGroup], name: str) -> list[pl.Series]:
    dtype = footer.schema[name]
    timestamps = isinstance(dtype, pl.Datetime) and footer.types.time_units[name] == dtype.time_unit
    if not (timestamps or dtype in (*_SIGNED, pl.String, pl.Float64)):
        return []
    if footer.index and footer.index.name == name:
        edges = pairwise(accumulate((group.rows for group in groups), initial=0))
        runs = (footer.index.values[start:stop] or [0] for start, stop in edges)
        pairs: list[Any] = [sorted((run[0], run[-1])) for run in runs]
    else:
        chunks = (c for group in groups for c in group.columns if c.name == name)
        pairs = [[_value(bound, dtype) for bound in chunk.bounds] for chunk in chunks]
    pairs = [pair if None in pair or pair[0] <= pair[1] else [None, None] for pair in pairs]
    least, most = ([pair[side] for pair in pairs] for side in (0, 1))
    if dtype == pl.Float64:  # Statistics leave out NaN, which Polars puts above every number.
        most = [None] * len(pairs)
    stored = pl.Int64 if dtype.is_temporal() else dtype
    return [pl.Series(values=values, dtype=stored).cast(dtype) for values in (least, most)]


def _value(data: bytes | None, dtype: pl.DataType) -> Any:
    if data is None:
        return None
    if dtype == pl.String:
        with suppress(UnicodeDecodeError):  # A long one may be cut inside a character.
            return data.decode()
    elif dtype == pl.Float64:
        (number,) = struct.unpack("<d", data)
        return number if number == number else None
    else:
        return int.from_bytes(data, "little", signed=True)
    return None
