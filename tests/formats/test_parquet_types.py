"""Parquet that Polars alone refuses or misreads."""

import datetime as dt
import io
from decimal import Decimal

import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gridbatch_ops as gb
from cmr.errors import DataError
from cmr.formats.parquet import checking as parquet_checking
from cmr.formats.parquet import reading as parquet_reading
from cmr.formats.parquet import thrift
from cmr.formats.parquet.footer import Footer, UnsupportedError
from cmr.formats.splits import InputFile, Split
from cmr.formats.table_writing import parquet_bytes
from cmr.frames.values import values_of
from cmr.services.interfaces import Span
from cmr.services.routing import RoutingStore, absolute
from tests.formats.direct import Direct, put

WHEN = dt.datetime(2024, 3, 1, 6, 30, tzinfo=dt.UTC)


def arrow(columns, **options):
    buffer = io.BytesIO()
    pq.write_table(pa.table(columns), buffer, **options)
    return buffer.getvalue()


def patched(data, old, new):
    """With the footer changed, to hold what no writer here produces."""
    start = len(data) - 8 - int.from_bytes(data[-8:-4], "little")
    assert old in data[start:-8]
    footer = data[start:-8].replace(old, new, 1)
    return data[:start] + footer + len(footer).to_bytes(4, "little") + b"PAR1"


def check(path):
    store = RoutingStore()
    span = Span(absolute(path))
    parquet_checking.check(Split(InputFile(path, span, len(store.get(span)))), store.get_all)


@pytest.fixture
def by_ranges(monkeypatch):
    monkeypatch.setattr(parquet_reading, "SMALL_FILE_BYTES", 1)
    monkeypatch.setattr(parquet_reading, "_TAIL_BYTES", 8)


def test_arrow_types_at_any_depth_spoil_no_other_column(root, by_ranges, capfd):
    utc, day = pl.Datetime("us", "UTC"), WHEN.date()
    cases = [
        (pa.decimal256(76, 1), Decimal("2.5"), pl.Binary, (25).to_bytes(32, "big")),
        (pa.date64(), day, pl.Date, day),
        *((pa.timestamp("us", zone), WHEN, utc, WHEN) for zone in ("+05:30", "-13:00", "Z")),
        (pa.timestamp("us", "Asia/Tokyo"), WHEN, pl.Datetime("us", "Asia/Tokyo"), WHEN),
        (pa.duration("ms"), 5, pl.Duration("ms"), dt.timedelta(milliseconds=5)),
        (pa.list_view(pa.int8()), [1], pl.List(pl.Int8), [1]),
    ]
    columns = {"json": pa.array(["{}", None], pa.json_())}
    wanted = {"json": pl.Series(["{}", None])}
    for n, (kind, given, dtype, value) in enumerate(cases):
        columns[f"flat{n}"] = pa.array([given, None], kind)
        wanted[f"flat{n}"] = pl.Series([value, None], dtype=dtype)
        columns[f"deep{n}"] = pa.array([[{"a": given}], None], pa.list_(pa.struct({"a": kind})))
        wanted[f"deep{n}"] = pl.Series(
            [[{"a": value}], None], dtype=pl.List(pl.Struct({"a": dtype}))
        )
    path = put(f"{root}/a", arrow(columns, row_group_size=1))
    found = Direct(split_bytes=1).parquet(path)
    assert (found.schema, found.rows()) == (
        pl.DataFrame(wanted).schema,
        pl.DataFrame(wanted).rows(),
    )
    check(path)
    assert "panicked" not in capfd.readouterr().err


def test_intervals_variants_and_json_from_duckdb():
    duckdb.sql("copy (select interval 2 day i, 1::variant v, '[]'::json j) to 'a.parquet'")
    ((interval, variant, text),) = Direct().parquet("a.parquet").rows()
    assert (interval, text) == (bytes([0, 0, 0, 0, 2, 0, 0, 0, 0, 0, 0, 0]), "[]")
    assert {"metadata", "value"} <= variant.keys()


@pytest.mark.parametrize("number", [17, 18, 60], ids=["geometry", "geography", "unknown"])
def test_an_unknown_logical_type_comes_as_it_is_stored(number):
    data = arrow({"id": [1], "g": ["x"]}, store_schema=False)
    text = b"g\x25\x00\x4c\x1c\x00\x00"  # The name, then the converted and the logical type.
    path = put("in/a", patched(data, text, b"g\x6c\x0c" + bytes([2 * number, 0, 0])))
    assert Direct().parquet(path).rows() == [(1, b"x")]
    check(path)


def test_a_column_of_nulls_as_spark_writes_it():
    data = arrow({"n": pa.nulls(2)}, store_schema=False, use_dictionary=False)
    data = patched(data, b"\x15\x02\x25\x02\x18\x01n", b"\x15\x00\x25\x02\x18\x01n")  # Boolean.
    data = patched(data, b"\x1c\x15\x02\x19", b"\x1c\x15\x00\x19")  # Also in the row group.
    assert Direct().parquet(put("a", data)).equals(pl.DataFrame({"n": [None, None]}))


def test_a_map_with_no_values_is_a_list_of_its_keys():
    data = arrow({"m": [[1, 2], []]}, store_schema=False)
    data = patched(data, b"\x15\x06\x4c\x3c\x00\x00", b"\x15\x02\x4c\x2c\x00\x00")
    assert Direct().parquet(put("a", data))["m"].to_list() == [[1, 2], []]


@pytest.mark.parametrize("total", [0, 2, 9])
def test_row_groups_are_believed_over_the_total(total):
    data = patched(
        arrow({"n": [1, 2, 3]}), b"\x16\x06\x19\x1c", bytes([0x16, 2 * total, 0x19, 0x1C])
    )
    path = put("in/a", data)
    assert Direct().parquet(path)["n"].to_list() == [1, 2, 3]
    assert Direct().parquet(path, []).height == 3
    check(path)


@pytest.mark.parametrize("values", [[1, 2, 3], [[1, 1], [2], []]], ids=["flat", "nested"])
@pytest.mark.parametrize("rows", [0, 2, 9])
def test_a_row_count_that_nothing_else_bears_out_is_damage(values, rows):
    data = patched(arrow({"n": values}), *(bytes([0x16, 2 * n, 0x26, 8]) for n in (3, rows)))
    for columns in (None, ["n"]):  # The second read finds the footer cached.
        with pytest.raises(DataError, match="a is damaged: its counts of rows disagree"):
            Direct().parquet(put("a", data), columns)


@pytest.mark.parametrize("count", [0, 1, 2])
def test_row_groups_left_out_of_their_list_are_damage(count):
    data = arrow({"n": [1, 2, 3]}, row_group_size=1)
    data = patched(data, b"\x16\x06\x19\x3c", bytes([0x16, 6, 0x19, count << 4 | 12]))
    with pytest.raises(DataError, match="a is damaged"):
        Direct().parquet(put("a", data))


def test_a_footer_that_failed_to_parse_fails_again():
    data = arrow({"n": [1]})[:-9] + b"\xff" * 9
    footer = Footer(data[data.rindex(b"\x19\x2c\x35") - 2 :])
    for _ in range(2):
        with pytest.raises(ValueError, match="unknown kind"):
            footer.group(0)


@pytest.mark.parametrize(
    ("value", "old", "new"),
    [
        (Decimal("1.25"), b"\x5c\x15\x04\x15\x06", b"\x5c\x15\x02\x15\x06"),
        ("x", b"n\x25\x00", b"n\x25\x40"),
        (1, b"\x15\x04\x25\x02", b"\x15\x0a\x25\x02"),
    ],
    ids=["scale", "text", "physical"],
)
def test_two_types_for_a_column_are_damage(value, old, new):
    data = patched(arrow({"n": [value]}, store_schema=False), old, new)
    with pytest.raises(DataError, match="a is damaged: it gives 'n' two types"):
        Direct().parquet(put("a", data))


def test_bounds_in_the_wrong_order_rule_out_nothing():
    least = b"\x18\x08" + (1).to_bytes(8, "little") + b"\x11"
    data = patched(arrow({"n": [1, 2]}), least, least.replace(b"\x01", b"\x09"))
    assert Direct().parquet(put("a", data), filters=[pl.col("n") == 1]).height == 2


def test_an_interval_as_parquet_java_writes_it():
    value = bytes(range(12))
    data = arrow({"i": pa.array([value], pa.binary(12))}, store_schema=False)
    data = patched(data, b"\x01i\x00", b"\x01i\x25\x2a\x4c\xbc\x00\x00\x00")  # Logically null.
    assert Direct().parquet(put("a", data)).rows() == [(value,)]


@pytest.mark.parametrize("ids", [range(100, 130, 3), range(127, 97, -3)])
@pytest.mark.parametrize("split_bytes", [1, None])
def test_a_pandas_index_in_the_metadata_is_a_column(ids, split_bytes):
    frame = pd.DataFrame({"v": range(10)}, index=pd.RangeIndex.from_range(ids, name="id"))
    path, direct = put("a", frame.to_parquet(row_group_size=2)), Direct(split_bytes)
    rows = list(enumerate(ids))
    assert direct.parquet(path).rows() == rows
    assert direct.parquet(path, ["id"])["id"].to_list() == list(ids)
    assert direct.parquet(path, filters=[pl.col("v").is_in([3, 9])]).rows() == rows[2:4] + rows[8:]
    assert direct.parquet(path, filters=[pl.col("id") == ids[5]]).rows() == rows[4:6]


def test_what_is_not_such_an_index():
    frame = pd.DataFrame({"v": ["pandas", "ARROW:schema"]})
    part = pa.Table.from_pandas(frame.rename_axis("id")).slice(1)
    for data in (frame.to_parquet(), frame.rename_axis("v").to_parquet(), arrow(part)):
        assert Direct().parquet(put("a", data)).schema == {"v": pl.String}


@pytest.mark.parametrize(
    ("old", "new", "feature"),
    [
        (b"\x01b\x15\x02", b"\x01b\x15\x06", "LZO compression"),
        (b"\x06\x00\x19\x18\x01b", b"\x06\x28\x19\x18\x01b", "encoding number 20"),
    ],
    ids=["codec", "encoding"],
)
def test_an_unsupported_column_is_named_and_blocks_no_other(old, new, feature):
    path = put("in/a", patched(arrow({"a": [1], "b": [2]}, use_dictionary=False), old, new))
    check(path)
    assert Direct().parquet(path, ["a"]).rows() == [(1,)]
    with pytest.raises(DataError, match=f"{feature} in column 'b'"):
        Direct().parquet(path)


def test_an_unsupported_file_is_not_damaged():
    sound, summary = arrow({"a": [1]}), io.BytesIO()
    pq.read_metadata(io.BytesIO(sound)).write_metadata_file(summary)
    for data, feature in [
        (b"PARE" + sound[4:-4] + b"PARE", "an encrypted footer"),
        (arrow(pa.table([[1], [2]], ["a", "a"])), "2 columns named 'a'"),
        (summary.getvalue(), "rows in other files"),
    ]:
        with pytest.raises(UnsupportedError, match=feature):
            check(put("in/a", data))


def test_pages_that_polars_cannot_decode_are_not_damaged():
    options = {"use_dictionary": False, "column_encoding": {"b": "DELTA_BYTE_ARRAY"}}
    check(put("a", arrow({"a": [1], "b": [Decimal(1)]}, **options)))
    assert Direct().parquet("a", ["a"]).rows() == [(1,)]
    with pytest.raises(UnsupportedError, match="DeltaByteArray"):
        Direct().parquet("a")


def test_the_end_of_the_day_does_not_become_null():
    duckdb.sql("copy (select '24:00:00'::time t) to 'a.parquet'")
    with pytest.raises(UnsupportedError, match="24:00:00 in column 't'"):
        Direct().parquet("a.parquet")


def test_columns_that_differ_only_in_case_are_named():
    put("flat/a", arrow({"id": [1]}))
    put("flat/b", arrow({"ID": [2]}))
    with pytest.raises(DataError, match=r"flat/b .* 'id' and 'ID' differ only in case"):
        Direct().parquet("flat")
    put("deep/a", arrow({"s": [{"x": 1}]}))
    put("deep/b", arrow({"s": [{"X": 1}]}))
    with pytest.raises(DataError, match=r"'s\.x' and 's\.X'"):
        Direct().parquet("deep")
    put("both/a", arrow({"id": [1], "ID": [2]}))
    put("both/b", arrow({"ID": [3]}))
    assert Direct().parquet("both").rows() == [(1, 2), (None, 3)]


def test_a_struct_with_no_fields_is_written_and_saved():
    empty = pl.Struct({})
    frame = pl.DataFrame(
        [
            pl.Series("flat", [{}, None], empty),
            pl.Series("list", [[{}, None], None], pl.List(empty)),
            pl.Series("struct", [{"e": {}, "n": 1}, None], pl.Struct({"e": empty, "n": pl.Int8})),
            pl.Series("map", [{"k": {}}, {}], pl.Map(pl.String, empty)),
        ]
    )
    put("in/a", parquet_bytes(frame))
    assert pq.read_table("in/a").num_rows == 2
    gb.read_parquet("in").save("t")
    found = gb.table("t").collect()
    assert (found.schema, found.rows()) == (frame.schema, frame.rows())
    put("in/b", arrow({"flat": [{"x": 1}]}))
    assert Direct().parquet("in", ["flat"])["flat"].to_list() == [{"x": None}, None, {"x": 1}]


def test_a_stored_table_keeps_an_extension_type():
    frame = pl.DataFrame({"e": pl.Series([1, None]).ext.to(pl.Extension("mine", pl.Int64))})
    gb.from_frame(frame).save("t")
    assert gb.table("t").collect().schema == frame.schema


def test_a_map_whose_keys_are_optional_as_presto_writes_it():
    end = dt.datetime(9999, 12, 31)
    rows = [[{"k": "a", "v": end}, {"k": "b", "v": None}], [], None]
    entry = pa.field("element", pa.struct({"k": pa.string(), "v": pa.timestamp("us")}), False)
    options = {"store_schema": False, "use_deprecated_int96_timestamps": True}
    data = arrow({"m": pa.array(rows, pa.list_(entry))}, **options)
    data = patched(data, b"\x15\x06\x4c\x3c\x00\x00", b"\x15\x02\x4c\x2c\x00\x00")
    data = patched(data, b"\x19\x6c", b"\x19\x5c")  # One group fewer: the entry is repeated.
    data = patched(data, b"list\x15\x02\x00\x35\x00\x18\x07element", b"list")
    assert Direct().parquet(put("a", data))["m"].to_list() == [{"a": end, "b": None}, {}, None]


def test_maps_in_a_list_of_two_levels_as_avro_writes_them():
    kind = pa.list_(pa.field("element", pa.map_(pa.int8(), pa.int8()), False))
    data = arrow({"m": pa.array([[[(1, 2)], []], [], None], kind)}, store_schema=False)
    data = patched(data, b"\x19\x7c", b"\x19\x6c")
    data = patched(data, b"\x04list\x15\x02\x00\x35\x00\x18\x07element", b"\x05array")
    assert Direct().parquet(put("a", data))["m"].to_list() == [[{1: 2}, {}], [], None]


def test_what_only_polars_cannot_decode_is_not_damaged_and_blocks_no_other_column():
    options = {"store_schema": False, "use_dictionary": False, "compression": None}
    twice = pa.array([(1, 2)], pa.struct([("a", pa.int8()), ("a", pa.int8())]))
    # As from fastparquet, 8 bytes follow a page's one value: here, an INT96 or a fixed text.
    padded = arrow({"id": [1], "c": pa.array([bytes(20)], pa.binary(20))}, **options)
    fixed = b"\x15\x0e\x15\x28\x15\x02\x18\x01c"
    int96 = patched(padded, b"\x1c\x15\x0e\x19", b"\x1c\x15\x06\x19")  # In the row group.
    for data in (
        arrow({"id": [1], "c": twice}),
        patched(int96, fixed, b"\x15\x06\x25\x02\x18\x01c"),
        patched(padded, fixed, b"\x15\x0e\x15\x18\x15\x02\x18\x01c\x25\x00"),
    ):
        check(put("a", data))
        assert Direct().parquet("a", ["id"]).rows() == [(1,)]
        with pytest.raises(UnsupportedError, match="Polars cannot decode"):
            Direct().parquet("a")


def test_sizes_that_early_parquet_mr_counted_short(by_ranges):
    data = arrow({"s": ["a", "b"]}, store_schema=False)
    metadata = pq.read_metadata(io.BytesIO(data))
    size = metadata.row_group(0).column(0).total_compressed_size
    data = patched(data, *(b"\x16" + thrift.integer(n) + b"\x26" for n in (size, size - 14)))
    data = patched(data, thrift.binary(metadata.created_by.encode()), b"\x0aparquet-mr")
    assert Direct().parquet(put("a", data))["s"].to_list() == ["a", "b"]


def test_durations_as_fastparquet_writes_them():
    ticks = [90_000 * 10**6, -5, None]
    data = arrow({"d": pa.array(ticks)}, store_schema=False)
    data = patched(data, b"\x18\x01d\x00", b"\x18\x01d\x25\x10\x00")  # TIME_MICROS.
    with pytest.raises(UnsupportedError, match="a time outside the day"):
        Direct().parquet(put("a", data))
    writer = thrift.binary(pq.read_metadata("a").created_by.encode())
    data = patched(data, writer, thrift.binary(b"fastparquet-python version 1.0.0 (build 0)"))
    assert (
        Direct()
        .parquet(put("a", data))["d"]
        .equals(pl.Series(ticks, dtype=pl.Duration("us")), check_dtypes=True)
    )


def test_a_garbled_name_at_any_depth_is_damage():
    data = arrow({"s": [{"inner": 1}]}, store_schema=False)
    with pytest.raises(DataError, match="is damaged"):
        check(put("a", patched(data, b"inner", b"inn\xffr")))


@pytest.mark.parametrize("value", ["'infinity'::timestamp", "['10000-01-01'::date]"])
def test_a_date_beyond_python_is_named_and_kills_no_process(value):
    duckdb.sql(f"copy (select {value} t) to 'a.parquet'")
    with pytest.raises(DataError, match="'t' has a value that Python cannot hold"):
        values_of(Direct().parquet("a.parquet")["t"])
