"""What planners decide from the sizes that they measure."""

import re

import polars as pl
import pytest

import cmr
import gridbatch_ops as gb
from tests.conftest import command
from tests.gridbatch.tables import assert_same_rows, chunked, numbers

c = pl.col


def reducers():
    return cmr.last_job().status().phases[1].tasks_total


def test_a_function_that_swells_its_input_gets_more_reducers():
    def swell(n):
        return ((key, f"{n}" * 100) for key in range(50_000))

    lists = cmr.from_items(range(8)).map_reduce(
        swell, lambda _, texts: ["".join(t[0] for t in texts)]
    )
    assert lists.collect() == ["01234567"] * 50_000
    assert reducers() > 2


def test_a_function_that_shrinks_its_input_gets_fewer():
    few = cmr.from_items(["x" * 100_000] * 40).map_reduce(
        lambda _: [(n, 1) for n in range(50)], combiner=sum
    )
    assert sorted(few.collect()) == [(n, 40) for n in range(50)]
    assert reducers() == 1
    assert re.search(r"=> .* in 4 partitions: 1 reducer", cmr.last_job().explain())
    assert cmr.last_job().metrics["segments_from_store"] == 0


@pytest.mark.parametrize(
    ("width", "verdict"), [(1, "broadcast it"), (20_000, "too large to broadcast")]
)
def test_a_joins_method_follows_the_measured_size(width, verdict):
    cmr.configure(memory_bytes="16MB")
    wide = numbers(100).map(lambda row: row | {"text": "x" * width})
    joined = numbers(5000, 2000).join(wide, on="n").group_by().agg(c("text").str.len_chars().sum())
    assert verdict not in joined.explain()
    assert joined.collect().item() == 100 * width
    for explained in (joined.explain(), cmr.last_job().explain(), command("explain").stdout):
        assert verdict in explained
    assert (cmr.last_job().metrics["shuffle_records"] > 100) == (width > 1)


def test_a_side_that_looked_large_is_broadcast_once_its_shuffle_proves_small():
    cmr.configure(memory_bytes="1MB")
    rare = numbers(60_000).map(lambda row: row if row["n"] < 3 else None, schema={"n": pl.Int64})
    assert rare.join(numbers(40_000), on="n").count() == 3
    assert cmr.last_job().metrics["shuffle_records"] == 3


@pytest.mark.parametrize("how", ["inner", "left", "semi", "anti", "right", "full"])
def test_a_hot_key_is_shared_between_tasks_where_that_is_exact(how):
    left = pl.DataFrame({"k": [7] * 400_000 + list(range(3000)), "text": "x" * 50}).with_row_index()
    right = pl.DataFrame({"k": [7, *range(0, 400_000, 2)], "v": "y" * 10})
    cmr.configure(memory_bytes="16MB", split_bytes="500kB")
    joined = gb.from_frame(left).join(gb.from_frame(right), on="k", how=how, together=False)
    assert_same_rows(joined.collect(), left.join(right, on="k", how=how))
    assert ("is skewed" in cmr.last_job().explain()) == (how not in ("right", "full"))


def test_groups_that_a_join_has_brought_together_do_not_move_again():
    cmr.configure(memory_bytes="1MB")
    frame = pl.DataFrame({"k": range(20_000), "v": range(20_000)})
    totals = chunked(frame, 9000).join(chunked(frame, 500), on="k").group_by("k").agg(c("v").sum())
    assert_same_rows(totals.collect(), frame)
    assert cmr.last_job().metrics["shuffle_records"] == 2 * frame.height


def test_every_segment_of_a_calm_word_count_comes_through_its_queue(on_aws):
    cmr.configure(split_bytes=4000)
    lines = cmr.from_items(f"word{n % 97} and word{n % 13}" for n in range(1000))
    counts = lines.map_reduce(lambda line: [(word, 1) for word in line.split()], combiner=sum)
    assert dict(counts.collect())["and"] == 1000
    metrics = cmr.last_job().metrics
    assert metrics["segments_from_queue"] == metrics["segments_sent"] > 10
    assert metrics["segments_from_store"] == 0
