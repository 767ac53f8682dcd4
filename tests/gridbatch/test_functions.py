"""Map, Cartesian, Recurse and Neighbor, and what a user's function may emit."""

import datetime as dt
import marshal
from copy import deepcopy
from decimal import Decimal

import polars as pl
import pytest

import cmr
import gridbatch_ops as gb
from tests.gridbatch.tables import chunked, numbers


def test_map_returns_yields_or_drops_in_order():
    def each(record):
        for copy in range(record["n"] % 3):
            record["copy"] = copy
            yield record

    assert numbers(6, 2, 0, 1).map(each).collect().rows() == [
        *[(1, 0), (2, 0), (2, 1), (4, 0), (5, 0), (5, 1)]
    ]
    odd = numbers(6, 2).map(lambda r: r if r["n"] % 2 else None)
    doubled = odd.map(lambda frame: frame.select(pl.col("n") * 2), batch=True)
    assert doubled.collect()["n"].to_list() == [2, 6, 10]


def test_one_schema_holds_all_that_was_emitted():
    def changing(record):
        n = record["n"]
        yield {"x": None if n < 10 else n if n < 1500 else n + 0.5} | (
            {"late": [n]} if n > 2990 else {}
        )

    table = numbers(3000, 10, 100).map(changing)
    assert table.schema == {"x": pl.Float64, "late": pl.List(pl.Int64)}
    frame = table.filter(pl.col("x").is_not_null()).collect()
    assert frame.height == 2990
    assert (frame.row(0), frame.row(-1)) == ((10.0, None), (2999.5, [2999]))


def test_values_of_every_kind_are_kept():
    record = {
        "huge": 2**70,
        "price": Decimal("1.50"),
        "when": dt.datetime(2024, 1, 1, 2, tzinfo=dt.UTC),
        "day": dt.date(2024, 1, 1),
        "nested": {"a": [1, None], "b": [{"c": b"x"}], "empty": []},
    }
    assert numbers(1).map(lambda _: record).collect().to_dicts() == [record]


@pytest.mark.parametrize(
    ("emitted", "schema", "message"),
    [
        ([{"a": 1.9}], {"a": pl.Int64}, "cannot hold 1.9"),
        ([{"a": "1"}], {"a": pl.Int64}, "cannot hold '1'"),
        ([{"a": True}], {"a": pl.Int64}, "cannot hold True"),
        ([{"a": 300}], {"a": pl.Int8}, "cannot hold 300"),
        ([{"a": [1.5]}], {"a": pl.List(pl.Int64)}, "cannot hold 1.5"),
        ([{"a": 1, "b": 2}], {"a": pl.Int64}, "field 'b'"),
        ([{"a": 1}, {"a": "x"}], None, "both Int64 and String"),
        ([{"a": 0.5}, {"a": 2**60 + 1}], None, "cannot hold 1152921504606846977"),
        ([{"a": {1}}], None, "holds a set"),
        ([("a", 1)], None, "must emit dicts"),
    ],
)
def test_a_value_that_does_not_fit_is_an_error(emitted, schema, message):
    with pytest.raises(cmr.JobFailedError, match=message):
        numbers(1).map(lambda _: emitted, schema=schema).collect()


def test_several_outputs_come_from_one_pass():
    def sort_out(record):
        cmr.increment("calls")
        return ("even", record) if record["n"] % 2 == 0 else ("odd", {"text": str(record["n"])})

    even, odd, none = numbers(5, 2).map(sort_out, outputs=("even", "odd", "none"))
    job = gb.save({"even": even, "odd": odd, "none": none})
    assert job.counters == {"calls": 5}
    assert gb.table("even").collect().rows() == [(0,), (2,), (4,)]
    assert gb.table("odd").collect().rows() == [("1",), ("3",)]
    assert gb.table("none").count() == 0
    assert odd.collect().rows() == [("1",), ("3",)]


def test_steps_after_an_empty_table_give_empty_tables():
    empty, full = numbers(3, 1).map(lambda _: None), numbers(3, 1)
    steps = [
        empty.filter(pl.col("n") > 0).select("n").rename({"n": "m"}).sort("m").head(2),
        empty.group_by("n").agg(pl.len()),
        empty.distribute("n", 3).neighbor(2, lambda a, b: a),
        empty.recurse(lambda a, b: a),
        empty.cartesian(full),
        empty.join(full, on="n"),
        full.join(empty, on="n"),
    ]
    assert gb.Table.union(*steps).count() == 0
    assert full.join(empty, on="n", how="left").count() == 3
    assert empty.join(full, lambda a, b: b, on="n", how="full").count() == 3


def test_cartesian_of_a_cartesian_has_every_pair_once():
    pairs = numbers(7, 3, 0).cartesian(numbers(5, 1), lambda x, y: {"a": x["n"], "b": y["n"]})
    triples = pairs.cartesian(numbers(3)).collect()
    assert triples.height == triples.n_unique() == 7 * 5 * 3


def test_changing_a_record_affects_no_other_call():
    def spoil(x, y):
        seen = {"x": x["n"], "y": y["n"]}
        x["n"] = y["n"] = -1
        return seen

    table = numbers(3)
    assert sorted(table.cartesian(table, spoil).collect().rows()) == [
        (x, y) for x in range(3) for y in range(3)
    ]
    assert table.neighbor(2, spoil).collect().rows() == [(0, 1), (1, 2)]
    lists = gb.from_frame(pl.DataFrame({"items": [[1]]}))
    popped = lists.cartesian(table, lambda x, y: {"item": x["items"].pop()})
    assert popped.collect()["item"].to_list() == [1, 1, 1]


@pytest.mark.parametrize(
    ("change", "first_row"),
    [
        *((f"x{c}; y{c}", 5) for c in ("['n'] = -1", ".update(n=-1)", " |= {'n': -1}")),
        *((f"x{c}", 5) for c in (".clear()", ".pop('n')", ".popitem()", ".setdefault('m')")),
        ("del y['n']", 5),
        ("dict.update(y, n=-1)", 0),
        ("exec('n = -1', x)", 0),
        ("dict.update(y, n=-1)", 5),
        ("exec('n = -1', x)", 5),
    ],
)
def test_a_cartesians_records_are_whole_after_any_kind_of_change(change, first_row):
    def spoil(x, y):
        seen = {"x": x["n"], "y": y["n"], "fields": len(x) + len(y)}
        if seen["x"] >= first_row and seen["y"] == 2:
            exec(change, {"x": x, "y": y})
        return seen

    table = numbers(8)
    rows = table.cartesian(table, spoil).collect().rows()
    assert sorted(rows) == [(x, y, 2) for x in range(8) for y in range(8)]


def test_a_noticed_change_does_not_hide_an_earlier_one():
    def spoil(x, y):
        seen = x["n"], y["n"]
        if seen == (2, 1):
            dict.update(y, n=-1)
        if seen == (4, -1):
            y["more"] = 1
        return {"x": seen[0], "y": seen[1]}

    rows = numbers(6).cartesian(numbers(3), spoil).collect().rows()
    assert sorted(rows) == [(x, y) for x in range(6) for y in range(3)]


def test_a_hidden_change_is_found_though_only_the_first_rows_are_wanted():
    def spoil(x, y):
        seen = {"x": x["n"], "y": y["n"]}
        if seen == {"x": 1, "y": 1}:
            dict.update(y, n=-1)
        return seen

    rows = numbers(50_000).cartesian(numbers(3), spoil).head(9).collect()
    assert (rows.height, set(rows["y"])) == (9, {0, 1, 2})


@pytest.mark.parametrize(("first_kept", "take"), [(0, list.pop), (2, lambda kept: kept[-1])])
def test_changing_a_kept_record_leaves_the_one_in_hand_alone(first_kept, take):
    kept = []

    def keep(x, y):
        if kept:
            take(kept)["n"] = -1
        if x["n"] >= first_kept:
            kept.append(x)
        return {"x": x["n"], "y": y["n"]}

    rows = numbers(4).cartesian(numbers(3), keep).collect().rows()
    assert sorted(rows) == [(x, y) for x in range(4) for y in range(3)]


def test_a_function_that_changes_and_returns_some_records_costs_no_retry():
    def mark(x, y):
        if x["n"] == 2:
            x["y"] = y["n"]
            return x
        return None

    rows = numbers(4).cartesian(numbers(3), mark).collect().rows()
    assert (rows, cmr.last_job().status().retries) == ([(2, 0), (2, 1), (2, 2)], 0)


def test_a_function_that_returns_its_record_is_still_lent_them():
    def lent(x, y):
        return x if type(x) is not dict else None

    assert numbers(4).cartesian(numbers(3), lent).count() == 12


def test_a_call_that_needs_plain_dicts_gets_them_and_counts_once():
    def strict(x, y):
        if (x["n"], y["n"]) == (2, 1):
            cmr.increment("calls")
            marshal.dumps(x)  # It refuses a subclass.
        return {"plain": type(deepcopy(y)) is dict}

    assert numbers(4).cartesian(numbers(3), strict).collect()["plain"].to_list() == [True] * 12
    assert cmr.last_job().counters == {"calls": 1}


@pytest.mark.parametrize("sizes", [(), (0, 1, 2, 0, 1, 2, 1), (11,), (4, 4)])
def test_neighbor_has_every_window_once_and_in_order(sizes):
    table = numbers(12, *sizes)
    by_record = table.neighbor(5, lambda *rs: {"window": [r["n"] for r in rs]})
    by_batch = table.neighbor(
        5, lambda *fs: pl.select(window=pl.concat_list([f["n"] for f in fs])), batch=True
    )
    windows = [list(range(start, start + 5)) for start in range(8)]
    assert by_record.union(by_batch).collect()["window"].to_list() == windows * 2
    assert "shuffle by" not in by_record.explain()


@pytest.mark.parametrize("sizes", [(), (0, 5, 0), (1,) * 20])
def test_recurse_merges_in_table_order(sizes):
    letters = chunked(pl.DataFrame({"s": list("abcdefghijklmnopqrstuvwxyz")}), *sizes)
    joined = letters.recurse(lambda a, b: {"s": a["s"] + b["s"]})
    last_three = letters.recurse(lambda frame: frame.tail(3), batch=True)
    assert joined.union(last_three).collect()["s"].to_list() == [
        "abcdefghijklmnopqrstuvwxyz",
        *"xyz",
    ]


def test_steps_declared_in_a_loop_see_their_own_round():
    table = numbers(1)
    for step in range(3):
        table = table.map(lambda r: {"n": r["n"] * 10 + step + 1})  # noqa: B023
    assert table.collect().item() == 123


def test_a_skipped_record_leaves_nothing_and_is_listed():
    def halting(record):
        yield record
        yield {"n": 6 // record["n"]}

    cmr.configure(max_bad_records=1)
    assert numbers(3, 1).map(halting).collect()["n"].to_list() == [1, 6, 2, 3]
    assert [skipped.record for skipped in cmr.last_job().skipped] == ["{'n': 0}"]


def test_tables_and_datasets_meet_in_one_job():
    counts = numbers(10, 4).to_dataset().map_reduce(lambda r: [(r["n"] % 2, r["n"])], combiner=sum)
    table = gb.from_dataset(counts.map(lambda pair: {"odd": pair[0], "total": pair[1]}))
    assert table.sort("odd").collect().rows() == [(0, 20), (1, 25)]
