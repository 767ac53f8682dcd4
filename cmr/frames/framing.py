"""Every reader of tables gives at least one frame, and keeps rows that have no wanted column."""

from collections.abc import Iterator, Mapping, Sized

import polars as pl

from cmr.errors import DataError

NO_COLUMN = "\0"


def at_least_one(
    frames: Iterator[pl.DataFrame], schema: Mapping[str, pl.DataType]
) -> Iterator[pl.DataFrame]:
    yield next(frames, pl.DataFrame(schema=schema))
    yield from frames


def require_a_column(rows: int, columns: Sized, source: str, advice: str = "") -> None:
    """Every step takes a frame with no columns for one with no rows."""
    if rows and not columns:
        raise DataError(f"{source} has rows but no columns, and a table needs one.{advice}")


def blank_rows(count: int) -> pl.DataFrame:
    """Rows with none of the wanted columns. A frame needs one to have a height."""
    return pl.Series(dtype=pl.Null).clear(count).to_frame(NO_COLUMN)
