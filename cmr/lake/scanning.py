"""A task's reading of data files: the table's columns, without the rows that were deleted."""

import struct
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import polars as pl

from cmr.errors import DataError
from cmr.formats.parquet.footer import Footer
from cmr.formats.parquet.pruning import groups_to_read
from cmr.formats.parquet.reading import RowGroupReader
from cmr.formats.parquet.types import Types
from cmr.formats.splits import InputFile, Split
from cmr.frames.batches import Frames
from cmr.frames.schemas import side_by_side
from cmr.hidden import HIDDEN
from cmr.lake.bitmaps import positions_in, unframed
from cmr.lake.fields import Field, schema_of
from cmr.lake.projection import FieldProjection, project, projections
from cmr.lake.snapshots import DataFile, DeleteFile, DeletionVector
from cmr.services.interfaces import Span
from cmr.task.context import Task

_PATH = Field("file_path", pl.String(), 2147483546, ("file_path",))
_POSITION = Field("pos", pl.Int64(), 2147483545, ("pos",))
_UNIT_BYTES = 1 << 20


class ScanSpec(NamedTuple):
    fields: Sequence[Field]
    predicate: pl.Expr | None
    uploads: Mapping[str, str]
    """Where workers find the files that they cannot reach."""


def units_in(size: int) -> int:
    """A planner reads no footer, so it cuts a file into equal shares of its row groups."""
    return size // _UNIT_BYTES + 1


@dataclass
class _FieldReader(RowGroupReader):
    fields: Sequence[Field] = ()
    files: Mapping[str, DataFile] = field(default_factory=dict)
    shares: Mapping[str, Split] = field(default_factory=dict)
    _known: dict[Types, list[FieldProjection]] = field(default_factory=dict)

    def columns_of(self, file: InputFile, footer: Footer) -> Mapping[str, pl.DataType]:
        return {own: footer.schema[own] for own in self._stored_as(file, footer).values()}

    def wanted_groups(self, split: Split, footer: Footer) -> list[bool]:
        stored_as, count = self._stored_as(split.file, footer), footer.group_count
        wanted = groups_to_read(footer, footer.groups, self.schema, self.conditions, stored_as)
        _, start, stop = self.shares.get(split.file.name, split)
        units = units_in(split.file.size)
        own = range(count * start // units, count * (stop or units) // units)
        return [passes and number in own for number, passes in enumerate(wanted)]

    def fitted(self, frame: pl.DataFrame, file: InputFile, footer: Footer) -> pl.DataFrame:
        constants = self.files[file.name].constants if self.files else {}
        each = [
            FieldProjection(one.field._replace(default=constants[one.field.key]), None)
            if one.source is None and one.field.key in constants
            else one
            for one in self._projections(file, footer)
        ]
        return project(frame, each)

    def _stored_as(self, file: InputFile, footer: Footer) -> dict[str, str]:
        each = self._projections(file, footer)
        return {one.field.name: one.source for one in each if one.source is not None}

    def _projections(self, file: InputFile, footer: Footer) -> list[FieldProjection]:
        if (types := footer.types) not in self._known:
            try:
                self._known[types] = projections(self.fields, types.root, types.columns)
            except DataError as error:
                raise DataError(f"{file.name}: {error}") from None
        return self._known[types]


class DataFileReader:
    def __init__(self, scan: ScanSpec, task: Task) -> None:
        self._scan, self._task = scan, task
        self._delete_files: dict[DeleteFile, pl.DataFrame] = {}

    def read(self, shares: Sequence[tuple[Split, DataFile]]) -> Frames:
        """Iceberg may list one file twice. Its rows then count twice, each with its own deletes."""
        by_url: dict[str, tuple[Split, DataFile]] = {}
        for split, file in shares:
            if file.url in by_url:
                yield from self._read_distinct(by_url.values())
                by_url = {}
            by_url[file.url] = split, file
        yield from self._read_distinct(by_url.values())

    def _read_distinct(self, shares: Collection[tuple[Split, DataFile]]) -> Frames:
        (wanted, predicate, _), task = self._scan, self._task
        files = {file.url: file for _, file in shares}
        keys = {_hidden(key): None for file in files.values() for key in _keys_in(file)}
        fields = [*wanted, *keys]
        reader = _FieldReader(schema_of(fields), task.store.get_all, task, predicate, fields, files)
        reader.shares = {file.url: split for split, file in shares}
        current, positions = None, pl.Series(dtype=pl.Int64)
        for found, row, frame in reader.read([self._whole(f.url, f.size) for f in files.values()]):
            task.file = found.name
            task.place = f"{found.name}, rows {row + 1:,} to {row + frame.height:,}".__str__
            if (file := files[found.name]).deletes:
                if file is not current:
                    current, positions = file, self._load_deletes(file)
                frame = self._without_keys(_without_positions(frame, row, positions))
            yield side_by_side(frame[each.name] for each in wanted) if keys else frame

    def _whole(self, url: str, size: int) -> Split:
        return Split(InputFile(url, Span(self._scan.uploads.get(url, url)), size))

    def _load_deletes(self, file: DataFile) -> pl.Series:
        """Gives the deleted positions, in order. Neighbouring files often share delete files."""
        self._delete_files = {
            each: self._delete_files[each] if each in self._delete_files else self._rows_of(each)
            for each in file.deletes
            if isinstance(each, DeleteFile)
        }
        found = [
            self._vector(each, file) for each in file.deletes if isinstance(each, DeletionVector)
        ]
        found += (
            rows.filter(file_path=file.logged_as)[_POSITION.name]
            for each, rows in self._delete_files.items()
            if not each.keys
        )
        return pl.concat([pl.Series(dtype=pl.Int64), *found]).sort()

    def _rows_of(self, file: DeleteFile) -> pl.DataFrame:
        fields, task = list(map(_hidden, file.keys)) or [_PATH, _POSITION], self._task
        reader = _FieldReader(schema_of(fields), task.store.get_all, task, None, fields)
        frames = [frame for _, _, frame in reader.read([self._whole(file.url, file.size)])]
        task.metrics["input_records"] -= sum(map(len, frames))
        return pl.concat([schema_of(fields).to_frame(), *frames])

    def _vector(self, vector: DeletionVector, file: DataFile) -> pl.Series:
        url, start, stop, count, inline = vector
        try:
            span = Span(self._scan.uploads.get(url, url), start, stop)
            positions = positions_in(inline or unframed(self._task.store.get(span)))
            if len(positions) != count:
                raise ValueError(f"it has {len(positions):,} rows where the log says {count:,}")
        except (ValueError, struct.error) as error:
            place = f"The deletion vector of {file.url}, in {url or 'the log'},"
            raise DataError(f"{place} is damaged: {error}.") from None
        return positions

    def _without_keys(self, frame: pl.DataFrame) -> pl.DataFrame:
        for file, rows in self._delete_files.items():
            if file.keys:
                frame = frame.join(
                    rows, rows.columns, "anti", nulls_equal=True, maintain_order="left"
                )
        return frame


def _without_positions(frame: pl.DataFrame, first_row: int, positions: pl.Series) -> pl.DataFrame:
    start, stop = (positions.search_sorted(r, "left") for r in (first_row, first_row + len(frame)))
    if start == stop:
        return frame
    kept = pl.repeat(True, frame.height, eager=True)
    return frame.filter(kept.scatter((positions[start:stop] - first_row).unique().sort(), False))


def _keys_in(file: DataFile) -> Iterator[Field]:
    return (key for each in file.deletes if isinstance(each, DeleteFile) for key in each.keys)


def _hidden(key: Field) -> Field:
    """An equality delete may go by a column that is not wanted, or has been dropped."""
    return key._replace(name=f"{HIDDEN}field_{key.id}")
