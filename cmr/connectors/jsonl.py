"""JSON Lines files as a table.

No stage looks at them first where `schema=` names every column that the job uses, or every key in
a sample of their lines.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import groupby, islice
from operator import itemgetter
from typing import Any, NamedTuple

import polars as pl

from cmr.connectors.hive import Hive
from cmr.connectors.interfaces import Pushdown, check_required, pick
from cmr.connectors.listing import Inputs
from cmr.connectors.submission import Submission
from cmr.connectors.table_files import SAMPLE_BYTES, TextTable
from cmr.errors import DataError
from cmr.formats.blocks import BlockReader, Places, table_block_bytes
from cmr.formats.json.decoder import Decoder
from cmr.formats.json.framing import ROWS
from cmr.formats.json.inference import conflict, infer, leaf_types, too_many_fields
from cmr.formats.json.parser import JsonParser, LineBatch
from cmr.formats.json.rows import MAX_FIELDS, Row, as_stated, frames_of
from cmr.formats.splits import InputFile, Split
from cmr.frames.framing import NO_COLUMN, at_least_one, blank_rows, require_a_column
from cmr.frames.inference import Inference
from cmr.frames.schemas import conform, differing_in_case
from cmr.task.context import Part, Task, this_task
from cmr.task.shared import Shared, share

_FIELDS_IN_A_USUAL_ROW = 64
_SAMPLED_LINES = 20


class _Table(NamedTuple):
    written: Mapping[str, pl.DataType]
    """Every known column, as JSON holds it."""
    hive: Hive
    schema: pl.Schema


class JsonlReader(TextTable):
    kind = "JSON Lines"
    framing = ROWS

    def __init__(
        self, job: Submission, inputs: Inputs, parser: JsonParser, skip_damaged: bool
    ) -> None:
        self.parser = parser
        self._whole_schema: pl.Schema | None = None
        super().__init__(job, inputs, parser.stated, parser.encoding, skip_damaged)
        if parser.stated and any(self.seen.values()) and None not in self.seen.values():
            with suppress(DataError):  # The first pass reports it.
                self._sample_schema(
                    BlockReader(job.access.store, self.encoding, SAMPLE_BYTES, ROWS)
                )

    def _sample_schema(self, blocks: BlockReader) -> None:
        stated = self.parser.stated
        if not all(name in stated for names in self.seen.values() for name in names or ()):
            return
        first, last = InputFile.of(self.entries[0]), InputFile.of(self.entries[-1])
        samples = [Split(file, 0, SAMPLE_BYTES) for file in dict.fromkeys([first, last])]
        if last.size > SAMPLE_BYTES and self.extent(self.entries[-1]).units > 1:
            samples.append(Split(last, last.size - SAMPLE_BYTES))  # The newest keys are there.
        keys = {
            key: None
            for split in samples
            for block in blocks.blocks(split)
            for row in self.parser.rows(self.parser.lines(block.data, 0), lambda *_: None)
            for key in row.record
        }
        if keys.keys() <= stated.keys() - self.hive.schema.keys():
            in_order = {key: stated[key] for key in keys}
            self._whole_schema = pl.Schema(in_order | self.hive.schema | stated)
            self.infers_schema = False

    def schema(self) -> pl.Schema | None:
        return self._whole_schema

    def names_in(self, file: InputFile, blocks: BlockReader) -> Iterable[str]:
        for block in islice(blocks.blocks(Split(file)), 1):
            lines = self.parser.lines(block.data, 0).some(0, _SAMPLED_LINES)
            rows = self.parser.rows(lines, lambda *_: None)
            for _, frame in frames_of(rows, lambda frame: frame, lambda *_: None):
                yield from (name for name in frame.columns if name != NO_COLUMN)

    def needs_samples(self) -> bool:
        return self.infers_schema and super().needs_samples()

    def narrowed(self, job: Submission, pushdown: Pushdown) -> None:
        self._require_one_spelling(pushdown.columns)
        own = self.parser.stated.keys() - self.hive.schema.keys()
        if pushdown.columns and pushdown.columns <= own and not self.skips_damaged:
            self.infers_schema = False
        super().narrowed(job, pushdown)

    def _require_one_spelling(self, wanted: Collection[str] | None) -> None:
        if len(self.seen) < 2:
            return
        (one, first), (other, last) = ((path, set(seen or ())) for path, seen in self.seen.items())
        for name, twin in differing_in_case(first, last):
            used = wanted is None or name in wanted or twin in wanted
            if used and not {name, twin} <= self.parser.stated.keys():
                raise DataError(
                    f"{other} has the key {twin!r}, and {one} has {name!r}, "
                    "which differs only in case. If they are two columns, name both in schema=."
                )

    def infer_from(self, splits: list[Split]) -> Inference:
        return infer(self.parser, splits, this_task())

    def splits(self, columns: Collection[str] | None, predicate: Any, limit: Any) -> list[Part]:
        parts = self.parts()
        written: Mapping[str, pl.DataType]
        if self.infers_schema:
            written = self._inferred(parts)
            hive = self.hive_beside(written)
            types = written | hive.schema | self.parser.stated
        else:
            hive, types = self.hive, self._whole_schema or self.parser.stated
            written = {n: t for n, t in self.parser.written.items() if n not in hive.schema}
        check_required(self.required, types, self.paths)
        schema = pl.Schema({name: types[name] for name in pick(types, self.columns)})
        table = share(_Table(written, hive, schema), this_task())
        return [p._replace(detail=(p.detail, table)) for p in hive.pruned(parts, predicate)]

    def _inferred(self, parts: list[Part]) -> pl.Schema:
        whole, looked_at = Inference(), zip(parts, self.findings, strict=True)
        own = [(p.detail[0].file.name, p.label, found) for p, found in looked_at if p.detail]
        skipped = [(path, path, found) for path, found in self.samples]
        for _, place, found in sorted([*own, *skipped], key=itemgetter(0)):
            try:
                whole.merge(found)
            except DataError as error:
                raise conflict(place, error) from None
            if len({n for path in leaf_types(whole.common) for n in path} - {None}) > MAX_FIELDS:
                raise too_many_fields(place)
        return whole.schema()

    def read(self, split: tuple[list[Split], Shared[_Table]]) -> Iterator[pl.DataFrame]:
        (splits, shared), task = split, this_task()
        table = shared.load(task)
        return at_least_one(self._frames(splits, table, task), table.schema)

    def _frames(self, splits: list[Split], table: _Table, task: Task) -> Iterator[pl.DataFrame]:
        types = {n: dtype for n, dtype in table.schema.items() if n not in table.hive.schema}
        closed = self.columns is None or len(types) < len(table.schema)
        decoder = Decoder(table.written, closed=closed)
        # Sparse rows grow when each is given every column.
        growth = 1 + len(leaf_types(types)) // _FIELDS_IN_A_USUAL_ROW
        for lines, places in self.parser.blocks(splits, table_block_bytes(task) // growth, task):
            task.file, task.place = places.split.file.name, partial(places.from_line, lines.first)
            for frame in self._decoded(lines, decoder, table, types, places):
                require_a_column(frame.height, table.schema, task.file, " Name it in schema=.")
                task.metrics["input_records"] += frame.height
                yield table.hive.complete(frame, task.file, table.schema.names())

    def _decoded(
        self,
        lines: LineBatch,
        decoder: Decoder,
        table: _Table,
        types: Mapping[str, pl.DataType],
        places: Places,
    ) -> Iterator[pl.DataFrame]:
        finish = partial(_finished, types)
        quick = ((some, decoder.frame(some.utf8, types.keys())) for some in lines.batches())
        for fits, group in groupby(quick, lambda pair: pair[1] is not None):
            run, whole = list(group), None
            if fits:
                with suppress(DataError):  # The exact path says where.
                    whole = finish(pl.concat([f for _, f in run if f is not None], rechunk=True))
            if whole is not None:
                yield whole
                continue
            for some, _ in run:
                rows = self.parser.rows(some, places.reject)
                if not self.infers_schema:
                    rows = [self._without_unknown_keys(row, table, places) for row in rows]
                yield from (frame for _, frame in frames_of(rows, finish, places.reject))

    def _without_unknown_keys(self, row: Row, table: _Table, places: Places) -> Row:
        """A wanted key that the schema lacks fails the job: skipping would lose a valid row."""
        for key in row.record.keys() - table.written.keys():
            if self.columns is None or key in table.schema:
                raise DataError(
                    f"{places(row.line)} has the key {key!r}, which the first and last lines "
                    "lack. Add it to schema=, or select the other columns."
                )
            del row.record[key]
        return row


def _finished(types: Mapping[str, pl.DataType], frame: pl.DataFrame) -> pl.DataFrame:
    if not types:
        return blank_rows(frame.height)
    if list(frame.schema.items()) == list(types.items()):
        return frame
    # A list, since an error from a generator would be shown with Polars' traceback.
    frame = frame.with_columns([as_stated(c, types[c.name]) for c in frame if c.name in types])
    return conform(frame, types)
