"""The frames of pandas, Arrow and NumPy, to and from those of Polars."""

import sys
from collections.abc import Iterable, Mapping
from importlib import import_module
from typing import Any

import polars as pl

from cmr.errors import UsageError
from cmr.frames.framing import require_a_column
from cmr.frames.rows import column_of
from cmr.frames.schemas import side_by_side
from cmr.frames.values import MapValue, holds_maps, values_of

Types = Mapping[str, pl.DataType]

BATCH_FORMATS = {
    "polars": (),
    "numpy": ("numpy",),
    "pandas": ("pandas", "pyarrow"),
    "arrow": ("pyarrow",),
}
"""Each with the packages that it needs."""


def as_polars(frame: Any, role: str, like: Types | None = None) -> pl.DataFrame:
    """A dict is a map where `like` has a map."""
    rows = _converted(frame, role, like)
    require_a_column(rows.height, rows.columns, f"The frame for {role}")
    return rows


def _converted(frame: Any, role: str, like: Types | None) -> pl.DataFrame:
    pandas = sys.modules.get("pandas")
    try:
        if pandas and isinstance(frame, pandas.DataFrame):
            # An index with a name holds data, as after a groupby. One without is only row numbers.
            named = any(name is not None for name in frame.index.names)
            columns = (frame.reset_index() if named else frame).items()
            return side_by_side(_from_pandas(str(name), values, like) for name, values in columns)
        if isinstance(frame, pl.DataFrame):
            return frame.clone()
        if hasattr(frame, "__arrow_c_stream__") and not isinstance(frame, pl.Series):
            return pl.DataFrame(frame)
    except (ValueError, TypeError, OverflowError, ImportError, pl.exceptions.PolarsError) as error:
        raise UsageError(f"{role} cannot read this {type(frame).__name__}: {error}") from None
    advice = "Collect it first." if isinstance(frame, pl.LazyFrame) else "See gb.from_frame."
    raise UsageError(
        f"{role} takes a table, or a frame of Polars, pandas or Arrow, not a "
        f"{type(frame).__name__}. {advice}"
    )


def _from_pandas(name: str, values: Any, like: Types | None) -> pl.Series:
    if (maps := _with_maps(name, values, like or {})) is not None:
        return maps
    # Polars would call it text, whatever a function's other batches hold.
    if like is not None and values.dtype == "O" and values.isna().all():
        return pl.Series(name, dtype=pl.Null).clear(len(values))
    try:
        return pl.Series(name, values, nan_to_null=True)
    except (ValueError, TypeError, OverflowError) as error:
        raise ValueError(f"column {name!r}: {error}") from None


def _with_maps(name: str, values: Any, like: Types) -> pl.Series | None:
    """`None` for a column with no maps. Arrow and Polars would make structs of them."""
    if not isinstance(values, list) and getattr(values, "dtype", None) != "O":
        return None
    if not (holds_maps(like.get(name)) or _any_map(values)):
        return None
    return column_of(name, [None if _is_missing(v) else v for v in values], like.get(name))


def _any_map(values: Iterable[Any]) -> bool:
    for value in values:
        if isinstance(value, dict):
            if isinstance(value, MapValue) or any(_any_map([field]) for field in value.values()):
                return True
        elif isinstance(value, list):
            if _any_map(value):
                return True
        elif not _is_missing(value):
            break  # The rest are as plain as this one.
    return False


def _is_missing(value: object) -> bool:
    """pandas fills gaps with NaN, as after a merge."""
    return value is None or (isinstance(value, float) and value != value)


def in_format(frame: pl.DataFrame, format: str) -> Any:
    """A copy, which a function may change."""
    if format == "numpy":
        return {
            c.name: _objects(c) if holds_maps(c.dtype) else c.to_numpy(writable=True) for c in frame
        }
    if format == "pandas" and (maps := [c for c in frame if holds_maps(c.dtype)]):
        names = {column.name for column in maps}
        result = side_by_side(c.is_null() if c.name in names else c for c in frame).to_pandas()
        for column in maps:
            result[column.name] = _objects(column)
        return result
    return {"polars": frame.clone, "pandas": frame.to_pandas, "arrow": frame.to_arrow}[format]()


def _objects(column: pl.Series) -> Any:
    """Maps as the dicts that a function on records gets."""
    return import_module("numpy").fromiter(values_of(column), object, len(column))


def _from_numpy(name: str, values: Any, like: Types) -> pl.Series:
    """NumPy holds text, lists and whatever has nulls as objects."""
    if (maps := _with_maps(name, values, like)) is not None:
        return maps
    return pl.Series(name, list(values) if getattr(values, "dtype", None) == "O" else values)


def from_format(result: Any, format: str, like: Types | None = None) -> pl.DataFrame | None:
    """`None` unless it is a Polars frame, or one of that format."""
    if isinstance(result, pl.DataFrame | pl.LazyFrame):
        return as_polars(result if isinstance(result, pl.DataFrame) else result.collect(), "map")
    if format == "numpy" and isinstance(result, dict):
        return side_by_side(
            _from_numpy(name, values, like or {}) for name, values in result.items()
        )
    foreign = format != "polars" and hasattr(result, "__arrow_c_stream__")
    return as_polars(result, "map", like or {}) if foreign else None
