"""Where CSV records and fields begin and end. A quote opens a field only at its start."""

import re
from functools import cache
from typing import NamedTuple

from cmr.formats.blocks import line_at


class Dialect(NamedTuple):
    """A file's special characters, or *signs*. One that the file does not use is empty."""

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
        """The dialect of the records as Polars gets them, with quotes around what was escaped."""
        return Dialect(self.separator, self.quote or (self.escape and '"'))


class CsvRecord(NamedTuple):
    fields: list[bytes] | None
    """With their quotes and escapes. A comment has none. `None` if a quote is out of place."""
    end: int


def escaped(signs: str) -> str:
    """For a pattern of Python's or of Polars', inside a class or out."""
    return "".join(f"\\x{ord(sign):02x}" for sign in signs)


class Grammar:
    def __init__(self, dialect: Dialect) -> None:
        self.dialect, self.separator = dialect, dialect.separator.encode()
        self._quote, self._comment = dialect.quote.encode(), dialect.comment.encode()
        self._regular_quote = dialect.regular.quote.encode()
        sign, quote, escape = map(escaped, dialect[:3])
        self.padding = "" if dialect.separator == " " else " *"
        pair = f"|{escape}(?:[\\s\\S]|\\Z)" if escape else ""
        inside = f"(?:[^{quote}{escape}]++|{quote}{quote}{pair})*+"
        quoted = f"{quote}{inside}{quote}" if quote else "(?!)"
        bare = f"(?!{quote or '(?!)'})((?:[^{sign}{escape}\\r\\n]++{pair})*+)"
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
