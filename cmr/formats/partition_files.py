"""Cutting a task's rows into the frames that become files."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import polars as pl

from cmr.frames.batches import size_of, slices, take_all
from cmr.frames.sorting import run_starts
from cmr.task.context import Task
from cmr.task.files import piece_bytes

Values = tuple[Any, ...]

_NO_ROWS = pl.DataFrame()


def partition_files(
    frames: Iterable[pl.DataFrame],
    keys: Sequence[str],
    task: Task,
    max_rows: int | None = None,
    max_bytes: int | None = None,
) -> Iterator[tuple[Values, pl.DataFrame]]:
    """For each file, its partition's values and its rows. None is empty.

    The rows of a partition must be neighbours. `max_bytes` is roughly their size in memory.
    """
    full_bytes = min(piece_bytes(task), max_bytes or piece_bytes(task))
    held: list[pl.DataFrame] = []
    current: Values = ()
    rows = size = 0.0
    for values, run, row_bytes in _runs(frames, keys, full_bytes):
        while run.height:
            if held and (values != current or rows == max_rows or size >= full_bytes):
                yield current, take_all(held)
                rows = size = 0
            room = int(max_rows - rows) if max_rows else run.height
            taken, run = (run, _NO_ROWS) if room >= run.height else (run[:room], run[room:])
            held.append(taken)
            current, rows, size = values, rows + taken.height, size + taken.height * row_bytes
    if held:
        yield current, take_all(held)


def _runs(
    frames: Iterable[pl.DataFrame], keys: Sequence[str], full_bytes: int
) -> Iterator[tuple[Values, pl.DataFrame, float]]:
    """Rows of one partition, with the bytes of a row. Polars is asked little for each run."""
    for frame in frames:
        for some in slices(frame, max(full_bytes // 4, 1)):
            row_bytes = size_of(some) / some.height
            if not keys:
                yield (), some, row_bytes
                continue
            starts = run_starts(some, keys)
            firsts = some[:, list(keys)][starts].iter_rows()
            for values, (start, stop) in zip(firsts, pairwise([*starts, some.height]), strict=True):
                yield values, some.slice(start, stop - start), row_bytes
