"""Sharing files among tasks: large ones are cut, and small ones go together."""

import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cmr.dataflow.builder import Builder
from cmr.services.interfaces import Entry, Span
from cmr.task.context import Part, Task

_COST_OF_OPENING_BYTES = 1 << 10
_MOST_FILES_PER_TASK = 5000


class InputFile(NamedTuple):
    name: str
    """As the user knows it."""
    source: Span
    """Where a worker finds it, at the version that was listed."""
    size: int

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


@dataclass(frozen=True)
class Shares:
    """Each task's splits. The list may be long, so it is kept where only a planner loads it."""

    url: str
    count: int
    description: str

    def load(self, task: Task) -> list[list[Split]]:
        shares: list[list[Split]] = pickle.loads(task.store.get(Span(self.url)))
        return shares

    def parts(self, task: Task) -> list[Part]:
        return [Part(splits, label(splits)) for splits in self.load(task)]


@dataclass
class Survey:
    """A stage that looks at every share before any is read, and notes what it found."""

    shares: Shares
    look: Callable[[list[Split], Task], object]

    def add_to(self, builder: Builder) -> int:
        line = f"find the column types of {self.shares.description}"
        return builder.add_stage("survey", self, None, line)

    def plan(self, task: Task) -> list[Part]:
        return self.shares.parts(task)

    def run(self, detail: list[Split], task: Task) -> None:
        task.note = self.look(detail, task)


def share(
    builder: Builder, wanted: Sequence[str], entries: Sequence[Entry], extents: Sequence[Extent]
) -> Shares:
    spans = builder.reachable(entries)
    files = [InputFile(e.url, span, e.size) for e, span in zip(entries, spans, strict=True)]
    total_bytes = sum(extent.work_bytes + _COST_OF_OPENING_BYTES for extent in extents)
    shares = pack(zip(files, extents, strict=True), builder.split_bytes(total_bytes))
    paths = wanted[0] + (f" and {len(wanted) - 1:,} more" if len(wanted) > 1 else "")
    description = f"{paths} ({len(files):,} file{'' if len(files) == 1 else 's'})"
    return Shares(builder.attach(lambda: pickle.dumps(shares)), len(shares), description)


def pack(files: Iterable[tuple[InputFile, Extent]], split_bytes: int) -> list[list[Split]]:
    """In order, and never none. Only the first split of a share can start inside a file."""
    shares: list[list[Split]] = [[]]
    held_bytes = 0
    for file, extent in files:
        for split, work_bytes in _cut(file, extent, split_bytes):
            full = held_bytes + work_bytes > split_bytes or len(shares[-1]) == _MOST_FILES_PER_TASK
            if (full or split.start) and shares[-1]:
                shares.append([])
                held_bytes = 0
            shares[-1].append(split)
            held_bytes += work_bytes + _COST_OF_OPENING_BYTES
    return shares


def _cut(file: InputFile, extent: Extent, split_bytes: int) -> Iterator[tuple[Split, int]]:
    count = max(1, min(extent.units, -(-extent.work_bytes // split_bytes)))
    starts = [extent.units * number // count for number in range(count)]
    for start, stop in zip(starts, [*starts[1:], None], strict=True):
        yield Split(file, start, stop), extent.work_bytes // count


def label(splits: Sequence[Split]) -> str:
    if not splits:
        return "no files"
    more = f" and {len(splits) - 1:,} more" if len(splits) > 1 else ""
    return f"{'part of ' if splits[0][1:] != (0, None) else ''}{splits[0].file.name}{more}"
