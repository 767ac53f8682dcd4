"""What a log records of each column of a data file."""

from typing import Any, NamedTuple

import polars as pl

from cmr.expressions.bounds import short_bounds
from cmr.lake.fields import raw

_PREFIX_CHARACTERS = 32


class Statistics(NamedTuple):
    nulls: int
    nans: int | None = None
    least: Any = None
    """Raw, as `most` is. They bound every value but NaN, and long text is cut short."""
    most: Any = None


def statistics_of(frame: pl.DataFrame) -> dict[str, Statistics]:
    return {column.name: _of(column) for column in frame if not column.dtype.is_nested()}


def _of(column: pl.Series) -> Statistics:
    column = column.alias("values")  # Polars would read a name such as `^a$` as a pattern.
    nulls, nans = column.null_count(), None
    if column.dtype == pl.Binary or nulls == len(column):
        return Statistics(nulls)
    if column.dtype.is_float() and (nans := int(column.is_nan().sum())):
        column = column.filter(column.is_not_nan())
    values = raw(column)
    least, most = values.min(), values.max()
    if isinstance(least, str) and isinstance(most, str):
        return Statistics(nulls, nans, *short_bounds(least, most, _PREFIX_CHARACTERS))
    if nans is not None:  # Java puts -0.0 below 0.0.
        return Statistics(nulls, nans, -0.0 if least == 0 else least, 0.0 if most == 0 else most)
    return Statistics(nulls, nans, least, most)
