"""Splits of text files as blocks of whole lines. A line belongs to the split that it starts in.

A line ends as it does for Python's `open`: at LF, CRLF or CR.
"""

import codecs
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, islice
from typing import NamedTuple

from cmr.errors import DataError
from cmr.formats import streams
from cmr.formats.compression import TYPICAL_RATIO, codec_in, codec_of, decompressed, peeked
from cmr.formats.damage import DamagedError, suggesting_a_skip_in
from cmr.formats.decompressors import ZIP
from cmr.formats.encodings import Encoding
from cmr.formats.splits import Extent, InputFile, Split
from cmr.services.interfaces import Entry, Span, Store, is_remote
from cmr.task.context import Task

MAX_LINE_BYTES = 64 << 20
SAMPLE_BYTES = 16 << 10
_LARGEST_REQUEST_BYTES = 16 << 20
_LARGEST_TABLE_BLOCK_BYTES = 4 << 20
_OVERSHOOT_BYTES = 16 << 10  # Nearly always enough to finish a split's last line.
_LONGEST_RECOUNT_BYTES = 256 << 20
_LINE_END = re.compile(rb"\r\n?|\n")


def line_extent(entry: Entry, encoding: Encoding) -> Extent:
    if codec_of(entry.url, encoding.compression):
        return Extent(1, entry.size * TYPICAL_RATIO)
    return Extent(entry.size if encoding.splittable else 1, entry.size)


def table_block_bytes(task: Task) -> int:
    """Text grows several times over as it becomes a frame."""
    return min(task.budget_bytes // 128, _LARGEST_TABLE_BLOCK_BYTES)


def request_bytes(budget_bytes: int) -> int:
    """Requests to S3 are expensive, and many are in flight at once."""
    return min(max(budget_bytes // 96, 64 << 10), _LARGEST_REQUEST_BYTES)


class Framing(NamedTuple):
    """For a format whose records need not be lines."""

    is_needed: Callable[[bytes], bool]
    """Given the file's first `SAMPLE_BYTES`."""
    as_lines: Callable[[Iterator[bytes], str], Iterator[bytes]]


class Block(NamedTuple):
    data: bytes
    offset: int
    """In the file, once that is decompressed."""


@dataclass
class Places:
    """Names a line, given its number from 0 among those of a split."""

    split: Split
    task: Task

    def __call__(self, line: int) -> str:
        file, start, _ = self.split
        if start > _LONGEST_RECOUNT_BYTES:
            return f"{file.name}, line {line + 1:,} of those from byte {start:,}"
        return f"{file.name}, line {self._lines_before + line + 1:,}"

    def from_line(self, line: int) -> str:
        """For a frame, whose rows no longer know their lines."""
        return f"{self(line)} or soon after"

    def reject(self, record: object, error: DataError, line: int) -> None:
        self.task.reject(record, error, self(line))

    @cached_property
    def _lines_before(self) -> int:
        if not self.split.start:
            return 0
        reader = BlockReader(self.task.store, Encoding(), 1 << 20)
        blocks = reader.blocks(Split(self.split.file, 0, self.split.start))
        return sum(count_lines(block.data) for block in blocks)


def line_at(data: bytes, start: int) -> bytes:
    """The rest of the line, with its ending."""
    return data[start : _line_end(data, start) or None]


def count_lines(data: bytes) -> int:
    unfinished = not data.endswith((b"\n", b"\r")) and bool(data)
    lone_returns = data.count(b"\r") - data.count(b"\r\n") if b"\r" in data else 0
    return data.count(b"\n") + lone_returns + unfinished


@dataclass
class BlockReader:
    store: Store
    encoding: Encoding
    block_bytes: int
    framing: Framing | None = None

    def can_cut(self, sample: bytes) -> bool:
        """Whether a file that begins so can be read from its middle."""
        bare = sample.removeprefix(codecs.BOM_UTF8)
        return not (codec_in(sample) or (self.framing and self.framing.is_needed(bare)))

    def read(self, splits: Sequence[Split], task: Task) -> Iterator[tuple[Split, Iterator[Block]]]:
        """Each split's blocks, to be used before the next split's. Fetching runs ahead of both."""
        return ((split, self._blocks(split, pieces)) for split, pieces in self._fetch(splits, task))

    def damage_in(
        self, splits: Sequence[Split], task: Task
    ) -> Iterator[tuple[InputFile, DamagedError]]:
        """Those of the files that do not decompress to their end."""
        for (file, _, _), pieces in self._fetch(splits, task):
            try:
                deque(self._decompressed(file, pieces)[1], maxlen=0)
            except DamagedError as error:
                yield file, error

    def _fetch(
        self, splits: Sequence[Split], task: Task
    ) -> Iterator[tuple[Split, Iterator[bytes]]]:
        spans = [self._spans(split, task.budget_bytes) for split in splits]
        fetched = self.store.get_all(chain.from_iterable(spans))
        for split, its_spans in zip(splits, spans, strict=True):
            pieces = islice(fetched, len(its_spans))
            stop = split.file.size if split.stop is None else split.stop
            task.metrics["input_bytes"] += stop - split.start
            rest = self._on_demand(split.file, its_spans[-1].stop or 0)
            yield split, chain(pieces, rest)
            deque(pieces, maxlen=0)

    def blocks(self, split: Split) -> Iterator[Block]:
        """For a caller that may want only the first few: nothing is fetched ahead."""
        return self._blocks(split, self._on_demand(split.file, max(split.start - 1, 0)))

    def _spans(self, split: Split, budget_bytes: int) -> list[Span]:
        file, start, stop = split
        stop = file.size if stop is None else min(stop + _OVERSHOOT_BYTES, file.size)
        if codec_of(file.name, self.encoding.compression) is ZIP:  # It is read by its directory.
            stop = min(stop, _OVERSHOOT_BYTES)
        step = request_bytes(budget_bytes) if is_remote(file.source.url) else self.block_bytes
        starts = range(max(start - 1, 0), max(stop, 1), step)
        return [file.span(at, min(at + step, stop)) for at in starts]

    def _on_demand(self, file: InputFile, start: int) -> Iterator[bytes]:
        step = _OVERSHOOT_BYTES
        while start < file.size:
            yield self.store.get(file.span(start, start + step))
            start, step = start + step, min(step * 4, _LARGEST_REQUEST_BYTES)

    def _decompressed(
        self, file: InputFile, pieces: Iterator[bytes]
    ) -> tuple[bool, Iterator[bytes]]:
        open_file = partial(streams.opened, file, self.store)
        return decompressed(pieces, file.name, self.encoding.compression, open_file)

    def _as_lines(self, split: Split, pieces: Iterator[bytes]) -> Iterator[bytes]:
        """For a split that begins its file."""
        name = split.file.name
        changed, pieces = self._decompressed(split.file, pieces)
        if not self.encoding.splittable:
            pieces = self.encoding.transcoded(pieces, name)
        if self.framing:
            sample, pieces = peeked(pieces, SAMPLE_BYTES)
            if self.framing.is_needed(sample.removeprefix(codecs.BOM_UTF8)):
                first = next(pieces).removeprefix(codecs.BOM_UTF8)
                changed, pieces = True, self.framing.as_lines(chain([first], pieces), name)
        if changed and split.stop is not None and split.file.cut:
            raise DataError(
                f"{name} cannot be read from its middle, which its name does not show. Pass "
                "compression= if it is compressed, or else a split_bytes of more than its size."
            )
        yield from pieces

    def _blocks(self, split: Split, pieces: Iterator[bytes]) -> Iterator[Block]:
        if not split.start:
            pieces = suggesting_a_skip_in(self._as_lines(split, pieces))
        for data, offset in _whole_lines(_steps(pieces, self.block_bytes), split):
            if not offset and self.encoding.of_blocks == "utf-8":
                bare = data.removeprefix(codecs.BOM_UTF8)
                data, offset = bare, len(data) - len(bare)
            if data:
                yield Block(data, offset)


def _steps(pieces: Iterable[bytes], step: int) -> Iterator[bytes]:
    """Pieces no larger than about `step`, with no CRLF cut in two."""
    carried = b""
    for piece in pieces:
        for at in range(0, len(piece), step):
            data = carried + piece[at : at + step]
            data, carried = (data[:-1], b"\r") if data.endswith(b"\r") else (data, b"")
            yield data
    yield carried


def _whole_lines(pieces: Iterable[bytes], split: Split) -> Iterator[Block]:
    """The pieces begin one byte before the split, which shows whether a line starts with it."""
    end = max(split.start - 1, 0)
    start = None if split.start else 0  # Of the line in hand, once one of ours has begun.
    held: list[bytes | memoryview] = []
    for piece in pieces:
        offset, end = end, end + len(piece)
        first = _line_end(piece, 0)
        if start is None:
            start = offset + first if first else None
            if split.stop is not None and (end if start is None else start) >= split.stop:
                return
            if start is None:
                continue
        elif (offset + first if first else end) - start > MAX_LINE_BYTES:
            raise DataError(
                f"{split.file.name}: the line at byte {start:,} is longer than the limit of "
                f"{MAX_LINE_BYTES >> 20} MiB. If the file is not made of lines, use read_files."
            )
        begin = max(start - offset, 0)
        last = 0 if split.stop is None else _line_end(piece, max(split.stop - 1 - offset, 0))
        cut = last or _last_line_end(piece)
        if cut > begin:
            data, held = b"".join([*held, memoryview(piece)[begin:cut]]), []
            yield Block(data, start)
            start, begin = offset + cut, cut
        if last:
            return
        held.append(piece[begin:])
    if start is not None:
        yield Block(b"".join(held), start)


def _line_end(data: bytes, start: int) -> int:
    """Just past the first line ending from there on, or 0."""
    match = _LINE_END.search(data, start)
    return match.end() if match else 0


def _last_line_end(data: bytes) -> int:
    newline = data.rfind(b"\n")
    return max(newline, data.rfind(b"\r", newline + 1)) + 1
