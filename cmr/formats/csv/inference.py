"""The first pass over CSV files, which finds the columns' types and where records start.

A task whose split begins inside a file cannot know whether a quote is open there, so it guesses.
The guesses are then checked in order, each against where the split before it truly ended, and a
share that guessed wrong is looked at again.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import NamedTuple

import polars as pl

from cmr.errors import DataError
from cmr.formats.blocks import Block, BlockReader, Places, table_block_bytes
from cmr.formats.csv.header import Header, read_header
from cmr.formats.csv.options import CsvOptions
from cmr.formats.csv.rows import RecordScanner, parse
from cmr.formats.csv.types import Candidates, formats_for, narrow
from cmr.formats.splits import InputFile, Split
from cmr.formats.text_formats import FLOAT, INTEGER, TextFormat
from cmr.frames.schemas import is_text
from cmr.task.context import Task

_SMALL_BYTES = 16 << 10
_FIRST_BYTES = 64 << 10
_FEW_COLUMNS = 16


class Stretch(NamedTuple):
    """A split that begins and ends between records."""

    split: Split
    header: Header
    all_regular: bool


@dataclass
class Findings:
    stretches: list[Stretch] = field(default_factory=list)
    headers: dict[Header, str] = field(default_factory=dict)
    """Each header, with the path of a file that has it."""
    candidates: dict[str, Candidates] = field(default_factory=dict)
    guess: int | None = None
    """Where the first record was taken to start."""
    end: int | None = None
    """Where the record after the last one starts."""

    def add(self, name: str, candidates: Candidates) -> None:
        known = self.candidates.get(name)
        self.candidates[name] = known.merged(candidates) if known else candidates


@dataclass
class TypeFinder:
    options: CsvOptions
    columns: frozenset[str] | None

    def __call__(self, splits: list[Split], task: Task) -> Findings | None:
        """`None` after an error that may be the fault of a wrong guess."""
        guessing = bool(splits and splits[0].start)
        try:
            return _Pass(self, task).over(splits, guessing)
        except DataError:
            if guessing:
                return None
            raise

    def confirmed(
        self, shares: list[list[Split]], notes: list[Findings | None], task: Task
    ) -> Iterator[Findings]:
        position = 0
        for splits, found in zip(shares, notes, strict=True):
            if found is None or found.guess not in (None, position):
                first = splits[0]._replace(start=position)
                covered = first.stop is not None and position >= first.stop
                found = _Pass(self, task).over([first, *splits[1:]][covered:], guessing=False)
            position = position if found.end is None else found.end
            yield found


def first_candidates(
    file: InputFile, header: Header, reader: BlockReader, options: CsvOptions
) -> dict[str, Candidates | None]:
    """From the file's first rows, which the script can afford to read."""
    stop = header.rows_offset + _FIRST_BYTES
    blocks = reader.blocks(Split(file, 0, stop))
    scanner = RecordScanner(file.name, header, options, lambda record, error, line: None)
    rows = scanner.cut(blocks, header.rows_offset, lambda at: iter(()))
    types: dict[str, pl.DataType] = dict.fromkeys(header.names, pl.String())
    frame = parse(b"".join(some.data for some in rows), header, types, options.null_values)
    formats = formats_for(header, options)
    return {
        text.name: narrow(text, formats, header.semicolons, file.name)
        for text in frame.rechunk()
        if not is_text(options.schema[text.name])
    }


def with_header(
    split: Split, blocks: Iterator[Block], reader: BlockReader, options: CsvOptions
) -> tuple[Header | None, Iterator[Block]]:
    """A whole file is fetched only once."""
    opening = reader.blocks(Split(split.file))
    if split == Split(split.file):
        opening, blocks = _peeking(blocks)
    return read_header(split.file.name, opening, options), blocks


def lines_beyond(split: Split, reader: BlockReader, offset: int) -> Iterator[Block]:
    return iter(()) if split.stop is None else reader.blocks(Split(split.file, offset))


class _Pass:
    def __init__(self, finder: TypeFinder, task: Task) -> None:
        self._options, self._columns, self._task = finder.options, finder.columns, task
        self._reader = BlockReader(task.store, self._options.encoding, table_block_bytes(task))
        self._found = Findings()
        self._held: list[bytes] = []  # Small files are parsed together.
        self._held_bytes = 0
        self._held_from: tuple[Header, str] | None = None

    def over(self, splits: list[Split], guessing: bool) -> Findings:
        for split, blocks in self._reader.read(splits, self._task):
            header, blocks = with_header(split, blocks, self._reader, self._options)
            if header:
                self._found.headers.setdefault(header._replace(rows_offset=0), split.file.name)
                self._infer(split, header, blocks, guessing and bool(split.start))
        self._flush()
        del self._task.metrics["input_bytes"]  # They count when they are read for their rows.
        return self._found

    def _infer(self, split: Split, header: Header, blocks: Iterator[Block], guessing: bool) -> None:
        first = next(blocks, None)
        if first is None:
            self._found.end = None if split.start else header.rows_offset
            return
        scanner = RecordScanner(
            split.file.name, header, self._options, self._rejecter(split, guessing)
        )
        start = max(first.offset, header.rows_offset)
        if guessing:
            start = scanner.guess_start(first) if start > header.rows_offset else start
            self._found.guess = start
        beyond = partial(lines_beyond, split, self._reader)
        for rows in scanner.cut(chain([first], blocks), start, beyond):
            if rows.as_expected:
                settled = {header.names[number] for number in rows.as_expected}
                self._narrow_by_rows(rows.data, header, split.file.name, settled)
            else:
                self._hold(rows.data, header, split.file.name)
            scanner.expected = self._expected(header) if len(rows.data) > _SMALL_BYTES else {}
        self._found.end = scanner.position
        if scanner.position > start:
            exact = (
                split if split == Split(split.file) else Split(split.file, start, scanner.position)
            )
            self._found.stretches.append(Stretch(exact, header, scanner.all_regular))

    def _expected(self, header: Header) -> dict[int, str]:
        known = (self._found.candidates.get(name) for name in header.names)
        patterns = [candidates and candidates.safe_pattern for candidates in known]
        words = (null for null in self._options.null_values if null.isascii() and null.isalnum())
        nulls = "".join(f"|{word}" for word in words)
        return {number: pattern + nulls for number, pattern in enumerate(patterns) if pattern}

    def _rejecter(self, split: Split, guessing: bool) -> Callable[[object, DataError, int], None]:
        """Fail early where that is sure to be the outcome. Skips are counted by the second pass."""
        if guessing or self._task.may_skip:
            return lambda record, error, line: None
        return Places(split, self._task).reject

    def _hold(self, data: bytes, header: Header, path: str) -> None:
        if self._held_from and self._held_from[0] != header:
            self._flush()
        self._held_from = self._held_from or (header, path)
        self._held.append(data)
        self._held_bytes += len(data)
        if self._held_bytes >= self._reader.block_bytes // 2:
            self._flush()

    def _flush(self) -> None:
        if self._held_from:
            self._narrow_by_rows(b"".join(self._held), *self._held_from, settled=set())
        self._held, self._held_bytes, self._held_from = [], 0, None

    def _narrow_by_rows(self, data: bytes, header: Header, path: str, settled: set[str]) -> None:
        if names := [n for n in header.names if n not in settled and self._is_undecided(n, header)]:
            types: dict[str, pl.DataType] = dict.fromkeys(names, pl.String())
            alike: dict[tuple[TextFormat, ...] | None, list[pl.Series]] = {}
            for column in parse(data, header, types, self._options.null_values).rechunk():
                known = self._found.candidates.get(column.name)
                key = known.fitting if known and known.example else None
                alike.setdefault(key, []).append(column)
            for fitting, columns in alike.items():
                if not (fitting and len(columns) > _FEW_COLUMNS and _all_fit(columns, fitting)):
                    for column in columns:
                        self._narrow(column, header, path)

    def _is_undecided(self, name: str, header: Header) -> bool:
        """Whether more values could change how the column is read."""
        stated, known = self._options.schema.get(name), self._found.candidates.get(name)
        wanted = self._columns is None or name in self._columns or name in header.unnamed
        return wanted and not (stated and is_text(stated)) and not (known and not known.fitting)

    def _narrow(self, text: pl.Series, header: Header, path: str) -> None:
        known = self._found.candidates.get(text.name)
        formats = known.fitting if known else formats_for(header, self._options)
        if candidates := narrow(text, formats, header.semicolons, path):
            self._found.add(text.name, candidates)


def _all_fit(columns: list[pl.Series], formats: tuple[TextFormat, ...]) -> bool:
    """Whether the columns rule out no format. A wide file has too few rows to test each apart."""
    found = narrow(pl.concat([c.alias("") for c in columns], rechunk=True), formats, False, "")
    # Without the plain formats, the longest value has a say in the type.
    plain = FLOAT in formats or INTEGER in formats
    return not found or (plain and not found.padded and found.fitting == formats)


def _peeking(blocks: Iterator[Block]) -> tuple[Iterator[Block], Iterator[Block]]:
    """As `tee`, which would keep dozens of blocks alive."""
    seen: list[Block] = []

    def peek() -> Iterator[Block]:
        for block in blocks:
            seen.append(block)
            yield block

    def again() -> Iterator[Block]:
        while seen:
            yield seen.pop(0)
        yield from blocks

    return peek(), again()
