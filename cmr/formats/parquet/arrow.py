"""The Arrow schema in a Parquet footer, changed where Polars would refuse or misread it.

It cannot just be left out: only it tells a duration from an integer, or names a time zone. It is a
FlatBuffer, whose slots and type numbers are those of Schema.fbs in Apache Arrow.
"""

import base64
import struct
from collections.abc import Iterator

import polars as pl

from cmr.formats.parquet.schema import (
    BYTES,
    FIXED_BYTES,
    INT32,
    LENGTH,
    TYPE,
    SchemaNode,
    is_foreign,
)

_HEADER, _FIELDS = 2, 1  # Of a message, and of a schema.
_NAME, _KIND, _TYPE, _CHILDREN = 0, 2, 3, 5  # Of a field.
_BINARY, _DATE, _TIMESTAMP, _FIXED_BINARY = 4, 8, 10, 15
_LISTS_FOR_VIEWS = {25: 12, 26: 21}
_PREFIX_BYTES = 8


def rewritten_arrow(encoded: bytes, root: SchemaNode) -> bytes | None:
    """`None` if it describes other columns, as when a program copies it from its input."""
    # Without its name, an extension type is the type that stores it.
    data = base64.b64decode(encoded).replace(b"ARROW:extension:name", b"ARROW:extension:none")
    buffer = _FlatBuffer(data[_PREFIX_BYTES:])
    columns = buffer.tables(buffer.child(buffer.follow(0), _HEADER), _FIELDS)
    if [buffer.text(column, _NAME) for column in columns] != [c.name for c in root.children]:
        return None
    for column, node in zip(columns, root.children, strict=True):
        fields, elements = list(_leaves(buffer, column)), list(node.leaves())
        if len(fields) != len(elements):
            return None
        for field, element in zip(fields, elements, strict=True):
            kind = buffer[buffer.slot(field, _KIND)]
            if is_foreign(element) and element[TYPE] == FIXED_BYTES:
                _retype(buffer, field, _FIXED_BINARY, element[LENGTH])
            elif is_foreign(element) and element[TYPE] == BYTES:
                _retype(buffer, field, _BINARY, 0)
            elif kind == _DATE and element[TYPE] == INT32:  # Even a date64 is stored in days.
                _retype(buffer, field, _DATE, 0)
            elif kind == _TIMESTAMP:
                _in_a_known_zone(buffer, buffer.child(field, _TYPE))
    return base64.b64encode(data[:4] + struct.pack("<I", len(buffer)) + buffer)


class _FlatBuffer(bytearray):
    """Tables are known by their positions. Pointers lead forward, so new values go at the end."""

    def number(self, form: str, at: int) -> int:
        return int(struct.unpack_from(form, self, at)[0])

    def follow(self, at: int) -> int:
        return at + self.number("<I", at)

    def slot(self, table: int, number: int) -> int:
        """Where that value of the table is, or 0."""
        layout, entry = table - self.number("<i", table), 4 + 2 * number
        offset = self.number("<H", layout + entry) if entry < self.number("<H", layout) else 0
        return offset and table + offset

    def child(self, table: int, number: int) -> int:
        return (at := self.slot(table, number)) and self.follow(at)

    def tables(self, table: int, number: int) -> list[int]:
        count = (at := self.child(table, number)) and self.number("<I", at)
        return [self.follow(at + 4 + 4 * n) for n in range(count)]

    def text(self, table: int, number: int) -> str:
        length = (at := self.child(table, number)) and self.number("<I", at)
        return self[at + 4 : at + 4 + length].decode()

    def replace_child(self, table: int, number: int, value: bytes, skip: int = 0) -> None:
        self.extend(bytes(-len(self) % 8))
        at = self.slot(table, number)
        struct.pack_into("<I", self, at, len(self) + skip - at)
        self.extend(value)


def _leaves(buffer: _FlatBuffer, field: int) -> Iterator[int]:
    """On the way, list views become lists."""
    kind = buffer.slot(field, _KIND)
    buffer[kind] = _LISTS_FOR_VIEWS.get(buffer[kind], buffer[kind])
    if not (children := buffer.tables(field, _CHILDREN)):
        yield field
    for child in children:
        yield from _leaves(buffer, child)


def _retype(buffer: _FlatBuffer, field: int, kind: int, parameter: int) -> None:
    buffer[buffer.slot(field, _KIND)] = kind
    layout = struct.pack("<4H", 6, 8, 4, 0)  # Of a table with one value.
    table = struct.pack("<2i", len(layout), parameter)
    buffer.replace_child(field, _TYPE, layout + table, len(layout))


def _in_a_known_zone(buffer: _FlatBuffer, timestamp: int) -> None:
    """Polars has no zone for an offset such as +05:30. The instants are stored in UTC anyway."""
    try:
        pl.Series(dtype=pl.Datetime("us")).dt.replace_time_zone(buffer.text(timestamp, 1) or None)
    except pl.exceptions.PolarsError:
        buffer.replace_child(timestamp, 1, struct.pack("<I4s", 3, b"UTC"))
