"""Cases in which a rule that looks sound would change the answer."""

import datetime as dt
from pathlib import Path

import polars as pl
import pytest

import cmr
import gridbatch_ops as gb
from cmr.client import actions
from cmr.plan.rewriting import inputs_first

c = pl.col
LEVEL = pl.Enum(["low", "medium", "high"])


def table(data, types=None):
    return gb.from_frame(pl.DataFrame(data, schema_overrides=types))


def parquet(path, data):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pl.DataFrame(data).write_parquet(path)
    return gb.read_parquet(path)


def test_head_of_a_union_of_heads():
    rows = table({"a": [1, 2, 3, 4]}).head(3).union(table({"a": [7, 8, 9]})).head(5)
    assert rows.collect()["a"].to_list() == [1, 2, 3, 7, 8]


def test_head_of_a_union_of_heads_of_datasets():
    rows = cmr.from_items([1, 2, 3, 4]).head(3).union(cmr.from_items([7, 8, 9])).head(5)
    assert rows.collect() == [1, 2, 3, 7, 8]


def test_rows_that_a_join_dropped_do_not_count_as_found():
    t = table({"k": [1, 2, 3]})
    rows = t.head(3).join(table({"k": [9]}), on="k", together=False).union(t).head(2)
    assert rows.collect()["k"].to_list() == [1, 2]


@pytest.mark.parametrize(
    ("dtype", "value", "constant", "test"),
    [
        (pl.UInt32, 2, 10, c.x - c.w < 0),
        (pl.Int8, 2, 100, c.x * c.w > 150),
        (pl.Float32, 0.1, 0.1, c.x > c.w),
    ],
    ids=["unsigned", "int8", "float32"],
)
def test_when_then_constants_keep_their_type_in_a_filter(dtype, value, constant, test):
    rows = table({"x": [value], "b": [True]}, {"x": dtype})
    rows = rows.with_columns(w=pl.when(c.b).then(constant).otherwise(0))
    assert rows.collect().filter(test).height == 1
    assert rows.filter(test).count() == 1


def test_enum_filter_is_not_mirrored_onto_text():
    levels = table({"k": ["low", "medium", "high"]}, {"k": LEVEL})
    joined = levels.join(parquet("r.parquet", {"k": ["high"], "v": [1]}), on="k")
    assert joined.filter(c.k >= "medium").collect().rows() == [("high", 1)]


def test_anti_join_against_a_stored_table():
    table({"k": ["high"]}).save("seen")
    levels = table({"k": ["low", "medium", "high"]}, {"k": LEVEL})
    unseen = levels.join(gb.table("seen"), on="k", how="anti").filter(c.k >= "medium")
    assert unseen.collect().rows() == [("medium",)]


def test_integer_against_times_of_another_unit():
    t = pl.Series([dt.datetime(2024, 1, 1)], dtype=pl.Datetime("us"))
    right = parquet("r.parquet", {"t": t.cast(pl.Datetime("ms"))})
    assert table({"t": t}).join(right, on="t").filter(c.t > 1_700_000_000_000_000).count() == 1


def test_a_function_does_not_stop_early_under_a_selector():
    def sparse(row):
        return row | {"e": 1} if row["k"] == 0 or row["k"] >= 390_000 else row

    rows = table({"k": range(400_000)}).map(sparse)
    complete = rows.filter(pl.all_horizontal(pl.all().is_not_null()))
    assert complete.head(3).collect()["k"].to_list() == [0, 390_000, 390_001]


def test_pruning_an_aggregate_keeps_the_others_types_and_values():
    groups = table({"k": [1, 1], "x": [1, 2]}).group_by("k").agg(n=pl.len(), u=c.x.n_unique())
    less = groups.with_columns(d=c.n - 5)
    assert less.select("d").collect().item() == less.collect()["d"].item()
    assert groups.select("n").collect().schema == groups.select("n").schema


def test_filter_on_a_float_key_keeps_whole_groups():
    groups = table({"k": [0.0, -0.0]}).group_by("k").agg(pl.len())
    assert groups.filter(1 / c.k > 0).collect()["len"].to_list() in ([2], [])


def test_guarded_slice():
    names = table({"s": ["abc.txt", "x"]}).filter(c.s.str.ends_with(".txt"))
    length = c.s.str.len_chars().cast(pl.Int64, strict=False) - 4
    stems = names.with_columns(stem=c.s.str.slice(0, length))
    assert stems.filter(c.stem == "abc").count() == 1


def test_guarded_decimal_division():
    rows = table({"a": [4, 1], "b": [2, 0]}).filter(c.b != 0)
    assert rows.filter(c.a.cast(pl.Decimal(10, 2), strict=False) / c.b > 1).count() == 1


def test_guarded_list_arithmetic():
    rows = table({"ok": [True, False], "a": [[1], [1, 2]], "b": [[1], [1, 2, 3]]})
    assert rows.filter(c.ok).filter((c.a + c.b).is_not_null()).count() == 1


def test_enum_against_text_after_a_join():
    rows = table({"k": [1, 2], "e": ["low", "low"], "s": ["high", "zzz"]}, {"e": LEVEL})
    assert rows.join(table({"k": [1]}), on="k").filter(c.e < c.s).count() == 1


def test_a_joins_keys_never_make_a_column_ambiguous():
    Path("u").mkdir()
    for name, text in {"a": "k\n1\n", "b": "k,w\n1,7\n", "c": "k\n1\n"}.items():
        Path(f"u/{name}.csv").write_text(text)
    first = gb.read_csv("u").join(table({"k": [1], "w": [3]}), on="k")
    assert first.join(table({"w": [7]}), on="w").count() == 1


def test_join_key_named_like_a_pattern():
    left = parquet("l.parquet", {"^a$": [1, 2, 3], "v": [1, 2, 3]})
    right = table({"^a$": [1, 2], "w": [1, 2]})
    assert left.join(right, on="^a$").filter(c.w > 1).count() == 1


def test_a_source_is_given_a_predicate_on_its_own_columns():
    class Filtering(cmr.Source):
        def schema(self):
            return {"a": pl.Int64}

        def splits(self, columns, predicate, limit):
            return [predicate]

        def read(self, predicate):
            frame = pl.DataFrame({"a": [1]})
            yield frame if predicate is None else frame.filter(predicate)

    rows = gb.read(Filtering()).union(table({"a": [2], "b": [5]})).filter(c.b == 5)
    assert rows.collect().rows() == [(2, 5)]


def test_predicates_do_not_double_at_each_shared_step():
    edges = table({"a": [1], "b": [2]})
    for _ in range(12):
        edges = edges.union(edges.rename({"a": "b", "b": "a"})).group_by("a", "b").agg()
    nodes = inputs_first(actions.rehearse(edges.filter(c.a > 3).node).optimized)
    assert max(e.size_bytes for n in nodes for e in getattr(n, "expressions", ())) < 20_000
