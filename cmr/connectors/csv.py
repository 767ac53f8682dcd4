"""CSV and TSV files as a table.

Where `schema=` names every column of the first and last files, no stage infers their types.
"""

from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from operator import itemgetter
from typing import Any

import polars as pl

from cmr.connectors.csv_columns import CsvTable, SampledSchema, check_headers, column_names
from cmr.connectors.interfaces import Pushdown, check_required, pick
from cmr.connectors.listing import Inputs
from cmr.connectors.submission import Submission
from cmr.connectors.table_files import TextTable
from cmr.errors import DataError, UsageError
from cmr.formats.blocks import BlockReader, Places, table_block_bytes
from cmr.formats.csv.header import Header, read_header
from cmr.formats.csv.inference import (
    Findings,
    Stretch,
    TypeFinder,
    first_candidates,
    with_header,
)
from cmr.formats.csv.options import CsvOptions
from cmr.formats.csv.rows import RecordScanner
from cmr.formats.csv.seams import TRUSTED_BYTES, between_seams
from cmr.formats.splits import InputFile, Split
from cmr.frames.framing import at_least_one
from cmr.task.context import Part, Task, this_task
from cmr.task.shared import share

_GROWTH_IN_MEMORY = 2
_PEEK_BYTES = 64 << 10


class CsvReader(TextTable):
    kind = "CSV"

    def __init__(
        self, job: Submission, inputs: Inputs, options: CsvOptions, skip_damaged: bool
    ) -> None:
        self.options, self._share = options, 1.0
        self._headers: dict[str, Header] = {}
        super().__init__(job, inputs, options.schema, options.encoding, skip_damaged)
        unnamed = any(header.unnamed for header in self._headers.values())
        self.sampled_columns = all(self.seen.values()) and not unnamed and not self.skips_damaged
        self._sampled_schema: SampledSchema | None = None
        if self.sampled_columns and self.seen and options.schema and not options.table:
            with suppress(DataError):  # Full inference may resolve what the sample cannot.
                self._sample_schema(InputFile.of(self.entries[0]), job)

    def _sample_schema(self, file: InputFile, job: Submission) -> None:
        options, header = self.options, self._headers[file.name]
        names = {name for seen in self.seen.values() for name in seen or ()}
        if not names == set(header.names) == set(options.schema) - set(self.hive.schema):
            return
        blocks = BlockReader(job.access.store, self.encoding, _PEEK_BYTES)
        found = SampledSchema(
            file.name, header, first_candidates(file, header, blocks, options), options
        )
        if found.is_enough():
            self._sampled_schema, self.infers_schema = found, False

    def schema(self) -> pl.Schema | None:
        return (
            pl.Schema(self._sampled_schema.schema | self.hive.schema)
            if self._sampled_schema
            else None
        )

    def names_in(self, file: InputFile, blocks: BlockReader) -> Iterable[str]:
        header = read_header(file.name, blocks.blocks(Split(file)), self.options)
        if not header:
            return ()
        self._headers[file.name] = header
        return [name for name in header.names if name not in header.unnamed]

    def needs_samples(self) -> bool:
        return self.infers_schema and super().needs_samples()

    def size_bytes(self) -> int:
        return int(super().size_bytes() * self._share * _GROWTH_IN_MEMORY)

    def narrowed(self, job: Submission, pushdown: Pushdown) -> None:
        super().narrowed(job, pushdown)
        self._share = 1 if pushdown.columns is None else self.share_of(pushdown.columns)
        blocks = BlockReader(job.access.store, self.encoding, _PEEK_BYTES)
        for entry in self.entries[:1]:  # Report the first file's errors before the job starts.
            if self.seen.get(entry.url) is None and not self.skips_damaged:
                self.names_in(InputFile.of(entry), blocks)
        if self.sampled_columns and len(self.seen) == len(self.listing.entries):
            check_required(self.required, self.known_columns(), self.paths)

    def infer_from(self, splits: list[Split]) -> Findings | None:
        return TypeFinder(self.options, self.columns)(splits, this_task())

    def splits(self, columns: Collection[str] | None, predicate: Any, limit: Any) -> list[Part]:
        if self.infers_schema:
            return self._inferred_parts(predicate)
        return self.hive.pruned(self.parts(), predicate)

    def _inferred_parts(self, predicate: Any) -> list[Part]:
        task, parts, whole = this_task(), self.parts(), Findings()
        finder = TypeFinder(self.options, self.columns)
        own = list(finder.confirmed([part.detail for part in parts], self.findings, task))
        names = {name for found in own for header in found.headers for name in header.names}
        for found in [*own, *(sample for _, sample in self.samples)]:
            for header, path in found.headers.items():
                if not names or not names.isdisjoint(header.names):
                    whole.headers[header] = min(path, whole.headers.get(header, path))
            for name, candidates in found.candidates.items():
                whole.add(name, candidates)
        whole.headers = dict(sorted(whole.headers.items(), key=itemgetter(1)))
        table = self._table(whole)
        passed = table.hive.passes([s.split.file.name for f in own for s in f.stretches], predicate)
        wanted = ([s for s in found.stretches if s.split.file.name in passed] for found in own)
        shared = share(table, task)
        return [p._replace(detail=(some, shared)) for p, some in zip(parts, wanted, strict=True)]

    def read(self, split: Any) -> Iterator[pl.DataFrame]:
        task = this_task()
        reader = BlockReader(task.store, self.encoding, table_block_bytes(task))
        if self._sampled_schema and (whole := self.schema()):
            schema = pl.Schema({name: whole[name] for name in pick(whole, self.columns)})
            frames = self._frames_without_inference(
                split, self._sampled_schema, schema, reader, task
            )
            return at_least_one(frames, schema)
        table = split[1].load(task)
        return at_least_one(
            self._frames_after_inference(split[0], table, reader, task), table.schema
        )

    def _table(self, found: Findings) -> CsvTable:
        options = self.options
        check_headers(found.headers, self.columns)
        names = column_names(found) if found.headers else options.schema.names()
        hive = self.hive_beside(names if found.headers else ()).without(names)
        if unknown := [name for name in options.schema if name not in [*names, *hive.schema]]:
            if not self.skips_folders:
                source = f"The table {options.table} has" if options.table else "schema names"
                every = [*names, *hive.schema]
                raise UsageError(f"{source} {unknown[0]!r}, but the files' columns are {every}.")
            names += unknown
        check_required(self.required, [*names, *hive.schema], self.paths)
        return CsvTable.inferred(found, names, hive, self.columns, options)

    def _frames_after_inference(
        self, stretches: list[Stretch], table: CsvTable, reader: BlockReader, task: Task
    ) -> Iterator[pl.DataFrame]:
        opened = reader.read([stretch.split for stretch in stretches], task)
        for (_, header, all_regular), (split, blocks) in zip(stretches, opened, strict=True):
            places = Places(split, task)
            scanner = RecordScanner(
                split.file.name, header, self.options, places.reject, all_regular
            )
            yield from table.frames(scanner, blocks, places, reader)

    def _frames_without_inference(
        self,
        splits: list[Split],
        sampled: SampledSchema,
        schema: pl.Schema,
        reader: BlockReader,
        task: Task,
    ) -> Iterator[pl.DataFrame]:
        options, peeker = self.options, BlockReader(task.store, self.encoding, _PEEK_BYTES)
        headers: dict[str, Header] = {}  # For files that are split among tasks.
        exact = []
        for split in splits:
            file = split.file
            if split == Split(file):
                exact.append(split)
            elif header := read_header(file.name, peeker.blocks(Split(file)), options):
                headers[file.name], split = header, between_seams(split, header, peeker)
                if split.stop is not None and split.start > split.stop:
                    raise _lost_seam(split)
                if split.start < (file.size if split.stop is None else split.stop):
                    exact.append(split)
        tables: dict[Header, CsvTable] = {}
        for split, blocks in reader.read(exact, task):
            path, places = split.file.name, Places(split, task)
            if not (header := headers.get(path)):
                header, blocks = with_header(split, blocks, reader, options)
            if not header:
                continue
            if header not in tables:
                tables[header] = sampled.table(header, path, self.hive, schema, self.columns)
            table = tables[header]
            scanner = RecordScanner(path, header, options, places.reject)
            yield from table.frames(scanner, blocks, places, reader)
            if split.stop not in (None, scanner.position):
                raise _lost_seam(split)


def _lost_seam(split: Split) -> DataError:
    return DataError(
        f"{split.file.name} cannot be cut near byte {split.stop:,}, where a quoted field holds "
        f"over {TRUSTED_BYTES >> 10} KiB of lines that look like rows. Leave a column out of "
        "schema=, so that a first pass finds where records start."
    )
