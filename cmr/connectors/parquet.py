"""Parquet files as a table. The script reads a few footers, and a first stage reads the rest."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import polars as pl

from cmr.connectors.hive import Hive
from cmr.connectors.interfaces import Pushdown, check_required, pick
from cmr.connectors.listing import Inputs
from cmr.connectors.submission import Submission
from cmr.connectors.table_files import FILES_PER_TASK, TableFiles, in_tasks
from cmr.errors import DataError
from cmr.formats.damage import DamagedError, suggesting_a_skip, suggesting_a_skip_in
from cmr.formats.parquet import checking
from cmr.formats.parquet.footer import parsing
from cmr.formats.parquet.reading import GetAll, RowGroupReader, metered, open_files, sampled_schema
from cmr.formats.splits import Extent, InputFile, Split, label, pack
from cmr.frames.framing import at_least_one, require_a_column
from cmr.frames.nesting import nested_types
from cmr.frames.schemas import differing_in_case, unify
from cmr.services.interfaces import Entry
from cmr.task.context import Part, Task, this_task
from cmr.task.shared import Shared, share

FOOTERS_IN_THE_SCRIPT = 64
_SAMPLED_FILES = 16
_USUAL_GROWTH = 4


class _Footers(NamedTuple):
    schema: pl.Schema
    group_counts: dict[str, int]


class _Scan(NamedTuple):
    schema: pl.Schema
    hive: Hive
    predicate: pl.Expr | None


class ParquetReader(TableFiles):
    kind = "Parquet"
    rereadable = skips_rows = True

    def __init__(self, job: Submission, inputs: Inputs, skip_damaged: bool) -> None:
        super().__init__(job, inputs, skip_damaged=skip_damaged)
        self.entries = [entry for entry in self.entries if entry.size]
        files, get_all = list(map(InputFile.of, self.entries)), job.access.store.get_all
        self.infers_schema = len(files) > FOOTERS_IN_THE_SCRIPT and not self.are_uploaded(job)
        self._footers = _Footers(pl.Schema(), {})
        self._growth: dict[str, float] = {}
        if self.skips_damaged:  # A sound footer may belong to damaged pages.
            self.infers_schema = True
        elif not self.infers_schema:
            self._footers = _read_footers(files, get_all, self._growth)
        else:
            last = len(files) - 1
            spread = [files[last * n // (_SAMPLED_FILES - 1)] for n in range(_SAMPLED_FILES)]
            with suppress(DataError):  # A filter may rule that file out. If not, a task reports it.
                self._footers = _read_footers(spread, get_all, self._growth)
        self.hive = Hive.of(self.listing).without(self._footers.schema)
        self._share, self.sampled_columns = 1.0, bool(self._footers.schema)

    def schema(self) -> pl.Schema | None:
        return None if self.infers_schema else pl.Schema(self._footers.schema | self.hive.schema)

    def known_columns(self) -> Collection[str]:
        return () if self.skips_damaged else self._footers.schema | self.hive.schema

    def share_of(self, columns: Collection[str]) -> float:
        whole = sum(self._growth.values())
        return sum(self._growth.get(name, 0) for name in columns) / whole if whole else 1

    def extent(self, entry: Entry) -> Extent:
        units = self._footers.group_counts.get(entry.url, entry.size)
        growth = _USUAL_GROWTH if self.skips_damaged else sum(self._growth.values()) or 1
        return Extent(units, int(entry.size * growth * self._share))

    def extent_to_check(self, file: InputFile) -> Extent | None:
        units = checking.units_in(file)
        return Extent(units, file.size * _USUAL_GROWTH) if units else None

    def damage_in(
        self, splits: list[Split], task: Task
    ) -> Iterator[tuple[InputFile, DamagedError]]:
        for split in splits:
            try:
                checking.check(split, partial(metered, task.store.get_all, task))
            except DamagedError as error:
                yield split.file, error

    def narrowed(self, job: Submission, pushdown: Pushdown) -> None:
        super().narrowed(job, pushdown)
        if pushdown.columns is not None:
            self._share = self.share_of(pick(self._growth, pushdown.columns))

    def inference_load(self, tasks: int, size_bytes: int, reads: int) -> tuple[int, int, int]:
        return -(-len(self.listing.entries) // FILES_PER_TASK), 0, len(self.listing.entries)

    def own_inference_splits(self) -> list[Part]:
        return [Part(some, label(some)) for some in in_tasks([Split(f) for f, _ in self.files()])]

    def infer_from(self, splits: list[Split]) -> _Footers:
        return _read_footers([split.file for split in splits], this_task().store.get_all, {})

    def splits(self, columns: Collection[str] | None, predicate: Any, limit: Any) -> list[Part]:
        stored, counts = self._all_footers() if self.infers_schema else self._footers
        hive = self.hive_beside(stored)
        full = stored | hive.schema
        check_required(self.required, full, self.paths)
        files = [(f, extent._replace(units=counts[f.name])) for f, extent in self.files()]
        passed = hive.passes([file.name for file, _ in files], predicate)
        shares = pack(compress(files, (f.name in passed for f, _ in files)), self.split_bytes)
        schema = pl.Schema({name: full[name] for name in pick(full, columns)})
        scan = share(_Scan(schema, hive, predicate), this_task())
        return [Part((splits, scan), label(splits)) for splits in shares]

    def read(self, split: tuple[list[Split], Shared[_Scan]]) -> Iterator[pl.DataFrame]:
        scan = split[1].load(this_task())
        return at_least_one(suggesting_a_skip_in(_frames(split[0], scan)), scan.schema)

    def _all_footers(self) -> _Footers:
        every = [*self.findings, *(found for _, found in self.samples)]
        schema, counts = pl.Schema(), dict[str, int]()
        for path, found in sorted((next(iter(found.group_counts)), found) for found in every):
            schema = _widened(schema, found.schema, path)
            counts |= found.group_counts
        return _Footers(schema, counts)


def _frames(splits: list[Split], scan: _Scan) -> Iterator[pl.DataFrame]:
    task, (schema, hive, predicate) = this_task(), scan
    stored = {name: dtype for name, dtype in schema.items() if name not in hive.schema}
    for file, row, frame in RowGroupReader(stored, task.store.get_all, task, predicate).read(
        splits
    ):
        task.file = file.name
        task.place = f"{file.name}, rows {row + 1:,} to {row + frame.height:,}".__str__
        require_a_column(frame.height, schema, file.name)
        yield hive.complete(frame, file.name, schema.names())


@suggesting_a_skip()
def _read_footers(
    files: Sequence[InputFile], get_all: GetAll, growth: dict[str, float]
) -> _Footers:
    """It fills `growth` with each column's bytes in memory, for a byte of the files."""
    schema, counts, sampled, stored_bytes = pl.Schema(), {}, set[str](), 0
    decoded_bytes: Counter[str] = Counter()
    for number, (file, opened) in enumerate(zip(files, open_files(files, get_all, 0), strict=True)):
        footer = opened.footer
        counts[file.name] = footer.group_count
        with parsing(file.name):
            its_schema = footer.schema
            if footer.group_count and number % (len(files) // _SAMPLED_FILES + 1) == 0:
                for column in footer.group(0).columns:
                    decoded_bytes[column.name] += column.decoded_bytes
                    stored_bytes += column.stop - column.start
            # Spark has no nanoseconds. Of other writers, only the values can tell.
            unknown = footer.types.int96.keys() - sampled and not footer.is_from_spark
            if unknown and footer.group_count and footer.group(0).rows:
                its_schema = sampled_schema(file, opened, get_all)
                sampled.update(footer.types.int96)
        schema = _widened(schema, its_schema, file.name)
    growth.update({name: size / max(stored_bytes, 1) for name, size in decoded_bytes.items()})
    return _Footers(schema, counts)


def _widened(schema: pl.Schema, other: pl.Schema, path: str) -> pl.Schema:
    if other == schema:
        return schema
    try:
        _require_one_spelling(schema, other)
        return unify([schema, other])
    except DataError as error:
        raise DataError(f"{path} differs from the files before it. {error}") from None


def _require_one_spelling(schema: pl.Schema, other: pl.Schema) -> None:
    old, new = (
        {".".join(filter(None, path)) for path, _ in nested_types(pl.Struct(fields))}
        for fields in (schema, other)
    )
    for one, twin in differing_in_case(old, new):
        raise DataError(
            f"Columns {one!r} and {twin!r} differ only in case. "
            "Read the files apart, and rename one."
        )
