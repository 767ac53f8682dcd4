"""Where CSV records and fields begin and end. A quote opens a field only as its first character.

A regular record follows RFC 4180 and has the header's width. Polars is given no other kind,
because it would fill a short one with nulls and lose its place at a stray quote.
"""

import codecs
import re
from collections.abc import Mapping
from functools import cache, lru_cache
from typing import NamedTuple

import polars as pl

from cmr.formats.blocks import line_at

_WIDEST_FOR_POLARS = 250  # Beyond it, the pattern outgrows the fast form of Polars' regex engine.


class Dialect(NamedTuple):
    """An empty sign is one that the file does not use."""

    separator: str
    quote: str = '"'
    escape: str = ""
    comment: str = ""
    spaced: bool = False
    """A space after a separator is part of it."""
    doubts_quotes: bool = False
    """Many writers of such files quote nothing, so a quote may be an ordinary character."""

    @property
    def regular(self) -> "Dialect":
        """That of its records as Polars gets them, with quotes around what was escaped."""
        return Dialect(self.separator, self.quote or (self.escape and '"'))


class CsvRecord(NamedTuple):
    fields: list[bytes] | None
    """With their quotes and escapes. A comment has none. `None` if a quote is out of place."""
    end: int


def _signs(*signs: str) -> str:
    return "".join(f"\\x{ord(sign):02x}" for sign in "".join(signs))


class Grammar:
    def __init__(self, dialect: Dialect) -> None:
        self.dialect, self.separator = dialect, dialect.separator.encode()
        self._quote, self._comment = dialect.quote.encode(), dialect.comment.encode()
        self._regular_quote = dialect.regular.quote.encode()
        sign, quote, escape = map(_signs, dialect[:3])
        self.padding = "" if dialect.separator == " " else " *"
        escaped = f"|{escape}(?:[\\s\\S]|\\Z)" if escape else ""
        inside = f"(?:[^{quote}{escape}]++|{quote}{quote}{escaped})*+"
        quoted = f"{quote}{inside}{quote}" if quote else "(?!)"
        bare = f"(?!{quote or '(?!)'})((?:[^{sign}{escape}\\r\\n]++{escaped})*+)"
        ending = f"{sign}{' ?' * dialect.spaced}|\\r\\n?|\\n|\\Z"
        self.quoted = re.compile(quoted.encode())
        self._field = re.compile(f"(?:({quoted}){self.padding}|{bare})({ending})?".encode())
        self._simple = re.compile(f"([^{quote}{escape}\\r\\n]*+)(?:\\r\\n?|\\n|\\Z)".encode())
        # Before any other character an escape is kept, as in \N and C:\data.
        mark = f"{escape}([{sign}{quote}{escape}\\r\\n])" if escape else "(?!)()"
        self._mark = re.compile(mark.encode())
        self._mark_in_quotes = re.compile(f"{mark}|{quote}({quote})".encode())

    def record(self, data: bytes, at: int, final: bool = False) -> CsvRecord | None:
        """`None` if it is still open where the data ends, and more data may follow.

        One with a quote out of place ends with its first line, or it would swallow good rows.
        """
        if self._comment and data.startswith(self._comment, at):
            return CsvRecord([], at + len(line_at(data, at)))
        if (line := self._simple.match(data, at)) is not None:
            return CsvRecord(self.unspaced(line[1]).split(self.separator), line.end())
        fields, end = [], at
        while (match := self._field.match(data, end)) and match[3] is not None:
            fields.append(match[1] or match[2])
            end = match.end()
            if not match[3].startswith(self.separator):
                continued = not match[3] and data.endswith((b"\n", b"\r"))
                return None if continued and not final else CsvRecord(fields, end)
        return CsvRecord(None, at + len(line_at(data, at))) if match or final else None

    def unspaced(self, unquoted: bytes) -> bytes:
        spaced = self.dialect.spaced
        return unquoted.replace(self.separator + b" ", self.separator) if spaced else unquoted

    def value(self, field: bytes) -> bytes:
        if self._is_quoted(field):
            return self._mark_in_quotes.sub(rb"\1\2", field[1:-1])
        return self._mark.sub(rb"\1", field)

    def regular(self, field: bytes) -> bytes:
        quote, escape = self._regular_quote, self.dialect.escape.encode()
        stray = quote and quote in field and not self._is_quoted(field)
        if stray or (escape and self._mark.search(field)):
            return quote + self.value(field).replace(quote, quote * 2) + quote
        return field

    def is_blank(self, field: bytes) -> bool:
        return field == self._quote * 2 or not field.strip(b" ")

    def advice(self, record: bytes) -> str:
        """The option that may make sense of a bad record, as a further sentence."""
        if record.startswith(b"#") and not self._comment:
            return " If it is a comment, pass comment_prefix='#'."
        escapes = any(sign and b"\\" + sign in record for sign in (self._quote, self.separator))
        if not self.dialect.escape and (escapes or record.rstrip(b"\r\n").endswith(b"\\")):
            return " If a backslash escapes what follows it, pass escape_char='\\\\'."
        if self._quote and self._quote in record:
            return " If quotes are ordinary characters, pass quote_char=None."
        if self._quote == b'"' and self.separator + b"'" in b"%b%b" % (self.separator, record):
            return ' If fields are in single quotes, pass quote_char="\'".'
        return ""

    def _is_quoted(self, field: bytes) -> bool:
        return bool(self._quote) and field.startswith(self._quote)


grammar_of = cache(Grammar)


class Regular:
    """Recognises runs of regular records. Blank ones count only if they are to be kept.

    No record is regular that is a comment, has an escape, or starts as the `heading` does.
    """

    def __init__(self, dialect: Dialect, width: int, keep_blank: bool, heading: bytes) -> None:
        sign, quote, escape = map(_signs, dialect[:3])
        self._sign, self._width = sign, width
        self._signs_in_numbers = not set("-.").isdisjoint("".join(dialect[:3]))
        self._plain = plain = f"[^{sign}{_signs(dialect.regular.quote)}{escape}\\r\\n]"
        inner = f"[^{quote}{escape}{sign * dialect.doubts_quotes}]"
        quotes = bool(quote) and not dialect.spaced
        self._quoted = f"(?:{quote}{inner}*{quote})+|" * quotes
        self._filled = f"{quote}{inner}+{quote}(?:{quote}{inner}*{quote})*|" * quotes
        nothing = f"(?:{quote * 2}|{grammar_of(dialect).padding})"
        blank = f"{nothing}(?:{sign}{nothing})*\\r?\\n"
        self._blank = None if keep_blank else f"(?m)^{blank}"
        self._blank_start = f"\\n[{sign} \\r\\n]"
        self._separators = dialect.separator.encode() * (width - 1)
        self._quote = dialect.regular.quote.encode()
        signs = f"{dialect.separator}{dialect.escape}\r\n".encode()
        self._ordinary = bytes(set(range(256)).difference(signs))
        self._comment, self._heading = dialect.comment.encode(), heading
        starts = (self._comment, heading, heading and codecs.BOM_UTF8 + heading)
        self._odd_starts = [start for start in starts if start]
        odd = [*map(re.escape, self._odd_starts), *[blank.encode()] * (not keep_blank)]
        field = f"(?>{f'(?:{quote}{inner}*+{quote})++|' * quotes}{plain}*+)"
        one = f"{field}(?:{sign}{field}){{{width - 1}}}\\r?\\n".encode()
        one = b"".join(b"(?!%b)" % start for start in odd) + one
        self.one = re.compile(one)
        self.run = re.compile(b"(?:%b){1,1000}" % one)

    def has_odd_start(self, data: bytes) -> bool:
        """Whether any line starts as no regular record does, which `prove` does not look for."""
        if not any(sign and sign in data for sign in (self._comment, self._heading)):
            return False
        return any(data.startswith(start) or b"\n" + start in data for start in self._odd_starts)

    def count_unquoted(self, utf8: bytes) -> int:
        """The quickest proof, by the signs alone. 0 unless all records are regular and unquoted."""
        if self._quote and self._quote in utf8:
            return 0
        signs, crlf = utf8.translate(None, self._ordinary), utf8.endswith(b"\r\n")
        record = self._separators + (b"\r\n" if crlf else b"\n")
        count = len(signs) // len(record)
        if signs != record * count or (crlf and utf8.count(b"\r\n") != count):
            return 0
        if self._blank:
            text = _as_series(utf8)
            suspect = utf8[0] in record + b" " or text.str.contains(self._blank_start).item()
            if suspect and text.str.contains(self._blank).item():
                return 0
        return count

    def prove(self, utf8: bytes, expected: Mapping[int, str]) -> Mapping[int, str] | None:
        """Several times as quick as `run`. `None` unless every record is surely regular.

        Otherwise `expected`, if those columns also match their patterns, or else no columns.
        """
        if self._width > _WIDEST_FOR_POLARS:
            return None
        text = _as_series(utf8)
        plain, expected = self._plain, {} if self._signs_in_numbers else expected
        anything = f"{self._quoted}{plain}*"
        fields = [f"{expected[n]}|" if n in expected else anything for n in range(self._width)]
        # Where every first field holds something, no second search for blank rows is needed.
        first = expected.get(0, f"{self._filled}[{plain}&&[^ ]]{plain}*")
        if self._all(text, [first, *fields[1:]]):
            return expected
        if self._blank and text.str.contains(self._blank).item():
            return None
        return {} if self._all(text, [anything] * self._width) else None

    def _all(self, text: pl.Series, fields: list[str]) -> bool:
        record = self._sign.join(f"(?:{field})" for field in fields)
        return bool(text.str.contains(f"\\A(?:{record}\\r?\\n)*\\z").item())


def _as_series(utf8: bytes) -> pl.Series:
    return pl.Series([utf8], dtype=pl.Binary).cast(pl.String)


regular_of = lru_cache(maxsize=64)(Regular)
