import polars as pl
from polars.testing import assert_frame_equal

import gridbatch_ops as gb


def chunked(frame, *sizes):
    """A table whose first chunks have those sizes. One more holds the rest."""
    pieces, start = [], 0
    for size in (*sizes, frame.height):
        pieces.append(gb.from_frame(frame.slice(start, size)))
        start += size
    return pieces[0].union(*pieces[1:])


def numbers(count, *sizes):
    return chunked(pl.DataFrame({"n": range(count)}, {"n": pl.Int64}), *sizes)


def assert_same_rows(found, expected, **options):
    assert_frame_equal(found, expected, check_row_order=False, **options)
