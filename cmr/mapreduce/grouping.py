"""Frames that are sorted by key, as Python keys and values."""

import pickle
from collections.abc import Iterable, Iterator
from itertools import chain, groupby, pairwise, starmap
from operator import itemgetter, length_hint
from typing import Any

import polars as pl

from cmr.frames.batches import slices
from cmr.frames.sorting import run_starts
from cmr.mapreduce import columns
from cmr.mapreduce.columns import KEY, PICKLED_VALUE, VALUE, from_columns

_SLICE_BYTES = 1 << 20
_Run = tuple[Any, Any, list[Any]]
"""What tells a key from the next, the key, and its values in one frame."""


class ValueCount:
    """How many values a reducer has taken, at no cost for each."""

    def __init__(self) -> None:
        self._expected = self._given = 0
        self._in_hand: Iterator[Any] = iter(())
        self._again: Iterator[int] = iter(())

    def expecting(self, frames: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
        """Count the values on their way to the sort, as the total to expect."""
        for frame in frames:
            self._expected += frame.height
            yield frame

    def giving(self, runs: Iterable[_Run]) -> Iterator[tuple[Any, Any, Iterator[Any]]]:
        for identity, key, values in runs:
            self._given, self._in_hand = self._given + len(values), iter(values)
            yield identity, key, self._in_hand

    def again(self, values: int) -> Iterator[int]:
        """A step for each of the values that were taken only to be kept for retries."""
        self._again = iter(range(values))
        return self._again

    def progress(self) -> tuple[int, int]:
        return self._given - length_hint(self._in_hand) - length_hint(self._again), self._expected


def key_groups(
    ordered: Iterable[pl.DataFrame], count: ValueCount | None = None
) -> Iterator[tuple[Any, Iterator[Any]]]:
    """Each key with its values, however many frames they span."""
    every: Iterator[Any] = count.giving(_runs(ordered)) if count else _runs(ordered)
    for _, runs in groupby(every, itemgetter(0)):
        _, key, values = next(runs)
        yield key, chain(values, chain.from_iterable(map(itemgetter(2), runs)))  # noqa: B031


def _runs(ordered: Iterable[pl.DataFrame]) -> Iterator[_Run]:
    for frame in chain.from_iterable(slices(frame, _SLICE_BYTES) for frame in ordered):
        grouping = columns.grouping_columns(frame)
        starts = run_starts(frame, grouping)
        firsts = frame[starts]
        keys, pickled = from_columns(KEY, firsts), PICKLED_VALUE in frame.columns
        values = frame[PICKLED_VALUE].to_list() if pickled else from_columns(VALUE, frame)
        typed = not any(name.endswith("#") for name in grouping)
        cuts = starmap(slice, pairwise([*starts.to_list(), frame.height]))
        identities = keys if typed else firsts.select(grouping).rows()
        runs: Iterator[list[Any]] = map(values.__getitem__, cuts)
        if pickled:  # A key at a time, so that each reuses the memory of the one before.
            runs = (list(map(pickle.loads, run)) for run in runs)
        yield from zip(identities, keys, runs, strict=True)
