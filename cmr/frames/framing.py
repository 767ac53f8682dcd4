"""Every reader of tables gives at least one frame, and keeps rows that have no wanted column."""

from collections.abc import Iterator, Mapping

import polars as pl

NO_COLUMN = "\0"


def at_least_one(
    frames: Iterator[pl.DataFrame], schema: Mapping[str, pl.DataType]
) -> Iterator[pl.DataFrame]:
    yield next(frames, pl.DataFrame(schema=schema))
    yield from frames


def blank_rows(count: int) -> pl.DataFrame:
    """Rows with none of the wanted columns. A frame needs one to have a height."""
    return pl.Series(dtype=pl.Null).clear(count).to_frame(NO_COLUMN)
