"""A map column works wherever a struct does."""

import polars as pl
import pytest

import cmr
import gridbatch_ops as gb
from cmr.formats.table_writing import parquet_bytes
from cmr.frames.checks import fitted
from cmr.frames.foreign import from_format, in_format
from cmr.frames.rows import column_of
from cmr.frames.schemas import unify
from cmr.frames.values import values_of
from cmr.shuffle.hashing import buckets
from tests.formats.direct import put

MAPS = pl.Series(
    [None, {"a": 1}, {"b": 2**60 + 1, "c": None}, {}, {"a": 1}], dtype=pl.Map(pl.String, pl.Int64)
)
FRAME = pl.DataFrame({"m": MAPS}).with_columns(
    deep=pl.concat_list(pl.struct("m")), id=pl.row_index().cast(pl.Int64)
)


def test_as_a_key_and_as_a_value():
    put("in/a", parquet_bytes(FRAME[:2]))
    put("in/b", parquet_bytes(FRAME[2:]))
    cmr.configure(split_bytes=1)

    def query(table):
        groups = table.group_by("m").agg(pl.col("id").sum(), pl.col("deep").first())
        return groups.join(table.select("m").unique(), on="m").sort("m")

    assert query(gb.read_parquet("in")).collect().equals(query(FRAME))


@pytest.mark.parametrize("format", ["pandas", "numpy", "arrow"])
def test_through_a_function_on_batches(format):
    assert from_format(in_format(FRAME, format), format).equals(FRAME)


def test_a_stated_schema_makes_maps_of_plain_dicts():
    batch, schema = in_format(FRAME[:2], "pandas"), FRAME.schema
    batch["m"] = [{"x": 1}, {"y": 2}]
    found = fitted(from_format(batch, "pandas", schema), schema, "map")
    assert found["m"].to_list() == [{"x": 1}, {"y": 2}]


@pytest.mark.parametrize("key", [[1, 2], {"x": [1]}])
def test_nested_keys(key):
    entries = pl.Series("m", [[{"key": key, "value": 1}], None])
    column = entries.cast(pl.Map(pl.Series([key]).dtype, pl.Int64))
    assert column_of("m", values_of(column)).equals(column, check_dtypes=True)
    assert len(buckets([column], 4)) == 2


def test_a_pandas_batch_of_only_nulls_does_not_make_a_column_text():
    batches = (in_format(FRAME[n : n + 1], "pandas") for n in (0, 1))
    assert unify(from_format(batch, "pandas").schema for batch in batches) == FRAME.schema
