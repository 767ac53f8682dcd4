"""Text files, one record to a line."""

from collections.abc import Iterator
from itertools import chain
from operator import length_hint
from typing import Any, NamedTuple

from cmr.connectors.files import FileReader
from cmr.connectors.listing import Inputs
from cmr.connectors.submission import Submission
from cmr.formats.blocks import BlockReader, Places, line_extent
from cmr.formats.compression import codec_of
from cmr.formats.encodings import Encoding
from cmr.formats.json.framing import RECORDS
from cmr.formats.json.values import parsed
from cmr.formats.splits import Extent, Split
from cmr.services.interfaces import Entry
from cmr.task.context import Task, this_task

_BLOCK_BYTES = 256 << 10  # Its lines stay in the processor's cache.


class Lines(FileReader):
    kind = "text"
    is_text = True

    def __init__(
        self,
        job: Submission,
        inputs: Inputs,
        encoding: Encoding,
        skip_damaged: bool,
    ) -> None:
        self.encoding = encoding
        super().__init__(job, inputs, skip_damaged=skip_damaged)
        self.rereadable = not job.settings.max_bad_records  # Or a bad line would count twice.

    def extent(self, entry: Entry) -> Extent:
        return line_extent(entry, self.encoding)

    def read(self, split: list[Split]) -> Iterator[Any]:
        return chain.from_iterable(self._batches(split, this_task()))

    def _batches(self, splits: list[Split], task: Task) -> Iterator[Iterator[str]]:
        reader = BlockReader(task.store, self.encoding, _BLOCK_BYTES, self.framing)
        plain = not any(codec_of(split.file.name, self.encoding.compression) for split in splits)
        all_bytes, lines, seen_bytes = sum((s.stop or s.file.size) - s.start for s in splits), 0, 0
        for split, blocks in reader.read(splits, task):
            task.file = split.file.name
            cursor = LineCursor(Places(split, task), self.encoding, task)
            task.place = cursor.place
            for block in blocks:
                count, batch = cursor.advance(block.data)
                task.metrics["input_records"] += count
                lines, seen_bytes = lines + count, seen_bytes + len(block.data)
                task.expected_records = plain * lines * all_bytes // max(seen_bytes, 1)
                yield batch


class JsonValues(Lines):
    kind = "JSON Lines"
    framing = RECORDS

    def read(self, split: list[Split]) -> Iterator[Any]:
        return parsed(super().read(split), this_task())


class _Line(NamedTuple):
    """To find its number in the file may take reading all that precedes its split."""

    places: Places
    in_split: int

    def __str__(self) -> str:
        return self.places(self.in_split)


class LineCursor:
    """Knows which line is in hand, at no cost for each line."""

    def __init__(self, places: Places, encoding: Encoding, task: Task, line: int = 0) -> None:
        self._places, self._encoding, self._task = places, encoding, task
        self._end = line
        self._batch: Iterator[object] = iter(())

    def place(self) -> "_Line":
        return _Line(self._places, self._end - length_hint(self._batch) - 1)

    def advance(self, data: bytes) -> tuple[int, Iterator[str]]:
        """The number of lines in the next block, and those of them that can be decoded."""
        try:
            text = data.decode(self._encoding.of_blocks, self._encoding.errors)
        except UnicodeDecodeError:
            raw = data.splitlines()
            self._batch = undecoded = iter(raw)
            self._end += len(raw)
            return len(raw), self._decoded(undecoded)
        if "\r" in text:
            text = text.replace("\r\n", "\n").replace("\r", "\n")
        batch = text.split("\n")
        if data.endswith((b"\n", b"\r")):
            batch.pop()
        self._batch = decoded = iter(batch)
        self._end += len(batch)
        return len(batch), decoded

    def _decoded(self, raw: Iterator[bytes]) -> Iterator[str]:
        for line in raw:
            try:
                text = line.decode(self._encoding.of_blocks, self._encoding.errors)
            except UnicodeDecodeError:
                self._task.reject(line, self._encoding.refusal("The line"), self.place())
            else:
                yield text
