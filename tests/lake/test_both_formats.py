"""What holds for Delta and for Iceberg alike."""

import datetime as dt
from pathlib import Path

import polars as pl
import pyarrow as pa
import pytest

import gridbatch_ops as gb
from cmr.errors import Error, UsageError
from cmr.lake import tables
from tests.lake.tables import EVERY_TYPE, Delta, Iceberg, assert_same, files_read, rows

DAYS = pl.DataFrame({"id": range(6), "day": ["a", "a", "b", "b", None, None]})


@pytest.mark.parametrize(
    "partition_by", [(), ("int", "flag", "text", "day", "local", "instant", "money")]
)
def test_each_reads_what_the_other_wrote(kind, partition_by):
    frame = EVERY_TYPE.with_columns(pl.col("text").str.head(12)) if partition_by else EVERY_TYPE
    table = kind(frame.schema, partition_by)
    table.write(frame)
    assert_same(table.they_read(), frame)
    # deltalake cannot write a negative decimal as a partition's value.
    more = frame.with_columns(pl.col("id") + 3, pl.col("money").abs())
    table.they_append(more)
    assert_same(rows(table.read()), pl.concat([frame, more]))


def test_they_read_a_map_of_structs(kind):
    maps = pl.Series(
        [{"k": {"a": 1}, "l": None}], dtype=pl.Map(pl.String, pl.Struct({"a": pl.Int64}))
    )
    frame = pl.DataFrame({"id": [1], "maps": maps})
    table = kind(frame.schema)
    table.write(frame)
    assert_same(table.they_read(), frame)


def test_modes_and_time_travel(kind):
    table = kind(DAYS.schema, ["day"])
    assert_same(rows(table.read()), DAYS.clear())
    table.they_append(DAYS)
    first, new = table.version(), pl.DataFrame({"day": ["a", None, "c"], "id": [7, 8, 9]})
    table.write(new, "partitions")
    assert sorted(table.they_read()["id"]) == [2, 3, 7, 8, 9]
    table.write(new.clear(), "partitions")
    table.write(table.read().filter(pl.col("id") % 2 == 1), "overwrite")
    assert sorted(table.they_read()["id"]) == [3, 7, 9]
    table.write(new.clear(), "overwrite")
    assert table.they_read().is_empty()
    assert_same(rows(table.read(first)), DAYS)
    with pytest.raises(UsageError, match=r"There is no (version|snapshot) 99 of"):
        rows(table.read(99))


def test_files_are_ruled_out_by_partition_statistics_and_a_joins_keys(kind):
    table = kind(DAYS.schema, ["day"])
    table.write(DAYS)
    for query, count, ids in [
        (table.read().filter(pl.col("day").is_null()), 1, [4, 5]),
        (table.read().filter(pl.col("day").str.to_uppercase() == "B"), 1, [2, 3]),
        (table.read().filter(pl.col("id") >= 3), 2, [3, 4, 5]),
        (table.read().filter(pl.col("id") > 5), 0, []),
        (table.read().join(gb.from_frame(pl.DataFrame({"id": [2]})), "id", "semi"), 1, [2]),
    ]:
        read, frame = files_read(query)
        assert (read, sorted(frame["id"])) == (count, ids)
    assert rows(table.read().select("day"))["day"].null_count() == 2


@pytest.mark.parametrize("writer", ["write", "they_append"])
def test_statistics_rule_out_no_row_that_passes(kind, writer):
    frame = EVERY_TYPE.drop("list", "struct", "map", "bytes")
    frame = pl.concat([frame, frame[:1].with_columns(id=pl.lit(4, pl.Int64), double=1.0)])
    table = kind(frame.schema)
    for some in (frame[[0, 3]], frame[1:3]):
        getattr(table, writer)(some)
    passing = [
        (pl.col(column.name) >= greatest) if top else (pl.col(column.name) <= least)
        for column in frame
        for least, greatest in [
            [pl.lit(v, column.dtype) for v in column.drop_nulls().sort()[[0, -1]]]
        ]
        for top in (True, False)
    ]
    every = gb.concat([table.read().filter(each).select("id") for each in passing])
    assert sorted(rows(every)["id"]) == sorted(id for e in passing for id in frame.filter(e)["id"])


def test_a_large_file_is_shared_among_tasks(kind):
    frame = pl.select(id=pl.int_range(300_000)).with_columns(
        noise=pl.col("id").hash(1).reinterpret(signed=True)
    )
    table = kind(
        frame.schema,
        **({"write.parquet.row-group-limit": "70000"} if kind.__name__ == "Iceberg" else {}),
    )
    table.they_append(frame)
    assert rows(table.read(), stated_split_bytes=1 << 20).equals(frame)


def test_names_that_polars_takes_for_patterns(kind):
    frame = pl.DataFrame({"id": [1], "^x$": ["*"], "*": [2.5], "^s$": [{"^y$": 1, "*": "a"}]})
    table = kind(frame.schema, ["^x$"])
    for mode in ("append", "partitions"):
        table.write(frame, mode)
    assert rows(table.read().filter(id=1)).equals(frame)


def test_small_parts_make_one_file(kind):
    table = kind(DAYS.schema)
    table.write(gb.from_frame(DAYS).repartition(5))
    assert len(table.files()) == 1
    assert table.they_read().equals(DAYS)


def test_rows_are_fitted_with_no_value_changed_or_else_refused(kind):
    inner = pa.struct([pa.field("a", pa.int64(), nullable=False)])
    fields = [("id", pa.int32()), ("f", pa.float32()), ("at", pa.timestamp("us")), ("s", inner)]
    table = kind(pa.schema(fields).set(0, pa.field("id", pa.int32(), nullable=False)))
    good = pl.DataFrame(
        {"s": [{"a": 1}, None], "id": [1, 2], "f": 0.5, "at": dt.datetime(2020, 1, 1)}
    )
    nanosecond = pl.lit(1).cast(pl.Datetime("ns"))
    for change, problem in [
        ({"id": 2**40}, "'id' is Int32, which cannot hold 1099511627776"),
        ({"id": pl.lit("1")}, "cannot hold '1'"),
        ({"id": None}, "'id' may not be null"),
        ({"s": pl.struct(a=pl.lit(None, pl.Int64))}, "'s.a' may not be null"),
        ({"f": 0.1}, "cannot hold 0.1 exactly"),
        ({"at": nanosecond}, r"'at' is Datetime.* cannot hold .*00\.000000001"),
        ({"at": pl.col("at").dt.replace_time_zone("UTC")}, "'at' is Datetime"),
        ({"other": 1}, r"have the columns \['other'\], which it lacks"),
    ]:
        with pytest.raises(Error, match=problem):
            table.write(good.with_columns(**change))
    with pytest.raises(UsageError, match="needs partitions"):
        table.write(good, "partitions")
    with pytest.raises(UsageError, match="mode is"):
        table.write(good, "replace")
    table.write(good)
    assert table.they_read().rows() == good.select("id", "f", "at", "s").rows()


def test_a_missing_library_gives_the_command(monkeypatch):
    monkeypatch.setattr(tables, "find_spec", lambda name: None)
    for read, extra in ((gb.read_delta, "delta"), (gb.read_iceberg, "iceberg")):
        with pytest.raises(UsageError, match=rf"pip install 'cloud-mapreduce\[{extra}\]'"):
            read("t")


def test_the_plain_reader_names_the_call(kind):
    kind(DAYS.schema).write(DAYS)
    with pytest.raises(Error, match=f"Use gb.read_{kind.__name__.lower()}"):
        rows(gb.read_parquet("lake"))


def test_a_vacuumed_file_is_an_error(kind):
    table = kind(DAYS.schema)
    table.write(DAYS)
    next(Path("lake").rglob("*.parquet")).unlink()
    with pytest.raises(Error, match="may have been vacuumed"):
        rows(table.read())


def test_a_real_job_on_s3(kind, aws_bucket, monkeypatch):
    monkeypatch.setenv("AWS_ALLOW_HTTP", "true")
    table = kind(DAYS.schema, ["day"], f"{aws_bucket}/lake/t")
    table.they_append(DAYS)
    table.write(table.read().filter(day="a").with_columns(pl.col("id") + 10), "partitions")
    assert sorted(table.they_read()["id"]) == [2, 3, 4, 5, 10, 11]


def test_csv_is_parsed_by_the_tables_types(kind):
    frame = pl.DataFrame({"code": ["7"], "share": pl.Series([0.1], dtype=pl.Float32)})
    table = kind(frame.schema)
    Path("new.csv").write_text("code,share\n7,0.1\n")
    table.write(gb.read_csv("new.csv"))
    assert_same(table.they_read(), frame)


def test_with_no_mode_a_real_job_writes_only_a_new_table():
    gb.from_frame(DAYS).write_delta("new")
    for table in (Delta(DAYS.schema), iceberg := Iceberg(DAYS.schema)):
        if table is iceberg:
            table.write(DAYS, mode=None)
        with pytest.raises(UsageError, match="Pass mode="):
            table.write(DAYS, mode=None)
    assert_same(iceberg.they_read(), rows(gb.read_delta("new")))


def test_an_infinite_time_is_refused_as_a_partition(kind):
    frame = pl.DataFrame({"id": [1], "at": pl.Series([2**63 - 1]).cast(pl.Datetime("us"))})
    table = kind(frame.schema, ["at" if kind is Delta else ("at", "month")])
    with pytest.raises(Error, match="'at' holds a time over 200,000 years"):
        table.write(frame)
