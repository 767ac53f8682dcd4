"""JSON Lines files as lines and as rows, by what their user has stated."""

import io
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import polars as pl

from cmr.errors import DataError
from cmr.formats.blocks import BlockReader, Places
from cmr.formats.encodings import Encoding
from cmr.formats.json.framing import ROWS
from cmr.formats.json.rows import Reject, Row, as_written, rows_in
from cmr.formats.splits import Split
from cmr.task.context import Task

LINES_AT_ONCE = 4000


class LineBatch(NamedTuple):
    """With their endings."""

    raw: list[bytes]
    utf8: list[bytes] | None
    """`None` if some are not in the stated encoding."""
    first: int
    """The number of the first, in its split."""

    def some(self, start: int, count: int) -> "LineBatch":
        stop = start + count
        return LineBatch(
            self.raw[start:stop], self.utf8 and self.utf8[start:stop], self.first + start
        )

    def batches(self) -> Iterator["LineBatch"]:
        return (self.some(at, LINES_AT_ONCE) for at in range(0, len(self.raw), LINES_AT_ONCE))


@dataclass(frozen=True)
class JsonParser:
    stated: pl.Schema = field(hash=False)
    encoding: Encoding

    @cached_property
    def written(self) -> dict[str, pl.DataType]:
        return {name: as_written(dtype) for name, dtype in self.stated.items()}

    def blocks(
        self, splits: list[Split], block_bytes: int, task: Task
    ) -> Iterator[tuple[LineBatch, Places]]:
        reader = BlockReader(task.store, self.encoding, block_bytes, ROWS)
        for split, blocks in reader.read(splits, task):
            places, first = Places(split, task), 0
            for block in blocks:
                yield (lines := self.lines(block.data, first)), places
                first += len(lines.raw)

    def lines(self, data: bytes, first: int) -> LineBatch:
        raw, utf8 = _split(data), self.encoding.as_utf8(data)
        return LineBatch(
            raw, raw if utf8 is data else None if utf8 is None else _split(utf8), first
        )

    def rows(self, lines: LineBatch, reject: Reject) -> list[Row]:
        rows = []
        for number, ended in enumerate(lines.raw, lines.first):
            line = ended.rstrip(b"\r\n")
            try:
                if (text := line.decode(self.encoding.of_blocks)).strip():
                    rows += rows_in(text, number, self.written)
            except UnicodeDecodeError:
                reject(line, self.encoding.refusal("The line"), number)
            except DataError as error:
                reject(text, error, number)
        return rows


def _split(data: bytes) -> list[bytes]:
    return data.splitlines(keepends=True) if b"\r" in data else io.BytesIO(data).readlines()
