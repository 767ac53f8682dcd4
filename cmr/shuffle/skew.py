"""Finding a shuffle's heavy partitions, and the keys that make them so. Only reports read this."""

from collections import Counter
from collections.abc import Callable, Sequence
from heapq import nlargest
from typing import Any

import polars as pl

from cmr.frames.batches import size_of
from cmr.protocol.records import HeavyKey
from cmr.task.context import USER_ERRORS
from cmr.task.failures import clip, show

Keys = Callable[[pl.DataFrame], Sequence[Any]]
"""The key of each row, as the user knows it."""

_SAMPLED_ROWS = 1024
_LEAST_SHARE = 1 / 128
_NAMED_BYTES = 256 << 10
_MOST = 5
_HEAVY_TIMES = 2
_LEAST_HEAVY_BYTES = 4 << 10


def heavy_partitions(sizes: Sequence[float]) -> list[int]:
    """The few largest of those that are over twice the mean of the others."""
    total_bytes, others = sum(sizes), len(sizes) - 1
    return [
        number
        for number in nlargest(_MOST, range(len(sizes)), key=sizes.__getitem__)
        if sizes[number] >= _LEAST_HEAVY_BYTES
        and sizes[number] * others > _HEAVY_TIMES * (total_bytes - sizes[number])
    ]


class KeySample:
    """Of one task's rows. Keys are looked at only in buckets that are fuller than the rest."""

    def __init__(self, keys: Keys, partitions: int, fan: int) -> None:
        self._keys, self._partitions, self._fan = keys, partitions, fan
        self._rows: Counter[tuple[str, int]] = Counter()
        self._bytes: Counter[tuple[str, int]] = Counter()
        self._total_bytes, self._has_failed = 0, False

    def add(self, frame: pl.DataFrame, buckets: pl.Series) -> None:
        """Python has no value for some dates, and a key's class may fail to describe itself."""
        self._total_bytes += size_of(frame)
        try:
            if not self._has_failed:  # Each panic would add to the task's log.
                self._sample(frame, buckets)
        except (*USER_ERRORS, pl.exceptions.PanicException):
            self._has_failed = True

    def heaviest(self) -> list[HeavyKey]:
        least_bytes = self._total_bytes / self._partitions / 4
        return [
            HeavyKey(*key, self._rows[key], size_bytes)
            for key, size_bytes in self._bytes.most_common(_MOST)
            if size_bytes >= least_bytes
        ]

    def _sample(self, frame: pl.DataFrame, buckets: pl.Series) -> None:
        places = pl.int_range(min(frame.height, _SAMPLED_ROWS), eager=True)
        if frame.height > _SAMPLED_ROWS:  # An even stride could fall in step with the data.
            places = places.hash() % frame.height
        sampled = buckets.gather(places)
        least = len(places) * max(_LEAST_SHARE, 1.2 / (self._partitions * self._fan))
        for bucket, count in Counter(sampled.to_list()).most_common(_MOST):
            if count >= least:
                rows = frame[places.filter(sampled == bucket)]
                self._add(rows, bucket // self._fan, frame.height / len(places))

    def _add(self, rows: pl.DataFrame, partition: int, weight: float) -> None:
        row_bytes = max(size_of(rows) / rows.height, 1)
        named = rows.head(max(int(_NAMED_BYTES / row_bytes), 1))
        weight *= rows.height / named.height
        keys = self._keys(named)
        texts = list(map(repr, keys))
        for text, count in Counter(texts).most_common(_MOST):
            key = clip(show(keys[texts.index(text)]), 100), partition
            self._rows[key] += round(count * weight)
            self._bytes[key] += round(count * weight * row_bytes)
