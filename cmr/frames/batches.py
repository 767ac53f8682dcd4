"""Frames by size: measuring them, rebatching them, and turning them into bytes and back."""

import io
from collections.abc import Iterable, Iterator

import polars as pl

from cmr.services.interfaces import is_remote
from cmr.task.context import Task

Frames = Iterator[pl.DataFrame]

_NUMBER = "__cmr_number"
_VIEW_BYTES = 16
_BATCH_BYTES = 32 << 20
_PYTHON_BATCH_BYTES = 1 << 20
_PYTHON_BATCH_ROWS = 4096


def batch_bytes(task: Task) -> int:
    """The size of a frame on its way from one step to the next."""
    return min(task.budget_bytes // 32, _BATCH_BYTES)


def working_bytes(task: Task) -> int:
    """How much a step may hold. Sorting or joining it takes a few times as much again."""
    return task.budget_bytes // 8


def size_of(frame: pl.DataFrame) -> int:
    views = sum(dtype in (pl.String, pl.Binary) for dtype in frame.dtypes)
    return int(frame.estimated_size()) + views * _VIEW_BYTES * frame.height


def slices(
    frame: pl.DataFrame, limit_bytes: int, limit_rows: int = 2**31
) -> Iterator[pl.DataFrame]:
    """Slices of about that size, however uneven the rows. An empty frame has none."""
    rows = frame.height * limit_bytes // max(size_of(frame), 1)
    for piece in frame.iter_slices(min(max(rows, 1), limit_rows)):
        if 1 < piece.height < frame.height and size_of(piece) > 2 * limit_bytes:
            yield from slices(piece, limit_bytes)
        else:
            yield piece


def slices_or_empty(frame: pl.DataFrame, limit_bytes: int) -> Iterable[pl.DataFrame]:
    """An empty frame is its own slice, since the next step needs its schema."""
    return slices(frame, limit_bytes) if frame.height else [frame]


def python_slices(frame: pl.DataFrame) -> Iterator[pl.DataFrame]:
    """Slices whose Python objects stay in the processor's cache."""
    return slices(frame, _PYTHON_BATCH_BYTES, _PYTHON_BATCH_ROWS)


def rebatch(frames: Iterable[pl.DataFrame], at_least_bytes: int) -> Iterator[pl.DataFrame]:
    """Neighbouring frames of one schema joined into larger ones."""
    held: list[pl.DataFrame] = []
    size, columns = 0, None
    for frame in frames:
        before, columns = columns, (frame.columns, frame.dtypes)  # Quicker than its schema.
        if held and (size >= at_least_bytes or columns != before):
            yield take_all(held)
            size = 0
        held.append(frame)
        size += size_of(frame)
    if held:
        yield take_all(held)


def of_height(
    frames: Iterable[pl.DataFrame], height: int, held: list[pl.DataFrame] | None = None
) -> Iterator[pl.DataFrame]:
    """Only the last is shorter, and none is empty. `held` shows what is read and not yet given."""
    held, rows = [] if held is None else held, 0
    for frame in frames:
        held.append(frame)
        rows += frame.height
        while rows >= height:
            joined, rows = take_all(held), rows - height
            held.append(joined.slice(height))
            yield joined.head(height)
    if rows:
        yield take_all(held)


def take_all(held: list[pl.DataFrame]) -> pl.DataFrame:
    joined = pl.concat(held) if held[1:] else held[0]
    held.clear()
    return joined


def partitioned(frame: pl.DataFrame, numbers: pl.Series) -> Iterator[tuple[int, pl.DataFrame]]:
    """For each number, the rows that have it, in order."""
    labelled = frame.with_columns(numbers.alias(_NUMBER)).rechunk()
    pieces = labelled.partition_by(_NUMBER, include_key=False, as_dict=True)
    return ((number, piece) for (number,), piece in pieces.items())


def encode(frame: pl.DataFrame, task: Task | None = None) -> bytes:
    """Compressed only for a task whose workspace is across a network."""
    buffer = io.BytesIO()
    remote = task is not None and is_remote(task.request.workspace)
    # Arrow's older strings are smaller than its views, and far quicker to write after a gather.
    frame.write_ipc_stream(
        buffer,
        compression="lz4" if remote else "uncompressed",
        compat_level=pl.CompatLevel.oldest(),
    )
    return buffer.getvalue()


def decode(data: bytes) -> pl.DataFrame:
    return pl.read_ipc_stream(data)
