"""NumPy's scalars and arrays as columns of their own types. NumPy is never imported here."""

import sys
from typing import Any

import polars as pl

from cmr.frames.nesting import lists_of

_NUMBERS_AND_TIMES = "biufMm"
_FINE_UNITS = ("us", "ns", "ps", "fs", "as")


def numpy_layout(value: Any) -> tuple[str, int] | None:
    """The type and dimensions of a NumPy value that a column can hold as it is."""
    numpy = sys.modules.get("numpy")
    if numpy and (type(value) is numpy.ndarray or isinstance(value, numpy.generic)):
        dtype = value.dtype
        if dtype.kind in _NUMBERS_AND_TIMES and dtype.itemsize <= 8:
            return dtype.str, value.ndim
    return None


def numpy_column(name: str, values: list[Any]) -> pl.Series:
    """The values have one layout, and none is `None`. An array becomes a list."""
    numpy = sys.modules["numpy"]
    column = _series(numpy.concatenate([value.reshape(-1) for value in values]))
    for axis in reversed(range(values[0].ndim)):
        shapes = numpy.array([value.shape for value in values])
        lengths = numpy.repeat(shapes[:, axis], shapes[:, :axis].prod(axis=1))
        column = lists_of(column, pl.Series(lengths))
    return column.alias(name)


def _series(array: Any) -> pl.Series:
    numpy, kind = sys.modules["numpy"], array.dtype.kind
    if kind not in "Mm":
        return pl.Series(array.astype(array.dtype.newbyteorder("="), copy=False))
    unit, _ = numpy.datetime_data(array.dtype)
    if unit == "generic" and numpy.isnat(array).all():
        return pl.Series(dtype=pl.Null).clear(len(array))
    if kind == "M" and unit in ("Y", "M", "W", "D"):
        unit = "D"
    elif unit != "us":
        unit = "ns" if unit in _FINE_UNITS else "ms"
    converted = array.astype(f"{kind}8[{unit}]", casting="same_kind")
    if not numpy.array_equal(converted.astype(array.dtype), array, equal_nan=True):
        raise ValueError(f"a {array.dtype} does not fit the unit {unit!r}")
    return pl.Series(converted)
