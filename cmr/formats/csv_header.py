"""How one CSV file begins: its separator, its columns, and where its rows start."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from cmr.errors import DataError
from cmr.formats.blocks import Block, count_lines, line_at
from cmr.formats.csv_grammar import grammar_of, is_blank, unquoted
from cmr.formats.csv_options import CsvOptions
from cmr.formats.output_folders import OUR_PART

MAX_COLUMNS = 20_000
_SEPARATORS = ",;\t|"
_SAMPLE_BYTES = 64 << 10
_SAMPLE_ROWS = 20
_BELOW_A_TITLE, _AGREES = 1, 2
_EXCELS_HINT = re.compile(rb'"?sep=([^\w"\r\n])"?(?:\r\n?|\n)')
_TSV = re.compile(r"\.(tsv|tab)(\.\w+)?$", re.IGNORECASE)


class Header(NamedTuple):
    separator: str
    names: tuple[str, ...]
    unnamed: frozenset[str]
    """Columns with an empty heading, which are dropped if they hold nothing."""
    rows_offset: int
    ours: bool
    """A file that we wrote has no padding, title or local spelling, and a blank row is a row."""


class _Row(NamedTuple):
    fields: list[bytes]
    start: int
    end: int

    @property
    def filled(self) -> int:
        return sum(not is_blank(field) for field in self.fields)


def read_header(path: str, blocks: Iterable[Block], options: CsvOptions) -> Header | None:
    """`None` for a file with nothing in it."""
    data, offset = _sample(iter(blocks), options.skip_rows)
    ours = bool(OUR_PART.fullmatch(path.rpartition("/")[2]))
    hint = _EXCELS_HINT.match(data)
    start = hint.end() if hint else 0
    if b"\0" in line_at(data, start) and options.separator != "\0":
        raise options.encoding.refusal(path)
    separator = options.separator or (hint and hint[1].decode("latin-1"))
    separator = separator or _find_separator(path, data, start, ours)
    rows = _rows(data, start, separator)
    if not rows:
        if data[start:].strip(b' \r\n"' + separator.encode()):
            raise DataError(f"{path}: the first row has a quote out of place. Pass skip_rows=.")
        return None
    if len(rows[0].fields) > MAX_COLUMNS:
        raise DataError(f"{path} has more than the limit of {MAX_COLUMNS:,} columns.")
    if not options.has_header:
        names = _numbered(len(rows[0].fields), options)
        return Header(separator, names, frozenset(), offset + start, ours)
    if not ours and not options.skip_rows:
        _refuse_title(path, data, rows)
    try:
        headings = [unquoted(f if ours else f.strip()) for f in rows[0].fields]
        texts = [heading.decode(options.encoding.of_blocks) for heading in headings]
    except UnicodeDecodeError:
        raise options.encoding.refusal(f"The header of {path}") from None
    names, unnamed = _named(texts if ours else [text.strip() for text in texts])
    return Header(separator, names, unnamed, offset + rows[0].end, ours)


def _sample(blocks: Iterator[Block], skip_lines: int) -> Block:
    """The same lines, however the file is cut into blocks."""
    data, offset = b"", 0
    for block in blocks:
        at = 0
        while skip_lines and at < len(block.data):
            at, skip_lines = at + len(line_at(block.data, at)), skip_lines - 1
        if not data:
            offset = block.offset + at
        data += block.data[at:]
        if len(data) > _SAMPLE_BYTES and data.strip():
            enough = len(data) - len(data.lstrip()) + _SAMPLE_BYTES
            if len(data) > enough:
                return Block(data[: enough + len(line_at(data, enough))], offset)
    return Block(data, offset)


def _rows(data: bytes, at: int, separator: str) -> list[_Row]:
    def rows(at: int) -> Iterator[_Row]:
        while at < len(data) and (record := grammar_of(separator).record(data, at)):
            if record.fields is None:
                return
            if not all(map(is_blank, record.fields)):
                yield _Row(record.fields, at, record.end)
            at = record.end

    return list(islice(rows(at), _SAMPLE_ROWS))


def _find_separator(path: str, data: bytes, start: int, ours: bool) -> str:
    """The one that cuts the first row and most of the next into the same number of fields."""
    usual = "\t" if _TSV.search(path) else ","
    scores = {}
    for separator in _SEPARATORS:
        if separator.encode() in data and (rows := _rows(data, start, separator)):
            widths = [len(row.fields) for row in rows]
            if widths[0] > 1:
                scores[separator] = _AGREES if 2 * widths.count(widths[0]) > len(widths) else 0
            elif not ours and widths[-1] > 1 and widths.count(widths[-1]) > len(widths) // 2:
                scores[separator] = _BELOW_A_TITLE
    best = [separator for separator, score in scores.items() if score == max(scores.values())]
    settled = usual in best and (ours or usual == "\t")
    if len(best) > 1 and scores[best[0]] == _AGREES and not settled:
        raise DataError(
            f"{path} could be separated by {' or by '.join(map(repr, best))}. Pass separator=."
        )
    return usual if usual in best or not best else best[0]


def _refuse_title(path: str, data: bytes, rows: list[_Row]) -> None:
    """A first row that heads fewer than half of the columns, above one that heads them all."""
    widest = max(row.filled for row in rows)
    fullest = next(row for row in rows if row.filled == widest)
    first = rows[0]
    narrow = len(first.fields) < len(fullest.fields)
    if narrow and 2 * sum(len(row.fields) == len(first.fields) for row in rows) > len(rows):
        return  # The first row is like most, so it is the other that is wrong.
    index_column = is_blank(first.fields[0]) and first.filled == len(first.fields) - 1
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
