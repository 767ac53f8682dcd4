"""Regular CSV records into a frame of their columns' types."""

from contextlib import suppress

import polars as pl

from cmr.errors import DataError
from cmr.formats.blocks import Places
from cmr.formats.csv_header import Header
from cmr.formats.csv_rows import Rows, parse
from cmr.formats.csv_types import CsvColumn
from cmr.frames.schemas import conform


def plain_patterns(
    header: Header, columns: dict[str, CsvColumn], null_values: list[str]
) -> dict[int, str]:
    nulls = [null for null in null_values if null.isalnum()]
    found = (
        (n, columns[name].plain_pattern) for n, name in enumerate(header.names) if name in columns
    )
    return {number: "|".join([pattern, *nulls]) for number, pattern in found if pattern}


def _parsed(
    rows: Rows, header: Header, columns: dict[str, CsvColumn], nulls: list[str]
) -> pl.DataFrame:
    """Polars parses the columns that it is sure to get right. The others are text."""
    types = {name: c.dtype if c.native else pl.String() for name, c in columns.items()}
    if plain := {n: columns[n].dtype for n in (header.names[at] for at in rows.as_expected)}:
        with suppress(pl.exceptions.ComputeError):
            frame = parse(rows.data, header, types | plain, nulls)
            if not any(frame[n].is_infinite().any() for n in plain if plain[n].is_float()):
                return frame
    return parse(rows.data, header, types, nulls)


def typed(
    rows: Rows, header: Header, columns: dict[str, CsvColumn], nulls: list[str], places: Places
) -> pl.DataFrame:
    frame = _parsed(rows, header, columns, nulls)
    problems: dict[int, DataError] = {}
    for name, column in columns.items():
        if not column.native and name in header.names and frame[name].dtype == pl.String:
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
    option = "date_format=" if dtype.is_temporal() else "decimal_comma="
    return DataError(
        f"Column {name!r} is {dtype}, which cannot hold {value[:100]!r}. "
        f"See null_values= and {option} for other spellings."
    )
