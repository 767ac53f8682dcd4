"""The formats in which text may write numbers, booleans, dates and times.

Every pattern is read by both Python and Polars, so it keeps to what they share.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal

import polars as pl

SPACES = " \u00a0\u202f'"
SAFE_DIGITS = 15
"""A float holds any number of up to this many digits without loss."""


@dataclass(frozen=True)
class TextFormat(ABC):
    pattern: str
    dtype: pl.DataType

    @abstractmethod
    def parse(self, text: pl.Series) -> pl.Series:
        """Parse unpadded values that match the pattern. An impossible one becomes null."""

    def may_fit(self, value: str) -> bool:
        return bool(re.fullmatch(self.pattern, value))

    def matches(self, text: pl.Series) -> pl.Series:
        return text.str.contains(f"^(?:{self.pattern})$")

    def fits(self, text: pl.Series) -> bool:
        """Whether the format parses all of these non-null values without changing any."""
        return self.matches(text).all() and not self.parse(text).has_nulls()


@dataclass(frozen=True)
class BooleanFormat(TextFormat):
    def parse(self, text: pl.Series) -> pl.Series:
        meanings = {"true": True, "false": False, "1": True, "0": False}
        return text.str.to_lowercase().replace_strict(meanings, default=None)


@dataclass(frozen=True)
class NumberFormat(TextFormat):
    point: str = "."
    grouping: str = ""

    def plain(self, text: pl.Series) -> pl.Series:
        if self.grouping:
            text = text.str.replace_all(f"[{self.grouping}]", "")
        return text if self.point == "." else text.str.replace(self.point, ".", literal=True)

    def parse(self, text: pl.Series) -> pl.Series:
        return self.plain(text).cast(self.dtype, strict=False)

    def fits(self, text: pl.Series) -> bool:
        if not self.matches(text).all():
            return False
        long = self.plain(text.filter(text.str.len_bytes() > SAFE_DIGITS))
        numbers = long.cast(self.dtype, strict=False)
        if self.dtype.is_integer():
            return not numbers.has_nulls()
        return all(map(_float_keeps, long.filter(numbers.cast(pl.String) != long)))


def _float_keeps(text: str) -> bool:
    """Whether the nearest float, printed to as many digits, gives these digits."""
    exact = Decimal(text)
    return Decimal(f"{float(text):.{len(exact.as_tuple().digits) - 1}e}") == exact


@dataclass(frozen=True)
class DatetimeFormat(TextFormat):
    strptime: str = ""

    def parse(self, text: pl.Series) -> pl.Series:
        if not isinstance(self.dtype, pl.Datetime):
            return text.str.to_date(self.strptime, strict=False, cache=self not in _ISO)
        if self.dtype.time_unit != "us" or self not in _ISO:
            return self._at_any_width(text)
        values = self._as_wide_as_the_first(text)
        left = values.is_null() & text.is_not_null()
        return values.fill_null(self._at_any_width(only(text, left))) if left.any() else values

    def _as_wide_as_the_first(self, text: pl.Series) -> pl.Series:
        """Polars is six times as quick where a format has a fixed width."""
        digits = re.search(r"[.]([0-9]{6}|[0-9]{3})", str(text.first(ignore_nulls=True)))
        fixed = self.strptime.replace("%.f", f".%{len(digits[1])}f" if digits else "")
        fixed = fixed.replace("%#z", "Z")
        values = text.str.to_datetime(fixed, time_unit="us", strict=False, cache=False)
        return values.cast(self.dtype)

    def _at_any_width(self, text: pl.Series) -> pl.Series:
        assert isinstance(self.dtype, pl.Datetime)
        micro = text.str.to_datetime(self.strptime, time_unit="us", strict=False)
        # Polars would cut off the digits that a unit cannot hold.
        if self.dtype.time_unit == "us":
            return only(micro, ~text.str.contains(r":[0-9]{2}\.[0-9]{6}0*[1-9]"))
        held = micro.dt.year().is_between(1678, 2261)
        return only(text, held).str.to_datetime(self.strptime, time_unit="ns", strict=False)


def only(values: pl.Series, kept: pl.Series) -> pl.Series:
    """The values, with a null wherever `kept` is false."""
    return values if kept.all() else pl.select(pl.when(kept).then(values)).to_series()


def _numbers(point: str, grouping: str) -> tuple[NumberFormat, NumberFormat]:
    """An integer and a float format. Neither takes 007, +1 or 1e5, which are often codes."""
    grouped = f"|[1-9][0-9]{{0,2}}(?:[{grouping}][0-9]{{3}})+" if grouping else ""
    whole = f"(?:0|[1-9][0-9]{{0,15}}{grouped})"
    exponent = "(?:[0-9]{1,2}|[0-2][0-9]{2}|30[0-7])"
    fraction = f"(?:0|[1-9][0-9]*{grouped})?[{point}][0-9]+(?:[eE][+-]?{exponent})?"
    real = f"-?(?:{whole}|{fraction}|[0-9][eE][+-]{exponent}|inf)|NaN|nan"
    return (
        NumberFormat(f"0|-?(?:[1-9][0-9]*{grouped})", pl.Int64(), point, grouping),
        NumberFormat(real, pl.Float64(), point, grouping),
    )


_DAY, _YEAR, _TWO, _NAME = "[0-9]{1,2}", "[0-9]{4}", "[0-9]{2}", "[A-Za-z]{3,9}"
_DATES = {
    "%Y-%m-%d": f"{_YEAR}-{_DAY}-{_DAY}",
    "%Y/%m/%d": f"{_YEAR}/{_DAY}/{_DAY}",
    "%d.%m.%Y": f"{_DAY}[.]{_DAY}[.]{_YEAR}",
    "%d %B %Y": f"{_DAY} {_NAME} {_YEAR}",
    "%d-%B-%Y": f"{_DAY}-{_NAME}-{_YEAR}",
    "%B %d, %Y": f"{_NAME} {_DAY}, {_YEAR}",
    "%B %d %Y": f"{_NAME} {_DAY} {_YEAR}",
}
_AMBIGUOUS_DATES = {
    **dict.fromkeys(("%d/%m/%Y", "%m/%d/%Y"), f"{_DAY}/{_DAY}/{_YEAR}"),
    **dict.fromkeys(("%d-%m-%Y", "%m-%d-%Y"), f"{_DAY}-{_DAY}-{_YEAR}"),
    **dict.fromkeys(("%d/%m/%y", "%m/%d/%y"), f"{_DAY}/{_DAY}/{_TWO}"),
    "%d.%m.%y": f"{_TWO}[.]{_TWO}[.]{_TWO}",
    "%d-%B-%y": f"{_DAY}-{_NAME}-{_TWO}",
}
_MINUTES = f"{_DAY}:{_TWO}"
SECONDS = f"{_MINUTES}:[0-5][0-9](?:[.][0-9]{{1,9}})?"
_CLOCKS = {
    " %H:%M:%S%.f": f" {SECONDS}",
    " %H:%M": f" {_MINUTES}",
    " %I:%M:%S %p": f" {_MINUTES}:[0-5][0-9] [AaPp][Mm]",
    " %I:%M %p": f" {_MINUTES} [AaPp][Mm]",
}
_ZONE = f"(?:Z|[+-]{_TWO}(?::?{_TWO})?)"
_ISO_CLOCKS = {
    "T%H:%M:%S%.f": f"T{SECONDS}",
    "T%H:%M": f"T{_MINUTES}",
    "T%H:%M:%S%.f%#z": f"T{SECONDS}{_ZONE}",
    " %H:%M:%S%.f%#z": f" {SECONDS}{_ZONE}",
}


def datetime_formats(strptime: str, pattern: str) -> Iterator[DatetimeFormat]:
    """The formats for one `strptime` string, the coarser type first."""
    zone = "UTC" if re.search(r"%[:#]*z|%\+", strptime) else None
    if not re.search(r"%-?[HIkRTXcs+]", strptime):
        yield DatetimeFormat(pattern, pl.Date(), strptime)
        return
    yield DatetimeFormat(pattern, pl.Datetime("us", zone), strptime)
    if "f" in strptime:
        yield DatetimeFormat(pattern, pl.Datetime("ns", zone), strptime)


def _with_clocks(dates: dict[str, str], clocks: dict[str, str]) -> tuple[DatetimeFormat, ...]:
    return tuple(
        format
        for date, date_pattern in dates.items()
        for clock, clock_pattern in ({"": ""} | clocks).items()
        for format in datetime_formats(date + clock, date_pattern + clock_pattern)
    )


BOOLEAN = BooleanFormat("true|True|TRUE|false|False|FALSE", pl.Boolean())
INTEGER, FLOAT = _numbers(".", "")
WITH_POINT = (INTEGER, FLOAT, *_numbers(".", ","), *_numbers(".", SPACES))
WITH_COMMA = (*_numbers(",", "."), *_numbers(",", SPACES))
_ISO = _with_clocks({"%Y-%m-%d": _DATES["%Y-%m-%d"]}, _ISO_CLOCKS)
UNAMBIGUOUS_DATETIMES = tuple(dict.fromkeys((*_ISO, *_with_clocks(_DATES, _CLOCKS))))
AMBIGUOUS_DATETIMES = _with_clocks(_AMBIGUOUS_DATES, _CLOCKS)
AS_WE_WRITE = (INTEGER, FLOAT, BOOLEAN, *_ISO)
EVERY = (*WITH_POINT, *WITH_COMMA, BOOLEAN, *UNAMBIGUOUS_DATETIMES, *AMBIGUOUS_DATETIMES)

_REAL_DATE = (
    "(?:(?:19|20)[0-9]{2}-(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])"
    "|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
    "|(?:(?:19|20)(?:0[48]|[2468][048]|[13579][26])|2000)-02-29)"
)
_REAL_PARTS = {
    "%Y-%m-%d": _REAL_DATE,
    "%H:%M:%S%.f": "(?:[01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](?:[.][0-9]{1,6})?",
    "%#z": "(?:Z|[+-](?:0[0-9]|1[0-3])(?::?[0-5][0-9])?)",
}


def safe_pattern(format: TextFormat) -> str | None:
    """For a truth value or an ISO time, common values that are sure to fit it."""
    if format == BOOLEAN:
        return format.pattern
    if format not in _ISO or not isinstance(format, DatetimeFormat):
        return None
    pattern = format.strptime
    for directives, real in _REAL_PARTS.items():
        pattern = pattern.replace(directives, real)
    return None if "%" in pattern else pattern
