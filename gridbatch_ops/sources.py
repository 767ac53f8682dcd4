"""Where tables begin. Nothing is listed or read until a job runs."""

from typing import Any

import polars as pl

from cmr.errors import UsageError
from cmr.formats.listing import Paths, patterns
from cmr.formats.parquet import ParquetSource
from cmr.mapreduce.dataset import Dataset
from gridbatch_ops.lazy_table import Table
from gridbatch_ops.operators.memory import FromFrame
from gridbatch_ops.operators.sequence import FromDataset


def read_parquet(paths: Paths) -> Table:
    """The rows of Parquet files, by path and then by position."""
    return Table(ParquetSource(patterns(paths)))


def from_frame(frame: pl.DataFrame) -> Table:
    """The rows of a frame, as they are now."""
    if not isinstance(frame, pl.DataFrame):
        raise UsageError(f"from_frame takes a Polars DataFrame, not a {type(frame).__name__}.")
    if objects := [column.name for column in frame if column.dtype == pl.Object]:
        raise UsageError(f"Column {objects[0]!r} holds Python objects, which a table cannot store.")
    return Table(FromFrame(frame.clone()))


def from_dataset(dataset: Dataset[dict[str, Any]]) -> Table:
    """The records of a `cmr` dataset, which must be dicts, within the same job."""
    if not isinstance(dataset, Dataset):
        raise UsageError(f"from_dataset takes a cmr dataset, not a {type(dataset).__name__}.")
    return Table(FromDataset((dataset.node,)))
