"""A CSV column'f type: the first format that fits every one of its values, or else text."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import polars as pl

from cmr.errors import DataError
from cmr.formats import text_formats
from cmr.formats.csv_options import CsvOptions
from cmr.formats.stated_types import from_text, stripped
from cmr.formats.text_formats import (
    FLOAT,
    INTEGER,
    SAFE_DIGITS,
    SPACES,
    DatetimeFormat,
    NumberFormat,
    TextFormat,
)

_POINT_OR_THOUSANDS = r"^ *-?[1-9][0-9]{0,2}\.[0-9]{3} *$"


class Candidates(NamedTuple):
    """The formats that fit every value seen so far in a column."""

    fitting: tuple[TextFormat, ...]
    padded: bool
    semicolons: bool
    """Where semicolons separate, a comma is likely to be the decimal mark."""
    example: str
    path: str

    def merged(self, other: "Candidates") -> "Candidates":
        return max(self, other, key=lambda candidates: len(candidates.example))._replace(
            fitting=tuple(format for format in self.fitting if format in other.fitting),
            padded=self.padded or other.padded,
            semicolons=self.semicolons or other.semicolons,
        )

    @property
    def safe_pattern(self) -> str | None:
        """A pattern for common values that would rule out none of the formats that still fit."""
        if not self.fitting or not 0 < len(self.example) <= SAFE_DIGITS:
            return None
        if (
            all(isinstance(format, NumberFormat) for format in self.fitting)
            and INTEGER in self.fitting
        ):
            return "0|-?[1-9][0-9]{0,14}"
        if all(f in text_formats.WITH_POINT and f.dtype.is_float() for f in self.fitting):
            return "-?(?:0|[1-9][0-9]{0,8})(?:[.][0-9]{1,6})?"
        return None


def narrow(
    text: pl.Series, formats: Sequence[TextFormat], semicolons: bool, path: str
) -> Candidates | None:
    """Those of the formats that fit all of the values. `None` if there are no values."""
    text = text.alias("").drop_nulls()  # Polars takes some names for patterns.
    if text.is_empty():
        return None
    if INTEGER in formats and INTEGER.may_fit(text[0]) and INTEGER.fits(text):
        example = _longest(text)
        numbers = (f for f in formats if isinstance(f, NumberFormat))
        fitting = tuple(
            f
            for f in numbers
            if len(example) <= SAFE_DIGITS or f.dtype.is_integer() or f.fits(text)
        )
        return Candidates(fitting, False, semicolons, example, path)
    padded = bool((text.str.starts_with(" ") | text.str.ends_with(" ")).any())
    text = stripped(text).drop_nulls() if padded else text.filter(text != "")
    if text.is_empty():
        return Candidates(tuple(formats), padded, semicolons, "", path)
    likely = [format for format in formats if format.may_fit(text[0])]
    return Candidates(_fitting(likely, text), padded, semicolons, _longest(text), path)


def _longest(text: pl.Series) -> str:
    return str(text[text.str.len_bytes().arg_max() or 0])[:100]


def _fitting(formats: list[TextFormat], text: pl.Series) -> tuple[TextFormat, ...]:
    """Values that fit the plain float format fit the grouped ones too, which are not tested."""
    floats = FLOAT in formats and FLOAT.fits(text)
    implied = [f for f in text_formats.WITH_POINT if floats and f.dtype.is_float()]
    return tuple(f for f in formats if f in implied or f.fits(text))


@dataclass(frozen=True)
class CsvColumn:
    """How to read one column."""

    dtype: pl.DataType
    native: bool = False
    """Whether Polars' own CSV parser gives exactly its values."""
    number: NumberFormat = FLOAT
    datetimes: Sequence[DatetimeFormat] = ()
    unsure_of_point: bool = False

    def parse(self, text: pl.Series) -> tuple[pl.Series, pl.Series]:
        values, unfit = from_text(text, self.dtype, self.number, self.datetimes)
        if self.unsure_of_point:
            unfit |= text.alias("").str.contains(_POINT_OR_THOUSANDS).fill_null(False)
        return values, unfit


def decide(name: str, candidates: Candidates | None, options: CsvOptions) -> CsvColumn:
    stated = options.schema.get(name)
    format: TextFormat | None = None
    if candidates and candidates.example:
        if stated is None or stated.is_numeric():
            format = _number(name, candidates, options)
        if stated is None or stated.is_temporal():
            format = _datetime(name, candidates, options, numeric=bool(format)) or format
        if text_formats.BOOLEAN in candidates.fitting:
            format = text_formats.BOOLEAN
    dtype = stated or (format.dtype if format else pl.String())
    plain = format in (INTEGER, FLOAT, text_formats.BOOLEAN) and format and format.dtype == dtype
    if dtype == pl.String or (plain and candidates and not candidates.padded):
        return CsvColumn(dtype, native=True)
    if isinstance(format, NumberFormat):
        return CsvColumn(dtype, number=format)
    if isinstance(format, DatetimeFormat):
        return CsvColumn(dtype, datetimes=[format])
    number = text_formats.WITH_COMMA[0] if options.decimal_comma else FLOAT
    datetimes = (*options.stated_datetimes, *text_formats.UNAMBIGUOUS_DATETIMES)
    unsure = dtype.is_numeric() and options.decimal_comma is None
    return CsvColumn(
        dtype, False, number, datetimes, unsure and bool(candidates and candidates.semicolons)
    )


def _number(name: str, candidates: Candidates, options: CsvOptions) -> NumberFormat | None:
    point, comma = (
        next((format for format in family if format in candidates.fitting), None)
        for family in (text_formats.WITH_POINT, text_formats.WITH_COMMA)
    )
    if point == INTEGER:
        return point
    if point and point.grouping == SPACES and point.dtype.is_integer():
        return point if name in options.schema else None  # Telephone numbers look the same.
    if options.decimal_comma is not None:
        return (comma if options.decimal_comma else None) or point
    if comma is None or (point == FLOAT and not candidates.semicolons):
        return point
    if point is None and candidates.semicolons and comma.dtype.is_float():
        return comma
    if point is None and not candidates.semicolons and comma.dtype.is_integer():
        return None  # It may be an IP address, such as 192.168.100.200.
    choices = "decimal_comma=True if a comma is the decimal mark, or False if a point is"
    raise _ambiguous(name, candidates, choices)


def _datetime(
    name: str, candidates: Candidates, options: CsvOptions, numeric: bool
) -> DatetimeFormat | None:
    fitting = [format for format in candidates.fitting if isinstance(format, DatetimeFormat)]
    if numeric and name not in options.schema:
        return None  # A format such as %Y%m%d would take every column of eight digits.
    if options.date_format:
        for format in fitting:
            if format.strptime.startswith(options.date_format):
                return format
    choices = list(dict.fromkeys(format.strptime for format in fitting))
    if len(choices) > 1 or any("%y" in choice for choice in choices):
        raise _ambiguous(name, candidates, " or ".join(f"date_format={c!r}" for c in choices))
    return fitting[0] if fitting else None


def _ambiguous(name: str, candidates: Candidates, options: str) -> DataError:
    return DataError(
        f"{candidates.path}: column {name!r} can be read in more than one way, with values such as "
        f"{candidates.example!r}. Pass {options}, or schema={{{name!r}: pl.String}} "
        "to keep the text."
    )
