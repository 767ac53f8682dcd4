"""The frames of pandas, Arrow and NumPy, to and from those of Polars."""

import sys
from typing import Any

import polars as pl

from cmr.errors import UsageError
from cmr.frames.schemas import side_by_side

BATCH_FORMATS = {
    "polars": (),
    "numpy": ("numpy",),
    "pandas": ("pandas", "pyarrow"),
    "arrow": ("pyarrow",),
}
"""Each with the packages that it needs."""


def as_polars(frame: Any, role: str) -> pl.DataFrame:
    pandas = sys.modules.get("pandas")
    try:
        if pandas and isinstance(frame, pandas.DataFrame):
            # An index with a name holds data, as after a groupby. One without is only row numbers.
            named = any(name is not None for name in frame.index.names)
            columns = (frame.reset_index() if named else frame).items()
            return side_by_side(_from_pandas(str(name), values) for name, values in columns)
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


def _from_pandas(name: str, values: Any) -> pl.Series:
    try:
        return pl.Series(name, values, nan_to_null=True)
    except (ValueError, TypeError, OverflowError) as error:
        raise ValueError(f"column {name!r}: {error}") from None


def in_format(frame: pl.DataFrame, format: str) -> Any:
    """A copy, which a function may change."""
    if format == "numpy":
        return {column.name: column.to_numpy(writable=True) for column in frame}
    return {"polars": frame.clone, "pandas": frame.to_pandas, "arrow": frame.to_arrow}[format]()


def _from_numpy(name: str, values: Any) -> pl.Series:
    """NumPy holds text, lists and whatever has nulls as objects."""
    return pl.Series(name, list(values) if getattr(values, "dtype", None) == "O" else values)


def from_format(result: Any, format: str) -> pl.DataFrame | None:
    """`None` unless it is a Polars frame, or one of that format."""
    if isinstance(result, pl.DataFrame | pl.LazyFrame):
        return result.clone() if isinstance(result, pl.DataFrame) else result.collect()
    if format == "numpy" and isinstance(result, dict):
        return side_by_side(_from_numpy(name, values) for name, values in result.items())
    foreign = format != "polars" and hasattr(result, "__arrow_c_stream__")
    return as_polars(result, "map") if foreign else None
