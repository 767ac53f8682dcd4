"""JSON Lines files as a table. A first pass finds one schema that holds every row."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from typing import Any, NamedTuple

import polars as pl

from cmr.dataflow.builder import Builder, Demand, Stream
from cmr.dataflow.flows import Flow
from cmr.errors import DataError
from cmr.formats import json_rows
from cmr.formats.blocks import BlockReader, Places, count_lines, share_lines, table_block_bytes
from cmr.formats.encodings import Encoding
from cmr.formats.framing import NO_COLUMN, at_least_one
from cmr.formats.hive import Hive
from cmr.formats.json_rows import MAX_FIELDS, Reject, Row, as_stated, as_written
from cmr.formats.json_shapes import Shape
from cmr.formats.listing import list_files
from cmr.formats.splits import Shares, Split, Survey
from cmr.formats.stated_types import checked_schema
from cmr.frames.chunks import TableNode
from cmr.frames.inference import Inference
from cmr.frames.nesting import Path, nested_types
from cmr.frames.schemas import conform
from cmr.task.context import Part, Task

_ROWS_AT_ONCE = 2000
_ROWS_TO_LEARN_FROM = 100
_MOST_LESSONS_PER_BLOCK = 8
_FIELDS_IN_A_USUAL_ROW = 64


class JsonlSource(TableNode):
    def __init__(
        self,
        patterns: Sequence[str],
        schema: Mapping[str, Any] | None = None,
        encoding: str = "utf-8",
    ) -> None:
        self.patterns = patterns
        self.parser = _Parser(checked_schema(schema), Encoding.checked(encoding))

    def compile(self, builder: Builder, inputs: list[Stream], demand: Demand) -> Stream:
        listing = list_files(builder, self.patterns)
        shares, size = share_lines(builder, self.patterns, listing.entries, self.parser.encoding)
        stage = Survey(shares, partial(_survey, self.parser)).add_to(builder)
        hive = Hive.of(listing, self.parser.stated)
        flow = JsonlFrames(shares, self.parser, stage, hive, Demand(demand.columns, demand.exact))
        return Stream(flow, size, parts=shares.count)


@dataclass
class _Parser:
    stated: pl.Schema
    encoding: Encoding

    @cached_property
    def written(self) -> dict[str, pl.DataType]:
        return {name: as_written(dtype) for name, dtype in self.stated.items()}

    def blocks(
        self, splits: list[Split], block_bytes: int, task: Task
    ) -> Iterator[tuple[bytes, int, Places]]:
        """Each with the number of its first line."""
        for split, blocks in BlockReader(task.store, self.encoding, block_bytes).read(splits, task):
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
                        yield Row(json_rows.record_of(text, as_text), text, number)
                except UnicodeDecodeError:
                    reject(line, self.encoding.refusal("The line"), number)
                except DataError as error:
                    reject(text, error, number)

        rows = each()
        return iter(lambda: list(islice(rows, _ROWS_AT_ONCE)), [])


class _Found(NamedTuple):
    inference: Inference
    all_safe: bool
    """Whether Polars can parse every line under that schema."""


class _Learner:
    """Widens a schema by the lines that it does not yet admit."""

    def __init__(self, parser: _Parser) -> None:
        self._parser = parser
        self._names: set[str] = set()
        self.inference = Inference()
        self.shape, self.all_safe = Shape(pl.Schema()), True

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
                raise _too_many_fields(places.split.file.name)
            for row, frame in json_rows.frames_of(rows, lambda frame: frame, reject):
                types = {n: written.get(n, t) for n, t in frame.schema.items() if n != NO_COLUMN}
                self._widen(conform(frame, types), places, row.line)

    def _widen(self, frame: pl.DataFrame, places: Places, line: int) -> None:
        try:
            self.inference.add(frame)
        except DataError as error:
            raise _conflict(places.from_line(line), error) from None
        schema, ruled_out = self.inference.common, self.inference.ruled_out
        # The first negative number must be seen, in case another line has one that needs UInt64.
        unsigned = {
            path
            for path in _integers(schema)
            if (path, pl.UInt64()) not in ruled_out and path[0] not in self._parser.stated
        }
        if (schema, unsigned) != (self.shape.schema, self.shape.unsigned):
            # A float holds fewer of the integers that were admitted before.
            self.all_safe &= _integers(self.shape.schema) <= _integers(schema)
            self.shape = Shape(schema, unsigned)


def _survey(parser: _Parser, splits: list[Split], task: Task) -> _Found:
    learner = _Learner(parser)
    for data, line, places in parser.blocks(splits, table_block_bytes(task), task):
        learner.study(data, line, places)
    del task.metrics["input_bytes"]  # They count when they are read for their rows.
    return _Found(learner.inference, learner.all_safe)


def _leaves(schema: Mapping[str, pl.DataType]) -> dict[Path, pl.DataType]:
    return {path: t for path, t in nested_types(pl.Struct(schema)) if not t.is_nested()}


def _integers(schema: pl.Schema) -> set[Path]:
    return {path for path, dtype in _leaves(schema).items() if dtype == pl.Int64}


def _conflict(place: str, error: DataError) -> DataError:
    return DataError(f"{place}: {error} Or read it as text, by naming it in schema= as pl.String.")


def _too_many_fields(place: str) -> DataError:
    return DataError(
        f"{place} takes the rows past the limit of {MAX_FIELDS:,} different fields. If an object's "
        "keys are data, read it as text, by naming it in schema= as pl.String."
    )


class _Table(NamedTuple):
    written: pl.Schema
    """Every column, as JSON holds it."""
    hive: Hive
    schema: pl.Schema


@dataclass
class JsonlFrames(Flow[pl.DataFrame]):
    shares: Shares
    parser: _Parser
    stage: int
    hive: Hive
    demand: Demand

    def plan(self, task: Task) -> list[Part]:
        parts = list(zip(self.shares.parts(task), task.notes(self.stage), strict=True))
        whole = Inference()
        for part, found in parts:
            try:
                whole.merge(found.inference)
            except DataError as error:
                raise _conflict(part.label, error) from None
            if len({name for path in _leaves(whole.common) for name in path} - {None}) > MAX_FIELDS:
                raise _too_many_fields(part.label)
        written = whole.schema()
        hive, integers = self.hive.without(written), _integers(written)
        types = written | hive.schema | self.parser.stated
        table = _Table(written, hive, pl.Schema({n: types[n] for n in self.demand.pick(types)}))
        return [
            part._replace(
                detail=(
                    part.detail,
                    table,
                    found.all_safe and _integers(found.inference.common) <= integers,
                )
            )
            for part, found in parts
        ]

    def read(self, detail: tuple[list[Split], _Table, bool], task: Task) -> Iterator[pl.DataFrame]:
        return at_least_one(self._frames(*detail, task), detail[1].schema)

    def explain(self) -> list[str]:
        return [f"read JSON Lines from {self.shares.description}"]

    def stages(self) -> set[int]:
        return {self.stage}

    def _frames(
        self, splits: list[Split], table: _Table, trusted: bool, task: Task
    ) -> Iterator[pl.DataFrame]:
        types = {n: dtype for n, dtype in table.schema.items() if n not in table.hive.schema}
        finish, shape = partial(_finished, types), Shape(table.written)
        wanted = {n: t for n, t in table.written.items() if n in types} or {NO_COLUMN: pl.Null()}
        # Sparse rows grow when each is given every column.
        growth = 1 + len(_leaves(types)) // _FIELDS_IN_A_USUAL_ROW
        for data, line, places in self.parser.blocks(
            splits, table_block_bytes(task) // growth, task
        ):
            task.file, task.place = places.split.file.name, partial(places.from_line, line)
            frames: Iterable[pl.DataFrame] | None = None
            if utf8 := self._safe_for_polars(data, shape, trusted):
                with suppress(pl.exceptions.PolarsError, DataError):  # The exact path says where.
                    frames = [finish(pl.read_ndjson(utf8, schema=wanted))]
            if frames is None:
                frames = (
                    frame
                    for rows in self.parser.rows(enumerate(data.splitlines(), line), places.reject)
                    for _, frame in json_rows.frames_of(rows, finish, places.reject)
                )
            for frame in frames:
                task.metrics["input_records"] += frame.height
                yield table.hive.complete(frame, task.file, table.schema.names())

    def _safe_for_polars(self, data: bytes, shape: Shape, trusted: bool) -> bytes | None:
        if not trusted:
            text = self.parser.text(data)
            if text is None or not shape.admits(text).item():
                return None
        encoding = self.parser.encoding.of_blocks
        return data if encoding == "utf-8" else data.decode(encoding).encode()


def _finished(types: Mapping[str, pl.DataType], frame: pl.DataFrame) -> pl.DataFrame:
    if not types or list(frame.schema.items()) == list(types.items()):
        return frame
    frame = frame.with_columns(as_stated(c, types[c.name]) for c in frame if c.name in types)
    return conform(frame, types)
