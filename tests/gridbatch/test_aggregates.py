"""Aggregations at the edges: very large sums, and no rows at all."""

from decimal import Decimal

import polars as pl
import pytest

import cmr
from tests.gridbatch.tables import chunked, numbers

v = pl.col("v")
LARGEST = [
    pl.Series([2**127 - 1] * 4, dtype=pl.Int128),
    pl.Series([2**128 - 1] * 4, dtype=pl.UInt128),
    pl.Series([Decimal("9" * 36 + ".99")] * 4),
]


def grouped(values, keys):
    return chunked(pl.DataFrame({"v": values, "k": 1}), 1, 1).group_by(*keys)


@pytest.mark.parametrize("keys", [(), ("k",)])
@pytest.mark.parametrize("values", LARGEST)
def test_a_mean_does_not_wrap(values, keys):
    assert grouped(values, keys).agg(v.mean()).collect()["v"][0] == pytest.approx(float(values[0]))


@pytest.mark.parametrize("beside", [[], [pl.col("k").median().alias("whole rows")]])
@pytest.mark.parametrize("values", [*LARGEST, pl.Series([2**62] * 4).cast(pl.Duration("ns"))])
def test_a_sum_that_overflows_is_an_error(values, beside):
    with pytest.raises(cmr.JobFailedError, match=r"too large|overflow"):
        grouped(values, ["k"]).agg(v.sum(), *beside).collect()


@pytest.mark.parametrize("beside", [[], [pl.col("k").median().alias("whole rows")]])
@pytest.mark.parametrize("keys", [(), ("k",)])
def test_a_wide_sum_that_fits_is_exact(keys, beside):
    for values, total in [
        (pl.Series([2**127 - 1, 2**127 - 1, -(2**127), -5], dtype=pl.Int128), 2**127 - 7),
        (pl.Series([2**127, 1, None], dtype=pl.UInt128), 2**127 + 1),
        (pl.Series([Decimal("0.10"), Decimal("0.25"), None]), Decimal("0.35")),
    ]:
        assert grouped(values, keys).agg(v.sum(), *beside).collect()["v"][0] == total


def test_no_keys_give_one_row_even_with_no_columns():
    nothing = numbers(3, 1).map(lambda _: None)
    answers = nothing.group_by().agg(
        pl.len(),
        pl.col("a", "b").sum(),
        mean=v.mean(),
        top=v.max(),
        median=v.quantile(0.5),
        distinct=v.n_unique(),
        letters=v.str.len_chars().filter(pl.col("w") > 0).sum() + 1,
        some=v.any(),
        all=v,
    )
    assert answers.collect().to_dicts() == [
        {"len": 0, "a": 0, "b": 0, "mean": None, "top": None, "median": None}
        | {"distinct": 0, "letters": 1, "some": False, "all": []}
    ]
    nulls = numbers(3, 1).map(lambda _: {"v": None})
    assert nulls.group_by().agg(v.sum(), pl.len()).collect().rows() == [(0, 3)]
