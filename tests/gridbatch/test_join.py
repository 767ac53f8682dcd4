import random
from itertools import groupby

import polars as pl
import pytest

import cmr
import gridbatch_ops as gb
from tests.gridbatch.tables import assert_same_rows, chunked

LEFT = pl.DataFrame({"k": [1, 2, 1, None, 1, 4], "v": range(6)})
RIGHT = pl.DataFrame({"k": [1, None, 3, 1, 2], "v": list("abcde")})
HOWS = ["inner", "left", "right", "full", "semi", "anti"]


@pytest.mark.parametrize("chunks", [(1, 1), (3, 3), (129, 129), (3, 257)])
def test_any_numbers_of_chunks_give_the_same_rows(chunks):
    left, right = (
        gb.from_frame(f).distribute("k", n) for f, n in zip((LEFT, RIGHT), chunks, strict=True)
    )
    assert_same_rows(left.join(right).collect(), LEFT.join(RIGHT, "k"))


@pytest.mark.parametrize("together", [True, False])
@pytest.mark.parametrize("how", HOWS)
def test_merged_rows_are_as_in_polars(how, together):
    right = RIGHT.rename({"k": "j"})
    joined = chunked(LEFT, 2, 0).join(
        chunked(right, 3), left_on="k", right_on="j", how=how, together=together
    )
    assert_same_rows(joined.collect(), LEFT.join(right, left_on="k", right_on="j", how=how))


def test_a_function_sees_every_pair_and_none_for_a_missing_side():
    def pair(x, y):
        return {"x": x and x["v"], "y": y and y["v"]}

    found = chunked(LEFT, 3).join(chunked(RIGHT, 2), pair, on="k", how="full").collect()
    assert_same_rows(found, LEFT.join(RIGHT, "k", "full").select(x="v", y="v_right"))
    assert found.filter(pl.col("x").is_in([0, 2, 4])).height == 6


def test_equal_keys_come_out_together():
    keys = pl.DataFrame({"k": [n % 7 for n in range(70)]})
    joined = chunked(keys, 20, 20).join(gb.from_frame(keys.unique()), on="k").collect()
    assert sorted(key for key, _ in groupby(joined["k"])) == list(range(7))


@pytest.mark.parametrize("dtype", [pl.Int64, pl.UInt8, pl.UInt64, pl.Float64, pl.Decimal(9, 2)])
def test_equal_numbers_match_whatever_their_types(dtype):
    left = chunked(pl.DataFrame({"k": range(20)}, {"k": pl.Int32}), 9).distribute("k", 5)
    right = chunked(pl.DataFrame({"k": range(10, 30)}).cast(dtype), 9).distribute("k", 5)
    assert sorted(left.join(right).collect()["k"]) == list(range(10, 20))


def test_numbers_that_differ_do_not_match():
    left = gb.from_frame(pl.DataFrame({"k": [2**53 + 1, 1, 2]}))
    right = gb.from_frame(pl.DataFrame({"k": [2.0**53, 1.5, 2.0, float("nan"), 1e300]}))
    assert left.join(right, on="k").collect().rows() == [(2,)]


def test_text_against_numbers_is_an_error():
    text = gb.from_frame(pl.DataFrame({"k": ["1"]}))
    with pytest.raises(cmr.UsageError, match="cannot be compared"):
        gb.from_frame(LEFT).join(text, on="k").collect()
    with pytest.raises(cmr.JobFailedError, match="cannot be compared"):
        gb.from_frame(LEFT).join(text.map(dict), on="k").collect()


@pytest.mark.parametrize("how", HOWS)
def test_sides_larger_than_memory_with_a_heavy_key(how):
    draw = random.Random(1)

    def side(heavy, rows):
        keys = [draw.choice([heavy, heavy, None, draw.randrange(9000)]) for _ in range(rows)]
        return pl.DataFrame({"k": [*keys, -1, -2, -2], "v": range(rows + 3)})

    left, right = side(-1, 16_000), side(-2, 16_000)
    cmr.configure(memory_bytes=600_000, split_bytes=60_000)
    joined = gb.from_frame(left).distribute("k", 1).join(gb.from_frame(right), on="k", how=how)
    assert_same_rows(joined.collect(), left.join(right, "k", how))


def test_only_what_must_move_does():
    big = pl.DataFrame({"k": range(1000), "a": 1, "unused": "x"})
    gb.save({name: chunked(big, 500).distribute("k", 4) for name in ("x", "y")})
    x, y, plain = gb.table("x"), gb.table("y"), chunked(big, 10)

    alike = x.filter(pl.col("a") > 0).rename({"k": "j"}).join(y, left_on="j", right_on="k")
    assert "nothing moves" in alike.explain()
    assert alike.count() == 1000
    assert cmr.last_job().metrics["shuffle_bytes"] == 0

    assert "distribute the left side only" in plain.join(y, on="k", how="full").explain()
    totals = plain.join(plain.head(3), on="k").group_by("a").agg(pl.len())
    assert "broadcast the right side" in totals.explain()
    assert "unused" not in totals.explain()


@pytest.mark.parametrize(
    "change",
    [
        lambda t: t.map(lambda r: r | {"k": r["k"] + 1}),
        lambda t: t.with_columns(pl.col("k") + 1),
        lambda t: t.with_columns(pl.col(pl.Int64) + 1),
        lambda t: t.select(k=pl.col("k") + 1),
        lambda t: t.with_columns(j=pl.col("k") + 1).drop("k").rename({"j": "k"}),
    ],
)
def test_a_changed_key_is_distributed_again(change):
    table = gb.from_frame(pl.DataFrame({"k": range(50)})).distribute("k", 4)
    assert change(table).index is None
    assert change(table).join(table, on="k", how="full").count() == 51


def test_a_column_that_only_a_filter_needs_is_not_shuffled():
    wide = chunked(pl.DataFrame({"k": range(1000), "text": "x" * 1000}), 500).map(dict)
    assert wide.filter(pl.col("text") != "").distribute("k", 2).count() == 1000
    assert 0 < cmr.last_job().metrics["shuffle_bytes"] < 20_000


def test_equal_keys_stay_together_through_a_sort_within_chunks():
    large = chunked(pl.DataFrame({"k": [1, 2, 3] * 30}), 30, 30)
    joined = large.join(gb.from_frame(pl.DataFrame({"k": [1, 2, 3]})), on="k")
    assert joined.sort("k", within_chunks=True).collect()["k"].rle().len() == 3


def test_a_partitioner_that_tells_equal_numbers_apart_loses_no_match():
    whole = gb.from_frame(pl.DataFrame({"k": [1, 2, 3]}))
    indexed = whole.distribute("k", 4, lambda key, chunks: len(str(key)) % chunks)
    floats = whole.select(pl.col("k").cast(pl.Float64))
    for other in (floats, floats.map(lambda row: row), floats.distribute(like=indexed)):
        assert indexed.join(other, on="k", how="full").count() == 3
    assert "the right side only" in indexed.join(whole, on="k", how="full").explain()


def test_a_partitioner_that_saw_keys_of_two_types_is_not_trusted():
    def by_text(key, chunks):
        return len(str(key)) % chunks

    sides = (gb.from_frame(pl.DataFrame({"k": [key]})).map(dict) for key in (1, 1.0))
    left, right = (side.distribute("k", 4, by_text) for side in sides)
    with pytest.raises(cmr.JobFailedError, match="placed equal keys apart"):
        left.join(right).collect()


@pytest.mark.parametrize("how", HOWS)
@pytest.mark.parametrize(
    ("dtype", "least"), [(pl.Int32, -(2**31)), (pl.Int64, 2**63 - 40), (pl.UInt64, 2**63 - 9)]
)
def test_distinct_close_keys_match_at_the_ends_of_their_types(how, dtype, least):
    draw = random.Random(2)
    held = [least + step for step in draw.sample(range(1, 39), 25)]
    far = pl.select(dtype.min().alias("a"), dtype.max()).row(0)
    streamed = [draw.choice([None, *far, *range(least, least + 40)]) for _ in range(400)]
    left, right = (
        pl.DataFrame({"k": pl.Series(keys, dtype=dtype), "v": range(len(keys))})
        for keys in (streamed, held)
    )
    joined = chunked(left, 150).join(gb.from_frame(right), on="k", how=how, together=False)
    assert_same_rows(joined.collect(), left.join(right, "k", how))


def test_a_coalescing_full_join_refuses_a_column_that_is_in_two_keys():
    table = gb.from_frame(LEFT)
    with pytest.raises(cmr.UsageError, match="a column in two of its keys"):
        table.join(table, left_on=["k", "v"], right_on=["k", "k"], how="full", coalesce=True)
