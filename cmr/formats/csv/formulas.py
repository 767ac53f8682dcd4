"""Text that a spreadsheet would run as a formula. An apostrophe before it keeps it text."""

from collections.abc import Collection

import polars as pl

from cmr.formats.writing import ESCAPED_FORMULAS
from cmr.frames.batches import Frames
from cmr.frames.schemas import is_text, side_by_side
from cmr.task.context import Task

_FORMULA = "^[=+\\-@\t\r\n\uff1d\uff0b\uff0d\uff20]"  # OWASP's list, with the full-width signs.


def escaped(frames: Frames, keys: Collection[str], task: Task) -> Frames:
    """The cells, but for partition keys. It counts the headings too, once for the job."""

    def cells(column: pl.Series) -> pl.Series:
        if column.name in keys or not is_text(column.dtype):
            return column
        text, count = _escaped(column)
        task.metrics[ESCAPED_FORMULAS] += count
        return text

    for number, frame in enumerate(frames):
        if number == 0 and task.leads_its_stage:
            cells(pl.Series([name for name in frame.columns if name not in keys], dtype=pl.String))
        yield side_by_side(map(cells, frame)) if frame.width else frame


def headings(frame: pl.DataFrame) -> list[str]:
    return _escaped(pl.Series(frame.columns))[0].to_list()


def _escaped(column: pl.Series) -> tuple[pl.Series, int]:
    text = column.alias("").cast(pl.String)  # Polars takes some names for patterns.
    count = int(text.str.contains(_FORMULA).sum())
    return (text.str.replace(_FORMULA, "'$0") if count else text).alias(column.name), count
