"""Regular CSV records into a frame of their columns' types."""

from contextlib import suppress

import polars as pl

from cmr.errors import DataError
from cmr.formats.blocks import Places
from cmr.formats.csv.header import Header
from cmr.formats.csv.rows import Rows, parse
from cmr.formats.csv.types import CsvColumn
from cmr.formats.stated_types import cannot_hold
from cmr.frames.schemas import conform


def _parsed(
    rows: Rows, header: Header, columns: dict[str, CsvColumn], nulls: list[str]
) -> pl.DataFrame:
    """Polars parses the columns that it is sure to get right. The others are text."""
    types = {name: c.dtype if c.native else pl.String() for name, c in columns.items()}
    with suppress(pl.exceptions.ComputeError):
        frame = parse(rows.data, header, types, nulls)
        if not any(column.is_infinite().any() for column in frame if column.dtype.is_float()):
            return frame
    return parse(rows.data, header, dict.fromkeys(types, pl.String()), nulls)


def typed(
    rows: Rows, header: Header, columns: dict[str, CsvColumn], nulls: list[str], places: Places
) -> pl.DataFrame:
    frame = _parsed(rows, header, columns, nulls)
    problems: dict[int, DataError] = {}
    for name, column in columns.items():
        if name in header.names and frame[name].dtype != column.dtype:
            text = frame[name]
            values, unfit = column.parse(text)
            frame = frame.with_columns(values)
            for row in unfit.arg_true().head(places.task.request.max_bad_records + 1):
                problems.setdefault(row, _unfit(name, text[row], column.dtype))
    bad = sorted(problems)
    for row, (record, line) in zip(bad, rows.located(bad), strict=True):
        places.reject(record, problems[row], line)
    if bad:
        frame = frame.filter(~pl.int_range(pl.len()).is_in(bad))
    return conform(frame, {n: c.dtype for n, c in columns.items()}) if columns else frame


def _unfit(name: str, value: str, dtype: pl.DataType) -> DataError:
    dated = dtype in (pl.Date, pl.Datetime)
    more = " and date_format=" * dated + " and decimal_comma=" * dtype.is_numeric()
    return cannot_hold(name, dtype, value, f" See null_values={more} for other spellings.")
