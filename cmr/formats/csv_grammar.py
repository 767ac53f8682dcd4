"""Where CSV records and fields begin and end. A quote opens a field only as its first character.

A regular record follows RFC 4180 and has the header's width. Polars is given no other kind,
because it would fill a short one with nulls and lose its place at a stray quote.
"""

import re
from functools import cache, lru_cache
from typing import NamedTuple

import polars as pl

_QUOTED = r'"[^"]*+(?:""[^"]*+)*"(?!")'
_WIDEST_FOR_POLARS = 250  # Beyond it, the pattern outgrows the fast form of Polars' regex engine.


class Record(NamedTuple):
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

    def record(self, data: bytes, at: int) -> Record | None:
        """`None` if a quote is still open where the data ends."""
        if (line := _UNQUOTED_LINE.match(data, at)) is not None:
            return Record(line[1].split(self.separator), line.end())
        fields = []
        while match := self._field.match(data, at):
            fields.append(match[1] or match[2])
            at = match.end()
            if match[3] != self.separator:
                return Record(None if match[3] is None else fields, at)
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
        sign, empty = grammar_of(separator).sign, grammar_of(separator).blank_field
        blank = f"{empty}(?:{sign}{empty})*\\r?\\n"
        self._blank = None if keep_blank else f"(?m)^{blank}"

        def record(field: str) -> str:
            return f"{field}(?:{sign}{field}){{{width - 1}}}\\r?\\n"

        guard = "" if keep_blank else f"(?!{blank})"
        one = guard + record(f'(?>{_QUOTED}|[^{sign}"\\r\\n]*+)')
        self.one = re.compile(one.encode())
        self.run = re.compile(f"(?:{one}){{1,1000}}".encode())
        whole = record(f'(?:(?:"[^"]*")+|[^{sign}"\\r\\n]*)')
        self._whole = f"\\A(?:{whole})*\\z" if width <= _WIDEST_FOR_POLARS else None

    def is_surely_all(self, utf8: bytes) -> bool:
        """Several times as quick as `run`. False proves nothing."""
        if self._whole is None:
            return False
        text = pl.Series([utf8], dtype=pl.Binary).cast(pl.String)
        blank = self._blank and text.str.contains(self._blank).item()
        return not blank and bool(text.str.contains(self._whole).item())


regular_of = lru_cache(maxsize=64)(Regular)
