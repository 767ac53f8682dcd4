"""Text files, one record to a line."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from operator import length_hint

from cmr.dataflow.builder import Builder, Stream
from cmr.dataflow.flows import Flow
from cmr.formats.blocks import BlockReader, Places, share_lines
from cmr.formats.encodings import Encoding
from cmr.formats.listing import list_files
from cmr.formats.splits import Shares, Split
from cmr.task.context import Part, Task

_BLOCK_BYTES = 256 << 10  # Its lines stay in the processor's cache.


def lines(
    builder: Builder, patterns: Sequence[str], encoding: str, errors: str, kind: str = "text"
) -> Stream:
    stated = Encoding.checked(encoding, errors)
    entries = list_files(builder, patterns).entries
    shares, size_bytes = share_lines(builder, patterns, entries, stated)
    return Stream(Lines(shares, stated, kind), size_bytes, parts=shares.count)


@dataclass
class Lines(Flow[str]):
    shares: Shares
    encoding: Encoding
    kind: str

    def plan(self, task: Task) -> list[Part]:
        return self.shares.parts(task)

    def read(self, detail: list[Split], task: Task) -> Iterator[str]:
        return chain.from_iterable(self._batches(detail, task))

    def explain(self) -> list[str]:
        return [f"read {self.kind} from {self.shares.description}"]

    def _batches(self, splits: list[Split], task: Task) -> Iterator[Iterator[str]]:
        reader = BlockReader(task.store, self.encoding, _BLOCK_BYTES)
        for split, blocks in reader.read(splits, task):
            task.file = split.file.name
            cursor = LineCursor(Places(split, task), self.encoding, task)
            task.place = cursor.place
            for block in blocks:
                count, batch = cursor.advance(block.data)
                task.metrics["input_records"] += count
                yield batch


class LineCursor:
    """Knows which line is in hand, at no cost for each line."""

    def __init__(self, places: Places, encoding: Encoding, task: Task, line: int = 0) -> None:
        self._places, self._encoding, self._task = places, encoding, task
        self._end = line
        self._batch: Iterator[object] = iter(())

    def place(self) -> str:
        return self._places(self._end - length_hint(self._batch) - 1)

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
