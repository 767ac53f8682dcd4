"""Merges, deletes, history, and the pages and statistics of format 2."""

import datetime as dt
import random
import shutil
from decimal import Decimal
from pathlib import Path

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cmr
import gridbatch_ops as gb
from cmr.client.session import session
from cmr.protocol import jobs
from cmr.protocol.cleanup import Swept
from gridbatch_ops.storage import catalog, changes, pages
from gridbatch_ops.storage.manifest import DataFile, Manifest
from gridbatch_ops.storage.statistics import bounds_of, files_to_read
from gridbatch_ops.storage.sweep import sweep_table

SCHEMA = {"k": pl.Int64, "v": pl.String}
k = pl.col("k")


def rows(keys, value="old"):
    return pl.DataFrame({"k": list(keys), "v": value}, SCHEMA)


def in_tens(count=4, **index):
    table = gb.create_table("t", SCHEMA, **index)
    for ten in range(count):
        table.append(rows(range(10 * ten, 10 * ten + 10)), token=ten)
    return table


def stored(version=None):
    return sorted(pl.read_parquet(gb.table("t", version).files).rows())


def files_read(job):
    return [line for lines in job.decisions() for line in lines if "files of t" in line]


@pytest.mark.parametrize("index", [{}, {"by": "k", "chunks": 3}, {"by": "v", "chunks": 2}])
def test_a_merge_replaces_and_adds_and_touches_no_other_file(index):
    table = in_tens(**index)
    before = set(table.files)
    job = table.merge(rows([12, 13, 14], "new").vstack(rows([-1], "new")), on="k")
    assert stored() == [(n, "new" if n in (-1, 12, 13, 14) else "old") for n in range(-1, 40)]
    assert 1 <= len(before - set(table.files)) <= 3
    assert files_read(job)
    table.append(rows([7]), token=0)
    counts = table.group_by(index.get("by", "k")).len().collect()
    assert counts["len"].sum() == 41
    assert len(counts) == (2 if index.get("by") == "v" else 41)
    assert not index or cmr.last_job().metrics["shuffle_bytes"] == 0


def test_a_delete_keeps_the_order_and_the_rows_that_it_cannot_judge():
    table = in_tens()
    table.append(rows([None]))
    before = table.files
    table.delete(k.is_between(10, 21) | (k == k.max()))
    assert table.collect()["k"].to_list() == [*range(10), *range(22, 39), None]
    assert [file in table.files for file in before] == [True, False, False, False, True]
    assert (table.delete(k > 99), table.version) == (cmr.last_job(), 7)
    assert table.history()["operation"].to_list() == ["delete", *["append"] * 5, "create"]
    assert table.history()["rows"].to_list()[:2] == [28, 41]
    assert stored(version=2) == rows(range(10)).rows()
    with pytest.raises(cmr.UsageError, match="no version 8"):
        gb.table("t", version=8)


@pytest.mark.parametrize(("keys", "why"), [([1, 2, 1], "more than once"), ([None], "has a null")])
def test_a_merge_refuses_keys_that_name_no_one_row(keys, why):
    table = gb.create_table("t", SCHEMA)
    with pytest.raises(cmr.JobFailedError, match=why):
        table.merge(rows(keys), on="k")
    assert gb.table("t").version == 1


def test_a_merge_keeps_what_was_appended_meanwhile_and_yields_to_another(monkeypatch):
    table, write, rivals = in_tens(2), cmr.client.actions.write, []

    def late(*plan, wait):
        if rivals:
            rivals.pop()()
        return write(*plan, wait=wait)

    monkeypatch.setattr(cmr.client.actions, "write", late)
    rivals.append(lambda: gb.table("t").append(rows([50])))
    table.merge(rows([1], "first"), on="k", token="once")
    assert table.merge(rows([1], "again"), on="k", token="once") is None
    rivals.append(lambda: gb.table("t").merge(rows([60], "rival"), on="k"))
    table.merge(rows([60], "last"), on="k")
    rivals.append(lambda: gb.table("t").merge(rows([60], "won"), on="k"))
    table.merge(table.filter(k == 60).with_columns(pl.col("v") + "!").checkpoint("c"), on="k")
    assert [row for row in stored() if row not in rows(range(20)).rows()] == [
        (1, "first"),
        (50, "old"),
        (60, "won!"),
    ]


def test_only_a_lost_race_is_tried_again(capsys):
    def refuse(frame):
        raise cmr.UsageError("Conflict: the table of another system has changed.")

    with pytest.raises(cmr.JobFailedError, match="another system"):
        in_tens(0).merge(gb.from_frame(rows([1])).map(refuse, batch=True, schema=SCHEMA), on="k")
    assert "Trying again" not in capsys.readouterr().err


def test_an_edit_of_a_table_that_is_dropped_meanwhile_is_a_conflict(monkeypatch):
    table, write = in_tens(1), cmr.client.actions.write

    def late(*plan, wait):
        catalog.commit(session(), "t", session().call(jobs.new_id), changes.drop)
        return write(*plan, wait=wait)

    monkeypatch.setattr(cmr.client.actions, "write", late)
    with pytest.raises(cmr.JobFailedError, match=r"Conflict.*dropped"):
        table.delete(k == 1)


def test_an_append_may_add_columns():
    table = in_tens(1, by="k", chunks=2)
    wider = pl.DataFrame({"day": [dt.date(2024, 1, 1)], "k": [10], "nothing": [None]})
    with pytest.raises(cmr.UsageError, match="add_columns=True"):
        table.append(wider)
    table.append(wider, add_columns=True)
    table.append(gb.from_frame(rows([11])).map(lambda row: row | {"n": 5}), add_columns=True)
    assert table.filter(k > 8).sort("k").collect().rows() == [
        (9, "old", None, None),
        (10, None, dt.date(2024, 1, 1), None),
        (11, "old", None, 5),
    ]
    assert table.preview().schema == table.schema


def test_a_column_of_empty_lists_says_how_it_can_take_values():
    gb.from_frame(pl.DataFrame({"tags": [[]]})).save("t")
    table, tagged = gb.table("t"), pl.DataFrame({"tags": [["a"]]})
    with pytest.raises(cmr.DataError, match=r"'tags'.*empty lists show no type.*cast"):
        table.append(tagged)
    table.cast({"tags": pl.List(pl.String)}).save("t", overwrite=True)
    gb.table("t").append(tagged)
    assert gb.table("t").collect().rows() == [([],), (["a"],)]


def test_a_preview_takes_a_count():
    with pytest.raises(cmr.UsageError, match="preview takes a whole number"):
        gb.create_table("t", SCHEMA).preview(-1)


def test_a_look_up_by_the_index_reads_one_chunk():
    table = gb.create_table("t", SCHEMA, by="k", chunks=8)
    table.append(rows(random.Random(0).sample(range(999), 999)))
    assert table.filter(k == 500).collect().rows() == [(500, "old")]
    assert files_read(cmr.last_job()) == ["read 1 of the 8 files of t"]


VALUES = {
    pl.Int64(): st.integers(-(2**63), 2**63 - 1),
    pl.UInt64(): st.integers(0, 2**64 - 1),
    pl.Float32(): st.floats(width=32),
    pl.Float64(): st.floats(),
    pl.String(): st.text("a\0\U0010ffff", max_size=3).map(lambda end: "a" * 47 + end),
    pl.Boolean(): st.booleans(),
    pl.Date(): st.dates(),
    pl.Time(): st.times(),
    pl.Datetime("us", "UTC"): st.datetimes(timezones=st.just(dt.UTC)),
    pl.Decimal(38, 20): st.integers(-(10**25), 10**25).map(lambda n: Decimal(n).scaleb(-20)),
}


@settings(max_examples=200)
@given(st.data(), st.sampled_from(list(VALUES)), st.sampled_from(["eq", "lt", "le", "gt", "ge"]))
def test_statistics_never_rule_out_a_row(data, dtype, relation):
    values = data.draw(st.lists(st.none() | VALUES[dtype], min_size=1, max_size=3))
    frame = pl.DataFrame({"*": values}, {"*": dtype})
    sought = pl.lit(data.draw(VALUES[dtype] | st.sampled_from(values)), dtype)
    listed = Manifest(files=[DataFile("f", 0, 1, 1, bounds_of(frame))]).dump()
    predicate = getattr(cmr.expressions.expression.column("*").polars, relation)(sought)
    read = files_to_read(Manifest.load(listed).files, frame.schema, None, predicate)
    assert read or frame.filter(predicate).is_empty()


def test_many_appends_write_little_and_lose_nothing(workspace, monkeypatch):
    monkeypatch.setattr(pages, "FAN_OUT", 3)
    table = gb.create_table("t", SCHEMA)
    tokens = random.Random(0).sample(range(999), 60)
    for n, token in enumerate(tokens):
        table.append(rows([n]), token=token)
    manifest = table.snapshot.manifest
    assert len(manifest.files) <= 3
    assert len(manifest.file_pages) <= 8
    table.delete(k == 7)
    assert set(manifest.file_pages[1:]) == set(table.snapshot.manifest.file_pages[1:])
    sweep_table(session(), "t", 0, Swept())
    for token in tokens:
        table.append(rows([-1]), token=token)
    assert pl.read_parquet(table.files)["k"].to_list() == [n for n in range(60) if n != 7]
    assert sorted(map(str, (workspace / "tables/t/data").iterdir())) == sorted(table.files)
    assert len(list((workspace / "tables/t/manifests").iterdir())) < 25
    with pytest.raises(cmr.UsageError, match="removed by gc"):
        gb.table("t", version=30)


def test_a_table_of_format_1_takes_a_delete(workspace):
    shutil.unpack_archive(Path(__file__).with_name("released") / "format-1.zip", workspace)
    table = gb.table("Scans")
    before = table.collect()
    table.delete(pl.col("barcode") == "c")
    assert table.collect().equals(before.filter(pl.col("barcode") != "c"))
    assert catalog.get(session(), "Scans").manifest.format == 2
    assert gb.table("Scans", table.version - 1).collect().equals(before)


def test_a_save_over_an_empty_table_is_not_taken_for_an_append():
    both = gb.concat([gb.create_table("t", SCHEMA), gb.from_frame(rows([1]))])
    both.save("t", overwrite=True)
    with pytest.raises(cmr.UsageError, match="other than by appends"):
        both.save("t", overwrite=True)


def test_an_earlier_version_can_be_restored():
    table = in_tens(3)
    table.delete(k < 5)
    gb.table("t", version=3).save("t", overwrite=True)
    for token in (1, 2):
        table.append(rows([-token]), token=token)
    assert stored() == rows([-2, *range(20)]).rows()
