"""Rows that are kept between stages, or for the script. `frame_chunks` adds what tables need."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from cmr.connectors.interfaces import Writer
from cmr.execute.operators import Operator
from cmr.protocol.records import File
from cmr.services.interfaces import is_remote
from cmr.task.context import Part, Task, this_task
from cmr.task.files import in_scratch, outliving_the_job, put_pieces, read_files
from cmr.task.results import from_pieces, to_pieces

_LARGEST_PART_BYTES = 64 << 20
_LARGEST_REMOTE_PART_BYTES = 256 << 20


@dataclass(frozen=True)
class ChunkWriter(Writer):
    fetched: bool = False
    sorts_itself: bool = False

    adoption = "shared"

    def __cmr_digest__(self) -> object:
        return ()  # Whoever reads its files is told where they are.

    def __str__(self) -> str:
        return "collect" if self.fetched else "keep as chunks"

    def write(self, batches: Iterator[Any], attempt: str) -> list[Any]:
        return self.write_at(outliving_the_job if self.fetched else in_scratch, batches)

    def write_at(self, url_of: Callable[[Task, int], str], batches: Iterator[Any]) -> list[Any]:
        task = this_task()
        return put_pieces(to_pieces(chain.from_iterable(batches), task), task, url_of)


@dataclass(frozen=True)
class Counter(Writer):
    tabular: bool
    reads_values = False
    fetched = True
    adoption = "shared"

    def __str__(self) -> str:
        return "count"

    def write(self, batches: Iterator[Any], attempt: str) -> list[Any]:
        sizes = map(len, batches) if self.tabular else (1 for _ in chain.from_iterable(batches))
        count = sum(sizes)
        this_task().metrics["output_records"] += count
        return []


@dataclass
class Chunks(Operator):
    """The files that some stages committed for one output, in order."""

    stages: Sequence[int]
    output: str = ""
    aligned: bool = False
    """Part i holds what task i of each stage wrote, however large."""
    job: str = ""
    """That of the stages, if it is an earlier one."""

    def plan(self, task: Task) -> list[Part]:
        return self.parts(self.groups(task), task)

    def groups(self, task: Task) -> list[list[File]]:
        by_stage = [self._files(stage, task) for stage in self.stages]
        if self.aligned:
            return [list(chain(*files)) for files in zip(*by_stage, strict=True)]
        remote = is_remote(task.request.workspace)
        limit_bytes = _LARGEST_REMOTE_PART_BYTES if remote else _LARGEST_PART_BYTES
        return [run for files in chain(*by_stage) for run in _runs(files, limit_bytes)] or [[]]

    def parts(self, groups: Sequence[list[File]], task: Task) -> list[Part]:
        stage = self.stages[0] + 1
        return [Part(files, f"chunk {n} of stage {stage}") for n, files in enumerate(groups)]

    def read(self, detail: list[File], task: Task) -> Iterator[Any]:
        return from_pieces(self.contents(detail, task))

    def contents(self, files: Sequence[File], task: Task) -> Iterator[bytes]:
        task.file, task.place = None, lambda: task.request.label
        yield from read_files(task.store, files)

    def size_bytes(self, task: Task) -> int:
        by_task = chain.from_iterable(self._files(stage, task) for stage in self.stages)
        return sum(file.memory_bytes for files in by_task for file in files)

    def _files(self, stage: int, task: Task) -> list[list[File]]:
        """For each task that was planned, with those of its children."""
        by_task: list[list[File]] = []
        for result in task.results(stage, self.job):
            by_task += [] if result.continues else [[]]
            by_task[-1] += [file for file in result.files if file.output == self.output]
        return by_task


def _runs(files: Sequence[File], limit_bytes: int) -> Iterator[list[File]]:
    run, size = list[File](), 0
    for file in files:
        if size >= limit_bytes:
            yield run
            run, size = [], 0
        run.append(file)
        size += file.size
    if run:
        yield run
