"""Where a Parquet file keeps each column of each row group, which Polars does not tell.

Field numbers are those of parquet.thrift in Apache's parquet-format.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import NamedTuple

import polars as pl

from cmr.errors import DataError
from cmr.formats import thrift
from cmr.formats.damage import DamagedError
from cmr.formats.parquet_int96 import in_microseconds
from cmr.formats.thrift import BINARY, I32, I64, LIST, STRUCT, integer, sequence

MAGIC = b"PAR1"
PLACEHOLDER = "__cmr_no_columns"
"""The only column of an empty file of ours whose table had none."""
_MAX_FOOTER_BYTES = 256 << 20
_SCHEMA, _ROWS, _ROW_GROUPS = 2, 3, 4
_INT96, _FIXED_LENGTH_BYTES = 3, 7
_DECODED_BYTES = {0: 1, 1: 4, 2: 8, 3: 8, 4: 4, 5: 8}  # By physical type. The rest take 16.
_TIME_UNITS = {1: "ms", 2: "us", 3: "ns"}


class ColumnChunk(NamedTuple):
    """One leaf column of one row group."""

    name: str
    """Of the top-level column that it is, or is part of."""
    start: int
    stop: int
    decoded_bytes: int
    metadata: thrift.Struct

    @property
    def bounds(self) -> tuple[bytes | None, bytes | None]:
        statistics = self.metadata.get(12, {})
        return statistics.get(6), statistics.get(5)


class RowGroup(NamedTuple):
    rows: int
    columns: list[ColumnChunk]


@contextmanager
def parsing(path: str) -> Iterator[None]:
    try:
        yield
    except (
        *(pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError),
        *(LookupError, ValueError, TypeError, AttributeError, OverflowError, RecursionError),
    ) as error:
        reason = str(error).partition("\n")[0]
        raise DamagedError(
            f"{path} is damaged, or is Parquet that cannot be read: {reason}"
        ) from None


def footer_length(tail: bytes, size: int, path: str) -> int:
    """How many of the file's last bytes are its footer."""
    length = int.from_bytes(tail[-8:-4], "little") + 8
    if not tail.endswith(MAGIC) or length > size:
        raise DamagedError(f"{path} is not a Parquet file, or is cut short or encrypted.")
    if length > _MAX_FOOTER_BYTES:
        raise DataError(f"{path} has a footer past the limit of {_MAX_FOOTER_BYTES >> 20} MiB.")
    return length


class Footer:
    """Parsed no further than it is asked, since a large one takes Python a while."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._fields: dict[int, tuple[int, bytes]] = {}
        self._elements: list[thrift.Struct] = []
        self._groups: list[RowGroup] = []
        self.group_count, _, self._at = thrift.read_list_header(data, self._read_fields(0, 0))

    @cached_property
    def schema(self) -> pl.Schema:
        """With INT96 in microseconds, which reach every year."""
        columns = self.polars_schema | self.int96
        return pl.Schema() if list(columns) == [PLACEHOLDER] else pl.Schema(columns)

    @cached_property
    def polars_schema(self) -> pl.Schema:
        """With INT96 in nanoseconds."""
        return pl.Schema(pl.read_parquet_schema(MAGIC + self._data))

    @cached_property
    def int96(self) -> dict[str, pl.DataType]:
        """The columns that hold INT96 at any depth, which an excerpt gives as bytes."""
        if not self._hides_int96:
            return {}
        raw = pl.read_parquet_schema(MAGIC + self._footer_of([], {}))
        usual = self.polars_schema
        return {n: in_microseconds(usual[n], raw[n]) for n in usual if usual[n] != raw[n]}

    @property
    def is_from_spark(self) -> bool:
        return b"org.apache.spark.sql.parquet.row.metadata" in self._data

    @cached_property
    def _hides_int96(self) -> bool:
        """Arrow records the unit that the values had, and then Polars reads them exactly."""
        found = any(element.get(1) == _INT96 for element in self._elements)
        return found and b"ARROW:schema" not in self._data

    def group(self, number: int) -> RowGroup:
        while len(self._groups) <= number:
            group, self._at = thrift.read_struct(self._data, self._at)
            self._groups.append(RowGroup(group[3], [_column(chunk[3]) for chunk in group[1]]))
            if len(self._groups) == self.group_count:
                self._read_fields(self._at, _ROW_GROUPS)
        return self._groups[number]

    def time_unit(self, name: str) -> str | None:
        """That of a timestamp's statistics, which need not be that of the column as it is read."""
        return self._time_units.get(name)

    @cached_property
    def _time_units(self) -> dict[str, str]:
        units, nested = {}, 0
        for element in self._elements[1:]:  # Depth first, from the root.
            if not nested:
                unit = element.get(10, {}).get(8, {}).get(2, {})
                units[element[4].decode()] = _TIME_UNITS.get(next(iter(unit), 0), "")
            nested = max(nested - 1, 0) + element.get(5, 0)
        return units

    def excerpt(self, groups: Sequence[RowGroup], moved_to: dict[int, int]) -> bytes:
        """The footer of a file that holds only some columns of these groups, at new offsets."""
        self.group(self.group_count - 1)  # Polars' own types are named after the last group.
        return self._footer_of(groups, moved_to)

    def _footer_of(self, groups: Sequence[RowGroup], moved_to: dict[int, int]) -> bytes:
        fields = self._fields | {
            _ROWS: (I64, integer(sum(group.rows for group in groups))),
            _ROW_GROUPS: (LIST, sequence(STRUCT, [_moved(group, moved_to) for group in groups])),
        }
        if self._hides_int96:
            fields[_SCHEMA] = LIST, _int96_as_bytes(fields[_SCHEMA][1])
        footer = thrift.struct((n, kind, value) for n, (kind, value) in sorted(fields.items()))
        return footer + len(footer).to_bytes(4, "little") + MAGIC

    def _read_fields(self, at: int, number: int) -> int:
        """Keep the fields as they are, up to the row groups or the end."""
        while self._data[at]:
            number, kind, start = thrift.read_field_header(self._data, at, number)
            if number == _ROW_GROUPS:
                return start
            value, at = thrift.read_value(self._data, start, kind)
            if number == _SCHEMA:
                self._elements = value
            self._fields[number] = kind, self._data[start:at]
        return at


def _int96_as_bytes(schema: bytes) -> bytes:
    """The two types are stored alike, so only the schema's elements need to change."""
    count, _, at = thrift.read_list_header(schema, 0)
    elements = []
    for _ in range(count):
        start = at
        element, at = thrift.read_struct(schema, start)
        if element.get(1) == _INT96:
            numbers = {1: _FIXED_LENGTH_BYTES, 2: 12, 3: element[3]}
            fields = [(number, I32, integer(value)) for number, value in numbers.items()]
            elements.append(thrift.struct([*fields, (4, BINARY, thrift.binary(element[4]))]))
        else:
            elements.append(schema[start:at])
    return sequence(STRUCT, elements)


def _column(metadata: thrift.Struct) -> ColumnChunk:
    dictionary, first_page = metadata.get(11), metadata[9]
    # Some writers put 0 for a dictionary that is not there.
    start = dictionary if dictionary and (dictionary < first_page or not first_page) else first_page
    decoded_bytes = metadata[5] * _DECODED_BYTES.get(metadata[1], 16)
    if metadata[1] not in _DECODED_BYTES:
        decoded_bytes += metadata[6]
    return ColumnChunk(metadata[3][0].decode(), start, start + metadata[7], decoded_bytes, metadata)


def _moved(group: RowGroup, moved_to: dict[int, int]) -> bytes:
    chunks = [
        _chunk(column, moved_to[column.start]) if column.start in moved_to else _ABSENT
        for column in group.columns
    ]
    rows = integer(group.rows)
    return thrift.struct([(1, LIST, sequence(STRUCT, chunks)), (2, I64, rows), (3, I64, rows)])


def _chunk(column: ColumnChunk, start: int) -> bytes:
    old = column.metadata
    fields = [
        (1, I32, integer(old[1])),
        (2, LIST, sequence(I32, list(map(integer, old[2])))),
        (3, LIST, sequence(BINARY, [])),
        (4, I32, integer(old[4])),
        *((number, I64, integer(old[number])) for number in (5, 6, 7)),
        (9, I64, integer(start)),
    ]
    return thrift.struct([(2, I64, integer(start)), (3, STRUCT, thrift.struct(fields))])


_ABSENT = _chunk(ColumnChunk("", 0, 0, 0, {1: 0, 2: [], 4: 0, 5: 0, 6: 0, 7: 0}), len(MAGIC))
