"""With a complete schema, no stage comes before the one that reads the rows."""

import datetime as dt

import polars as pl
import pytest

import gridbatch_ops as gb
from cmr.errors import DataError
from cmr.formats.csv import inference as csv_inference
from cmr.formats.csv import rows as csv_rows
from cmr.formats.csv import seams as csv_seams
from cmr.services.routing import RoutingStore
from tests.formats.direct import Direct, put

SCHEMA = {"n": pl.Int64, "s": pl.String}


def once(paths, split_bytes=None, schema=SCHEMA, **options):
    direct = Direct(split_bytes)
    frame = direct.csv(paths, schema=schema, **options)
    assert not direct.reader.infers_schema
    return frame


def test_a_quoted_field_that_looks_like_rows(root):
    inside = "1,2\n" * 20
    path = put(f"{root}/a.csv", f'n,s\n1,"{inside}"\n3,x\n')
    assert once(path, 35).rows() == [(1, inside), (3, "x")]


def test_a_seam_that_was_taken_on_trust_is_checked(monkeypatch):
    monkeypatch.setattr(csv_seams, "TRUSTED_BYTES", 100)
    prose = "some words\n" * 5000
    assert once(put("a.csv", f'n,s\n1,"{prose}"\n'), 20_000).rows() == [(1, prose)]
    assert once(put("a.csv", "n,s\n" + "1,2\n" * 10_000), 15_000).height == 10_000
    with pytest.raises(DataError, match="cannot be cut near byte"):
        once(put("a.csv", 'n,s\n1,"' + "1,2\n" * 10_000 + '"\n'), 15_000)


def test_the_first_task_needs_little_of_the_file(monkeypatch):
    put("a.csv", "n,s\n" + "1,some text\n" * 500_000)
    table = gb.read_csv("a.csv", schema=SCHEMA)
    assert "infer" not in table.head(3).explain()
    direct, ends, get = Direct(1 << 20), [], RoutingStore.get
    monkeypatch.setattr(RoutingStore, "get", lambda s, span: ends.append(span.stop) or get(s, span))
    reader = direct.prepared(table.node)
    first = direct.in_a_task(reader.splits, None, None, 3)[0]
    assert direct.in_a_task(lambda: next(reader.read(first.detail))).height
    assert max(filter(None, ends)) < 2 << 20


@pytest.mark.parametrize(
    ("dtype", "first", "late", "value"),
    [
        (pl.Int8, "1", "007", 7),
        (pl.Int8, "1", "128", None),
        (pl.UInt8, "1", "-1", None),
        (pl.Int64, "1", '"1,234,567"', 1_234_567),
        (pl.Int64, "1", '"1,234"', None),
        (pl.Float64, "0.5", '"1,234"', 1234),
        (pl.Float64, "0.5", '"0,234"', None),
        (pl.Float64, "0.5", "0.1234567890123456789e-5", 0.1234567890123456789e-5),
        (pl.Float32, "0.5", "1e99", None),
        (pl.Boolean, "true", "0", False),
        (pl.Date, "31/01/2024", "01/02/2024", dt.date(2024, 2, 1)),
        (pl.Date, "2024-01-31", "01/02/2024", None),
    ],
)
def test_a_late_value_is_read_if_it_has_one_meaning(dtype, first, late, value, monkeypatch):
    monkeypatch.setattr(csv_inference, "_FIRST_BYTES", 1)
    monkeypatch.setattr(csv_rows, "_WORTH_POLARS_BYTES", 0)
    direct = Direct(max_bad_records=1)
    put("a.csv", f"n,s\n{first},a\n{late},b\n")
    values = direct.csv("a.csv", schema={"n": dtype, "s": pl.String})["n"]
    assert not direct.reader.infers_schema
    assert (values.dtype, values.to_list()[1:]) == (dtype, [] if value is None else [value])


@pytest.mark.parametrize(
    ("dtype", "first", "late", "value"),
    [(pl.Date, "01/02/2024", "31/01/2024", dt.date(2024, 1, 31)), (pl.Float64, "1", "1,5", 1.5)],
)
def test_all_the_values_settle_what_the_first_do_not(dtype, first, late, value):
    paths = [put("1.csv", f"n;s\n{first};a\n"), put("2.csv", f"n;s\n{late};a\n")]
    assert Direct().csv(paths, schema={"n": dtype, "s": pl.String})["n"][1] == value


def test_each_file_is_still_matched_by_its_own_header():
    for number, content in enumerate(["n,s\n1,a\n", "s;n;\nb;2;\n", "", "n\n3\n", "n,s\n4,d\n"]):
        put(f"t/k={number}/a.csv", content)
    assert once("t").rows() == [(1, "a", 0), (2, "b", 1), (3, None, 3), (4, "d", 4)]
    for heading, name in [("more", "more"), ("", "column_2"), ("k", "k")]:
        put("t/k=2/a.csv", f"n,s,{heading}\n1,a,b\n")
        with pytest.raises(DataError, match=f"k=2/a.csv has a column '{name}'"):
            once("t")
    assert once("t", columns=["n"]).height == 5
