"""Whole files, one record each."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from cmr.dataflow.builder import Builder, Stream
from cmr.dataflow.flows import Flow
from cmr.errors import DataError
from cmr.formats.globs import is_hidden
from cmr.formats.listing import list_files
from cmr.formats.splits import Extent, Shares, Split, share
from cmr.task.context import Part, Task

MAX_FILE_BYTES = 2 << 30


def whole_files(builder: Builder, patterns: Sequence[str]) -> Stream:
    entries = list_files(builder, patterns, skips=is_hidden).entries
    for entry in entries:
        if entry.size > MAX_FILE_BYTES:
            raise DataError(
                f"{entry.url} has {entry.size:,} bytes, and read_files takes up to "
                f"{MAX_FILE_BYTES >> 30} GiB. Pass the paths to from_items, and stream each one."
            )
    shares = share(builder, patterns, entries, [Extent(1, entry.size) for entry in entries])
    return Stream(WholeFiles(shares), sum(entry.size for entry in entries), parts=shares.count)


@dataclass
class WholeFiles(Flow[tuple[str, bytes]]):
    shares: Shares
    rereadable = True

    def plan(self, task: Task) -> list[Part]:
        return self.shares.parts(task)

    def read(self, detail: list[Split], task: Task) -> Iterator[tuple[str, bytes]]:
        files = [split.file for split in detail]
        contents = task.store.get_all(file.span(0, file.size) for file in files)
        task.place = lambda: task.file or task.request.label
        for file, data in zip(files, contents, strict=True):
            task.file = file.name
            task.metrics["input_bytes"] += len(data)
            task.metrics["input_records"] += 1
            yield file.name, data

    def explain(self) -> list[str]:
        return [f"read whole files from {self.shares.description}"]
