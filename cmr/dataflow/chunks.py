"""Stages that end in files, and the flow that reads those files in a later stage."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from cmr.dataflow.builder import Builder
from cmr.dataflow.flows import Flow
from cmr.errors import DataError
from cmr.protocol.records import File
from cmr.services.interfaces import Span, Store
from cmr.task.context import Part, Task

_LARGEST_PIECE_BYTES = 128 << 20
_LARGEST_PART_BYTES = 256 << 20


class Piece(NamedTuple):
    """The bytes of one file. A stage with several outputs names the one that it belongs to."""

    data: bytes
    rows: int
    output: str = ""


def piece_bytes(task: Task) -> int:
    return piece_bytes_within(task.budget_bytes)


def piece_bytes_within(budget_bytes: int) -> int:
    """How much to gather for one file. Several are in memory at once, while they upload."""
    return min(budget_bytes // 16, _LARGEST_PIECE_BYTES)


def in_scratch(task: Task, number: int) -> str:
    return f"{task.folder}/chunk-{number}"


def outliving_the_job(task: Task, number: int) -> str:
    return f"{task.paths.collected}/{task.request.attempt}-{number}"


def read_files(store: Store, files: Sequence[File]) -> Iterator[bytes]:
    for file, data in zip(files, store.get_all(Span(file.url) for file in files), strict=True):
        require_whole(file.url, len(data), file.size)
        yield data


def require_whole(url: str, size: int, committed_size: int) -> None:
    """Scratch files are not synced to the disk, so a loss of power may cut them short."""
    if size != committed_size:
        raise DataError(
            f"{url} has {size:,} bytes where {committed_size:,} were written. Run the job again."
        )


@dataclass
class Write:
    flow: Flow[Piece]
    url_of: Callable[[Task, int], str] = in_scratch
    lasting: bool = False
    """Its files will be synced to the disk, as an output or a table."""

    def plan(self, task: Task) -> Sequence[Part]:
        return self.flow.plan(task)

    def run(self, detail: Any, task: Task) -> None:
        def named(piece: Piece) -> tuple[str, bytes]:
            url = self.url_of(task, len(task.files))
            task.files.append(File(piece.output, url, len(piece.data), piece.rows))
            task.metrics.update(output_records=piece.rows, output_bytes=len(piece.data))
            return url, piece.data

        task.store.put_all(map(named, self.flow.read(detail, task)))
        if self.lasting:
            task.store.start_sync([file.url for file in task.files])


def write(
    builder: Builder,
    pieces: Flow[Piece],
    line: str = "keep as chunks",
    url_of: Callable[[Task, int], str] = in_scratch,
    *,
    lasting: bool = False,
) -> int:
    return builder.add_stage("map", Write(pieces, url_of, lasting), pieces, line)


@dataclass
class Count:
    flow: Flow[int]

    def plan(self, task: Task) -> Sequence[Part]:
        return self.flow.plan(task)

    def run(self, detail: Any, task: Task) -> None:
        task.metrics["output_records"] += sum(self.flow.read(detail, task))


@dataclass
class Chunks(Flow[bytes]):
    """The files that a stage committed for one output, in order."""

    stage: int
    output: str = ""
    aligned: bool = False
    """One part for each task that wrote them, however large."""
    rereadable = True

    def plan(self, task: Task) -> list[Part]:
        groups: list[list[File]] = []
        for result in task.results(self.stage):
            groups.append([])
            size = 0
            for file in (file for file in result.files if file.output == self.output):
                if size > _LARGEST_PART_BYTES and not self.aligned:
                    groups.append([])
                    size = 0
                groups[-1].append(file)
                size += file.size
        if not self.aligned:
            groups = [files for files in groups if files] or [[]]
        return [
            Part(files, f"chunk {n} of stage {self.stage + 1}") for n, files in enumerate(groups)
        ]

    def read(self, detail: list[File], task: Task) -> Iterator[bytes]:
        task.file, task.place = None, lambda: task.request.label
        return read_files(task.store, detail)

    def explain(self) -> list[str]:
        output = f" {self.output!r}" if self.output else ""
        return [f"read the chunks{output} of stage {self.stage + 1}"]

    def stages(self) -> set[int]:
        return {self.stage}
