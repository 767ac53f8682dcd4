"""What Polars' verbs move, hold and refuse. `tests/plan/test_like_polars.py` checks their rows."""

import datetime as dt
import inspect
from hashlib import blake2b
from pathlib import Path

import pandas as pd
import polars as pl
import polars.selectors as cs
import pyarrow as pa
import pytest
from polars.lazyframe.group_by import LazyGroupBy
from polars.testing import assert_frame_equal

import cmr
import gridbatch_ops as gb
from tests.gridbatch.tables import assert_same_rows, chunked, numbers
from tests.plan.inline import Inline

c = pl.col
COUNT = 600
FRAME = pl.select(n=pl.int_range(COUNT)).with_columns(
    k=c("n") * 7 % 40, j=c("n") % 3, x=c("n") * 31 % 17, text=pl.lit("some words")
)


def shuffled_rows(function, table=None, frame=FRAME, *, ordered=True):
    run = Inline(function(table or chunked(frame, 100, 0, 250)))
    assert_frame_equal(
        run.collect(), function(frame.lazy()).collect(), check_dtypes=False, check_row_order=ordered
    )
    return run.metrics["shuffle_records"]


def windows(rows):
    rows = rows.with_columns(a=c("x").cum_sum().over("k"), b=c("x").shift().over("j", "k"))
    return rows.filter(c("x") > 1).with_columns(d=c("a").rank().over("k", order_by="x"))


@pytest.mark.parametrize(
    "function",
    [windows, lambda rows: rows.unique(["k", "j"], keep="last", maintain_order=True)],
)
def test_nothing_moves_in_a_table_that_is_indexed_by_the_keys(function):
    gb.from_frame(FRAME).distribute("k", 4).save("t")
    stored = gb.table("t")
    assert shuffled_rows(function, stored, stored.collect()) == 0
    assert "No shuffle" in function(stored).explain()
    assert function(stored).index == stored.index


def test_steps_with_the_same_keys_share_one_shuffle():
    assert shuffled_rows(windows) == COUNT

    def reduced(rows):
        rows = windows(rows).unique(["k", "x"], keep="first")
        return rows.group_by("k").agg(c("d").median())

    assert shuffled_rows(reduced, ordered=False) == COUNT


@pytest.mark.parametrize(
    "function",
    [
        lambda rows: rows.sort("x", "n").unique("n", keep="last"),
        lambda rows: rows.sort("x", "n").group_by("k").agg(c("n").head(2)),
        lambda rows: rows.sort("k", "x", "n").with_columns(c("n").diff().over("k")),
    ],
)
def test_a_sort_and_a_grouping_share_one_shuffle(function):
    assert shuffled_rows(function, ordered=False) <= COUNT


def test_rows_that_cannot_be_kept_are_not_shuffled():
    def best(rows):
        return rows.sort("x", "n").group_by("j").head(2)

    assert shuffled_rows(best, ordered=False) == 3 * 3 * 2


def test_a_large_window_moves_only_what_it_needs(monkeypatch):
    monkeypatch.setattr("cmr.plan.windows.WORTH_TWO_PASSES_BYTES", 0)
    assert shuffled_rows(lambda rows: rows.with_columns(c("x") / c("x").sum().over("j"))) == 3 * 3
    ranked = chunked(FRAME, 100).with_columns(c("x").rank().over("k"))
    assert "keep k, x\n" in ranked.explain()
    ranked.write_parquet("out")
    assert pl.read_parquet("out").equals(FRAME.with_columns(c("x").rank().over("k")))


@pytest.mark.parametrize(
    "aggregate",
    [
        *(c("x").std(), c("x").var(), (c("x") > 9).any(), (c("x") > 0).all(), c("x").null_count()),
        *(c("x").top_k(2).sort(), c("x").top_k_by("n", 1), c("x").min_by("n"), c("x").max_by("n")),
    ],
    ids=str,
)
def test_aggregates_are_computed_in_part_before_the_shuffle(aggregate):
    assert shuffled_rows(lambda rows: rows.group_by("j").agg(aggregate), ordered=False) == 3 * 3


def test_approx_n_unique_merges_sketches():
    rows = numbers(300_000, 100_000, 0, 1000).with_columns(k=c("n") < 50, text=c("n").cast(str))
    run = Inline(rows.union(rows).group_by("k").agg(pl.all().approx_n_unique()).sort("k"))
    many, few = run.collect().drop("k").rows()
    assert few == (50, 50)
    assert many == pytest.approx((299_950, 299_950), rel=0.03)
    assert run.metrics["shuffle_records"] < 100


def test_variance_keeps_its_small_digits():
    frame = pl.DataFrame({"x": [1e12 + n % 3 for n in range(90)], "same": 0.1})
    found = chunked(frame, 7, 20).select(pl.all().var()).collect()
    assert found.row(0) == (pytest.approx(60 / 89, rel=1e-4), pytest.approx(0, abs=1e-30))


def test_a_sum_over_a_window_never_wraps():
    table = chunked(pl.DataFrame({"k": 1, "x": [2**31 - 1] * 2}).cast({"x": pl.Int32}), 1)
    assert table.select(c("x").sum().over("k")).collect()["x"].to_list() == [2**32 - 2] * 2
    with pytest.raises(cmr.JobFailedError, match=r"pl\.Int128"):
        table.select((c("x").cast(pl.Int64) * 2**32).sum().over("k")).collect()


@pytest.fixture
def hot(monkeypatch):
    """One key's every column is larger than the whole budget."""
    monkeypatch.setattr("cmr.execute.groups._ALWAYS_FITS_BYTES", 0)
    monkeypatch.setattr("cmr.frames.sorting._FAN_IN", 4)  # Or a sort spills a few rows at a time.
    n = pl.int_range(10_000)
    frame = pl.select(k=pl.when(n % 100 > 0).then(pl.lit("hot")), x=n * 7919 % 7507)
    return frame, lambda table: Inline(table, budget_bytes=64_000).collect()


def test_a_large_group_need_not_fit(hot):
    frame, run = hot
    x = c("x")

    def aggregated(rows):
        return rows.group_by("k").agg(a=x.n_unique(), b=x.median(), c=x.quantile(0.9), d=x.std())

    def windowed(rows):
        terms = {"a": x.rank("min"), "b": x.diff().cum_sum(), "c": x - x.median()}
        return rows.with_columns(**{name: term.over("k") for name, term in terms.items()})

    table = chunked(frame, 2500, 2500)
    assert_same_rows(run(aggregated(table)), aggregated(frame), check_dtypes=False)
    assert_frame_equal(run(windowed(table)), windowed(frame))
    shares = x.quantile([0.25, 0.5], "linear")
    assert_frame_equal(run(table.select(shares)), frame.select(shares))


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (lambda t: t.group_by("k").map_groups(lambda rows: rows), "map_groups"),
        (lambda t: t.group_by("k").agg(c("x").mode()), "mode"),
        (lambda t: t.select(c("x").ewm_mean(alpha=0.1).over("k")), "ewm_mean"),
    ],
)
def test_a_group_that_must_fit_is_named_with_its_size(hot, function, named):
    frame, run = hot
    with pytest.raises(cmr.Error, match=rf"{named}.* k='hot' has 9,900 rows and [\d.]+ [kM]B"):
        run(function(chunked(frame, 2500)))


def test_map_groups_names_the_key_of_a_failed_call_and_can_skip_it():
    def mean(rows):
        return pl.DataFrame({"j": rows["j"][0], "n": rows.height // (rows["j"][0] - 1)})

    table = chunked(FRAME, 100).group_by("j").map_groups(mean)
    with pytest.raises(cmr.JobFailedError, match="the group j=1"):
        table.collect()
    cmr.configure(max_bad_records=1)
    assert sorted(table.collect().rows()) == [(0, -200), (2, 200)]


def test_two_functions_on_the_same_groups():
    groups = chunked(FRAME, 100).group_by(odd=c("j") % 2)
    both = gb.concat(
        [groups.map_groups(lambda g: g.head(1)), groups.map_groups(lambda g: g.tail(1))]
    )
    assert_same_rows(both.collect(), FRAME[[0, 1, 598, 599]])


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda t: t.with_columns(c("n").unique()), r"unique.* may not give one value for each"),
        (lambda t: t.select("k", c("n").head(2)), "slice.* may not give one value for each"),
        (lambda t: t.select(c("text").str.to_date()), "explicit format"),
        (lambda t: t.select(c("n").map_batches(abs)), "is_elementwise=True"),
        (lambda t: t.select(c("n").sum().over("k", pl.Series([1]))).collect(), "a key does not"),
        (lambda t: t.with_columns(c("n").drop_nulls()), "may not give one value for each"),
        (lambda t: t.unique("no").collect(), "no column 'no'"),
        (lambda t: t.select(c("n").sum().over("no")).collect(), '"no"'),
        (lambda t: t.join_asof(t, on="n", by="no").collect(), "no column 'no'"),
        (
            lambda t: t.join(t, "k", validate="m:1").collect(),
            r"right side, and the group k=\d+ has 15",
        ),
        (lambda t: t.pivot("j", index="k", values="n").collect(), "pivot: .*value"),
        (lambda t: gb.concat([t, t.drop("k")]).collect(), "diagonal_relaxed"),
        (lambda t: gb.concat([t, t.select(m="n").head(9)], how="horizontal").collect(), "table 2"),
        (lambda t: t.sample(fraction=2), "from 0 to 1"),
        (
            lambda t: t.sort_values("n"),
            r"^A Table has no sort_values\. Use sort\(by, descending=\)\.$",
        ),
        (lambda t: t.drop_duplicates(), r"Use unique\("),
        (lambda t: t.with_colums(), "Use with_columns"),
        (lambda t: t.text, r'pl\.col\("text"\)'),
        (lambda t: t["n"], "Use select"),
        (lambda t: t.group_by("k")["n"], "Use select or agg"),
        (lambda t: t.group_by("k").size(), r"\.len\(\)"),
        (lambda t: t.group_by("k", as_index=False), "Keys are always columns"),
        (lambda t: t.sort("n", ascending=False), "Use descending="),
        (lambda t: t.drop(columns=["n"]), "first argument"),
        (lambda t: t.join(t, "k", "outer"), "full"),
        (len, r"\.count\(\)"),
    ],
)
def test_a_mistake_gets_one_line(step, message):
    with pytest.raises(cmr.Error, match=message):
        step(chunked(FRAME, 100))


def test_every_call_of_polars_is_here_with_its_arguments_or_has_a_hint():
    table, of_its_engine = (
        numbers(1),
        ("collect", "explain", "drop", "from_lazyframe_resolver", "remote", "serialize"),
    )
    for theirs, ours in ((pl.LazyFrame, table), (LazyGroupBy, table.group_by("n"))):
        for name, _ in inspect.getmembers(theirs, inspect.isfunction):
            if name.startswith("_") or name in of_its_engine:
                continue
            if hasattr(type(ours), name):
                wanted, found = (inspect.signature(getattr(k, name)) for k in (theirs, type(ours)))
                named = [n for n, p in wanted.parameters.items() if p.kind is not p.VAR_POSITIONAL]
                assert set(named) <= set(found.parameters), name
            else:
                with pytest.raises(AttributeError, match=rf"no {name}\. Use "):
                    getattr(ours, name)


def test_the_released_spellings_still_work():
    table = chunked(pl.DataFrame({"a": [1, 2, 2], "b": [3, 1, 2]}), 2)
    assert table.sort("a", True).collect()["b"].to_list() == [1, 2, 3]
    assert table.sort(["a", "b"], [False, True]).collect()["b"].to_list() == [3, 2, 1]
    assert table.sort("b", False, True).collect()["b"].to_list() == [1, 3, 2]
    assert table.sort(by="b", within_chunks=True).collect()["b"].to_list() == [1, 3, 2]
    assert table.join(table, lambda x, y: x, on="a").count() == 5
    assert table.join(table, fn=lambda x, y: x, on="a").count() == 5
    assert table.join(table, None, on="a").count() == table.join(table, "a").count() == 5


def test_the_verbs_that_run_a_job_to_learn_their_columns():
    frame = FRAME.with_columns(day=dt.date(2024, 1, 1) + pl.duration(days="x"), f=c("x") / 3)
    frame.write_csv("a.csv")
    cmr.configure(split_bytes=4000)
    table = gb.read_csv("a.csv", schema={"day": pl.Date})
    assert table.collect_schema() == frame.schema
    assert_frame_equal(table.describe(), frame.describe())
    options = {"index": "k", "values": "x", "aggregate_function": "sum", "maintain_order": True}
    assert table.pivot("j", **options).collect().equals(frame.pivot("j", **options))
    assert table.group_by(cs.string()).len().collect().rows() == [("some words", COUNT)]


@pytest.mark.parametrize(
    "function",
    [
        lambda r: r.select(a=1, b=pl.lit("x")),
        lambda r: r.select(c("x").gather([1, 2])),
        lambda r: r.select(c("n").filter(c("n") == 7).item()),
        lambda r: r.join(r.head(2), cs.string()).sort("n", "n_right"),
        lambda r: r.join(r.head(1), left_on=pl.lit(1), right_on=pl.lit(1)).sort("n"),
        lambda r: r.select(day=c("n").cast(pl.Date)).group_by_dynamic("day", every="1mo").agg(),
        lambda r: r.cast({"n": pl.Int32}).group_by_dynamic("n", every="50i").agg(c("x").max()),
        lambda r: gb.concat([r, r]),
    ],
)
def test_rarer_spellings(function):
    found = Inline(function(chunked(FRAME, 100))).collect()
    assert_frame_equal(found, function(FRAME.lazy()).collect())


def test_fill_null_with_an_instant_fills_the_columns_that_have_a_zone():
    instant = dt.datetime(2024, 1, 1, tzinfo=dt.UTC)
    frame = pl.DataFrame(schema={"utc": pl.Datetime("ns", "UTC"), "local": pl.Datetime()}).clear(1)
    assert Inline(gb.from_frame(frame).fill_null(instant)).collect().rows() == [(instant, None)]
    only = frame.select("utc")
    assert Inline(gb.from_frame(only).fill_null(instant)).collect().equals(only.fill_null(instant))


def test_frames_of_pandas_and_arrow_are_inputs():
    frame = pl.DataFrame({"k": ["a", "b", None], "x": [1.5, None, 3.0]})
    arrow = frame.to_arrow()
    kinds = [arrow, arrow.to_batches()[0], arrow.to_reader(), frame.to_pandas()]
    kinds += [frame.to_pandas().set_index("k"), frame.to_pandas().set_axis([7, 8, 9])]
    for each in kinds:
        assert_frame_equal(gb.from_frame(each).collect(), frame)
    stored = gb.create_table("t", frame.schema)
    stored.append(frame.to_pandas())
    assert stored.join(pa.table({"k": ["a"]}), "k").collect().rows() == [("a", 1.5)]
    with pytest.raises(cmr.UsageError, match="cannot read this DataFrame: column 'mixed'"):
        gb.from_frame(pd.DataFrame({"mixed": [1, "a"]}))


@pytest.mark.parametrize("scrambled", [False, True])
@pytest.mark.parametrize(
    "draw",
    [
        lambda r, seed: r.shuffle(seed),
        lambda r, seed: r.sample(50, seed=seed),
        lambda r, seed: r.sample(fraction=0.3, seed=seed).sort("k"),
    ],
    ids=["shuffle", "n", "fraction"],
)
def test_a_seed_decides_the_rows_however_the_work_is_cut(draw, scrambled):
    def rows(seed, chunks, *sizes):
        table = chunked(FRAME.select("k"), *sizes)
        return Inline(draw(table.distribute("k", chunks) if scrambled else table, seed)).collect()

    first = rows(1, 1)
    assert first.equals(rows(1, 3, 5, 0, 300))
    assert not first.equals(rows(2, 1))
    assert first.height in (50, COUNT) or 140 < first.height < 220
    # Equal rows are drawn one by one.
    assert first["k"].n_unique() > 25
    assert first.height < COUNT or first["k"].rle().len() > 550


def test_a_sample_of_rows_whose_order_is_not_fixed():
    tables = (chunked(FRAME, *sizes).unpivot(["k", "x"], index="n") for sizes in ([], [9, 300]))
    first, second = (Inline(table.sample(5, seed=1)).collect() for table in tables)
    assert first.equals(second)


def test_two_random_windows_differ_and_get_needs_no_blank_rows():
    found = Inline(
        numbers(50, 9).select(a=c("n").shuffle(), b=c("n").shuffle(), c=c("n").get(7))
    ).collect()
    assert (found["a"] != found["b"]).any()
    assert set(found["c"]) == {7}


def test_a_shuffle_is_the_same_in_every_release():
    def splitmix64(place):
        start = int.from_bytes(blake2b(b"0", digest_size=8).digest())
        key = (start + place * 0x9E3779B97F4A7C15) % 2**64
        key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        key = (key ^ key >> 27) * 0x94D049BB133111EB % 2**64
        return key ^ key >> 31

    assert numbers(50, 3).shuffle(0).collect()["n"].to_list() == sorted(range(50), key=splitmix64)


def test_repartition_and_iter_batches_keep_the_order(workspace):
    table = numbers(100, 3, 0, 90)
    table.repartition(3).write_parquet("out")
    parts = [pl.read_parquet(path)["n"].to_list() for path in sorted(Path("out").glob("part-*"))]
    assert parts == [list(range(33)), list(range(33, 66)), list(range(66, 100))]
    counted = table.with_columns(c("n").cum_count().over(c("n") % 2).alias("m"))
    batches = list(counted.iter_batches(30))
    assert [batch.height for batch in batches] == [30, 30, 30, 10]
    assert pl.concat(batches).rows() == [(n, n // 2 + 1) for n in range(100)]
    assert list(table.filter(False).iter_batches(5)) == []
    unfinished = table.iter_batches(1)
    next(unfinished)
    unfinished.close()
    assert not [path for path in workspace.rglob("*") if "collected" in path.parts[-2:-1]]


def test_windows_and_an_as_of_join_on_aws(on_aws, monkeypatch):
    monkeypatch.setattr("cmr.plan.windows.WORTH_TWO_PASSES_BYTES", 0)

    def function(rows):
        ranked = rows.with_columns(rank=c("x").rank().over("k"), total=c("x").cum_sum())
        return ranked.join_asof(rows.unique("x", keep="first").sort("n"), on="n")

    found = pl.concat(function(chunked(FRAME, 100, 0)).iter_batches(250))
    assert_frame_equal(found, function(FRAME.lazy()).collect())
