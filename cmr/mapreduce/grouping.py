"""Frames that are sorted by key, as Python keys and values."""

import pickle
from collections.abc import Iterable, Iterator
from itertools import chain, groupby, pairwise, starmap
from operator import itemgetter
from typing import Any

import polars as pl

from cmr.frames.batches import slices
from cmr.frames.sorting import run_starts
from cmr.mapreduce import columns
from cmr.mapreduce.columns import KEY, PICKLED_VALUE, VALUE, from_columns

_SLICE_BYTES = 1 << 20


def key_groups(ordered: Iterable[pl.DataFrame]) -> Iterator[tuple[Any, Iterator[Any]]]:
    """Each key with its values, however many frames they span."""
    for _, runs in groupby(_runs(ordered), itemgetter(0)):
        _, key, values = next(runs)
        yield key, chain(values, chain.from_iterable(map(itemgetter(2), runs)))  # noqa: B031


def _runs(ordered: Iterable[pl.DataFrame]) -> Iterator[tuple[Any, Any, list[Any]]]:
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
