"""The first pass over JSON Lines files, which finds one schema that holds every row."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import polars as pl

from cmr.errors import DataError
from cmr.formats import json_framing, json_rows
from cmr.formats.blocks import BlockReader, Places, count_lines, table_block_bytes
from cmr.formats.encodings import Encoding
from cmr.formats.json_rows import MAX_FIELDS, Reject, Row, as_written
from cmr.formats.json_shapes import JsonShape
from cmr.formats.splits import Split
from cmr.frames.framing import NO_COLUMN
from cmr.frames.inference import Inference
from cmr.frames.nesting import Path, nested_types
from cmr.frames.schemas import conform
from cmr.task.context import Task

_ROWS_AT_ONCE = 2000
_ROWS_TO_LEARN_FROM = 100
_MOST_LESSONS_PER_BLOCK = 8


@dataclass(frozen=True)
class JsonParser:
    stated: pl.Schema = field(hash=False)
    encoding: Encoding

    @cached_property
    def written(self) -> dict[str, pl.DataType]:
        return {name: as_written(dtype) for name, dtype in self.stated.items()}

    def blocks(
        self, splits: list[Split], block_bytes: int, task: Task
    ) -> Iterator[tuple[bytes, int, Places]]:
        """Each with the number of its first line."""
        reader = BlockReader(task.store, self.encoding, block_bytes, json_framing.ROWS)
        for split, blocks in reader.read(splits, task):
            places, line = Places(split, task), 0
            for block in blocks:
                yield block.data, line, places
                line += count_lines(block.data)

    def text(self, data: bytes) -> pl.Series | None:
        """`None` if only the exact path can tell its lines apart, or decode them."""
        if b"\r" not in data or data.count(b"\r") == data.count(b"\r\n"):
            with suppress(UnicodeDecodeError):
                return pl.Series([data.decode(self.encoding.of_blocks)])
        return None

    def rows(self, lines: Iterable[tuple[int, bytes]], reject: Reject) -> Iterator[list[Row]]:
        as_text = [name for name, dtype in self.written.items() if dtype == pl.String]

        def each() -> Iterator[Row]:
            for number, line in lines:
                try:
                    if (text := line.decode(self.encoding.of_blocks)).strip():
                        yield from json_rows.rows_in(text, number, as_text)
                except UnicodeDecodeError:
                    reject(line, self.encoding.refusal("The line"), number)
                except DataError as error:
                    reject(text, error, number)

        rows = each()
        return iter(lambda: list(islice(rows, _ROWS_AT_ONCE)), [])


class Found(NamedTuple):
    inference: Inference
    all_safe: bool
    """Whether Polars can parse every line under that schema."""


class _Learner:
    """Widens a schema by the lines that it does not yet admit."""

    def __init__(self, parser: JsonParser) -> None:
        self._parser = parser
        self._names: set[str] = set()
        self.inference = Inference()
        self.shape, self.all_safe = JsonShape(pl.Schema()), True

    def study(self, data: bytes, first_line: int, places: Places) -> None:
        text = self._parser.text(data)
        strange: Iterable[int] | None = None
        for _ in range(_MOST_LESSONS_PER_BLOCK if text is not None else 0):
            assert text is not None
            if self.shape.admits(text).item():
                return
            lines = text.str.split("\n").explode()
            strange, before = (~self.shape.admits(lines)).arg_true(), self.shape
            some = ((n, lines[n]) for n in islice(strange, _ROWS_TO_LEARN_FROM))
            encoding = self._parser.encoding.of_blocks
            self._learn(((first_line + n, line.encode(encoding)) for n, line in some), places)
            if self.shape is before:
                break
        self.all_safe = False
        raw = data.splitlines()
        numbers = range(len(raw)) if strange is None else (n for n in strange if n < len(raw))
        self._learn(((first_line + n, raw[n]) for n in numbers), places)

    def _learn(self, lines: Iterable[tuple[int, bytes]], places: Places) -> None:
        # Skips are counted by the second pass. Where there can be none, fail now.
        reject: Reject = (lambda *_: None) if places.task.may_skip else places.reject
        written = self._parser.written
        for rows in self._parser.rows(lines, reject):
            for row in rows:  # A stated column keeps its place, but has no say in its type.
                row.record.update(dict.fromkeys(written.keys() & row.record.keys()))
                json_rows.field_names(row.record, self._names)
            if len(self._names) > MAX_FIELDS:
                raise too_many_fields(places.split.file.name)
            for row, frame in json_rows.frames_of(rows, lambda frame: frame, reject):
                types = {n: written.get(n, t) for n, t in frame.schema.items() if n != NO_COLUMN}
                self._widen(conform(frame, types), places, row.line)

    def _widen(self, frame: pl.DataFrame, places: Places, line: int) -> None:
        try:
            self.inference.add(frame)
        except DataError as error:
            raise conflict(places.from_line(line), error) from None
        schema, ruled_out = self.inference.common, self.inference.ruled_out
        # The first negative number must be seen, in case another line has one that needs UInt64.
        unsigned = {
            path
            for path in integer_paths(schema)
            if (path, pl.UInt64()) not in ruled_out and path[0] not in self._parser.stated
        }
        if (schema, unsigned) != (self.shape.schema, self.shape.unsigned):
            # A float holds fewer of the integers that were admitted before.
            self.all_safe &= integer_paths(self.shape.schema) <= integer_paths(schema)
            self.shape = JsonShape(schema, unsigned)


def infer(parser: JsonParser, splits: list[Split], task: Task) -> Found:
    learner = _Learner(parser)
    for data, line, places in parser.blocks(splits, table_block_bytes(task), task):
        learner.study(data, line, places)
    del task.metrics["input_bytes"]  # They count when they are read for their rows.
    return Found(learner.inference, learner.all_safe)


def leaf_types(schema: Mapping[str, pl.DataType]) -> dict[Path, pl.DataType]:
    return {path: t for path, t in nested_types(pl.Struct(schema)) if not t.is_nested()}


def integer_paths(schema: pl.Schema) -> set[Path]:
    return {path for path, dtype in leaf_types(schema).items() if dtype == pl.Int64}


def conflict(place: str, error: DataError) -> DataError:
    return DataError(f"{place}: {error} Or read it as text, by naming it in schema= as pl.String.")


def too_many_fields(place: str) -> DataError:
    return DataError(
        f"{place} takes the rows past the limit of {MAX_FIELDS:,} different fields. If an object's "
        "keys are data, read it as text, by naming it in schema= as pl.String."
    )
