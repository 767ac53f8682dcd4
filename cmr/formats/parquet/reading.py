"""Fetching only the wanted columns of the wanted row groups, and having Polars decode them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import islice
from typing import NamedTuple

import polars as pl

from cmr.errors import DataError
from cmr.expressions.expression import Expression
from cmr.formats.damage import DamagedError
from cmr.formats.parquet import int96
from cmr.formats.parquet.footer import (
    ColumnChunk,
    Footer,
    RowGroup,
    UnsupportedError,
    footer_length,
    parsing,
)
from cmr.formats.parquet.pruning import groups_to_read
from cmr.formats.parquet.types import MAGIC, FeatureError
from cmr.formats.splits import InputFile, Split
from cmr.frames.batches import batch_bytes, slices
from cmr.frames.framing import blank_rows
from cmr.frames.schemas import conform, side_by_side
from cmr.services.interfaces import Span, is_remote
from cmr.task.context import Task

GetAll = Callable[[Iterable[Span]], Iterator[bytes]]

_TAIL_BYTES = 64 << 10
SMALL_FILE_BYTES = 256 << 10
_GAP_WORTH_A_REQUEST_BYTES = 256 << 10
_LARGEST_REQUEST_BYTES = 16 << 20
_FILES_AT_ONCE = 128
_SAMPLED_ROWS = 100_000
_ROW_GROUP_ALWAYS_ALLOWED_BYTES = 256 << 20

_footer = lru_cache(maxsize=8)(Footer)  # A process often reads several splits of one file.


class Opened(NamedTuple):
    footer: Footer
    whole: bytes | None
    """The file itself, if it is small."""


def open_files(files: Sequence[InputFile], get_all: GetAll, small_bytes: int) -> Iterator[Opened]:
    starts = [0 if f.size <= small_bytes else max(f.size - _TAIL_BYTES, 0) for f in files]
    tails = get_all(file.span(at, file.size) for file, at in zip(files, starts, strict=True))
    for file, tail in zip(files, tails, strict=True):
        length = footer_length(tail, file.size, file.name)
        if length > len(tail):
            (tail,) = get_all([file.span(file.size - length, file.size)])
        with parsing(file.name):
            footer = _footer(tail[-length:])
            if file.size == len(MAGIC) + length and any(
                g.rows and g.columns for g in footer.groups
            ):
                raise FeatureError("its rows in other files, as a summary does")
        yield Opened(footer, tail if len(tail) == file.size else None)


def metered(get_all: GetAll, task: Task, spans: Iterable[Span]) -> Iterator[bytes]:
    for data in get_all(spans):
        task.metrics["input_bytes"] += len(data)
        yield data


class _Batch(NamedTuple):
    """Row groups to decode together."""

    file: InputFile
    opened: Opened
    groups: list[RowGroup]
    first_row: int
    names: list[str]
    decoded_bytes: int
    spans: list[Span]


@dataclass
class RowGroupReader:
    schema: Mapping[str, pl.DataType]
    """The columns to read. One that a file lacks is null."""
    get_all: GetAll
    task: Task
    predicate: pl.Expr | None = None
    """Row groups that fail it may be left out."""

    def read(self, splits: Sequence[Split]) -> Iterator[tuple[InputFile, int, pl.DataFrame]]:
        """Each frame, with its file and the number of its first row there."""
        at_once = min(_FILES_AT_ONCE, max(batch_bytes(self.task) // SMALL_FILE_BYTES, 1))
        for first in range(0, len(splits), at_once):
            some = splits[first : first + at_once]
            files = open_files([split.file for split in some], self._metered, SMALL_FILE_BYTES)
            batches = [b for pair in zip(some, files, strict=True) for b in self._batches(*pair)]
            fetched = self._metered(span for batch in batches for span in batch.spans)
            for batch in batches:
                row = batch.first_row
                for frame in self._decode(batch, _excerpt(batch, fetched)):
                    self.task.metrics["input_records"] += frame.height
                    yield batch.file, row, frame
                    row += frame.height

    def columns_of(self, file: InputFile, footer: Footer) -> Mapping[str, pl.DataType]:
        """What to decode, by the file's own names."""
        return self.schema

    def wanted_groups(self, split: Split, footer: Footer) -> list[bool]:
        return groups_to_read(footer, footer.groups, self.schema, self.conditions)

    def fitted(self, frame: pl.DataFrame, file: InputFile, footer: Footer) -> pl.DataFrame:
        return conform(frame, self.schema) if self.schema else frame

    @cached_property
    def conditions(self) -> list[Expression]:
        return [] if self.predicate is None else Expression.of(self.predicate).conjuncts()

    def _metered(self, spans: Iterable[Span]) -> Iterator[bytes]:
        return metered(self.get_all, self.task, spans)

    def _batches(self, split: Split, opened: Opened) -> list[_Batch]:
        footer, batches = opened.footer, list[_Batch]()
        with parsing(split.file.name):
            groups = footer.groups
            schema = self.columns_of(split.file, footer)
            names = [name for name in schema if name in footer.types.columns]
            wanted = self.wanted_groups(split, footer)
        index_bytes = 8 if footer.index and footer.index.name in schema else 0
        row = end_row = 0
        for number, group in enumerate(groups[: split.stop]):
            if number >= split.start and wanted[number] and group.rows:
                size = decoded_bytes(group, set(names)) + index_bytes * group.rows
                last = batches[-1] if batches and end_row == row else None
                if last and last.decoded_bytes + size <= batch_bytes(self.task) // 4:
                    last.groups.append(group)
                    batches[-1] = last._replace(decoded_bytes=last.decoded_bytes + size)
                else:
                    batches.append(_Batch(split.file, opened, [group], row, names, size, []))
                end_row = row + group.rows
            row += group.rows
        return [batch._replace(spans=self._spans(batch)) for batch in batches]

    def _spans(self, batch: _Batch) -> list[Span]:
        for column in _chunks(batch):
            if column.unsupported:
                feature = f"{column.unsupported} in column {column.name!r}"
                raise UnsupportedError.of(batch.file.name, feature)
        if batch.opened.whole:
            return []
        gap_bytes = _GAP_WORTH_A_REQUEST_BYTES if is_remote(batch.file.source.url) else 0
        ranges = _ranges(batch, gap_bytes)
        size = sum(stop - start for start, stop in ranges)
        if size > max(self.task.budget_bytes // 2, _ROW_GROUP_ALWAYS_ALLOWED_BYTES):
            raise DataError(
                f"{batch.file.name} has a row group of {size >> 20:,} MiB, which is more than half "
                "of a task's memory. Raise memory_bytes, or select fewer columns."
            )
        return [
            batch.file.span(at, min(at + _LARGEST_REQUEST_BYTES, stop))
            for start, stop in ranges
            for at in range(start, stop, _LARGEST_REQUEST_BYTES)
        ]

    def _decode(self, batch: _Batch, data: bytes) -> Iterator[pl.DataFrame]:
        rows = sum(group.rows for group in batch.groups)
        step = max(rows * 2 * batch_bytes(self.task) // max(batch.decoded_bytes, 1), 1)
        for start in range(0, rows, step):
            with parsing(batch.file.name):
                if batch.names:
                    scan = pl.scan_parquet(data).select(pl.selectors.by_name(batch.names))
                    frame = (scan if step >= rows else scan.slice(start, step)).collect()
                    frame = _cast(frame, batch.opened.footer)
                else:
                    frame = blank_rows(min(step, rows - start))
            try:
                frame = self._restored(frame, batch, batch.first_row + start)
                frame = self.fitted(frame, batch.file, batch.opened.footer)
            except DataError as error:
                raise DataError(f"{batch.file.name}: {error}") from None
            yield from slices(frame, batch_bytes(self.task))

    def _restored(self, frame: pl.DataFrame, batch: _Batch, first_row: int) -> pl.DataFrame:
        """The file's columns, from those that Polars decoded."""
        footer = batch.opened.footer
        types, index = footer.types, footer.index
        if not (types.int96 or index):
            return frame
        schema = self.columns_of(batch.file, footer)
        columns = [_timestamps(c, schema[c.name]) if c.name in types.int96 else c for c in frame]
        if index and index.name in schema:
            values = index.values[first_row : first_row + frame.height]
            columns.append(pl.Series(index.name, values, pl.Int64))
        return side_by_side(columns) if columns else frame


def sampled_schema(file: InputFile, opened: Opened, get_all: GetAll) -> pl.Schema:
    """The file's schema, with nanoseconds for each INT96 column whose first rows have any."""
    footer, schema = opened.footer, pl.Schema(opened.footer.schema)
    for name, dtype in footer.types.int96.items():
        if name in footer.group(0).unsupported:
            continue
        scan = pl.scan_parquet(excerpt_of(file, opened, [footer.group(0)], [name], get_all))
        scan = scan.select(pl.selectors.by_name(name)).head(_SAMPLED_ROWS)
        try:
            with suppress(UnsupportedError), parsing(file.name):  # The job may not read it.
                _timestamps(_cast(scan.collect(), footer).to_series(), dtype)
        except int96.NanosecondsError:
            schema[name] = footer.types.in_nanoseconds[name]
    return schema


def excerpt_of(
    file: InputFile, opened: Opened, groups: list[RowGroup], names: list[str], get_all: GetAll
) -> bytes:
    """A Parquet file in which those columns of those row groups can be read."""
    batch = _Batch(file, opened, groups, 0, names, 0, [])
    spans = [] if opened.whole else [file.span(*extent) for extent in _ranges(batch, 0)]
    return _excerpt(batch._replace(spans=spans), get_all(spans))


def _cast(frame: pl.DataFrame, footer: Footer) -> pl.DataFrame:
    if not (casts := footer.types.casts):
        return frame
    return side_by_side(c.cast(casts.get(c.name, c.dtype), strict=False) for c in frame)


def _timestamps(column: pl.Series, dtype: pl.DataType) -> pl.Series:
    # Polars would read a name such as `^a$` as a pattern.
    return int96.decode(column.alias("values"), dtype, column.name).alias(column.name)


def decoded_bytes(group: RowGroup, names: set[str]) -> int:
    return sum(column.decoded_bytes for column in group.columns if column.name in names)


def _chunks(batch: _Batch) -> list[ColumnChunk]:
    names = set(batch.names)
    return [column for group in batch.groups for column in group.columns if column.name in names]


def _columns(batch: _Batch) -> list[tuple[int, int]]:
    return sorted((column.start, column.stop) for column in _chunks(batch))


def _ranges(batch: _Batch, gap_bytes: int) -> list[tuple[int, int]]:
    ranges: list[tuple[int, int]] = []
    for start, stop in _columns(batch):
        if not 0 <= start <= stop <= batch.file.size:
            raise DamagedError(f"{batch.file.name} is damaged: its footer points outside it.")
        if ranges and start <= ranges[-1][1] + gap_bytes:
            start = ranges.pop()[0]
        ranges.append((start, stop))
    return ranges


def _excerpt(batch: _Batch, fetched: Iterator[bytes]) -> bytes:
    """A Parquet file of its own, made of the batch's bytes and a new footer."""
    footer, whole = batch.opened
    pieces = [whole] if whole else list(islice(fetched, len(batch.spans)))
    starts = [0] if whole else [span.start for span in batch.spans]
    moved_to, number, position = {}, 0, len(MAGIC)
    for start, _ in _columns(batch):
        while number + 1 < len(starts) and start >= starts[number + 1]:
            position += len(pieces[number])
            number += 1
        moved_to[start] = position + start - starts[number] if starts else position
    return b"".join([MAGIC, *pieces, footer.excerpt(batch.groups, moved_to)])
