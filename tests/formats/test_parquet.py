import datetime as dt
import io
import os
from pathlib import Path

import duckdb
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

from cmr.errors import DataError
from cmr.formats.parquet import reading as parquet_reading
from cmr.frames.batches import size_of
from tests.formats.direct import Direct, put

n = pl.col("n")
START = dt.datetime(2024, 1, 1)


def sample(rows):
    return pl.select(n=pl.int_range(rows) - 5).with_columns(
        noise=n.hash().cast(pl.String),
        name=pl.format("name{}", n.cast(pl.String).str.zfill(6)),
        ratio=pl.when(n % 50 == 7).then(float("nan")).when(n % 3 > 0).then(n / 4),
        day=n.cast(pl.Date),
        time=START + pl.duration(seconds=n),
        unsigned=n.cast(pl.UInt64, wrap_numerical=True),
        kind=(n % 2).cast(pl.String).cast(pl.Enum(["1", "0"])),
        nested=pl.struct(n=pl.concat_list(n, n), time=n),
    )


def write(path, frame, **options):
    buffer = io.BytesIO()
    frame.write_parquet(buffer, **options)
    return put(path, buffer.getvalue())


@settings(max_examples=30)
@given(st.integers(1, 9000), st.sets(st.sampled_from(sample(0).columns), min_size=1), st.booleans())
def test_rows_never_depend_on_the_split_size(split_bytes, columns, by_ranges):
    frame = sample(60)
    with pytest.MonkeyPatch.context() as patch:
        if by_ranges:
            patch.setattr(parquet_reading, "SMALL_FILE_BYTES", 1)
            patch.setattr(parquet_reading, "_TAIL_BYTES", 8)
            patch.setattr(parquet_reading, "_LARGEST_REQUEST_BYTES", 50)
        found = Direct(split_bytes).parquet(write("a.parquet", frame, row_group_size=13), columns)
    assert_frame_equal(found, frame.select(name for name in frame.columns if name in columns))


def test_only_the_needed_columns_and_row_groups_are_fetched(root):
    frame = sample(100_000)
    path = write(f"{root}/a.parquet", frame, row_group_size=25_000)
    whole, narrow, few = Direct(1 << 20), Direct(), Direct()
    assert_frame_equal(whole.parquet(path), frame)
    assert len(whole.parts) == 4
    assert_frame_equal(narrow.parquet(path, ["day"]), frame.select("day"))
    assert few.parquet(path, filters=[n == 60_000]).height == 25_000
    for direct in (narrow, few):
        assert direct.metrics["input_bytes"] < whole.metrics["input_bytes"] / 2
    assert 0.5 < whole.reader.size_bytes() / size_of(frame) < 2
    assert narrow.reader.size_bytes() < whole.reader.size_bytes() / 10


@pytest.mark.parametrize(
    ("condition", "most_rows"),
    [
        (n < 0, 10),
        (pl.lit(90) <= n, 100),
        (n >= 84, 20),
        ((n == 3) | n.is_between(40, 44), 20),
        (n.is_in([3, 70]) & (pl.col("noise") != ""), 20),
        (pl.col("name") == "name000050", 10),
        (pl.col("day") > dt.date(1970, 4, 1), 10),
        (pl.col("time") <= START, 10),
        (pl.col("ratio") < 1, 10),
        (pl.col("ratio") > 1000, 100),
        (pl.col("unsigned") > 2**63, 100),
        (pl.col("kind") < "0", 100),
        (~(n < 50), 100),
        (n.is_in([3, None], nulls_equal=True), 100),
        ((n < 0) | pl.col("ratio").is_null(), 100),
        (n * -1 > 0, 100),
        (n > pl.col("ratio"), 100),
    ],
    ids=str,
)
def test_statistics_rule_out_only_rows_that_fail(condition, most_rows):
    frame = sample(100)
    found = Direct().parquet(write("a.parquet", frame, row_group_size=10), filters=[condition])
    assert_frame_equal(found.filter(condition), frame.filter(condition))
    assert 0 < found.filter(condition).height <= found.height <= most_rows


def test_a_file_from_duckdb():
    write("ours.parquet", sample(50_000))
    duckdb.sql("copy (from 'ours.parquet') to 'a.parquet' (row_group_size 4096)")
    condition = pl.col("time") > START + dt.timedelta(seconds=30_000)
    found = Direct(1 << 20).parquet("a.parquet", filters=[condition])
    assert found.height < 30_000
    assert_frame_equal(found.filter(condition), pl.read_parquet("a.parquet").filter(condition))


def test_a_huge_row_group_comes_in_bounded_frames():
    frame = pl.select(n=pl.int_range(1_000_000) // 1000)
    direct = Direct(budget_bytes=16 << 20)
    assert_frame_equal(direct.parquet(write("a.parquet", frame, row_group_size=10**6)), frame)
    assert max(map(size_of, direct.frames)) <= 1 << 19


def test_schemas_are_unified_and_folders_become_columns(root):
    write(f"{root}/year=2023/a.parquet", pl.DataFrame({"a": [1]}, {"a": pl.Int8}))
    write(f"{root}/year=2024/a.parquet", pl.DataFrame({"b": ["x"], "a": [0.5]}))
    write(f"{root}/year=2024/b.parquet", pl.DataFrame(schema={"a": pl.Int8}))
    write(f"{root}/year=__HIVE_DEFAULT_PARTITION__/a.parquet", pl.DataFrame({"b": ["y", "z"]}))
    put(f"{root}/year=2024/empty.parquet", b"")
    rows = [(1.0, None, 2023), (0.5, "x", 2024), (None, "y", None), (None, "z", None)]
    assert Direct().parquet(root).rows() == rows
    assert Direct().parquet(root, ["a"])["a"].to_list() == [1.0, 0.5, None, None]
    assert Direct().parquet(root, ["year"])["year"].to_list() == [2023, 2024, None, None]
    assert Direct().parquet(root, filters=[pl.col("year") == 2024]).rows() == rows[1:2]
    assert Direct().parquet(root, filters=[pl.col("year") == 1]).shape == (0, 3)
    assert Direct().parquet(f"{root}/year=2023").columns == ["a"]
    write(f"{root}/z.parquet", pl.DataFrame({"a": ["text"]}))
    with pytest.raises(DataError, match=r"z\.parquet differs.*'a'"):
        Direct().parquet(root)


def test_damage_is_an_error_that_names_the_file():
    data = Path(write("a.parquet", sample(1000))).read_bytes()
    footer = int.from_bytes(data[-8:-4], "little") + 8
    for damaged in (
        b"a,b\n1,2\n",
        data[:-100],
        data[:-footer] + b"\xff" * (footer - 8) + data[-8:],
        data[:4] + b"\xff" * 500 + data[504:],
    ):
        with pytest.raises(DataError, match=f"{os.getcwd()}/a.parquet is"):
            Direct(max_bad_records=9).parquet(put("a.parquet", damaged))
