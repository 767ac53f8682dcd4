"""Records into the bytes of output files."""

import codecs
import dataclasses
import datetime as dt
import json
import math
import re
from collections.abc import Callable, Iterator
from decimal import Decimal
from enum import Enum
from functools import partial
from itertools import chain
from pathlib import PurePath
from types import CoroutineType
from typing import Any, NamedTuple
from uuid import UUID

from cmr.errors import DataError, UsageError
from cmr.formats.blocks import MAX_LINE_BYTES
from cmr.formats.compression import compressed, suffix_of
from cmr.task.context import Task
from cmr.task.files import Piece, piece_bytes

ESCAPED_FORMULAS = "escaped_formulas"
"""The name of a metric."""
_MAY_HAVE_BEEN_NO_STRING = re.compile(r'"(?:-?\d[\d.e+-]*|true|false|null)":')


class Layout(NamedTuple):
    """Which rows may share a file."""

    keys: tuple[str, ...] = ()
    max_rows: int | None = None
    max_bytes: int | None = None


class Format(NamedTuple):
    suffix: str
    pieces: Callable[[str, Layout, Iterator[Any], Task], Iterator[Piece]]
    """It compresses each as the suffix says."""
    join: Callable[[Iterator[bytes]], Iterator[bytes]]
    """The bytes of one file, from those of several that are not compressed."""
    layout: Layout = Layout()
    escapes_formulas: bool = False

    def step(self, batches: Iterator[Any], task: Task) -> Iterator[Piece]:
        return self.pieces(self.suffix, self.layout, batches, task)


def text_format(compression: str | None = None) -> Format:
    return Format(f".txt{suffix_of(compression)}", partial(_pieces, text_line), joined_lines)


def jsonl_format(compression: str | None = None) -> Format:
    return Format(f".jsonl{suffix_of(compression)}", partial(_pieces, json_line), joined_lines)


def joined_lines(files: Iterator[bytes]) -> Iterator[bytes]:
    for number, data in enumerate(files):
        yield data.removeprefix(codecs.BOM_UTF8) if number else data


def _pieces(
    encode: Callable[[Any], bytes], suffix: str, layout: Layout, batches: Iterator[Any], task: Task
) -> Iterator[Piece]:
    limit_bytes, max_rows = min(piece_bytes(task), layout.max_bytes or math.inf), layout.max_rows
    data, rows = bytearray(), 0
    for record in chain.from_iterable(batches):
        try:
            line = encode(record)
            if len(line) >= MAX_LINE_BYTES:
                raise DataError(f"The record is past the limit of {MAX_LINE_BYTES >> 20} MiB.")
        except DataError as error:
            task.reject(record, error)
            continue
        if rows and (len(data) + len(line) >= limit_bytes or rows == max_rows):
            yield _piece(data, rows, suffix)
            rows = 0
        # A reader drops one byte-order mark, which must not be the record's own.
        if not rows and line.startswith(codecs.BOM_UTF8):
            data += codecs.BOM_UTF8
        data += line
        data += b"\n"
        rows += 1
    if rows:
        yield _piece(data, rows, suffix)


def _piece(data: bytearray, rows: int, suffix: str) -> Piece:
    whole = bytes(data)
    data.clear()
    return Piece(compressed(whole, suffix), rows, memory_bytes=len(whole))


def text_line(record: Any) -> bytes:
    if type(record) is str:
        line = record
    elif isinstance(record, tuple | list):
        line = "\t".join(map(_text, record))
        if line.count("\t") >= len(record) and any("\t" in _text(x) for x in record[:-1]):
            raise DataError("A tab in any item but the last would shift the rest. Use write_jsonl.")
    else:
        line = _text(record)
    if "\n" in line or "\r" in line:
        raise DataError("A line break inside a record would make two of it. Use write_jsonl.")
    try:
        return line.encode()
    except UnicodeEncodeError:
        raise DataError("UTF-8 cannot hold a lone surrogate. Use write_jsonl.") from None


def _text(value: Any) -> str:
    if isinstance(value, bytes | bytearray):
        raise DataError("Bytes are not text. Decode them first.")
    if isinstance(value, CoroutineType):
        raise UsageError("A record holds a coroutine, and not its result. Wait for that first.")
    return str(value)


def _as_json(value: Any) -> Any:
    """One level of a value that `json` does not know. What is inside it meets the same rules."""
    kind = type(value)
    if isinstance(value, dt.date | dt.time):
        return value.isoformat() if value == value else None  # pandas' NaT is a missing time.
    if isinstance(value, Decimal | UUID | PurePath):
        return str(value)
    if isinstance(value, Enum):
        return value.value
    if dataclasses.is_dataclass(kind):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(kind)}
    if hasattr(kind, "model_dump"):
        return value.model_dump()  # pydantic's JSON mode would turn NaN to null, and keys to text.
    if kind.__module__ == "pydantic.networks":  # URLs, for the most part.
        return str(value)
    if hasattr(kind, "tolist"):  # NumPy's values, for the most part.
        return _from_array(value)
    raise _no_form(value)


def _from_array(value: Any) -> Any:
    """`tolist` turns the times that Python cannot hold, such as nanoseconds, into bare integers."""
    dtype: Any = getattr(value, "dtype", None)
    code = getattr(dtype, "kind", None)
    if code not in ("M", "m") and not getattr(dtype, "names", None):
        return value.tolist()
    if value.ndim or code == "V":
        return list(value if value.ndim else value[()])
    if code == "m":
        raise _no_form(value[()])
    return str(value) if isinstance(item := value.tolist(), int) else item


def _no_form(value: Any) -> TypeError:
    return TypeError(f"it has no form for a value of type {type(value).__name__}")


_encode_json = json.JSONEncoder(
    ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=_as_json
).encode


def json_line(record: Any) -> bytes:
    try:
        line = _encode_json(record)
        if "{" in line and _MAY_HAVE_BEEN_NO_STRING.search(line):
            _check_keys(record)
    except (TypeError, ValueError, RecursionError) as error:
        raise DataError(f"JSON cannot hold this record: {error}.") from None
    return line.encode(errors="backslashreplace")  # Which is JSON's escape for a lone surrogate.


def _check_keys(value: Any) -> None:
    if isinstance(value, dict):
        for key, item in value.items():
            if not isinstance(key, str):
                raise TypeError(f"the keys of an object are strings, and {key!r} is not")
            _check_keys(item)
    elif isinstance(value, list | tuple):
        for item in value:
            _check_keys(item)
    elif value is not None and not isinstance(value, str | int | float):
        _check_keys(_as_json(value))
