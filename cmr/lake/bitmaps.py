"""Deletion vectors, which Delta and Iceberg both store as 64-bit Roaring bitmaps."""

import struct
import zlib
from collections.abc import Iterator

import polars as pl

_MAGIC = bytes.fromhex("d1d33964")
_COOKIE_WITH_RUNS, _COOKIE_WITHOUT_RUNS = 12347, 12346
_LARGEST_ARRAY = 4096
_BITSET_BYTES = 8192


def unframed(data: bytes) -> bytes:
    """In a file, a vector lies between its length and its checksum."""
    vector = data[4:-4]
    if struct.pack(">II", len(vector), zlib.crc32(vector)) != data[:4] + data[-4:]:
        raise ValueError("its length or its checksum is wrong")
    return vector


def positions_in(vector: bytes) -> pl.Series:
    """In no set order. Raises `ValueError` or `struct.error` for one that is damaged."""
    if not vector.startswith(_MAGIC):
        raise ValueError("it is not a portable Roaring bitmap")
    cursor = _Cursor(vector, len(_MAGIC))
    found = [pl.Series(dtype=pl.Int64)]
    for _ in range(*cursor.take("Q")):
        (high,) = cursor.take("I")
        found += (values + (high << 32) for values in _bitmap(cursor))
    return pl.concat(found)


class _Cursor:
    def __init__(self, data: bytes, at: int) -> None:
        self._data, self._at = data, at

    def take(self, kind: str, count: int = 1) -> tuple[int, ...]:
        form = struct.Struct(f"<{count}{kind}")
        self._at += form.size
        return form.unpack_from(self._data, self._at - form.size)


def _bitmap(cursor: _Cursor) -> Iterator[pl.Series]:
    cookie, count = cursor.take("H", 2)
    if cookie == _COOKIE_WITH_RUNS:
        count += 1
        has_runs = int.from_bytes(cursor.take("B", (count + 7) // 8), "little")
    elif cookie == _COOKIE_WITHOUT_RUNS:
        has_runs, (count,) = 0, cursor.take("I")
    else:
        raise ValueError("a bitmap in it has an unknown cookie")
    header = cursor.take("H", 2 * count)
    if cookie == _COOKIE_WITHOUT_RUNS or count >= 4:
        cursor.take("I", count)  # Offsets, which reading in order does not need.
    for number, (key, last) in enumerate(zip(header[::2], header[1::2], strict=True)):
        yield _container(cursor, last + 1, bool(has_runs >> number & 1)) + (key << 16)


def _container(cursor: _Cursor, size: int, is_runs: bool) -> pl.Series:
    if is_runs:
        runs = pl.Series(cursor.take("H", 2 * cursor.take("H")[0]), dtype=pl.Int64)
        starts, lengths = runs.gather_every(2), runs.gather_every(2, 1) + 1
        return pl.int_ranges(starts, starts + lengths, eager=True).explode().alias("")
    if size <= _LARGEST_ARRAY:
        return pl.Series(cursor.take("H", size), dtype=pl.Int64)
    octets = pl.Series(cursor.take("B", _BITSET_BYTES), dtype=pl.Int64)
    return pl.concat(
        ((octets & 1 << bit) > 0).arg_true().cast(pl.Int64) * 8 + bit for bit in range(8)
    )
