"""What a user may say about CSV files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import polars as pl

from cmr.errors import UsageError
from cmr.formats.encodings import Encoding
from cmr.formats.stated_types import checked_schema, has_text_form
from cmr.formats.text_formats import DatetimeFormat, datetime_formats


@dataclass(frozen=True)
class CsvOptions:
    schema: pl.Schema = field(hash=False)
    null_values: list[str] = field(hash=False)
    separator: str | None
    has_header: bool
    skip_rows: int
    encoding: Encoding
    decimal_comma: bool | None
    date_format: str | None
    keep_blank_rows: bool

    @classmethod
    def checked(
        cls,
        *,
        schema: Mapping[str, Any] | None = None,
        null_values: str | Sequence[str] | None = None,
        separator: str | None = None,
        has_header: bool = True,
        skip_rows: int = 0,
        encoding: str = "utf-8",
        decimal_comma: bool | None = None,
        date_format: str | None = None,
        keep_blank_rows: bool = False,
    ) -> "CsvOptions":
        types = checked_schema(schema)
        for name, dtype in types.items():
            if not has_text_form(dtype):
                raise UsageError(f"CSV cannot hold {dtype}. Read {name!r} as String, and parse it.")
        nulls = [null_values] if isinstance(null_values, str) else null_values or []
        if not isinstance(nulls, Sequence) or not all(isinstance(null, str) for null in nulls):
            raise UsageError(f"null_values is a string or a list of them, not {null_values!r}.")
        if type(skip_rows) is not int or skip_rows < 0:
            raise UsageError(f"skip_rows is a whole number from 0, not {skip_rows!r}.")
        if separator is not None:
            check_separator(separator)
        options = cls(
            *(types, list(nulls), separator, has_header, skip_rows, Encoding.checked(encoding)),
            *(decimal_comma, date_format, keep_blank_rows),
        )
        try:
            for format in options.stated_datetimes:
                format.parse(pl.Series(["0"]))
        except (TypeError, pl.exceptions.PolarsError) as error:
            raise UsageError(f"date_format={date_format!r}: {error}") from None
        return options

    @cached_property
    def stated_datetimes(self) -> tuple[DatetimeFormat, ...]:
        if not self.date_format:
            return ()
        # Or %Y would take the 24 of 1/2/24 for a year of the first century.
        pattern = ".*[0-9]{4}.*" if "%Y" in self.date_format else ".+"
        return tuple(datetime_formats(self.date_format, pattern))


def check_separator(separator: str) -> None:
    single = isinstance(separator, str) and len(separator) == 1 and separator.isascii()
    if not single or separator in '"\r\n' or separator.isalnum():
        raise UsageError(f"separator is one ASCII sign, such as ';' or '\\t', not {separator!r}.")
