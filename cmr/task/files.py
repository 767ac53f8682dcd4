"""The files that a task writes, and that a later one reads."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from cmr.errors import DataError
from cmr.protocol.records import File
from cmr.services.interfaces import Span, Store
from cmr.task.context import Task

_LARGEST_PIECE_BYTES = 128 << 20


class Piece(NamedTuple):
    """The bytes of one file. A stage with several outputs names the one that it belongs to."""

    data: bytes
    rows: int
    output: str = ""
    memory_bytes: int = 0


def piece_bytes(task: Task) -> int:
    return piece_bytes_within(task.budget_bytes)


def piece_bytes_within(budget_bytes: int) -> int:
    """How much to gather for one file. Several are in memory at once, while they upload."""
    return min(budget_bytes // 16, _LARGEST_PIECE_BYTES)


def in_scratch(task: Task, number: int) -> str:
    return f"{task.folder}/chunk-{number}"


def staged(task: Task, number: int) -> str:
    """For an output file, which publishing moves away."""
    return f"{task.folder}/staged-{number}"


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


def put_pieces(
    pieces: Iterable[Piece], task: Task, url_of: Callable[[Task, int], str] = in_scratch
) -> list[File]:
    files: list[File] = []

    def named(piece: Piece) -> tuple[str, bytes]:
        url, size = url_of(task, len(files)), len(piece.data)
        files.append(File(piece.output, url, size, piece.rows, piece.memory_bytes))
        task.metrics.update(output_records=piece.rows, output_bytes=size)
        return url, piece.data

    task.store.put_all(map(named, pieces))
    return files
