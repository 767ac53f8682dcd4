"""A CSV column's type: the first spelling that fits every one of its values, or else text."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import polars as pl

from cmr.errors import DataError
from cmr.formats import spellings
from cmr.formats.csv_options import CsvOptions
from cmr.formats.spellings import FLOAT, INTEGER, SAFE_DIGITS, SPACES, Moment, Number, Spelling
from cmr.formats.stated_types import from_text, stripped

_POINT_OR_THOUSANDS = r"^ *-?[1-9][0-9]{0,2}\.[0-9]{3} *$"


class Evidence(NamedTuple):
    """What some of a column's values allow."""

    fitting: tuple[Spelling, ...]
    padded: bool
    semicolons: bool
    """Where semicolons separate, a comma is likely to be the decimal mark."""
    example: str
    path: str

    def merged(self, other: "Evidence") -> "Evidence":
        return max(self, other, key=lambda evidence: len(evidence.example))._replace(
            fitting=tuple(spelling for spelling in self.fitting if spelling in other.fitting),
            padded=self.padded or other.padded,
            semicolons=self.semicolons or other.semicolons,
        )

    @property
    def harmless(self) -> str | None:
        """A pattern for common values that would rule out none of the spellings that still fit."""
        if not self.fitting or not 0 < len(self.example) <= SAFE_DIGITS:
            return None
        if (
            all(isinstance(spelling, Number) for spelling in self.fitting)
            and INTEGER in self.fitting
        ):
            return "0|-?[1-9][0-9]{0,14}"
        if all(s in spellings.WITH_POINT and s.dtype.is_float() for s in self.fitting):
            return "-?(?:0|[1-9][0-9]{0,8})(?:[.][0-9]{1,6})?"
        return None


def weigh(
    text: pl.Series, candidates: Sequence[Spelling], semicolons: bool, path: str
) -> Evidence | None:
    """`None` if there are no values."""
    text = text.alias("").drop_nulls()  # Polars takes some names for patterns.
    if text.is_empty():
        return None
    if INTEGER in candidates and INTEGER.may_fit(text[0]) and INTEGER.fits(text):
        example = _longest(text)
        numbers = (s for s in candidates if isinstance(s, Number))
        fitting = tuple(
            s
            for s in numbers
            if len(example) <= SAFE_DIGITS or s.dtype.is_integer() or s.fits(text)
        )
        return Evidence(fitting, False, semicolons, example, path)
    padded = bool((text.str.starts_with(" ") | text.str.ends_with(" ")).any())
    text = stripped(text).drop_nulls() if padded else text.filter(text != "")
    if text.is_empty():
        return Evidence(tuple(candidates), padded, semicolons, "", path)
    likely = [spelling for spelling in candidates if spelling.may_fit(text[0])]
    return Evidence(_fitting(likely, text), padded, semicolons, _longest(text), path)


def _longest(text: pl.Series) -> str:
    return str(text[text.str.len_bytes().arg_max() or 0])[:100]


def _fitting(candidates: list[Spelling], text: pl.Series) -> tuple[Spelling, ...]:
    """A plain float is also one whose digits may be grouped, so that needs no second look."""
    floats = FLOAT in candidates and FLOAT.fits(text)
    implied = [s for s in spellings.WITH_POINT if floats and s.dtype.is_float()]
    return tuple(s for s in candidates if s in implied or s.fits(text))


@dataclass(frozen=True)
class Column:
    """How to read one."""

    dtype: pl.DataType
    native: bool = False
    """Whether Polars' own CSV parser gives exactly its values."""
    number: Number = FLOAT
    moments: Sequence[Moment] = ()
    unsure_of_point: bool = False

    def parse(self, text: pl.Series) -> tuple[pl.Series, pl.Series]:
        values, unfit = from_text(text, self.dtype, self.number, self.moments)
        if self.unsure_of_point:
            unfit |= text.alias("").str.contains(_POINT_OR_THOUSANDS).fill_null(False)
        return values, unfit


def decide(name: str, evidence: Evidence | None, options: CsvOptions) -> Column:
    stated = options.schema.get(name)
    spelling: Spelling | None = None
    if evidence and evidence.example:
        if stated is None or stated.is_numeric():
            spelling = _number(name, evidence, options)
        if stated is None or stated.is_temporal():
            spelling = _moment(name, evidence, options, numeric=bool(spelling)) or spelling
        if spellings.TRUTH in evidence.fitting:
            spelling = spellings.TRUTH
    dtype = stated or (spelling.dtype if spelling else pl.String())
    plain = spelling in (INTEGER, FLOAT, spellings.TRUTH) and spelling and spelling.dtype == dtype
    if dtype == pl.String or (plain and evidence and not evidence.padded):
        return Column(dtype, native=True)
    if isinstance(spelling, Number):
        return Column(dtype, number=spelling)
    if isinstance(spelling, Moment):
        return Column(dtype, moments=[spelling])
    number = spellings.WITH_COMMA[0] if options.decimal_comma else FLOAT
    moments = (*options.stated_moments, *spellings.CLEAR_MOMENTS)
    unsure = dtype.is_numeric() and options.decimal_comma is None
    return Column(dtype, False, number, moments, unsure and bool(evidence and evidence.semicolons))


def _number(name: str, evidence: Evidence, options: CsvOptions) -> Number | None:
    point, comma = (
        next((spelling for spelling in family if spelling in evidence.fitting), None)
        for family in (spellings.WITH_POINT, spellings.WITH_COMMA)
    )
    if point == INTEGER:
        return point
    if point and point.grouping == SPACES and point.dtype.is_integer():
        return point if name in options.schema else None  # Telephone numbers look the same.
    if options.decimal_comma is not None:
        return (comma if options.decimal_comma else None) or point
    if comma is None or (point == FLOAT and not evidence.semicolons):
        return point
    if point is None and evidence.semicolons and comma.dtype.is_float():
        return comma
    if point is None and not evidence.semicolons and comma.dtype.is_integer():
        return None  # As network addresses are written.
    choices = "decimal_comma=True if a comma is the decimal mark, or False if a point is"
    raise _ambiguous(name, evidence, choices)


def _moment(name: str, evidence: Evidence, options: CsvOptions, numeric: bool) -> Moment | None:
    fitting = [spelling for spelling in evidence.fitting if isinstance(spelling, Moment)]
    if numeric and name not in options.schema:
        return None  # A format such as %Y%m%d would take every column of eight digits.
    if options.date_format:
        for moment in fitting:
            if moment.format.startswith(options.date_format):
                return moment
    formats = list(dict.fromkeys(moment.format for moment in fitting))
    if len(formats) > 1 or any("%y" in format for format in formats):
        choices = " or ".join(f"date_format={format!r}" for format in formats)
        raise _ambiguous(name, evidence, choices)
    return fitting[0] if fitting else None


def _ambiguous(name: str, evidence: Evidence, options: str) -> DataError:
    return DataError(
        f"{evidence.path}: column {name!r} can be read in more than one way, with values such as "
        f"{evidence.example!r}. Pass {options}, or schema={{{name!r}: pl.String}} to keep the text."
    )
