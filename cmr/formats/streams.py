"""An input file as a binary file object, which fetches only the ranges that are read."""

import io
import os
from collections.abc import Callable
from functools import partial
from typing import Any

from cmr.errors import UsageError
from cmr.formats.splits import InputFile
from cmr.services.interfaces import Span, Store
from cmr.task.context import current_task

_REQUEST_BYTES = 4 << 20


class Stream(io.BufferedReader):
    """It pickles as its place in the file, so a call that is tried again starts where it did."""

    def __init__(self, file: InputFile, position: int = 0) -> None:
        super().__init__(_Ranges(file, position, partial(_in_the_task, file)), _buffer_bytes(file))
        self._file = file

    def __reduce_ex__(self, protocol: Any) -> Any:
        return Stream, (self._file, self.tell())

    def __repr__(self) -> str:
        return f"<stream of {self._file.name}>"


def opened(file: InputFile, store: Store) -> io.BufferedReader:
    """For our own use, in a task or in the script."""
    return io.BufferedReader(_Ranges(file, 0, store.get), _buffer_bytes(file))


def _buffer_bytes(file: InputFile) -> int:
    return max(1, min(file.size, _REQUEST_BYTES))


def _in_the_task(file: InputFile, span: Span) -> bytes:
    if (task := current_task()) is None:
        raise UsageError(f"The stream of {file.name} can be read only in a job's functions.")
    task.metrics["input_bytes"] += len(data := task.store.get(span))
    return data


class _Ranges(io.RawIOBase):
    def __init__(self, file: InputFile, position: int, get: Callable[[Span], bytes]) -> None:
        self._get = get
        self._file, self._position, self.name = file, position, file.name

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._file.size)[whence]
        if position < 0:
            raise OSError(f"{self.name}: cannot seek to before its start.")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        data = self._fetch(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return self._fetch(self._file.size)

    def _fetch(self, count: int) -> bytes:
        start, stop = self._position, min(self._position + count, self._file.size)
        data = self._get(self._file.span(start, stop)) if start < stop else b""
        self._position += len(data)
        return data
