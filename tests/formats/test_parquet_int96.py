import datetime as dt

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from polars.testing import assert_frame_equal

from cmr.errors import DataError
from cmr.formats.parquet import reading as parquet_reading
from tests.formats.direct import Direct

END = dt.datetime(9999, 12, 31, 23, 59, 59, 999_999)
TIMES = [dt.datetime(2024, 3, 1, 1, 2, 3, 4), END, None, dt.datetime(1, 1, 1, 0, 0, 0, 1)]
FINE = pa.array([1_700_000_000_123_456_789, -1, None], pa.timestamp("ns"))


def write(path, columns, *, int96=True, store_schema=False, **options):
    table = pa.table(columns)
    options |= {"use_deprecated_int96_timestamps": int96, "store_schema": store_schema}
    pq.write_table(table, path, **options)
    return pl.from_arrow(table)


@pytest.mark.parametrize("store_schema", [False, True])
@pytest.mark.parametrize("use_dictionary", [False, True])
@pytest.mark.parametrize("split_bytes", [None, 200])
def test_every_year_at_every_depth(monkeypatch, split_bytes, use_dictionary, store_schema):
    if split_bytes:
        monkeypatch.setattr(parquet_reading, "SMALL_FILE_BYTES", 1)
        monkeypatch.setattr(parquet_reading, "_TAIL_BYTES", 8)
    pairs = pa.map_(pa.string(), pa.timestamp("us"))
    columns = {
        "^t$": TIMES,
        "list": [TIMES, [], None, [END]],
        "struct": [{"t": END, "b": b"x" * 12}, None, {"t": None, "b": None}, {"t": END, "b": b""}],
        "deep": [[{"t": [END, None]}, None], None, [], [{"t": []}]],
        "map": pa.array([[("a", END), ("b", None)], None, [], [("c", TIMES[3])]], pairs),
        "n": [1, 2, 3, 4],
    }
    options = {"use_dictionary": use_dictionary, "store_schema": store_schema}
    frame = write("a.parquet", columns, row_group_size=1, **options)
    found = Direct(split_bytes).parquet("a.parquet")
    assert found.schema == frame.schema
    assert found.rows() == frame.rows()
    assert Direct(split_bytes).parquet("a.parquet", ["n"])["n"].to_list() == [1, 2, 3, 4]


@pytest.mark.parametrize("unit", ["s", "ms", "us"])
def test_beside_other_units_and_under_a_filter(unit):
    day = dt.datetime(9000, 1, 1)
    write("a.parquet", {"t": TIMES}, row_group_size=1)
    write("b.parquet", {"t": pa.array([day], pa.timestamp(unit))}, int96=False)
    write("c.parquet", {"t": pa.array([day], pa.timestamp(unit))}, store_schema=True)
    assert Direct().parquet("*.parquet")["t"].to_list() == [*TIMES, day, day]
    late = pl.col("t") > dt.datetime(3000, 1, 1)
    found = Direct().parquet("*.parquet", filters=[late]).filter(late)
    assert found["t"].to_list() == [END, day, day]


def test_nanoseconds_are_kept_column_by_column():
    nested = pa.ListArray.from_arrays([0, 1, 2, 3], FINE)
    frame = write("a.parquet", {"fine": FINE, "nested": nested, "far": TIMES[:3]})
    assert_frame_equal(Direct().parquet("a.parquet"), frame)


@pytest.mark.parametrize("int96", [False, True])
def test_what_no_unit_holds_is_an_error(int96):
    write("a.parquet", {"t": FINE}, int96=int96)
    write("b.parquet", {"t": TIMES})
    with pytest.raises(DataError, match=r"b\.parquet: Column 't' .* 1677 to 2262"):
        Direct().parquet("*.parquet")


def test_nanoseconds_past_the_sample_are_not_rounded():
    write("a.parquet", {"t": TIMES[:1]})
    write("b.parquet", {"t": FINE})
    with pytest.raises(DataError, match=r"b\.parquet: Column 't' .* with nanoseconds"):
        Direct().parquet("*.parquet")
