"""Where one task's records end and the next one's begin, with no pass over the file before them.

A line may start a record, or continue a field. Each of those readings is followed until it proves
impossible or meets the others, and a record starts there whichever was true. Both tasks find that
same seam. Only a long run of rows with no closing quote is taken on trust, and the earlier task,
which knows the truth when it gets there, checks it.
"""

from collections.abc import Iterator

from cmr.formats.blocks import MAX_LINE_BYTES, Block, BlockReader, count_lines
from cmr.formats.csv.grammar import Grammar, grammar_of
from cmr.formats.csv.header import Header
from cmr.formats.splits import InputFile, Split

TRUSTED_BYTES = 256 << 10


def between_seams(split: Split, header: Header, reader: BlockReader) -> Split:
    file, start, stop = split
    return Split(
        file, _seam(file, start, header, reader), stop and _seam(file, stop, header, reader)
    )


def _seam(file: InputFile, offset: int, header: Header, reader: BlockReader) -> int:
    if offset <= header.rows_offset:
        return header.rows_offset
    start, grammar = file.size, grammar_of(header.dialect)
    for (data, start), final in _ever_more(reader.blocks(Split(file, offset))):
        ends = _first_ends(grammar, data, final)
        if ends is None:
            if len(data) > TRUSTED_BYTES and _looks_like_rows(data, header):
                break
        elif (met := _meeting(grammar, data, ends, final)) is not None:
            return start + met
    return start


def _ever_more(blocks: Iterator[Block]) -> Iterator[tuple[Block, bool]]:
    """All the lines so far, each time that they have doubled, and whether that is all of them."""
    data, start, tried = bytearray(), 0, 0
    for block in blocks:
        start = start if data else block.offset
        data += block.data
        if len(data) > min(2 * tried, TRUSTED_BYTES if tried <= TRUSTED_BYTES else MAX_LINE_BYTES):
            yield Block(bytes(data), start), False
            if (tried := len(data)) > MAX_LINE_BYTES:
                return
    if data:
        yield Block(bytes(data), start), True


def _first_ends(grammar: Grammar, data: bytes, final: bool) -> set[int] | None:
    """Where the first record starts, by each possible reading. `None` if one is still open."""
    ends, dialect = {0}, grammar.dialect
    for opening in filter(None, (dialect.quote, dialect.escape and dialect.escape + "\n")):
        record = grammar.record(opening.encode() + data, 0, final)
        if record is None:
            return None
        if record.fields is not None:
            ends.add(record.end - len(opening))
    return ends


def _meeting(grammar: Grammar, data: bytes, ends: set[int], final: bool) -> int | None:
    while len(ends) > 1:
        ends.remove(at := min(ends))
        if (record := grammar.record(data, at, final)) is None:
            return None
        ends.add(record.end)
    return ends.pop()


def _looks_like_rows(data: bytes, header: Header) -> bool:
    expected = count_lines(data) * (len(header.names) - 1)
    return abs(data.count(header.separator.encode()) - expected) <= expected // 50
