"""Frames held in memory up to a limit, and on local disk beyond it."""

import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from functools import cached_property

import polars as pl

from cmr.errors import ServiceError
from cmr.frames.batches import decode, encode, size_of
from cmr.task.forks import exit_if_copy


class Spool:
    def __init__(self, limit_bytes: int, frames: Iterable[pl.DataFrame] = ()) -> None:
        self._limit_bytes = limit_bytes
        self._items: list[pl.DataFrame | tuple[int, int]] = []
        self._end = 0
        self.size_bytes = self.rows = 0
        for frame in frames:
            self.add(frame)

    @property
    def fits(self) -> bool:
        return self.size_bytes <= self._limit_bytes or not self.rows

    def add(self, frame: pl.DataFrame) -> int:
        self.size_bytes += size_of(frame)
        self.rows += frame.height
        self._items.append(frame)
        if not self.fits:
            # Write every frame to disk, so that a large spool's reader has all the memory.
            first = len(self._items) - 1 if self._end else 0
            self._items[first:] = [self._write(self[n]) for n in range(first, len(self._items))]
        return len(self._items) - 1

    def __getitem__(self, number: int) -> pl.DataFrame:
        item = self._items[number]
        return item if isinstance(item, pl.DataFrame) else decode(os.pread(self._file, *item))

    def __iter__(self) -> Iterator[pl.DataFrame]:
        return map(self.__getitem__, range(len(self._items)))

    def whole(self) -> pl.DataFrame:
        return pl.concat(self)

    @cached_property
    def _file(self) -> int:
        descriptor, path = tempfile.mkstemp()
        os.unlink(path)  # Now even a killed process leaves no file behind.
        weakref.finalize(self, os.close, descriptor)
        return descriptor

    def _write(self, frame: pl.DataFrame) -> tuple[int, int]:
        exit_if_copy()  # A forked copy of this process shares the file.
        data, start = encode(frame), self._end
        try:
            with open(self._file, "ab", closefd=False) as file:
                self._end += file.write(data)
        except OSError as error:
            raise ServiceError(
                f"Cannot spill to {tempfile.gettempdir()}: {error.strerror}. "
                "Free some space there, or point TMPDIR at a larger disk."
            ) from None
        return len(data), start
