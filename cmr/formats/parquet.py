"""Parquet files as a table."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import polars as pl

from cmr.dataflow.builder import Builder, Demand, Stream
from cmr.dataflow.flows import Flow
from cmr.errors import DataError
from cmr.formats.framing import at_least_one
from cmr.formats.hive import Hive
from cmr.formats.listing import list_files, with_progress
from cmr.formats.parquet_footer import RowGroup, parsing
from cmr.formats.parquet_reading import (
    GetAll,
    ParquetReader,
    decoded_bytes,
    open_files,
    sampled_schema,
)
from cmr.formats.splits import Extent, InputFile, Shares, Split, share
from cmr.frames.chunks import TableNode
from cmr.frames.schemas import unify
from cmr.services.interfaces import Entry, Span
from cmr.task.context import Part, Task

_SAMPLED_FILES = 16


def read_frames(
    files: Iterable[tuple[str, int]],
    schema: Mapping[str, pl.DataType],
    get_all: GetAll,
    task: Task,
    filters: Sequence[pl.Expr] = (),
) -> Iterator[pl.DataFrame]:
    """Frames of exactly that schema, at least one, from whole files given by URL and size.

    Rows that fail a filter may be left out.
    """
    splits = [Split(InputFile(url, Span(url), size)) for url, size in files]
    frames = (frame for _, _, frame in ParquetReader(schema, get_all, task, filters).read(splits))
    return at_least_one(frames, schema)


class _Footers(NamedTuple):
    """What the submitter keeps of them."""

    group_counts: dict[Entry, int]
    schema: pl.Schema
    hive: Hive
    sample: list[RowGroup]


class ParquetSource(TableNode):
    def __init__(self, patterns: Sequence[str]) -> None:
        self.patterns = patterns

    def resolve(self, builder: Builder) -> pl.Schema:
        listing = list_files(builder, self.patterns)
        entries = [entry for entry in listing.entries if entry.size]
        files = list(map(InputFile.of, entries))
        get_all = builder.access.store.get_all
        footers = with_progress(open_files(files, get_all, 0), "footers read")
        schema, counts, sample = pl.Schema(), {}, list[RowGroup]()
        sampled = set[str]()
        for number, (entry, opened) in enumerate(zip(entries, footers, strict=True)):
            footer = opened.footer
            counts[entry] = footer.group_count
            with parsing(entry.url):
                its_schema = footer.schema
                if footer.group_count and number % (len(entries) // _SAMPLED_FILES + 1) == 0:
                    sample.append(footer.group(0))
                # Spark has no nanoseconds. Of other writers, only the values can tell.
                unknown = footer.int96.keys() - sampled and not footer.is_from_spark
                if unknown and footer.group_count and footer.group(0).rows:
                    its_schema = sampled_schema(files[number], opened, get_all)
                    sampled.update(footer.int96)
            try:
                schema = schema if its_schema == schema else unify([schema, its_schema])
            except DataError as error:
                raise DataError(f"{entry.url} differs from the files before it. {error}") from None
        hive = Hive.of(listing).without(schema)
        builder.memo[self] = _Footers(counts, schema, hive, sample)
        return pl.Schema(schema | hive.schema)

    def compile(self, builder: Builder, inputs: list[Stream], demand: Demand) -> Stream:
        counts, stored, hive, sample = builder.memo[self]
        full = stored | hive.schema
        schema = pl.Schema({name: full[name] for name in demand.pick(full)})
        entries = hive.matching(list(counts), demand.filters)
        stored_bytes = sum(c.stop - c.start for group in sample for c in group.columns)
        growth = sum(decoded_bytes(group, set(schema)) for group in sample) / max(stored_bytes, 1)
        extents = [Extent(counts[entry], int(entry.size * growth)) for entry in entries]
        shares = share(builder, self.patterns, entries, extents)
        flow = ParquetFrames(shares, schema, len(full), hive, demand.filters)
        return Stream(flow, sum(extent.work_bytes for extent in extents), parts=shares.count)


@dataclass
class ParquetFrames(Flow[pl.DataFrame]):
    shares: Shares
    schema: pl.Schema
    full_width: int
    hive: Hive
    filters: Sequence[pl.Expr]
    rereadable = True

    def plan(self, task: Task) -> list[Part]:
        return self.shares.parts(task)

    def read(self, detail: list[Split], task: Task) -> Iterator[pl.DataFrame]:
        return at_least_one(self._frames(detail, task), self.schema)

    def read_several(self, details: Sequence[list[Split]], task: Task) -> Iterator[pl.DataFrame]:
        yield from self.read([split for splits in details for split in splits], task)

    def explain(self) -> list[str]:
        some = f", {len(self.schema)} of {self.full_width} columns"
        return [f"read Parquet from {self.shares.description}{some}"]

    def _frames(self, splits: list[Split], task: Task) -> Iterator[pl.DataFrame]:
        stored = {k: dtype for k, dtype in self.schema.items() if k not in self.hive.schema}
        reader = ParquetReader(stored, task.store.get_all, task, self.filters)
        for file, row, frame in reader.read(splits):
            task.file = file.name
            task.place = f"{file.name}, rows {row + 1:,} to {row + frame.height:,}".__str__
            yield self.hive.complete(frame, file.name, self.schema.names())
