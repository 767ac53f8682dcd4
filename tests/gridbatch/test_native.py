import datetime as dt
import random
from decimal import Decimal

import polars as pl
import polars.selectors as cs
import pytest
from polars.testing import assert_frame_equal

import cmr
import gridbatch_ops as gb
from cmr.expressions.expression import Expression
from cmr.plan.aggregates import Aggregation
from tests.engine.test_frames import awkward_texts
from tests.gridbatch.tables import assert_same_rows, chunked, numbers

c = pl.col
FRAME = pl.DataFrame(
    {
        "g": ["a", "b", "a", None, "b", "a", "c"],
        "x": [3, None, 1, 7, 5, 1, None],
        "f": [0.5, 1.5, None, float("nan"), 2.0, -1.0, None],
        "d": [dt.date(2024, 1, n) for n in range(1, 8)],
        "p": [Decimal(n) / 4 for n in range(7)],
    }
)
IN_PARTS = [
    *(c("x").sum(), c("f").sum(), c("p").sum(), (c("x") > 1).sum(), c("x").mean(), c("f").mean()),
    *(c("p").mean(), c("x").min(), c("f").max(), c("f").nan_max(), c("d").max(), c("x").first()),
    *(c("x").last(), c("x").last(ignore_nulls=True), c("x").count(), c("x").len(), pl.len()),
    *((c("x").sum() / pl.len() + 1).round(1), c("x").filter(c("f") > 0).sum()),
    *(c("f").std(), c("d").mean(), c("x").null_count()),
]
WHOLE = [
    *(c("x").median(), c("x").n_unique(), c("x")),
    *(c("x").drop_nulls().first(), c("x").sort_by("d").last(), (c("x") - c("x").mean()).max()),
    *(c("x").cum_sum(), pl.lit(1).sum(), c("x").unique().sum()),
]


@pytest.mark.parametrize("keys", [["g"], [(c("x") % 2).alias("x")], []])
@pytest.mark.parametrize("aggregations", [IN_PARTS, WHOLE])
def test_aggregations_agree_with_polars(aggregations, keys):
    named = [e.alias(f"a{n}") for n, e in enumerate(aggregations)]
    expected = (
        FRAME.group_by(keys or pl.repeat(0, pl.len()))
        .agg(named)
        .drop("repeat", "literal", strict=False)
    )
    table = chunked(FRAME, 1, 0, 2).group_by(*keys).agg(named)
    found = table.collect()
    assert found.schema == table.schema
    assert_same_rows(found, expected, check_dtypes=False)


def test_the_common_aggregations_are_done_before_the_shuffle():
    def in_parts(expression):
        aggregation = Aggregation(("g",), (Expression.of(expression.alias("a")),), ("g",))
        return aggregation.steps(FRAME.schema).in_parts

    assert all(map(in_parts, IN_PARTS))
    assert not any(map(in_parts, WHOLE))


def test_selectors_and_names_are_as_in_polars():
    aggregations = [
        cs.numeric().max().name.suffix("_max"),
        c("x", "f").sum(),
        pl.all().count().name.prefix("n_"),
    ]
    found = chunked(FRAME, 3).group_by("g").agg(aggregations).collect()
    assert_same_rows(found, FRAME.group_by("g").agg(aggregations), check_dtypes=False)


@pytest.mark.parametrize("beside", [[], [c("n").median().alias("m")]])
def test_a_sum_never_wraps_round(beside):
    table = chunked(pl.DataFrame({"n": [2**31 - 1] * 3}, {"n": pl.Int32}), 2)
    assert table.group_by().agg(pl.all().sum(), *beside).collect()["n"].item() == 3 * (2**31 - 1)
    huge = chunked(pl.DataFrame({"n": [2**63 - 1, 5]}), 1)
    with pytest.raises(cmr.JobFailedError, match=r"pl\.Int128"):
        huge.group_by().agg(c("n").sum(), *beside).collect()
    assert huge.group_by().agg(c("n").cast(pl.Int128).sum()).collect().item() == 2**63 + 4


def test_no_keys_give_one_row_even_of_nothing():
    assert numbers(0, 0).group_by().agg(c("n").sum(), pl.len()).collect().rows() == [(0, 0)]


@pytest.mark.parametrize(
    "step",
    [
        lambda t: t.select("m"),
        lambda t: t.filter(c("m") > 0).select("n"),
        lambda t: t.drop("m"),
        lambda t: t.rename({"m": "k"}),
        lambda t: t.sort("m"),
        lambda t: t.distribute("m"),
        lambda t: t.group_by("m").agg(pl.len()),
        lambda t: t.join(t, on="m"),
    ],
)
@pytest.mark.parametrize("known", [True, False])
def test_a_misspelt_column_is_named_beside_the_real_ones(step, known):
    with pytest.raises(cmr.Error, match=r"""["']m["'].*["']n["']"""):
        step(numbers(2) if known else numbers(2).map(dict)).count()


def test_larger_than_memory_with_a_heavy_key():
    draw = random.Random(2)
    keys = [draw.choice(["heavy", None, f"key {draw.randrange(20_000)}"]) for _ in range(40_000)]
    frame = pl.DataFrame({"k": keys, "n": range(len(keys))})
    cmr.configure(memory_bytes=150_000, split_bytes=400_000)
    table = gb.from_frame(frame).distribute("k", 1)
    expected = frame.sort("k", descending=True, maintain_order=True)
    assert_frame_equal(table.sort("k", descending=True).collect(), expected)
    for aggregations in ([c("n").sum(), c("n").last().alias("last")], [c("n").median()]):
        found = table.group_by("k").agg(aggregations).collect()
        assert_same_rows(found, frame.group_by("k").agg(aggregations))


@pytest.mark.parametrize("name", ["", "*", "^a$"])
def test_a_column_keeps_a_name_that_polars_reads_specially(name):
    table = gb.from_frame(pl.DataFrame({name: [1, 2], "a": [3, 4]}))
    widened = table.union(gb.from_frame(pl.DataFrame({name: [1.5], "a": [5]})))
    found = widened.map(dict).join(table, on=name, how="semi").sort("a").collect()
    assert found.to_dicts() == [{name: 1, "a": 3}, {name: 2, "a": 4}]


def test_tasks_that_send_rows_and_tasks_that_send_partial_results_agree():
    keys = [*range(5000), *[1, 2] * 2500, *range(5000)]
    frame = pl.DataFrame({"k": keys, "n": range(len(keys))})
    aggregations = [c("n").first(), c("n").last().alias("last"), c("n").mean().alias("mean")]
    found = chunked(frame, 5000, 5000).group_by("k").agg(aggregations).collect()
    assert_same_rows(found, frame.group_by("k").agg(aggregations))
    assert cmr.last_job().metrics["shuffle_records"] == 10_002


@pytest.mark.parametrize(
    "aggregation",
    [
        pl.struct(c("x").min(), top=c("x").max()),
        pl.nth(1).sum(),
        pl.first().max().alias("first"),
        (cs.by_name("g") | cs.by_name("x")).max().name.suffix("_max"),
        c("f").fill_nan(float("inf")).max(),
        c("f").clip(pl.lit(float("-inf"), pl.Float32), float("inf")).median(),
        c("f").fill_null(float("nan")).last(),
        c("x").sum().cast(pl.dtype_of("f")),
    ],
    ids=str,
)
def test_taking_an_aggregation_apart_keeps_its_meaning(aggregation):
    found = chunked(FRAME, 3).group_by("g").agg(aggregation).collect()
    assert_same_rows(found, FRAME.group_by("g").agg(aggregation))


def test_sums_of_several_selected_columns_are_exact():
    frame = pl.DataFrame({"a": [2**30] * 4, "b": [1] * 4}).cast(pl.Int32)
    across = pl.sum_horizontal(c("a", "b").sum()).alias("across")
    totals = chunked(frame, 1).group_by().agg(c("a", "b").sum() + c("b", "a").max(), across)
    assert totals.collect().rows() == [(2**32 + 1, 2**30 + 4, 2**32 + 4)]


def test_pruning_changes_neither_the_order_of_columns_nor_their_types():
    for steps in (
        lambda t: t.with_columns(g=1).drop("f"),
        lambda t: t.with_columns(x=c("d")).rename({"p": "q"}),
        lambda t: t.select(c("x").cast(pl.dtype_of("f"))),
    ):
        assert_frame_equal(steps(gb.from_frame(FRAME)).collect(), steps(FRAME))


@pytest.mark.parametrize(
    "keys", [[[1], [], None, [1, None]], [{"b": 1.0, "a": "x"}, {"b": -0.0, "a": None}, None]]
)
def test_lists_and_structs_are_keys(keys):
    frame = pl.DataFrame({"k": keys * 3}).with_row_index()
    table = chunked(frame, 2).distribute("k", chunks=5)
    found = table.group_by("k").agg(c("index").max()).collect()
    assert_same_rows(found, frame.group_by("k").agg(c("index").max()))
    assert_same_rows(table.join(table).collect(), frame.join(frame, on="k"))


def test_a_filter_with_a_selector_skips_no_folder(tmp_path):
    (tmp_path / "data/p=0").mkdir(parents=True)
    pl.DataFrame({"x": [5]}).write_parquet(tmp_path / "data/p=0/a.parquet")
    kept = gb.read_parquet("data").filter(pl.sum_horizontal(pl.all()) > c("p"))
    assert kept.collect().rows() == [(5, 0)]


@pytest.mark.parametrize("aggregation", [{"x": "sum"}, pl.sum_horizontal(c("x", "f").sum())])
def test_an_aggregation_that_could_give_a_wrong_answer_is_refused(aggregation):
    with pytest.raises(cmr.UsageError):
        gb.from_frame(FRAME).group_by("g").agg(aggregation).collect()


def test_a_sort_is_stable_across_tasks_with_and_without_nulls():
    keys = [None if n in (500, 501) else f"{n * 7 % 13}é" for n in range(900)]
    frame = pl.DataFrame({"k": keys, "n": range(900)})
    cmr.configure(split_bytes=2000)
    found = gb.from_frame(frame).sort("k").collect()
    assert_frame_equal(found, frame.sort("k", maintain_order=True))


@pytest.mark.parametrize("seed", range(3))
def test_text_is_sorted_across_ranges_whose_bounds_begin_alike(seed):
    texts = awkward_texts(random.Random(seed), 3000)
    cmr.configure(split_bytes=5000)
    assert gb.from_frame(pl.DataFrame({"t": texts})).sort("t").collect()["t"].to_list() == sorted(
        texts
    )
