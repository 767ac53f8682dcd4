"""CSV and TSV files as a table."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import polars as pl

from cmr.dataflow.builder import Builder, Demand, Stream
from cmr.dataflow.flows import Flow
from cmr.errors import DataError, UsageError
from cmr.formats.blocks import BlockReader, Places, share_lines, table_block_bytes
from cmr.formats.csv_header import Header, read_header
from cmr.formats.csv_options import CsvOptions
from cmr.formats.csv_rows import Cutter, Rows, parse
from cmr.formats.csv_survey import Findings, Stretch, Surveyor
from cmr.formats.csv_types import Column, decide
from cmr.formats.framing import at_least_one
from cmr.formats.hive import Hive
from cmr.formats.listing import list_files
from cmr.formats.splits import InputFile, Shares, Split, Survey, label
from cmr.frames.chunks import TableNode
from cmr.frames.schemas import conform
from cmr.services.interfaces import Entry
from cmr.task.context import Part, Task

_GROWTH_IN_MEMORY = 2


class CsvSource(TableNode):
    def __init__(self, patterns: Sequence[str], **options: Any) -> None:
        """The options are those of `CsvOptions.checked`."""
        self.patterns, self.options = patterns, CsvOptions.checked(**options)

    def compile(self, builder: Builder, inputs: list[Stream], demand: Demand) -> Stream:
        listing = list_files(builder, self.patterns)
        fraction = self._fraction_read(builder, listing.entries, demand)
        shares, size = share_lines(builder, self.patterns, listing.entries, self.options.encoding)
        surveyor = Surveyor(self.options, demand.columns)
        stage = Survey(shares, surveyor).add_to(builder)
        hive = Hive.of(listing, self.options.schema)
        flow = CsvFrames(shares, surveyor, stage, hive, Demand(demand.columns, demand.exact))
        return Stream(flow, int(size * fraction * _GROWTH_IN_MEMORY), parts=shares.count)

    def _fraction_read(self, builder: Builder, entries: list[Entry], demand: Demand) -> float:
        """By the first file's header, which also brings its faults to light before any job."""
        reader = BlockReader(builder.access.store, self.options.encoding, 64 << 10)
        for file in map(InputFile.of, entries[:1]):
            if header := read_header(file.name, reader.blocks(Split(file)), self.options):
                return len(demand.pick(header.names)) / len(header.names)
        return 1


class _Table(NamedTuple):
    columns: dict[str, Column]
    hive: Hive
    schema: pl.Schema


@dataclass
class CsvFrames(Flow[pl.DataFrame]):
    shares: Shares
    surveyor: Surveyor
    stage: int
    hive: Hive
    demand: Demand

    def plan(self, task: Task) -> list[Part]:
        shares, whole = self.shares.load(task), Findings()
        stretches = []
        for found in self.surveyor.confirmed(shares, task.notes(self.stage), task):
            stretches.append(found.stretches)
            for header, path in found.headers.items():
                whole.headers.setdefault(header, path)
            for name, evidence in found.evidence.items():
                whole.add(name, evidence)
        table = self._table(whole)
        pairs = zip(stretches, shares, strict=True)
        return [Part((some, table), label(splits)) for some, splits in pairs]

    def read(self, detail: tuple[list[Stretch], _Table], task: Task) -> Iterator[pl.DataFrame]:
        return at_least_one(self._frames(*detail, task), detail[1].schema)

    def explain(self) -> list[str]:
        return [f"read CSV from {self.shares.description}"]

    def stages(self) -> set[int]:
        return {self.stage}

    def _table(self, found: Findings) -> _Table:
        options = self.surveyor.options
        names = _column_names(found) if found.headers else options.schema.names()
        hive = self.hive.without(names)
        every = [*names, *hive.schema]
        if unknown := [name for name in options.schema if name not in every]:
            raise UsageError(f"schema names {unknown[0]!r}, but the columns are {every}.")
        picked = self.demand.pick(every)
        columns = {n: decide(n, found.evidence.get(n), options) for n in picked if n in names}
        types = hive.schema | {name: column.dtype for name, column in columns.items()}
        return _Table(columns, hive, pl.Schema({name: types[name] for name in picked}))

    def _frames(
        self, stretches: list[Stretch], table: _Table, task: Task
    ) -> Iterator[pl.DataFrame]:
        options = self.surveyor.options
        reader = BlockReader(task.store, options.encoding, table_block_bytes(task))
        opened = reader.read([stretch.split for stretch in stretches], task)
        for (_, header, all_regular), (split, blocks) in zip(stretches, opened, strict=True):
            task.file, places = split.file.name, Places(split, task)
            cutter = Cutter(task.file, header, options, places.reject, all_regular)
            for rows in cutter.cut(
                blocks, max(split.start, header.rows_offset), lambda _: iter(())
            ):
                task.place = partial(places.from_line, rows.marks[0][1])
                frame = self._typed(rows, header, table.columns, places)
                task.metrics["input_records"] += frame.height
                yield table.hive.complete(frame, split.file.name, table.schema.names())

    def _typed(
        self, rows: Rows, header: Header, columns: dict[str, Column], places: Places
    ) -> pl.DataFrame:
        types = {name: c.dtype if c.native else pl.String() for name, c in columns.items()}
        frame = parse(rows.data, header, types, self.surveyor.options.null_values)
        problems: dict[int, DataError] = {}
        for name, column in columns.items():
            if not column.native and name in header.names:
                text = frame[name]
                values, unfit = column.parse(text)
                frame = frame.with_columns(values)
                for row in unfit.arg_true().head(places.task.request.max_bad_records + 1):
                    problems.setdefault(row, _unfit(name, text[row], column.dtype))
        bad = sorted(problems)
        for row, (record, line) in zip(bad, rows.located(bad), strict=True):
            places.reject(record, problems[row], line)
        if bad:
            frame = frame.filter(~pl.int_range(pl.len()).is_in(bad))
        return conform(frame, {n: c.dtype for n, c in columns.items()}) if columns else frame


def _column_names(found: Findings) -> list[str]:
    first, first_path = next(iter(found.headers.items()))
    names: dict[str, None] = {}
    for header, path in found.headers.items():
        if set(header.names).isdisjoint(first.names):
            raise DataError(
                f"{path} has the columns {list(header.names)}, and none of those of {first_path}. "
                "Read them apart, or pass has_header=False if they have no headers."
            )
        for name in header.names:
            evidence = found.evidence.get(name)
            if name not in header.unnamed or (evidence and evidence.example):
                names[name] = None
    return list(names)


def _unfit(name: str, value: str, dtype: pl.DataType) -> DataError:
    option = "date_format=" if dtype.is_temporal() else "decimal_comma="
    return DataError(
        f"Column {name!r} is {dtype}, which cannot hold {value[:100]!r}. "
        f"See null_values= and {option} for other spellings."
    )
