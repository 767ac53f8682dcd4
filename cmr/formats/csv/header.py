"""How one CSV file begins: its dialect, its columns, and where its rows start."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from cmr.errors import DataError
from cmr.formats.blocks import Block, count_lines, line_at
from cmr.formats.csv.grammar import Dialect, grammar_of
from cmr.formats.csv.options import CsvOptions
from cmr.formats.output_folders import is_our_part
from cmr.formats.text_formats import SPACES

MAX_COLUMNS = 20_000
_HIVE_SEPARATOR = "\x01"
_SEPARATORS = ",;\t|" + _HIVE_SEPARATOR
_SAMPLE_BYTES = 64 << 10
_SAMPLE_ROWS = 20
_BADLY_QUOTED, _BELOW_A_TITLE, _AGREES = -1, 1, 2
_EXCELS_HINT = re.compile(rb'"?sep=([^\w"\r\n])"?(?:\r\n?|\n)')
_LOG_FIELDS = re.compile(rb"(?:#[\w-]+:.*\n)*?#Fields: *([!-~][ -~\t]*)\r?(?:\n|\Z)")
_SPACED_DECIMAL = re.compile(f" *-?[1-9][0-9]{{0,2}}(?:[{SPACES}][0-9]{{3}})+[.,][0-9]+ *")
_SPACED_END = re.compile(f"[{SPACES}][0-9]{{3}}[.,][0-9]")
_TSV = re.compile(r"\.(tsv|tab)(\.\w+)?$", re.IGNORECASE)


class Header(NamedTuple):
    dialect: Dialect
    names: tuple[str, ...]
    unnamed: frozenset[str]
    """Columns with an empty heading, which are dropped if they hold nothing."""
    rows_offset: int
    ours: bool
    """A file that we wrote has no padding, title or local spelling, and a blank row is a row."""
    heading: bytes = b""
    """The header as the file spells it, if a row that is the same must be a second header."""
    groups_by_spaces: bool = False
    """Its first rows have a decimal such as `1 249,50`."""

    @property
    def separator(self) -> str:
        return self.dialect.separator

    @property
    def semicolons(self) -> bool:
        """Where semicolons separate, a comma is likely to be the decimal mark."""
        return self.separator == ";" and not self.ours


class _Row(NamedTuple):
    fields: list[bytes]
    start: int
    end: int
    filled: int


def read_header(path: str, blocks: Iterable[Block], options: CsvOptions) -> Header | None:
    """`None` for a file with nothing in it."""
    data, offset = _sample(iter(blocks), options)
    ours = is_our_part(path)
    hint = _EXCELS_HINT.match(data)
    start = hint.end() if hint else 0
    if b"\0" in line_at(data, start) and options.separator != "\0":
        raise options.encoding.refusal(path)
    if not ours and (log := _LOG_FIELDS.match(data)):
        return _log_header(log, offset, options)
    separator = options.separator or (hint and hint[1].decode("latin-1"))
    dialect = options.dialect(separator or _find_separator(path, data, start, ours, options), ours)
    grammar, rows = grammar_of(dialect), _first_rows(data, start, dialect)
    if not rows:
        if bad := _badly_quoted(data, start, dialect):
            raise DataError(
                f"{path}: the first row has a quote out of place.{grammar.advice(bad)} "
                "To leave the row out, pass skip_rows=."
            )
        return None
    first = rows[0]
    if len(first.fields) > MAX_COLUMNS:
        raise DataError(f"{path} has more than the limit of {MAX_COLUMNS:,} columns.")
    if not ours and not separator:
        _refuse_lookalikes(path, data, first, dialect, options)
    groups = not ours and _groups_by_spaces(data, start, dialect, options)
    if not options.has_header:
        names = _numbered(len(first.fields), options)
        return Header(dialect, names, frozenset(), offset + start, ours, b"", groups)
    if not ours and not options.skip_rows:
        _refuse_title(path, data, rows)
    try:
        headings = [grammar.value(f if ours else f.strip()) for f in first.fields]
        texts = [heading.decode(options.encoding.of_blocks) for heading in headings]
    except UnicodeDecodeError:
        raise options.encoding.refusal(f"The header of {path}") from None
    names, unnamed = _named(texts if ours else [text.strip() for text in texts])
    # A lone column may well hold its own name.
    heading = b"" if ours or first.filled < 2 else data[first.start : first.end].rstrip(b"\r\n")
    return Header(dialect, names, unnamed, offset + first.end, ours, heading, groups)


def _log_header(log: re.Match[bytes], offset: int, options: CsvOptions) -> Header:
    """The W3C's format, as CloudFront and IIS write it, names the columns in a comment."""
    separator = options.separator or ("\t" if b"\t" in log.string[log.end() :] else " ")
    dialect = options.dialect(separator, ours=False)._replace(comment=options.comment_prefix or "#")
    names, _ = _named(log[1].decode().replace(separator, " ").split())
    names = names if options.has_header else _numbered(len(names), options)
    return Header(dialect, names, frozenset(), offset + log.end(), ours=False)


def _sample(blocks: Iterator[Block], options: CsvOptions) -> Block:
    """The same lines, however the file is cut into blocks."""
    data, offset, skip_lines = b"", 0, options.skip_rows
    comment = f"{re.escape(options.comment_prefix)}[^\r\n]*+|" if options.comment_prefix else ""
    preamble, lead = re.compile(f"(?:{comment}\\s)*+".encode()), 0
    for block in blocks:
        at = 0
        while skip_lines and at < len(block.data):
            at, skip_lines = at + len(line_at(block.data, at)), skip_lines - 1
        if not data:
            offset = block.offset + at
        data += block.data[at:]
        lead = match.end() if (match := preamble.match(data, lead)) else lead
        if len(data) > (enough := lead + _SAMPLE_BYTES):
            return Block(data[: enough + len(line_at(data, enough))], offset)
    return Block(data, offset)


def _rows(data: bytes, at: int, dialect: Dialect) -> Iterator[_Row]:
    grammar = grammar_of(dialect)
    while at < len(data) and (record := grammar.record(data, at)) and record.fields is not None:
        if filled := sum(not grammar.is_blank(field) for field in record.fields):
            yield _Row(record.fields, at, record.end, filled)
        at = record.end


def _first_rows(data: bytes, at: int, dialect: Dialect) -> list[_Row]:
    return list(islice(_rows(data, at, dialect), _SAMPLE_ROWS))


def _badly_quoted(data: bytes, at: int, dialect: Dialect) -> bytes:
    """The line that kept `_rows` from finding any, if there is one."""
    lines = _rows(data, at, dialect._replace(quote="", escape=""))
    texts = (data[line.start : line.end] for line in lines)
    nothing = f" \r\n{dialect.quote}{dialect.separator}".encode()
    return next((text for text in texts if text.strip(nothing)), b"")


def _with_its_space(data: bytes, start: int, dialect: Dialect) -> str:
    """The separator, and a space if one follows it everywhere in the first rows but at a quote."""
    spaced, sign = dialect._replace(spaced=True), dialect.separator.encode()
    rows = _first_rows(data, start, spaced) if sign + b" " in data else []
    bare = [grammar_of(spaced).quoted.sub(b'"', data[row.start : row.end]) for row in rows]
    tight = re.compile(re.escape(sign) + rb'[^ "\r\n]')
    everywhere = bool(bare) and sign + b" " in bare[0] and not any(map(tight.search, bare))
    return dialect.separator + " " * everywhere


def _find_separator(path: str, data: bytes, start: int, ours: bool, options: CsvOptions) -> str:
    """The one that cuts the first row and most of the next into the same number of fields."""
    usual = "\t" if _TSV.search(path) else ","
    scores, spelt = {}, {}
    for separator in (sign for sign in _SEPARATORS if sign.encode() in data):
        dialect = options.dialect(separator, ours)
        spelt[separator] = separator if ours else _with_its_space(data, start, dialect)
        if not (rows := _first_rows(data, start, options.dialect(spelt[separator], ours))):
            # Unless it is the first field that is quoted, which any separator would stumble on.
            if not _badly_quoted(data, start, dialect).startswith(dialect.quote.encode()):
                scores[separator] = _BADLY_QUOTED
        else:
            widths = [len(row.fields) for row in rows]
            if widths[0] > 1:
                scores[separator] = _AGREES if 2 * widths.count(widths[0]) > len(widths) else 0
            elif not ours and widths[-1] > 1 and widths.count(widths[-1]) > len(widths) // 2:
                scores[separator] = _BELOW_A_TITLE
    if scores.get(_HIVE_SEPARATOR) == _AGREES and not ours:
        return _HIVE_SEPARATOR  # Text does not hold it, as it may hold the others.
    best = [separator for separator, score in scores.items() if score == max(scores.values())]
    settled = usual in best and (ours or usual == "\t")
    if len(best) > 1 and scores[best[0]] == _AGREES and not settled:
        raise DataError(
            f"{path} could be separated by {' or by '.join(map(repr, best))}. Pass separator=."
        )
    found = usual if usual in best or not best else best[0]
    return spelt.get(found, found)


def _refuse_lookalikes(
    path: str, data: bytes, first: _Row, dialect: Dialect, options: CsvOptions
) -> None:
    """Files whose first row would pass for a header, or their lines for a column of text."""
    if dialect.separator == _HIVE_SEPARATOR and options.has_header:
        raise DataError(
            f"{path} has Hive's separator, and Hive writes no header. Pass has_header=False, and "
            "null_values='\\\\N' for its nulls. If it has a header, pass separator='\\x01'."
        )
    if len(first.fields) == 1 and first.fields[0].startswith(b"#") and not dialect.comment:
        for separator in _SEPARATORS:
            below = _first_rows(
                data, first.start, dialect._replace(separator=separator, comment="#")
            )
            if below and all(len(row.fields) > 1 for row in below):
                raise DataError(
                    f"{path} seems to start with comments. If so, pass comment_prefix='#' or "
                    f"skip_rows={options.skip_rows + count_lines(data[: below[0].start])}. "
                    "If not, pass separator=."
                )


def _groups_by_spaces(data: bytes, start: int, dialect: Dialect, options: CsvOptions) -> bool:
    encoding, value = options.encoding.of_blocks, grammar_of(dialect).value
    fields = (field for row in _rows(data, start, dialect) for field in row.fields)
    return bool(_SPACED_END.search(data.decode(encoding, "replace"))) and any(
        _SPACED_DECIMAL.fullmatch(value(field).decode(encoding, "replace")) for field in fields
    )


def _refuse_title(path: str, data: bytes, rows: list[_Row]) -> None:
    """A first row that heads fewer than half of the columns, above one that heads them all."""
    widest = max(row.filled for row in rows)
    fullest = next(row for row in rows if row.filled == widest)
    first = rows[0]
    narrow = len(first.fields) < len(fullest.fields)
    if narrow and 2 * sum(len(row.fields) == len(first.fields) for row in rows) > len(rows):
        return  # The first row is like most, so it is the other that is wrong.
    index_column = not first.fields[0].strip(b"\"' ") and first.filled == len(first.fields) - 1
    if 2 * first.filled <= widest and not index_column:
        lines = count_lines(data[: fullest.start])
        raise DataError(
            f"{path} seems to have a title above its header, since line {lines + 1} has "
            f"{widest} fields and the first row has {first.filled}. If so, pass skip_rows={lines}. "
            "If not, pass separator= or has_header=False."
        )


def _numbered(width: int, options: CsvOptions) -> tuple[str, ...]:
    numbered = tuple(f"column_{number}" for number in range(width))
    renames = len(options.schema) == width and not set(options.schema) <= set(numbered)
    return tuple(options.schema) if renames else numbered


def _named(headings: list[str]) -> tuple[tuple[str, ...], frozenset[str]]:
    names: dict[str, str] = {}
    given = set(headings)
    for number, heading in enumerate(headings):
        name = heading or "column"
        while name in names or (name != heading and (name in given or name == "column")):
            name = f"{name}_{number}"
        names[name] = heading
    return tuple(names), frozenset(name for name, heading in names.items() if not heading)
