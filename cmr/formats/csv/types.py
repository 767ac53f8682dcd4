"""A CSV column's type: the first format that fits every one of its values, or else text."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import polars as pl

from cmr.errors import DataError
from cmr.formats import text_formats
from cmr.formats.csv.header import Header
from cmr.formats.csv.options import CsvOptions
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

_DIGITS_OF_A_TELEPHONE = 9  # A phone number looks like an integer grouped by spaces.


class Candidates(NamedTuple):
    """The formats that fit every value seen so far in a column."""

    fitting: tuple[TextFormat, ...]
    padded: bool
    semicolons: bool
    example: str
    path: str
    points: bool = False
    """A file with another separator than semicolons has a point in it."""

    def merged(self, other: "Candidates") -> "Candidates":
        return max(self, other, key=lambda candidates: len(candidates.example))._replace(
            fitting=tuple(format for format in self.fitting if format in other.fitting),
            padded=self.padded or other.padded,
            semicolons=self.semicolons or other.semicolons,
            points=self.points or other.points,
        )

    @property
    def safe_pattern(self) -> str | None:
        """A pattern for common values that would rule out none of the formats that still fit."""
        if not self.fitting or not self.example:
            return None
        if all(isinstance(format, NumberFormat) for format in self.fitting):
            if len(self.example) > SAFE_DIGITS:
                return None
            if INTEGER in self.fitting:
                return "0|-?[1-9][0-9]{0,14}"
            floats = all(f in text_formats.WITH_POINT and f.dtype.is_float() for f in self.fitting)
            return "-?(?:0|[1-9][0-9]{0,8})(?:[.][0-9]{1,6})?" if floats else None
        patterns = {text_formats.safe_pattern(format) for format in self.fitting}
        return patterns.pop() if len(patterns) == 1 else None


def formats_for(header: Header, options: CsvOptions) -> tuple[TextFormat, ...]:
    usual = text_formats.AS_WE_WRITE if header.ours else text_formats.EVERY
    return (*options.stated_datetimes, *usual)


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
    left = _fitting(likely, text)
    doubtful = not semicolons and any(format in text_formats.WITH_COMMA for format in left)
    points = doubtful and text.str.contains(".", literal=True).any()
    return Candidates(left, padded, semicolons, _longest(text), path, points)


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
    """Whether Polars' own CSV parser gives exactly its values, unless it fails or overflows."""
    number: NumberFormat = FLOAT
    datetimes: Sequence[DatetimeFormat] = ()
    unsure_marks: str = ""
    """The characters that may be a decimal mark or a thousands separator, as in 1.234."""

    def parse(self, text: pl.Series) -> tuple[pl.Series, pl.Series]:
        values, unfit = from_text(text, self.dtype, self.number, self.datetimes)
        if self.unsure_marks:
            unsure = f"^ *-?[1-9][0-9]{{0,2}}[{self.unsure_marks}][0-9]{{3}} *$"
            unfit |= text.alias("").str.contains(unsure).fill_null(False)
        return values, unfit


def decide(
    name: str, candidates: Candidates | None, options: CsvOptions, groups_by_spaces: bool = False
) -> CsvColumn:
    stated = options.schema.get(name)
    format: TextFormat | None = None
    if candidates and candidates.example:
        if stated is None or stated.is_numeric():
            format = _number(name, candidates, options, groups_by_spaces)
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
    unsure = unsure and bool(candidates and candidates.semicolons)
    return CsvColumn(dtype, False, number, datetimes, "." * unsure)


def decide_from_sample(
    name: str, first: Candidates | None, options: CsvOptions, header: Header
) -> CsvColumn:
    """How to read a stated column of which only the first values were seen.

    A later value may have any spelling that those leave open, if it has only one meaning.
    """
    column = decide(name, first, options)
    dtype = column.dtype
    if dtype.is_temporal():
        formats = (
            *column.datetimes,
            *options.stated_datetimes,
            *text_formats.UNAMBIGUOUS_DATETIMES,
        )
        return replace(column, datetimes=tuple(dict.fromkeys(formats)))
    if not dtype.is_numeric():
        return column
    point, unsure = column.number.point, column.unsure_marks
    alike = first and first.fitting and first.semicolons == header.semicolons
    if not (first and alike) or INTEGER in first.fitting:  # No mark has been seen in such a file.
        point = "," if options.decimal_comma else "."
        unsure = ("," + "." * header.semicolons) * (options.decimal_comma is None)
    number = replace(FLOAT, point=point, grouping=SPACES + ",.".replace(point, ""))
    plain = dtype.is_integer() or (dtype.is_float() and point == "." and "." not in unsure)
    native = plain and not (first and first.fitting and FLOAT not in first.fitting)
    return CsvColumn(dtype, native, number, unsure_marks=unsure)


def _number(
    name: str, candidates: Candidates, options: CsvOptions, groups_by_spaces: bool
) -> NumberFormat | None:
    point, comma = (
        next((format for format in family if format in candidates.fitting), None)
        for family in (text_formats.WITH_POINT, text_formats.WITH_COMMA)
    )
    if point == INTEGER:
        return point
    if point and point.grouping == SPACES and point.dtype.is_integer():
        short = sum(map(str.isdigit, candidates.example)) < _DIGITS_OF_A_TELEPHONE
        return point if name in options.schema or (groups_by_spaces and short) else None
    if options.decimal_comma is not None:
        return (comma if options.decimal_comma else None) or point
    if comma is None or (point == FLOAT and not candidates.semicolons):
        return point
    if point is None and candidates.semicolons and comma.dtype.is_float() and not candidates.points:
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
        if name in options.schema:  # The day and the month must not change places.
            fitting = [f for f in fitting if f not in text_formats.AMBIGUOUS_DATETIMES]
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
