from types import SimpleNamespace

import pytest

from cmr.frames.batches import size_of
from cmr.mapreduce.combining import combined
from cmr.mapreduce.mapping import pairs
from cmr.shipping.capture import Captured

TASK = SimpleNamespace(may_skip=False, budget_bytes=64 << 20)
SIZES = [1] * 30_000 + [100_000] * 500


@pytest.mark.parametrize(
    ("pair", "limit_bytes"),
    [
        (lambda text: (1, text), 1 << 20),
        (lambda text: (1, text.encode()), 1 << 20),
        (lambda text: (1, (1, text)), 1 << 20),
        (lambda text: (1, [text]), 1 << 20),
        (lambda text: (text, 1), 8 << 20),
        (lambda text: ((1, text), 1), 8 << 20),
    ],
)
def test_large_pairs_after_small_ones_come_in_small_batches(pair, limit_bytes):
    frames = pairs(Captured(lambda size: [pair("x" * size)]), iter(SIZES), TASK)
    heights, sizes = zip(*((frame.height, size_of(frame)) for frame in frames), strict=True)
    assert sum(heights) == len(SIZES)
    assert max(sizes) < limit_bytes


def test_a_combiners_large_results_come_in_small_batches():
    frames = pairs(Captured(lambda pair: [pair]), enumerate(SIZES), TASK)
    totals = list(combined(Captured(lambda sizes: "x" * sizes[0]), frames, TASK))
    assert [size for frame in totals for size in frame["v"].str.len_bytes()] == SIZES
    assert max(map(size_of, totals)) < 1 << 20
