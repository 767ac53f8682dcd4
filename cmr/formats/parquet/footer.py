"""Where a Parquet file keeps each column of each row group, which Polars does not tell.

Field numbers are those of parquet.thrift in Apache's parquet-format.
"""

import json
import re
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import NamedTuple

import polars as pl

from cmr.errors import DataError
from cmr.formats.damage import DamagedError
from cmr.formats.parquet import thrift
from cmr.formats.parquet.thrift import BINARY, I32, I64, LIST, STRUCT, integer, sequence
from cmr.formats.parquet.types import (
    ARROW_KEY,
    MAGIC,
    POLARS_ERRORS,
    FeatureError,
    Leaf,
    Types,
    types_of,
)

_ENCRYPTED_MAGIC = b"PARE"
_MAX_FOOTER_BYTES = 256 << 20
_SCHEMA, _ROWS, _ROW_GROUPS = 2, 3, 4
_ENDING_BYTES = 8  # The footer's length, and the magic.
_LZO, _LAST_KNOWN_CODEC, _LAST_KNOWN_ENCODING = 3, 7, 9
_DECODED_BYTES = {0: 1, 1: 4, 2: 8, 3: 8, 4: 4, 5: 8}  # By physical type. The rest take 16.
_POLARS_LACKS_IT = re.compile(
    "not (yet )?(supported|implemented)|duplicate struct field|Map keys cannot be null"
    "|too many bytes for Decimal128"
    "|binary data length .* is not divisible",  # fastparquet pads its pages.
    re.IGNORECASE,
)
_OLD_WRITER = re.compile(rb"\x0aparquet-mr|parquet-mr version 1\.([01]\.|2\.[0-8]\b)")
_WRITER_BYTES = 100  # Also more than a dictionary's header takes.


class ColumnChunk(NamedTuple):
    """One leaf column of one row group."""

    name: str
    """Of the top-level column that it is, or is part of."""
    start: int
    stop: int
    decoded_bytes: int
    metadata: thrift.Struct
    unsupported: str | None = None
    """What keeps us from reading it, though it is sound."""

    @property
    def bounds(self) -> tuple[bytes | None, bytes | None]:
        statistics = self.metadata.get(12, {})
        return statistics.get(6), statistics.get(5)


class RowGroup(NamedTuple):
    rows: int
    columns: list[ColumnChunk]

    @property
    def unsupported(self) -> set[str]:
        return {column.name for column in self.columns if column.unsupported}


class PandasIndex(NamedTuple):
    """Evenly spaced integers, of which pandas stores only the ends and the step."""

    name: str
    values: range


class UnsupportedError(DataError):
    """The file may well be sound, so it is never skipped."""

    @classmethod
    def of(cls, path: str, feature: str) -> "UnsupportedError":
        return cls(f"{path} has {feature}, which is not supported.")


@contextmanager
def parsing(path: str) -> Iterator[None]:
    try:
        yield
    except FeatureError as error:
        raise UnsupportedError.of(path, str(error)) from None
    except (
        *(*POLARS_ERRORS, OSError, struct.error),
        *(LookupError, ValueError, TypeError, AttributeError, OverflowError, RecursionError),
    ) as error:
        reason = str(error).partition("\n")[0]
        if isinstance(error, POLARS_ERRORS) and _POLARS_LACKS_IT.search(reason):
            raise UnsupportedError.of(
                path, f"something that Polars cannot decode ({reason})"
            ) from None
        raise DamagedError(f"{path} is damaged: {reason}") from None


def footer_length(tail: bytes, size: int, path: str) -> int:
    """How many of the file's last bytes are its footer."""
    length = int.from_bytes(tail[-8:-4], "little") + _ENDING_BYTES
    if tail.endswith(_ENCRYPTED_MAGIC) and length <= size:
        raise UnsupportedError.of(path, "an encrypted footer")
    if not tail.endswith(MAGIC) or length > size:
        raise DamagedError(f"{path} is not a Parquet file, or is cut short.")
    if length > _MAX_FOOTER_BYTES:
        raise DataError(f"{path} has a footer past the limit of {_MAX_FOOTER_BYTES >> 20} MiB.")
    return length


class Footer:
    """Parsed no further than it is asked, since a large one takes Python a while."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._writer = data[-_WRITER_BYTES:]  # The writers that need care put their names last.
        self._groups: list[RowGroup] = []
        self._total_rows = at = number = 0
        while number != _ROW_GROUPS:
            number, kind, at = thrift.read_field_header(data, at, number)
            if number != _ROW_GROUPS:
                start, (value, at) = at, thrift.read_value(data, at, kind)
                if number == _SCHEMA:
                    self._schema = data[start:at]
                elif number == _ROWS:
                    self._total_rows = value
        self.group_count, _, self._at = thrift.read_list_header(data, at)

    @cached_property
    def types(self) -> Types:
        from_fastparquet = b"fastparquet-python" in self._writer
        return types_of(self._schema, self._noted(ARROW_KEY, b"/////"), from_fastparquet)

    @cached_property
    def schema(self) -> pl.Schema:
        columns = self.types.columns
        return pl.Schema(columns | {self.index.name: pl.Int64()}) if self.index else columns

    @cached_property
    def index(self) -> PandasIndex | None:
        """One without a name is only row numbers."""
        found = None
        with suppress(LookupError, TypeError, ValueError):  # The stored columns need no note.
            (noted,) = json.loads(self._noted(b"pandas", b"{") or "")["index_columns"]
            if noted["name"] is not None:
                values = range(noted["start"], noted["stop"], noted["step"])
                found = PandasIndex(str(noted["name"]), values)
        if not found or found.name in self.types.columns:
            return None
        # A file that holds part of a frame may carry the note of the whole. pandas ignores it too.
        return found if len(found.values) == sum(group.rows for group in self.groups) else None

    @property
    def is_from_spark(self) -> bool:
        return b"org.apache.spark.sql.parquet.row.metadata" in self._data

    @cached_property
    def groups(self) -> list[RowGroup]:
        groups = [self.group(number) for number in range(self.group_count)]
        # Some writers get the total wrong, or leave it at 0, so alone it does not show damage.
        if self._total_rows not in (0, sum(group.rows for group in groups)):
            unparsed_bytes = len(self._data) - thrift.read_struct(self._data, self._at)[1]
            if unparsed_bytes > _ENDING_BYTES or not all(map(_columns_confirm_rows, groups)):
                raise ValueError("its counts of rows disagree")
        return groups

    def group(self, number: int) -> RowGroup:
        while len(self._groups) <= number:
            group, end = thrift.read_struct(self._data, self._at)
            chunks = zip(self.types.leaves, group[1], strict=True)
            columns = [_column(leaf, chunk, self._uncounted_bytes) for leaf, chunk in chunks]
            if len(self._groups) + 1 == self.group_count:  # Damage in the rest could hide a type.
                thrift.read_struct(self._data, end)
            # Advance last: a footer is cached, and a later call must meet the same error.
            self._groups.append(RowGroup(group[3], columns))
            self._at = end
        return self._groups[number]

    def excerpt(self, groups: Sequence[RowGroup], moved_to: dict[int, int]) -> bytes:
        """The footer of a file that holds only some columns of these groups, at new offsets."""
        rows = sum(group.rows for group in groups)
        return self.types.footer(rows, [_moved(group, moved_to) for group in groups])

    @cached_property
    def _uncounted_bytes(self) -> int:
        """Before 1.2.9, parquet-mr left a dictionary's header out of a column's size."""
        return len(self._writer) if _OLD_WRITER.search(self._writer) else 0

    def _noted(self, key: bytes, opening: bytes) -> bytes | None:
        """A value of the file's metadata. It is searched for, since it follows all the row groups.

        How it opens tells it from the statistics of a column that holds the key as text.
        """
        marker, at = thrift.binary(key), len(self._data)
        while (at := self._data.rfind(marker, 0, at)) >= 0:
            number, kind, start = thrift.read_field_header(self._data, at + len(marker), 1)
            if (number, kind) == (2, BINARY):
                value: bytes = thrift.read_value(self._data, start, kind)[0]
                if value.startswith(opening):
                    return value
        return None


def _column(leaf: Leaf, chunk: thrift.Struct, uncounted_bytes: int) -> ColumnChunk:
    if 8 in chunk:
        return ColumnChunk(leaf.name, -1, -1, 0, {}, "encryption")
    metadata = chunk[3]
    if metadata[1] != leaf.physical_type:
        raise ValueError(f"it gives {leaf.name!r} two types")
    metadata[7] += uncounted_bytes
    dictionary, first_page = metadata.get(11), metadata[9]
    # Some writers put 0 for a dictionary that is not there.
    start = dictionary if dictionary and (dictionary < first_page or not first_page) else first_page
    decoded_bytes = metadata[5] * _DECODED_BYTES.get(metadata[1], 16)
    if metadata[1] not in _DECODED_BYTES:
        decoded_bytes += metadata[6]
    column = ColumnChunk(leaf.name, start, start + metadata[7], decoded_bytes, metadata)
    return column._replace(unsupported=lack) if (lack := _lacking(leaf, column)) else column


def _columns_confirm_rows(group: RowGroup) -> bool:
    """A column has a value for each row, or more if it holds lists."""
    counts = (column.metadata[5] for column in group.columns if column.metadata)
    return min(counts, default=group.rows) == group.rows


def _lacking(leaf: Leaf, column: ColumnChunk) -> str | None:
    if leaf.day_length and any(
        int.from_bytes(bound or b"", "little") >= leaf.day_length for bound in column.bounds
    ):
        return "a time outside the day, such as 24:00:00"  # Polars would make a null of it.
    codec, encoding = column.metadata[4], max(column.metadata[2], default=0)
    if codec == _LZO or codec > _LAST_KNOWN_CODEC:
        return "LZO compression" if codec == _LZO else f"compression number {codec}"
    return f"encoding number {encoding}" if encoding > _LAST_KNOWN_ENCODING else None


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
