"""What a user may say about CSV files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from types import EllipsisType
from typing import Any

import polars as pl

from cmr.errors import UsageError
from cmr.formats.csv.grammar import Dialect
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
    quote_char: str | EllipsisType | None
    """`...` for a double quote, unless the file casts doubt on that."""
    escape_char: str | None
    comment_prefix: str | None
    table: str = ""
    """The stored table that completed the schema, if the rows are appended to one."""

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
        compression: str | None = None,
        decimal_comma: bool | None = None,
        date_format: str | None = None,
        keep_blank_rows: bool = False,
        quote_char: str | EllipsisType | None = ...,
        escape_char: str | None = None,
        comment_prefix: str | None = None,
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
            spaced = isinstance(separator, str) and separator[1:] == " " != separator[0]
            check_separator(separator[0] if spaced else separator)
        quote = '"' if quote_char is ... else quote_char
        escape_char = None if escape_char == quote else escape_char  # Doubling is always read.
        _check_signs(separator, quote, escape_char, comment_prefix)
        decoding = Encoding.checked(encoding, compression=compression)
        options = cls(
            *(types, list(nulls), separator, has_header, skip_rows, decoding),
            *(decimal_comma, date_format, keep_blank_rows, quote_char, escape_char, comment_prefix),
        )
        try:
            for format in options.stated_datetimes:
                format.parse(pl.Series(["0"]))
        except (TypeError, pl.exceptions.PolarsError) as error:
            raise UsageError(f"date_format={date_format!r}: {error}") from None
        return options

    def for_table(self, name: str, schema: pl.Schema) -> "CsvOptions":
        """With that table's types for the columns that have none stated."""
        more = {n: t for n, t in schema.items() if n not in self.schema and has_text_form(t)}
        return replace(self, schema=pl.Schema({**self.schema, **more}), table=name)

    def dialect(self, separator: str, ours: bool) -> Dialect:
        return Dialect(
            separator[0],
            '"' if self.quote_char is ... else self.quote_char or "",
            self.escape_char or "",
            self.comment_prefix or "",
            spaced=len(separator) > 1,
            doubts_quotes=self.quote_char is ... and separator[0] in "\t\x01" and not ours,
        )

    @cached_property
    def stated_datetimes(self) -> tuple[DatetimeFormat, ...]:
        if not self.date_format:
            return ()
        # Or %Y would take the 24 of 1/2/24 for a year of the first century.
        pattern = ".*[0-9]{4}.*" if "%Y" in self.date_format else ".+"
        return tuple(datetime_formats(self.date_format, pattern))


def check_separator(separator: str) -> None:
    if not _is_sign(separator) or separator == '"':
        raise UsageError(f"separator is one ASCII sign, such as ';' or '\\t', not {separator!r}.")


def _check_signs(
    separator: str | None, quote: str | None, escape: str | None, comment: str | None
) -> None:
    taken = (separator or ",;\t|\x01") + " "
    for name, sign in (("quote_char", quote), ("escape_char", escape)):
        if sign is not None and (not _is_sign(sign) or sign in taken):
            raise UsageError(f"{name} is None or one ASCII sign but a separator, not {sign!r}.")
    one_line = isinstance(comment, str) and comment.isascii() and comment.isprintable()
    if comment is not None and (not one_line or comment[:1] in ("", quote, escape)):
        raise UsageError(f"comment_prefix is ASCII text, such as '#' or '//', not {comment!r}.")


def _is_sign(sign: object) -> bool:
    single = isinstance(sign, str) and len(sign) == 1 and sign.isascii() and not sign.isalnum()
    return single and sign not in ("\r", "\n")
