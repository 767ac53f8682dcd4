"""That each rule does its work. test_equivalence.py shows that it changes nothing else."""

import json
from functools import reduce
from operator import add, or_
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import cmr
import gridbatch_ops as gb
from cmr.services.routing import RoutingStore
from scripts.tpch import data
from scripts.tpch.queries import QUERIES
from tests.gridbatch.tables import assert_same_rows, chunked, numbers
from tests.plan.inline import Inline

c = pl.col
FRAME = pl.DataFrame({"k": range(2000)}).with_columns(x=c("k") / 2, s=c("k").cast(pl.String))
FEW = c("k") < 10


def parquet(read=gb.read_parquet):
    if not Path("t.parquet").exists():
        FRAME.write_parquet("t.parquet", row_group_size=100)
    return read("t.parquet")


@pytest.mark.parametrize(
    "query",
    [
        lambda t: t.rename({"k": "j"}).filter(c("j") < 10),
        lambda t: t.select(j="k", y=c("x") + 1).filter(c("j").is_in([1, 2]) | (c("j") == 7)),
        lambda t: t.with_columns(n=c("s").cast(pl.Int32)).filter(FEW),
        lambda t: t.group_by("k").agg(c("x").sum()).filter(FEW),
        lambda t: t.sort("x").drop("s").filter(FEW),
        lambda t: t.join(t.select(j="k"), left_on="k", right_on="j", how="left").filter(FEW),
        lambda t: t.join(t.filter(c("s") == "5").select("k"), on="k"),
        lambda t: t.join(t.filter(c("s") == "5"), on="k", how="semi"),
    ],
)
def test_row_groups_are_skipped_from_far_above(query):
    run = Inline(query(parquet()))
    assert_same_rows(run.collect(), query(parquet(pl.scan_parquet)).collect())
    assert run.metrics["input_records"] <= 200


def test_a_filter_reaches_each_input_of_a_union_and_a_stored_table(monkeypatch):
    monkeypatch.setattr("cmr.formats.table_writing._ROW_GROUP_BYTES", 3000)
    gb.create_table("t", FRAME.schema).append(FRAME)
    run = Inline(parquet().union(gb.table("t")).filter(FEW))
    assert run.collect().height == 20
    assert run.metrics["input_records"] < 300


@pytest.mark.parametrize("kind", ["csv", "jsonl"])
def test_folders_of_text_are_skipped_unread(kind):
    for day in range(1, 5):
        Path(f"in/day={day}").mkdir(parents=True)
        text = {"csv": f"n\n{day}\n", "jsonl": json.dumps({"n": day})}[kind]
        Path(f"in/day={day}/a.{kind}").write_text(text if day in (2, 3) else '\0"{')
    days = getattr(gb, f"read_{kind}")("in").rename({"day": "d"}).with_columns(m=c("n") + 1)
    assert days.filter(d=2).collect().rows() == [(2, 2, 3)]
    both = days.filter(c("d") == 2, c("n") > 0).union(days.filter(d=3))
    assert both.collect()["n"].to_list() == [2, 3]


@pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet"])
def test_skipping_folders_changes_neither_the_columns_nor_their_types(kind):
    for day in range(70):
        odd = {"n": [0.5], "rare": [2], "zip": ["007"]} if day == 41 else {"n": [day], "zip": ["1"]}
        Path(f"in/day={day}").mkdir(parents=True)
        getattr(pl.DataFrame(odd), f"write_{kind.replace('jsonl', 'ndjson')}")(f"in/day={day}/a")
    days = getattr(gb, f"read_{kind}")("in")
    expected = days.collect().filter(day=3)
    for one in (days.filter(day=3), days.select(pl.exclude("x")).filter(day=3)):
        assert_frame_equal(one.collect(), expected)
        assert cmr.last_job().metrics["input_records"] == 1
    assert days.filter(day=99).collect().schema == expected.schema
    assert days.join(gb.from_frame(expected.select("day")), on="day").collect().equals(expected)
    assert cmr.last_job().metrics["input_records"] == 1


def test_a_column_of_the_files_wins_over_a_folder_of_its_name():
    for day, text in ((1, "day\n2\n"), (2, "day\n1\n")):
        Path(f"in/day={day}").mkdir(parents=True)
        Path(f"in/day={day}/a.csv").write_text(text)
    assert gb.read_csv("in").filter(day=2).collect().rows() == [(2,)]


def test_no_step_that_can_raise_gets_ahead_of_its_guard():
    texts = gb.from_frame(pl.DataFrame({"k": [1, 2], "s": ["5", "x"]}))
    positive, one = c("s").cast(pl.Int8) > 0, gb.from_frame(pl.DataFrame({"k": [1]}))
    for guarded in (texts.filter(k=1), texts.join(one, on="k"), texts.head(1)):
        assert guarded.filter(positive).count() == 1
    assert texts.filter(positive & (c("k") == 1)).count() == 1
    with pytest.raises(cmr.JobFailedError, match="conversion from"):
        texts.with_columns(unused=positive).filter(k=1).count()


def test_a_filter_on_both_sides_is_tested_inside_a_cartesian():
    left, right = numbers(50, 20), numbers(40).rename({"n": "m"})
    near = left.cartesian(right).filter(c("n") < c("m"), c("m") < 3)
    assert "cartesian where" in near.explain()
    assert sorted(near.collect().rows()) == [(0, 1), (0, 2), (1, 2)]
    equal = left.cartesian(right).filter(c("n") == c("m"), c("n") + c("m") < 3)
    assert "inner join on n" in equal.explain()
    assert sorted(equal.collect().rows()) == [(0, 0), (1, 1)]


@pytest.mark.parametrize("descending", [False, True])
def test_top_k_is_stable_and_shuffles_nothing(descending):
    frame = pl.DataFrame({"k": [3.0, None, float("nan"), 1.0] * 25, "n": range(100)})
    top = chunked(frame, 10, 0, 45).sort("k", descending).select(m="n").head(30)
    assert "No shuffle" in top.explain()
    expected = frame.sort("k", descending=descending, maintain_order=True).select(m="n").head(30)
    assert_frame_equal(top.collect(), expected)


def test_equal_subplans_run_once_but_a_function_runs_each_time_it_is_declared():
    def totals():
        return parquet().group_by(c("k") % 7).agg(c("x").sum())

    run = Inline(totals().union(totals()))
    assert run.collect().height == 14
    assert run.metrics["input_records"] == FRAME.height

    def counted():
        return numbers(3).map(lambda row: cmr.increment("calls"))

    counted().union(counted()).count()
    assert cmr.last_job().counters == {"calls": 6}


@pytest.mark.parametrize("batch", [False, True])
@pytest.mark.parametrize("after", [lambda t: t, lambda t: t.filter(c("k") % 5 == 0).drop("s")])
@pytest.mark.parametrize("sizes", [(), (700, 700)])
def test_a_head_stops_a_function_that_states_no_schema(batch, after, sizes):
    def counted(rows):
        cmr.increment("rows", len(rows) if batch else 1)
        return rows

    found = after(chunked(FRAME, *sizes).map(counted, batch=batch)).head(5).collect()
    assert_frame_equal(found, after(FRAME).head(5))
    assert cmr.last_job().counters["rows"] < 200


@pytest.mark.parametrize(
    "query",
    [
        lambda t, f: t.map(f).union(t),
        lambda t, f: t.map(f).to_dataset(),
        lambda t, f: gb.from_dataset(t.to_dataset().map(f)),
    ],
)
def test_a_head_reaches_a_function_through_a_union_or_a_dataset(query):
    first = query(chunked(FRAME, 900), lambda row: cmr.increment("rows") or row).head(2).collect()
    assert pl.DataFrame(first).equals(FRAME.head(2))
    assert cmr.last_job().counters["rows"] < 200


def test_a_head_waits_for_a_field_that_comes_late():
    late = numbers(900, 300, 300).map(lambda row: row | ({"late": 1} if row["n"] > 700 else {}))
    assert late.select("n", "late").head(2).collect().rows() == [(0, None), (1, None)]
    assert late.schema == {"n": pl.Int64, "late": pl.Int64}


def test_a_misspelt_column_is_found_before_any_later_step_runs():
    Path("in.csv").write_text("a,b\n1,2\n")
    with pytest.raises(cmr.UsageError, match=r"'c'.*\"a\", \"b\""):
        gb.read_csv("in.csv").sort("a").with_columns(z=c("c")).collect()
    with pytest.raises(cmr.JobFailedError, match="no column 'typo'"):
        numbers(9, 3).map(dict).distribute("n", 3).sort("typo").collect()
    assert not cmr.last_job().metrics["shuffle_records"]


def test_the_script_reads_few_footers_and_still_finds_every_column(monkeypatch):
    Path("in").mkdir()
    for n in range(200):
        odd = {"n": [0.5], "extra": ["x"]} if n == 101 else {"n": [n]}
        pl.DataFrame(odd).write_parquet(f"in/{n:03}.parquet")
    read, get_all = [], RoutingStore.get_all
    monkeypatch.setattr(
        RoutingStore,
        "get_all",
        lambda store, spans: get_all(store, (read.append(s.url) or s for s in spans)),
    )
    found = gb.read_parquet("in").collect()
    assert sum("/in/" in url for url in read) <= 16
    assert found.schema == {"n": pl.Float64, "extra": pl.String}
    assert found.filter(c("extra") == "x").rows() == [(0.5, "x")]
    other = gb.from_frame(pl.DataFrame({"n": [1.0], "extra": ["y"]}))
    with pytest.raises(cmr.JobFailedError, match="both sides have a column 'extra'"):
        gb.read_parquet("in").join(other, on="n").filter(extra="y").collect()


@pytest.mark.parametrize(
    "query",
    [
        lambda t: t.group_by("c0").agg(pl.all().sum()),
        lambda t: reduce(
            gb.Table.union, (t.select("c0").filter(c("c0") > -n) for n in range(1000))
        ),
        lambda t: t.select(reduce(add, (c(f"c{n}") for n in range(1000)))),
        lambda t: t.filter(reduce(or_, (c("c0") == n for n in range(1000)))),
        lambda t: reduce(lambda t, n: t.with_columns(c("c0") + 1), range(1500), t.select("c0")),
    ],
    ids=["columns", "unions", "sum", "any", "steps"],
)
def test_a_plan_may_be_very_wide_or_deep(query):
    """scripts/limits.py times these."""
    wide = gb.from_frame(pl.DataFrame({f"c{n}": [1] for n in range(2000)}))
    assert Inline(query(wide)).collect().height in (1, 1000)


def test_the_22_queries_of_tpch_agree_with_polars(tmp_path):
    data.generate(tmp_path / "tpch", 0.02)
    for query in QUERIES.values():
        ours, theirs = (
            query(data.tables(read, tmp_path / "tpch", 0.02))
            for read in (gb.read_parquet, pl.scan_parquet)
        )
        data.assert_same(ours.collect(), theirs.collect())
