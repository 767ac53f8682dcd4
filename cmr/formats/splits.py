"""Sharing files among tasks: large ones are cut, and small ones go together."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from cmr.services.interfaces import Entry, Span

_COST_OF_OPENING_BYTES = 1 << 10
_MOST_FILES_PER_TASK = 5000


class InputFile(NamedTuple):
    name: str
    """As the user knows it."""
    source: Span
    """Where a worker finds it, at the version that was listed."""
    size: int
    cut: bool = False
    """Several tasks share it."""

    @classmethod
    def of(cls, entry: Entry) -> "InputFile":
        """For the submitter, which reads a file where it is."""
        return cls(entry.url, Span(entry.url, version=entry.version), entry.size)

    def span(self, start: int, stop: int) -> Span:
        return Span(self.source.url, start, stop, self.source.version)


class Extent(NamedTuple):
    """How a file can be cut."""

    units: int
    """Its bytes or its row groups, or 1 for a file that must be read from its start."""
    work_bytes: int


class Split(NamedTuple):
    """Some of a file's units. One that runs to the end has no `stop`."""

    file: InputFile
    start: int = 0
    stop: int | None = None


def work_bytes(extents: Iterable[Extent]) -> int:
    return sum(extent.work_bytes + _COST_OF_OPENING_BYTES for extent in extents)


def pack(files: Iterable[tuple[InputFile, Extent]], split_bytes: int) -> list[list[Split]]:
    """In order, and never none. Only the first split of a share can start inside a file."""
    shares: list[list[Split]] = [[]]
    held_bytes = 0
    for file, extent in files:
        for split, size_bytes in _cut(file, extent, split_bytes):
            full = held_bytes + size_bytes > split_bytes or len(shares[-1]) == _MOST_FILES_PER_TASK
            if (full or split.start) and shares[-1]:
                shares.append([])
                held_bytes = 0
            shares[-1].append(split)
            held_bytes += size_bytes + _COST_OF_OPENING_BYTES
    return shares


def _cut(file: InputFile, extent: Extent, split_bytes: int) -> Iterator[tuple[Split, int]]:
    count = max(1, min(extent.units, -(-extent.work_bytes // split_bytes)))
    file = file._replace(cut=count > 1)
    starts = [extent.units * number // count for number in range(count)]
    for start, stop in zip(starts, [*starts[1:], None], strict=True):
        yield Split(file, start, stop), extent.work_bytes // count


def label(splits: Sequence[Split]) -> str:
    if not splits:
        return "no files"
    more = f" and {len(splits) - 1:,} more" if len(splits) > 1 else ""
    return f"{'part of ' if splits[0][1:] != (0, None) else ''}{splits[0].file.name}{more}"
