"""JSON Lines files as a table."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from operator import itemgetter
from typing import Any, NamedTuple

import polars as pl

from cmr.connectors.hive import Hive
from cmr.connectors.interfaces import check_required, pick
from cmr.connectors.submission import Submission
from cmr.connectors.table_files import TextTable
from cmr.errors import DataError
from cmr.formats import json_framing, json_rows
from cmr.formats.blocks import BlockReader, table_block_bytes
from cmr.formats.json_inference import (
    Found,
    JsonParser,
    conflict,
    infer,
    integer_paths,
    leaf_types,
    too_many_fields,
)
from cmr.formats.json_rows import MAX_FIELDS, as_stated
from cmr.formats.json_shapes import JsonShape
from cmr.formats.splits import InputFile, Split
from cmr.frames.framing import NO_COLUMN, at_least_one
from cmr.frames.inference import Inference
from cmr.frames.schemas import conform
from cmr.task.context import Part, Task, this_task
from cmr.task.shared import Shared, share

_FIELDS_IN_A_USUAL_ROW = 64
_SAMPLED_LINES = 20


class _Table(NamedTuple):
    written: pl.Schema
    """Every column, as JSON holds it."""
    hive: Hive
    schema: pl.Schema


class JsonlReader(TextTable):
    kind = "JSON Lines"
    framing = json_framing.ROWS

    def __init__(
        self, job: Submission, patterns: Sequence[str], parser: JsonParser, skip_damaged: bool
    ) -> None:
        self.parser = parser
        super().__init__(job, patterns, parser.stated, parser.encoding, skip_damaged)

    def names_in(self, file: InputFile, blocks: BlockReader) -> Iterable[str]:
        for block in islice(blocks.blocks(Split(file)), 1):
            lines = enumerate(block.data.splitlines()[:_SAMPLED_LINES])
            for rows in self.parser.rows(lines, lambda *_: None):
                for _, frame in json_rows.frames_of(rows, lambda frame: frame, lambda *_: None):
                    yield from (name for name in frame.columns if name != NO_COLUMN)

    def infer_from(self, splits: list[Split]) -> Found:
        return infer(self.parser, splits, this_task())

    def splits(self, columns: Collection[str] | None, predicate: Any, limit: Any) -> list[Part]:
        parts, whole = list(zip(self.parts(), self.findings, strict=True)), Inference()
        own = [
            (part.detail[0].file.name, part.label, found) for part, found in parts if part.detail
        ]
        skipped = [(path, path, found) for path, found in self.samples]
        for _, place, found in sorted([*own, *skipped], key=itemgetter(0)):
            try:
                whole.merge(found.inference)
            except DataError as error:
                raise conflict(place, error) from None
            if len({n for path in leaf_types(whole.common) for n in path} - {None}) > MAX_FIELDS:
                raise too_many_fields(place)
        written = whole.schema()
        hive, integers = self.hive_beside(written), integer_paths(written)
        types = written | hive.schema | self.parser.stated
        check_required(self.required, types, self.paths)
        schema = pl.Schema({name: types[name] for name in pick(types, self.columns)})
        table = share(_Table(written, hive, schema), this_task())

        def is_trusted(found: Found) -> bool:
            return found.all_safe and integer_paths(found.inference.common) <= integers

        passed = hive.passes([split.file.name for p, _ in parts for split in p.detail], predicate)
        return [
            p._replace(
                detail=([s for s in p.detail if s.file.name in passed], table, is_trusted(f))
            )
            for p, f in parts
        ]

    def read(self, split: tuple[list[Split], Shared[_Table], bool]) -> Iterator[pl.DataFrame]:
        (splits, shared, trusted), task = split, this_task()
        table = shared.load(task)
        return at_least_one(self._frames(splits, table, trusted, task), table.schema)

    def _frames(
        self, splits: list[Split], table: _Table, trusted: bool, task: Task
    ) -> Iterator[pl.DataFrame]:
        types = {n: dtype for n, dtype in table.schema.items() if n not in table.hive.schema}
        finish, shape = partial(_finished, types), JsonShape(table.written)
        wanted = {n: t for n, t in table.written.items() if n in types} or {NO_COLUMN: pl.Null()}
        # Sparse rows grow when each is given every column.
        growth = 1 + len(leaf_types(types)) // _FIELDS_IN_A_USUAL_ROW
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

    def _safe_for_polars(self, data: bytes, shape: JsonShape, trusted: bool) -> bytes | None:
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
