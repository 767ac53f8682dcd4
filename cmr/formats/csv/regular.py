"""Recognising regular records: those that follow RFC 4180 and have the header's width.

Polars is given no other kind, because it would fill a short one with nulls and lose its place at a
stray quote. A block is checked at once, by comparing its bytes as a column of numbers, which takes
a fifth of the time that a pattern does.
"""

import codecs
import re
from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import NamedTuple

import polars as pl

from cmr.formats.csv.grammar import Dialect, escaped, grammar_of

# Beyond these, a pattern outgrows the fast form of Polars' regex engine.
_WIDEST_PATTERN, _WIDEST_OUTLINE = 250, 2000
_WORTH_COUNTING_BYTES = 512 << 10
_LF, _CR = b"\n\r"


class Proof(NamedTuple):
    lines: int
    as_expected: Collection[int] = ()
    """The columns whose values all match their patterns."""


class Regular:
    """Blank records count only if they are to be kept.

    No record is regular that is a comment, has an escape, or starts as the `heading` does.
    """

    def __init__(self, dialect: Dialect, width: int, keep_blank: bool, heading: bytes) -> None:
        sign, quote, escape = map(escaped, dialect[:3])
        self._dialect, self._width = dialect, width
        plain = f"[^{sign}{escaped(dialect.regular.quote)}{escape}\\r\\n]"
        inner = f"[^{quote}{escape}{sign * dialect.doubts_quotes}]"
        self._quote = quote * (not dialect.spaced)
        self._any_field = f"(?:{quote}{inner}*{quote})+|" * bool(self._quote) + f"{plain}*"
        quoted = f"(?:{quote}{inner}*{quote})*"
        self._outline = f"{quoted}(?:{sign}{quoted}){{{width - 1}}}\\n"
        nothing = f"(?:{quote * 2}|{grammar_of(dialect).padding})"
        blank = f"{nothing}(?:{sign}{nothing}){{{width - 1}}}\\r?\\n"
        self._blank = None if keep_blank else f"\\n{blank}"
        self._blank_starts = set(f" \r\n{dialect.separator}".encode())
        starts = (dialect.comment.encode(), heading, heading and codecs.BOM_UTF8 + heading)
        self._odd_starts = [start for start in starts if start]
        odd = [*map(re.escape, self._odd_starts), *[blank.encode()] * (not keep_blank)]
        field = f"(?>{f'(?:{quote}{inner}*+{quote})++|' * bool(self._quote)}{plain}*+)"
        one = f"{field}(?:{sign}{field}){{{width - 1}}}\\r?\\n".encode()
        one = b"".join(b"(?!%b)" % start for start in odd) + one
        self.one = re.compile(one)
        self.run = re.compile(b"(?:%b){1,1000}" % one)

    def prove(self, utf8: bytes, expected: Mapping[int, str]) -> Proof | None:
        """`None` unless it is surely all regular records. It must end with a line feed."""
        if not self.one.match(utf8):
            return None
        block = pl.Series([utf8])
        codes = _codes(block)
        ends = codes == _LF
        if self._has_odd_line(block, codes, ends):
            return None
        lines = int(ends.sum())
        if b"\r" in utf8:
            lines += int(_lone_returns(codes, ends).sum())
        if expected and self._matches(block, expected):
            return Proof(lines, expected.keys())
        return Proof(lines) if self._has_regular_signs(utf8, codes, ends) else None

    def _has_odd_line(self, block: pl.Series, codes: pl.Series, ends: pl.Series) -> bool:
        """Whether a line is blank, a comment or a header. First bytes mostly spare a search."""
        first_bytes = set((firsts := codes[1:].filter(ends[:-1])).unique())
        for start in self._odd_starts:
            if start[0] in first_bytes and block.bin.contains(b"\n" + start).item():
                return True
        suspects = set(first_bytes)
        if (quote := self._dialect.quote) and ord(quote) in first_bytes:  # Perhaps of `""`.
            thirds = codes[3:].filter(ends[:-3])
            suspects.update(thirds.filter(firsts[: len(thirds)] == ord(quote)).unique())
        if not self._blank or suspects.isdisjoint(self._blank_starts):
            return False
        return bool(block.cast(pl.String).str.contains(self._blank).item())

    def _matches(self, block: pl.Series, expected: Mapping[int, str]) -> bool:
        signs, quote = "".join(self._dialect[:3]), self._quote
        if not set(signs).isdisjoint("+-.: "):
            return False
        fields = [self._any_field] * self._width
        for number, value in expected.items():
            fields[number] = f"{value}|" + f"{quote}(?:{value}){quote}|" * bool(quote)
        record = escaped(self._dialect.separator).join(f"(?:{field})" for field in fields)
        return self._width <= _WIDEST_PATTERN and _is_all(block, f"{record}\\r?\\n")

    def _has_regular_signs(self, utf8: bytes, codes: pl.Series, ends: pl.Series) -> bool:
        dialect = self._dialect
        quoted = bool(quote := dialect.regular.quote.encode()) and quote in utf8
        if (dialect.escape and dialect.escape.encode() in utf8) or (quoted and not self._quote):
            return False
        wanted = bounds = ends | (codes == ord(dialect.separator))
        if b"\r" in utf8:
            wanted |= _lone_returns(codes, ends)
        if quoted:
            quotes = codes == quote[0]
            signs = codes.filter(wanted | quotes).implode().cast(pl.Binary)
            around = _only_around_fields(quotes, bounds, codes == _CR)
            return around and self._width <= _WIDEST_OUTLINE and _is_all(signs, self._outline)
        signs = codes.filter(wanted)
        rows, over = divmod(len(signs), self._width)
        lasts = signs.gather_every(self._width, self._width - 1)
        separators = (signs == ord(dialect.separator)).sum()
        return not over and separators == len(signs) - rows and (lasts == _LF).all()


regular_of = lru_cache(maxsize=64)(Regular)


def count(data: bytes, sign: bytes) -> int:
    """As `bytes.count`, in a third of the time if there is much data."""
    if len(data) < _WORTH_COUNTING_BYTES:
        return data.count(sign)
    return int((_codes(pl.Series([data])) == sign[0]).sum()) if sign in data else 0


def _codes(block: pl.Series) -> pl.Series:
    codes: pl.Series = block.cast(pl.List(pl.UInt8))[0]
    return codes


def _is_all(block: pl.Series, record: str) -> bool:
    return bool(block.cast(pl.String).str.contains(f"\\A(?:{record})*\\z").item())


def _lone_returns(codes: pl.Series, ends: pl.Series) -> pl.Series:
    return (codes == _CR) & ~ends.shift(-1, fill_value=False)


def _only_around_fields(quotes: pl.Series, bounds: pl.Series, returns: pl.Series) -> bool:
    """Every other quote opens a field or follows a quote, and the next closes it or is doubled."""
    edges = bounds | quotes
    opens = edges.shift(1, fill_value=True).filter(quotes)
    closes = (edges | returns).shift(-1, fill_value=False).filter(quotes)
    return len(opens) % 2 == 0 and opens.gather_every(2).all() and closes.gather_every(2, 1).all()
