"""Where CSV records and fields begin and end. A quote opens a field only as its first character.

A regular record follows RFC 4180 and has the header's width. Polars is given no other kind,
because it would fill a short one with nulls and lose its place at a stray quote.
"""

import re
from collections.abc import Mapping
from functools import cache, lru_cache
from typing import NamedTuple

import polars as pl

_QUOTED = r'"[^"]*+(?:""[^"]*+)*+"'
_WIDEST_FOR_POLARS = 250  # Beyond it, the pattern outgrows the fast form of Polars' regex engine.


class CsvRecord(NamedTuple):
    fields: list[bytes] | None
    """With their quotes. `None` if text follows a closing quote."""
    end: int


class Grammar:
    def __init__(self, separator: str) -> None:
        self.separator = separator.encode()
        self.sign = sign = f"\\x{ord(separator):02x}"
        padding = "" if separator == " " else " *"
        field = f'(?:({_QUOTED}){padding}|(?!")([^{sign}\\r\\n]*+))'
        self._field = re.compile(f"{field}({sign}|\\r\\n?|\\n|\\Z)?".encode())
        self.blank_field = f'(?:""|{padding})'

    def record(self, data: bytes, at: int) -> CsvRecord | None:
        """`None` if a quote is still open where the data ends."""
        if (line := _UNQUOTED_LINE.match(data, at)) is not None:
            return CsvRecord(line[1].split(self.separator), line.end())
        fields = []
        while match := self._field.match(data, at):
            fields.append(match[1] or match[2])
            at = match.end()
            if match[3] != self.separator:
                return CsvRecord(None if match[3] is None else fields, at)
        return None


_UNQUOTED_LINE = re.compile(rb'([^"\r\n]*+)(?:\r\n?|\n|\Z)')
grammar_of = cache(Grammar)


def unquoted(field: bytes) -> bytes:
    return field[1:-1].replace(b'""', b'"') if field.startswith(b'"') else field


def is_blank(field: bytes) -> bool:
    return field == b'""' or not field.strip(b" ")


class Regular:
    """Recognises runs of regular records. Blank ones count only if they are to be kept."""

    def __init__(self, separator: str, width: int, keep_blank: bool) -> None:
        grammar = grammar_of(separator)
        self._sign = sign = grammar.sign
        self._width = width
        blank = f"{grammar.blank_field}(?:{sign}{grammar.blank_field})*\\r?\\n"
        self._blank = None if keep_blank else f"(?m)^{blank}"
        field = f'(?>{_QUOTED}|[^{sign}"\\r\\n]*+)'
        guard = "" if keep_blank else f"(?!{blank})"
        one = f"{guard}{field}(?:{sign}{field}){{{width - 1}}}\\r?\\n"
        self.one = re.compile(one.encode())
        self.run = re.compile(f"(?:{one}){{1,1000}}".encode())

    def prove(self, utf8: bytes, expected: Mapping[int, str]) -> Mapping[int, str] | None:
        """Several times as quick as `run`. `None` unless every record is surely regular.

        Otherwise `expected`, if those columns also match their patterns, or else no columns.
        """
        if self._width > _WIDEST_FOR_POLARS:
            return None
        text = pl.Series([utf8], dtype=pl.Binary).cast(pl.String)
        plain = f'[^{self._sign}"\\r\\n]'
        anything = f'(?:"[^"]*")+|{plain}*'
        fields = [f"{expected[n]}|" if n in expected else anything for n in range(self._width)]
        # Where every first field holds something, no second search for blank rows is needed.
        first = expected.get(0, f'"[^"]+"(?:"[^"]*")*|[{plain}&&[^ ]]{plain}*')
        if self._all(text, [first, *fields[1:]]):
            return expected
        if self._blank and text.str.contains(self._blank).item():
            return None
        return {} if self._all(text, [anything] * self._width) else None

    def _all(self, text: pl.Series, fields: list[str]) -> bool:
        record = self._sign.join(f"(?:{field})" for field in fields)
        return bool(text.str.contains(f"\\A(?:{record}\\r?\\n)*\\z").item())


regular_of = lru_cache(maxsize=64)(Regular)
