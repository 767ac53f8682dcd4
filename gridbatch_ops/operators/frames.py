"""Frames from the script's memory: those of Polars, pandas and Arrow."""

import sys
from typing import Any

import polars as pl

from cmr.connectors.frame import FrameReader, HeldFrame
from cmr.errors import UsageError
from cmr.frames.schemas import side_by_side
from cmr.plan.nodes import Node, Read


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


def frame_node(frame: Any, role: str) -> Node:
    rows = as_polars(frame, role)
    if objects := [column.name for column in rows if column.dtype == pl.Object]:
        raise UsageError(f"Column {objects[0]!r} holds Python objects, which a table cannot store.")
    return Read((), FrameReader, (HeldFrame(rows),), gives_frames=True)
