"""As much of Thrift's compact protocol as a Parquet footer needs.

A struct is a dict by field number. Each reader takes a position, and returns the next one too.
"""

from collections.abc import Iterable
from typing import Any

TRUE, FALSE, BYTE, I16, I32, I64, DOUBLE, BINARY, LIST, SET, MAP, STRUCT = range(1, 13)
Struct = dict[int, Any]


def read_struct(data: bytes, at: int) -> tuple[Struct, int]:
    fields: Struct = {}
    number = 0
    while data[at]:
        number, kind, at = read_field_header(data, at, number)
        fields[number], at = read_value(data, at, kind)
    return fields, at + 1


def raw_fields(data: bytes) -> list[tuple[int, int, bytes]]:
    """A struct as `struct` takes it, with each value still encoded."""
    fields, at, number = [], 0, 0
    while data[at]:
        number, kind, start = read_field_header(data, at, number)
        at = read_value(data, start, kind)[1]
        fields.append((number, kind, data[start:at]))
    return fields


def raw_items(data: bytes) -> list[bytes]:
    """The same for a list of structs."""
    items, (count, _, at) = [], read_list_header(data, 0)
    for _ in range(count):
        start, at = at, read_struct(data, at)[1]
        items.append(data[start:at])
    return items


def read_field_header(data: bytes, at: int, previous: int) -> tuple[int, int, int]:
    """The field's number and kind."""
    header = data[at]
    if header >> 4:
        return previous + (header >> 4), header & 15, at + 1
    number, at = read_value(data, at + 1, I16)
    return number, header & 15, at


def read_list_header(data: bytes, at: int) -> tuple[int, int, int]:
    """The number of items and their kind."""
    count, kind, at = data[at] >> 4, data[at] & 15, at + 1
    if count == 15:
        count, at = _read_varint(data, at)
    return count, kind, at


def read_value(data: bytes, at: int, kind: int) -> tuple[Any, int]:
    if I16 <= kind <= I64:
        zigzag, at = _read_varint(data, at)
        return (zigzag >> 1) ^ -(zigzag & 1), at
    if kind == STRUCT:
        return read_struct(data, at)
    if kind == BINARY:
        length, at = _read_varint(data, at)
        return data[at : at + length], at + length
    if kind in (LIST, SET):
        count, kind, at = read_list_header(data, at)
        items = []
        for _ in range(count):
            item, at = read_value(data, at, max(kind, BYTE))  # In a list, a bool takes a byte.
            items.append(item)
        return items, at
    if kind in (TRUE, FALSE):
        return kind == TRUE, at
    if kind == BYTE:
        return data[at], at + 1
    if kind == DOUBLE:
        return None, at + 8
    raise ValueError(f"a field of unknown kind {kind}")


def _read_varint(data: bytes, at: int) -> tuple[int, int]:
    number = shift = 0
    while (byte := data[at]) > 127 and shift < 70:
        number |= (byte & 127) << shift
        shift, at = shift + 7, at + 1
    return number | byte << shift, at + 1


def struct(fields: Iterable[tuple[int, int, bytes]]) -> bytes:
    """From each field's number, kind and encoded value."""
    return b"".join(bytes([kind]) + integer(n) + value for n, kind, value in fields) + b"\0"


def sequence(kind: int, items: list[bytes]) -> bytes:
    return bytes([0xF0 | kind]) + _varint(len(items)) + b"".join(items)


def binary(data: bytes) -> bytes:
    return _varint(len(data)) + data


def integer(number: int) -> bytes:
    return _varint((number << 1) ^ (number >> 63))


def _varint(number: int) -> bytes:
    encoded = bytearray()
    while number > 127:
        encoded.append(number & 127 | 128)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)
