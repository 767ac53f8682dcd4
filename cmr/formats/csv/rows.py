"""Blocks of lines into regular CSV records: odd ones are mended, and bad ones reported."""

import codecs
import re
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice, takewhile

import polars as pl

from cmr.errors import DataError
from cmr.formats.blocks import MAX_LINE_BYTES, Block, count_lines
from cmr.formats.csv.grammar import grammar_of
from cmr.formats.csv.header import Header
from cmr.formats.csv.options import CsvOptions
from cmr.formats.csv.regular import Proof, Regular, count, regular_of

_WORTH_POLARS_BYTES = 64 << 10
_GUESS_BYTES = 64 << 10
_MOST_STEPS_BACK = 64
_HARMLESS_START = re.compile(rb'["0-9A-Za-wyz]')  # zlib starts with an x.


@dataclass
class Rows:
    """Regular records in UTF-8."""

    data: bytes
    regular: Regular
    marks: list[tuple[int, int]]
    """Offsets in the data, each with its line in the split."""
    as_expected: Collection[int] = ()
    """The columns whose values all match the scanner's patterns for them."""

    def located(self, rows: Iterable[int]) -> Iterator[tuple[str, int]]:
        """The text and the line of each of these rows, which ascend."""
        records, passed = self.regular.one.finditer(self.data), 0
        for row in rows:
            record, passed = next(islice(records, row - passed, None)), row + 1
            offset, line = self.marks[bisect_right(self.marks, record.start(), key=_first) - 1]
            line += count_lines(self.data[offset : record.start()])
            yield record[0].decode().rstrip("\r\n"), line


def _first(mark: tuple[int, int]) -> int:
    return mark[0]


def parse(
    data: bytes, header: Header, types: dict[str, pl.DataType], null_values: Sequence[str]
) -> pl.DataFrame:
    """Those of the named columns that the header has, or else its first."""
    numbers = [n for n, name in enumerate(header.names) if name in types] or [0]
    schema = {f"c{n}": types.get(name, pl.String()) for n, name in enumerate(header.names)}
    # Under a header, no first row can be taken for a byte-order mark or for compressed data.
    headed = not _HARMLESS_START.match(data)
    frame = pl.read_csv(
        header.separator.join(schema).encode() + b"\n" + data if headed else data,
        has_header=headed,
        columns=numbers,
        schema=schema,
        separator=header.separator,
        quote_char=header.dialect.regular.quote or None,
        null_values=list(null_values) or None,
    )
    frame.columns = [header.names[number] for number in numbers]
    return frame


@dataclass
class RecordScanner:
    """Finds one split's records. `position` ends up where the next split's first record starts."""

    path: str
    header: Header
    options: CsvOptions
    reject: Callable[[object, DataError, int], None]
    trusted: bool = False
    """Whether every record is already known to be regular."""

    expected: dict[int, str] = field(init=False, default_factory=dict)
    """Patterns for some columns, to be tried in the same scan that checks the records."""
    position: int = field(init=False, default=0)
    all_regular: bool = field(init=False, default=True)
    _line: int = field(init=False, default=0)

    def __post_init__(self) -> None:
        dialect, width = self.header.dialect, len(self.header.names)
        self._grammar = grammar_of(dialect)
        self._keep_blank = self.header.ours or self.options.keep_blank_rows
        self._regular = regular_of(dialect, width, self._keep_blank, self.header.heading)
        heading = self._utf8(self._grammar.unspaced(self.header.heading)) or b""
        self._in_utf8 = regular_of(dialect, width, self._keep_blank, heading)
        self._mended = regular_of(dialect.regular, width, True, b"")

    def guess_start(self, block: Block) -> int:
        """Where the first record starts, if the block may open inside a quoted field."""
        sample, quote = block.data[:_GUESS_BYTES], self.header.dialect.quote.encode()
        inside = self._grammar.record(quote + sample, 0) if quote else None
        starts = (
            [0, inside.end - 1] if inside and inside.fields and inside.end < len(sample) else [0]
        )

        def reach(at: int) -> int:
            while run := self._regular.run.match(sample, at):
                at = run.end()
            return at

        return block.offset + max(starts, key=reach)

    def cut(
        self, blocks: Iterable[Block], start: int, beyond: Callable[[int], Iterator[Block]]
    ) -> Iterator[Rows]:
        """`beyond` gives the lines from an offset past the split, to finish its last record."""
        self.position = start
        pending, wait_for = bytearray(), 0
        for data, offset in blocks:
            if offset < start:
                self._line += count_lines(data[: start - offset])
                data = data[start - offset :]
            if pending:
                pending += data
                if len(pending) < wait_for:  # Or a long record would be scanned too often.
                    continue
                data = bytes(pending)
            before = self.position
            yield from self._take(data, len(data), final=False)
            pending = bytearray(data[self.position - before :])
            wait_for = self._enough_to_retry(pending)
        yield from self._finish(pending, beyond)

    def _finish(
        self, pending: bytearray, beyond: Callable[[int], Iterator[Block]]
    ) -> Iterator[Rows]:
        stop = self.position + len(pending)
        further, final = beyond(stop), False
        while (before := self.position) < stop:
            yield from self._take(bytes(pending), stop - before, final)
            del pending[: self.position - before]
            wait_for = self._enough_to_retry(pending) if self.position < stop else 0
            while len(pending) < wait_for and not final:
                block = next(further, None)
                pending += block.data if block else b""
                final = block is None

    def _enough_to_retry(self, pending: bytearray) -> int:
        if len(pending) > MAX_LINE_BYTES:
            raise DataError(
                f"{self.path}: the record at byte {self.position:,} is longer than the limit of "
                f"{MAX_LINE_BYTES >> 20} MiB. Look there for a quote that is never closed."
            )
        return min(2 * len(pending), MAX_LINE_BYTES + 1)

    def _take(self, data: bytes, limit: int, final: bool) -> Iterator[Rows]:
        """The whole records that start before the limit."""
        worth = self.trusted or limit >= _WORTH_POLARS_BYTES
        end = _balanced_end(data, limit, self.header.dialect.quote.encode()) if worth else 0
        whole = self._utf8(self._grammar.unspaced(data[:end]))
        if whole and (proof := self._proof(whole)):
            yield Rows(whole, self._mended, [(0, self._line)], proof.as_expected)
            self.position, self._line = self.position + end, self._line + proof.lines
            data, limit = data[end:], limit - end
        if limit and (rows := self._take_slowly(data, limit, final)).data:
            yield rows

    def _proof(self, utf8: bytes) -> Proof | None:
        if self.trusted and b"\r" not in utf8:
            return Proof(count(utf8, b"\n"))
        return self._in_utf8.prove(utf8, self.expected)

    def _take_slowly(self, data: bytes, limit: int, final: bool) -> Rows:
        decodes = self._utf8(data) is not None
        taken, marks, at = bytearray(), [], 0
        while at < limit:
            if decodes and (run := self._regular.run.match(data, at, limit)):
                end, made = run.end(), self._utf8(self._grammar.unspaced(run[0])) or b""
            elif odd := self._odd_record(data, at, final):
                end, made = odd
            else:
                break
            if made:
                marks.append((len(taken), self._line))
                taken += made
            self.position += end - at
            self._line += count_lines(data[at:end])
            at = end
        return Rows(bytes(taken), self._mended, marks)

    def _odd_record(self, data: bytes, at: int, final: bool) -> tuple[int, bytes] | None:
        """Where it ends and its regular form, if it has one. `None` if more data may close it."""
        grammar, width = self._grammar, len(self.header.names)
        if (record := grammar.record(data, at, final)) is None:
            return None
        self.all_regular = False
        (fields, end), text = record, data[at : record.end]
        if fields is None:
            problem = "A quoted field is never closed, or has text after its closing quote."
            return self._bad(text, DataError(problem + grammar.advice(text)), end)
        if all(map(grammar.is_blank, fields)) and not (self._keep_blank and len(fields) == width):
            return end, b""
        if text.rstrip(b"\r\n").removeprefix(codecs.BOM_UTF8) == (self.header.heading or None):
            problem = "The header is repeated, as where files were joined into one."
            return self._bad(text, DataError(problem), end)
        if self.header.dialect.doubts_quotes:
            self._refuse_swallowing(text)
        spare = takewhile(self.header.unnamed.__contains__, reversed(self.header.names))
        if len(fields) < width - len(list(spare)) or any(fields[width:]):
            problem = f"{len(fields)} field{'s' * (len(fields) > 1)} where the header has {width}."
            return self._bad(text, DataError(problem + grammar.advice(text)), end)
        fields = [*map(grammar.regular, fields[:width]), *[b""] * (width - len(fields))]
        made = self._utf8(grammar.separator.join(fields) + b"\n")
        if made is None:
            return self._bad(text, self.options.encoding.refusal("The row"), end)
        return end, made

    def _refuse_swallowing(self, record: bytes) -> None:
        """Fail if quotes enclose what look like rows. To skip that record would lose them."""
        grammar, separators = self._grammar, len(self.header.names) - 1
        for quoted in grammar.quoted.findall(record) if separators else ():
            if grammar.separator in quoted and count_lines(quoted) > 1:
                rows = sum(n.count(grammar.separator) == separators for n in record.splitlines())
                if rows > 1:
                    raise DataError(
                        f"{self.path}: the quotes in the record at byte {self.position:,} enclose "
                        f"lines that look like rows: {record[:100].decode(errors='replace')!r}. "
                        "Pass quote_char=None if quotes are ordinary characters, or "
                        "quote_char='\"' if that is one record."
                    )

    def _bad(self, record: bytes, error: DataError, end: int) -> tuple[int, bytes]:
        text = record.decode(self.options.encoding.of_blocks, "backslashreplace")
        self.reject(text.rstrip("\r\n"), error, self._line)
        return end, b""

    def _utf8(self, data: bytes) -> bytes | None:
        return self.options.encoding.as_utf8(data)


def _balanced_end(data: bytes, limit: int, quote: bytes) -> int:
    """The last line end with an even number of quotes before it, if that is near. Or else 0."""
    end = data.rfind(b"\n", 0, limit) + 1
    quotes = count(data, quote) - data.count(quote, end) if quote else 0
    for _ in range(_MOST_STEPS_BACK):
        if quotes % 2 == 0:
            return end
        earlier = data.rfind(b"\n", 0, data.rfind(quote, 0, end)) + 1
        quotes, end = quotes - data.count(quote, earlier, end), earlier
    return 0
