"""What a writer writes, its reader reads back equal, and so does DuckDB."""

import datetime as dt
from decimal import Decimal
from pathlib import Path

import duckdb
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import cmr
from cmr.errors import DataError
from cmr.formats.table_writing import csv_format, table_jsonl_format
from cmr.formats.writing import jsonl_format, text_format
from gridbatch_ops.sources import from_frame, read_csv, read_jsonl, read_parquet
from tests.formats.direct import Direct

COMPRESSIONS = [None, "gzip", "bzip2", "xz", "zstd"]
PLAIN = pl.DataFrame(
    {
        "text": ['a,"b"\r\nc', "", None, " 00123 \u20ac"],
        " whole ": [-(2**63), 2**63 - 1, None, 0],
        "real": [0.1 + 0.2, 1e-300, None, 1e22],
        "truth": [True, False, None, True],
    }
)
TIMES = PLAIN.with_columns(
    day=pl.Series([dt.date(2024, 2, 1), dt.date(1, 1, 1), None, None]),
    time=pl.Series([dt.datetime(2024, 1, 2, 3, 4, 5, 6), dt.datetime(1800, 1, 1), None, None]),
)
RICH = TIMES.with_columns(
    zoned=pl.col("time").dt.replace_time_zone("Europe/Paris"),
    nanos=pl.Series([1, 10**18 + 1, None, 0]).cast(pl.Datetime("ns")),
    clock=pl.col("time").dt.time(),
    money=pl.Series([Decimal("12345678901234567890.10"), Decimal(0), None, None]),
    code=pl.Series(["1", "2", None, "1"], dtype=pl.Enum(["2", "1"])),
    small=pl.Series([0.1, 1, None, 3], dtype=pl.Float32),
    huge=pl.Series([2**64 - 1, 0, None, 1], dtype=pl.UInt64),
)
NESTED = RICH.with_columns(nested=pl.Series([{"a": [dt.date(2024, 1, 1)]}, {"a": []}, None, None]))


def written(format, items, **options):
    batches = (
        items
        if isinstance(items, list) and items and isinstance(items[0], pl.DataFrame)
        else [items]
    )
    return b"".join(piece.data for piece in format.step(iter(batches), Direct(**options).task()))


@pytest.mark.parametrize("compression", COMPRESSIONS)
def test_records(compression):
    lines = ["\ufeffa", "", " b\t\u2028"]
    cmr.from_items(lines).write_text("text", compression=compression)
    assert cmr.read_text("text").collect() == lines
    values = [{"a": [1, 1.0, None, 10**30], "1": "\n\u00e9"}, "\ud800", True]
    cmr.from_items([*values, ("key", 2)]).write_jsonl("json", compression=compression)
    assert repr(cmr.read_jsonl("json").collect()) == repr([*values, ["key", 2]])


@pytest.mark.parametrize("compression", [None, "gzip", "zstd"])
def test_duckdb_reads_records(compression):
    pairs = cmr.from_items([("a b", 1), ("\u00e9", 2)])
    pairs.write_text("text", compression=compression)
    found = duckdb.sql("from read_csv('text/part-*', header=false, delim='\t')").fetchall()
    assert found == [("a b", 1), ("\u00e9", 2)]
    pairs.map(lambda pair: {"k": pair[0], "v": pair[1]}).write_jsonl(
        "json", compression=compression
    )
    assert duckdb.sql("from read_json('json/part-*')").fetchall() == found


def test_tables_with_their_schema(root):
    cmr.configure(split_bytes=100)
    from_frame(NESTED).write_parquet(f"{root}/parquet")
    assert_frame_equal(read_parquet(f"{root}/parquet").collect(), NESTED, check_exact=True)
    from_frame(NESTED).write_jsonl(f"{root}/json", compression="xz")
    found = read_jsonl(f"{root}/json", schema=NESTED.schema).collect()
    assert_frame_equal(found, NESTED, check_exact=True)
    from_frame(RICH).write_csv(f"{root}/csv")
    assert_frame_equal(
        read_csv(f"{root}/csv", schema=RICH.schema).collect(), RICH, check_exact=True
    )


@pytest.mark.parametrize(("compression", "separator"), [(None, ";"), ("gzip", ","), ("zstd", "\t")])
def test_tables_without_it_and_in_duckdb(compression, separator):
    from_frame(TIMES).write_csv("csv", compression=compression, separator=separator)
    assert_frame_equal(read_csv("csv").collect(), TIMES, check_exact=True)
    found = duckdb.sql("from read_csv('csv/part-*', allow_quoted_nulls=false)")
    assert found.fetchall() == TIMES.rows()
    from_frame(PLAIN).write_jsonl("json", compression=compression)
    assert_frame_equal(read_jsonl("json").collect(), PLAIN, check_exact=True)
    assert duckdb.sql("from read_json('json/part-*')").fetchall() == PLAIN.rows()
    from_frame(TIMES).write_parquet("parquet", compression=compression)
    assert duckdb.sql("from 'parquet/part-*.parquet'").fetchall() == TIMES.rows()


@pytest.mark.parametrize("values", [[None, "a;b", "c;d", "", None], ["1,5"], ["01/02/2024"]])
def test_one_column_of_csv(values):
    from_frame(pl.DataFrame({"x": values})).write_csv("out")
    assert read_csv("out").collect()["x"].to_list() == values


def test_an_empty_table_keeps_its_columns():
    cmr.configure(split_bytes=10)
    empty = from_frame(PLAIN).filter(pl.col("text") == "none")
    empty.write_parquet("parquet")
    empty.write_csv("csv")
    empty.write_jsonl("json")
    assert_frame_equal(read_parquet("parquet").collect(), PLAIN.clear())
    assert read_csv("csv").collect().columns == PLAIN.columns
    assert read_jsonl("json").count() == 0
    assert len(list(Path("csv").glob("part-*"))) == 1
    cmr.from_items([]).write_text("text")
    assert cmr.read_text("text").collect() == []


def test_a_record_is_written_as_it_was_when_yielded():
    def growing():
        items = []
        for number in range(2):
            items.append(number)
            yield items

    assert written(jsonl_format(), growing()) == b"[0]\n[0,1]\n"


def test_pieces_are_bounded():
    pieces = list(
        text_format().step(iter([["x" * 99] * 1000]), Direct(budget_bytes=160_000).task())
    )
    assert [(piece.rows, len(piece.data)) for piece in pieces] == [(100, 10_000)] * 10


@pytest.mark.parametrize(
    ("format", "record", "reason"),
    [
        (text_format(), "a\nb", "line break"),
        (text_format(), ("a", "b\r"), "line break"),
        (text_format(), ("a\tb", 1), "tab"),
        (text_format(), b"a", "Bytes"),
        (text_format(), "\ud800", "surrogate"),
        (jsonl_format(), [float("nan")], "float"),
        (jsonl_format(), [{"a": {1: 2}}], "keys"),
        (jsonl_format(), {1, 2}, "set"),
    ],
)
def test_a_record_that_would_come_back_changed_is_a_bad_one(format, record, reason):
    task = Direct(max_bad_records=1).task()
    assert [piece.rows for piece in format.step(iter([[record, "fine"]]), task)] == [1]
    assert reason in task.skipped[0].error


@pytest.mark.parametrize(
    ("format", "value"),
    [
        (csv_format(), [1]),
        (csv_format(), b"a"),
        (table_jsonl_format(), {"a": [float("inf")]}),
        (table_jsonl_format(), [b"a"]),
    ],
)
def test_a_column_that_would_is_an_error(format, value):
    with pytest.raises(DataError, match=r"Column 'x'.*write_parquet"):
        written(format, [pl.DataFrame({"x": [value]})])


def test_an_unknown_compression_is_refused():
    for write in (cmr.from_items([1]).write_text, from_frame(PLAIN).write_parquet):
        with pytest.raises(cmr.UsageError, match="'zstd'"):
            write("out", compression="zip")
