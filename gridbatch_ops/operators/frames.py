"""A frame from the script's memory, as a source."""

from typing import Any

import polars as pl

from cmr.connectors.frame import FrameReader, HeldFrame
from cmr.errors import UsageError
from cmr.frames.foreign import as_polars
from cmr.plan.nodes import Node, Read


def frame_node(frame: Any, role: str) -> Node:
    rows = as_polars(frame, role)
    if objects := [column.name for column in rows if column.dtype == pl.Object]:
        raise UsageError(f"Column {objects[0]!r} holds Python objects, which a table cannot store.")
    return Read((), FrameReader, (HeldFrame(rows),), gives_frames=True)
