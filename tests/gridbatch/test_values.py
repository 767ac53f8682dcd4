"""Values keep their types through record functions, however the work is cut."""

import copy
import datetime as dt
import enum
import json
import pickle
import random
import uuid
from dataclasses import dataclass
from decimal import Decimal
from operator import itemgetter
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow.parquet as pq
import pytest
from polars.testing import assert_frame_equal
from pydantic import BaseModel

import cmr
import gridbatch_ops as gb
from cmr.execute.functions import Caller, LinedUp
from cmr.frames.batches import size_of, slices
from cmr.frames.buffering import RecordBuffer, snapshot
from cmr.frames.inference import Inference
from cmr.frames.rows import frame_of
from cmr.frames.schemas import conform
from cmr.frames.values import values_of
from gridbatch_ops.operators.functions import user_function
from tests.gridbatch.tables import chunked, numbers

TICKS = pl.Series([1_700_000_000_123_456_789, None, -1999, 5000])
MAP = pl.Map(pl.String, pl.Int32)
SCALARS = pl.DataFrame(
    {
        "ns": TICKS.cast(pl.Datetime("ns")),
        "zoned": TICKS.cast(pl.Datetime("ns", "Europe/Paris")),
        "ms": (TICKS // 10**6).cast(pl.Datetime("ms", "Asia/Tokyo")),
        "span": TICKS.cast(pl.Duration("ns")),
        "span_ms": (TICKS // 10**6).cast(pl.Duration("ms")),
        "time": (TICKS % 10**13).cast(pl.Time),
        "price": pl.Series(["1.5", None, "0", "7"]).cast(pl.Decimal(10, 2)),
        "enum": pl.Series(["b", None, "a", "b"], dtype=pl.Enum(["b", "a"])),
        "category": pl.Series(["x", None, "yy", "x"], dtype=pl.Categorical),
        "f32": pl.Series([0.1, None, float("nan"), 1.0], dtype=pl.Float32),
        "i8": pl.Series([1, None, -128, 3], dtype=pl.Int8),
        "u16": pl.Series([1, None, 2, 3], dtype=pl.UInt16),
        "i64": [1, None, 2, 4],
        "u64": pl.Series([1, None, 2**64 - 1, 3], dtype=pl.UInt64),
        "i128": pl.Series([1, None, 2, 9], dtype=pl.Int128),
        "u128": pl.Series([1, None, 2**128 - 1, 9], dtype=pl.UInt128),
    }
)
EVERYTHING = SCALARS.with_columns(
    struct=pl.when(pl.col("i8").is_not_null()).then(pl.struct(pl.all())),
    list=pl.concat_list(pl.struct(pl.all())),
    array=pl.concat_arr("ns", "ns"),
    grid=pl.Series([[[1, 2]], None, [[3, None]], [[5, 6]]], dtype=pl.Array(pl.Int8, (1, 2))),
    map=pl.Series([{"a": 1}, None, {}, {"b": 2, "c": None}], dtype=MAP),
    maps=pl.Series(
        [[{20: "a", 21: "b"}], [], None, [{}]], dtype=pl.List(pl.Map(pl.UInt8, pl.String))
    ),
)
WITH_NULLS = EVERYTHING.with_columns(
    nulls=pl.lit(None, pl.String), empty=pl.lit([], pl.List(pl.Int16))
)


@pytest.mark.parametrize("sizes", [(), (1, 1, 0, 1)])
@pytest.mark.parametrize("schema", [None, WITH_NULLS.schema | {"x": pl.Int64}])
def test_a_record_that_is_passed_on_is_unchanged(sizes, schema):
    found = chunked(WITH_NULLS, *sizes).map(lambda row: {**row, "x": 1}, schema=schema).collect()
    assert_frame_equal(found, WITH_NULLS.with_columns(x=pl.lit(1, pl.Int64)), check_exact=True)


@pytest.mark.parametrize("sizes", [(), (1, 1, 1)])
def test_values_keep_their_types_under_new_names_and_at_new_depths(sizes):
    def moved(row):
        return {f"new_{n}": v for n, v in row.items()} | {"in": [{"p": row["price"]}]}

    expected = EVERYTHING.select(
        pl.all().name.prefix("new_"), pl.concat_list(pl.struct(p="price")).alias("in")
    )
    assert_frame_equal(chunked(EVERYTHING, *sizes).map(moved).collect(), expected, check_exact=True)


def test_every_operator_passes_values_on():
    table, one = chunked(WITH_NULLS.with_row_index("n"), 1, 2), numbers(1)
    whole = table.collect()
    _, second = table.map(lambda row: ("b", row), outputs=("a", "b"))
    for found, expected in [
        (second, whole),
        (one.join(table, lambda a, b: b, on="n", how="full").sort("n"), whole),
        (one.cartesian(table, lambda a, b: b).sort("n"), whole),
        (table.neighbor(2, lambda a, b: b), whole[1:]),
        (table.recurse(lambda a, b: a), whole[:1]),
    ]:
        assert_frame_equal(found.collect(), expected, check_exact=True)


def test_values_survive_a_dataset():
    frame = EVERYTHING.select("ns", "zoned", "span", "time", "u64", "map")
    found = gb.from_dataset(chunked(frame, 1, 1, 1).to_dataset()).collect()
    assert_frame_equal(found, frame.cast({"map": pl.Map(pl.String, pl.Int64)}))


@pytest.mark.parametrize("sizes", [(), (1, 1)])
def test_a_computed_value_is_not_fitted_to_the_input(sizes):
    def computed(row):
        last = row["i8"] == 3
        row["items"].append(300)
        return {
            "i8": 300 if last else row["i8"],
            "u16": row["u16"] + 1,
            "f32": 0.1 if last else row["f32"],
            "enum": "z" if last else row["enum"],
            "price": row["price"] / 16,
            "items": row["items"],
            "nulls": 5 if last else None,
        }

    frame = WITH_NULLS.drop_nulls("i8").with_columns(items=pl.concat_arr("i8"))
    found = chunked(frame, *sizes).map(computed).collect()
    assert found.dtypes == [
        *(pl.Int64, pl.Int64, pl.Float64, pl.String, pl.Decimal(38, 5)),
        *(pl.List(pl.Int64), pl.Int64),
    ]
    assert found.row(-1) == (300, 4, 0.1, "z", Decimal("0.4375"), [3, 300], 5)
    total = chunked(frame.select("i8", "f32"), *sizes).recurse(lambda a, b: {"i8": 300, "f32": 0.1})
    assert total.collect().rows() == [(300, 0.1)]


@pytest.mark.parametrize("sizes", [(), (1, 1)])
def test_a_small_number_is_not_mistaken_for_one_of_the_input(sizes):
    flags = pl.DataFrame({"a": [0, 1, 0], "b": [1, 0, 1], "one": 1}).cast(pl.Int8)
    table = chunked(flags.with_columns(n=pl.int_range(3)), *sizes)
    found = table.map(lambda r: {"one": r["one"], "c": r["a"], "x": 1, "y": int(r["n"] > 0)})
    assert found.collect().dtypes == [pl.Int8, pl.Int8, pl.Int64, pl.Int64]
    assert table.map(lambda r: {"renamed": r["one"]}).collect().dtypes == [pl.Int8]


def test_nanoseconds_compare_subtract_print_and_travel():
    early, late, whole = values_of(pl.Series([1001, 1003, 1000]).cast(pl.Datetime("ns")))
    assert whole < early < late != early == copy.copy(early) == pickle.loads(pickle.dumps(early))
    assert str(late) == "1970-01-01 00:00:00.000001003"
    gaps = [early - late, whole - early, late + dt.timedelta(microseconds=1) - whole]
    assert frame_of([{"d": gap} for gap in gaps])["d"].to_physical().to_list() == [-2, -1, 1003]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([np.uint64(1), None, 2], pl.Series([1, None, 2], dtype=pl.UInt64)),
        ([np.float32(0.5), None], pl.Series([0.5, None], dtype=pl.Float32)),
        ([np.int8(1)], pl.Series([1], dtype=pl.Int8)),
        ([np.True_, False], pl.Series([True, False])),
        ([np.str_("a")], pl.Series(["a"])),
        (
            [np.datetime64(1, "ns"), np.datetime64(1, "s"), np.datetime64("NaT", "ns")],
            pl.Series([1, 10**9, None]).cast(pl.Datetime("ns")),
        ),
        ([np.datetime64("2024-03")], pl.Series([dt.date(2024, 3, 1)])),
        ([np.timedelta64(7, "ns")], pl.Series([7]).cast(pl.Duration("ns"))),
        ([pd.Timestamp(1001), pd.NaT], pl.Series([1001, None]).cast(pl.Datetime("ns"))),
        ([pd.Timedelta(-1)], pl.Series([-1]).cast(pl.Duration("ns"))),
        (
            [np.ones(2, "f4"), None, np.ones(0, "f4")],
            pl.Series([[1, 1], None, []], dtype=pl.List(pl.Float32)),
        ),
        (
            [np.arange(4, dtype="u1").reshape(2, 2).T],
            pl.Series([[[0, 2], [1, 3]]], dtype=pl.List(pl.List(pl.UInt8))),
        ),
    ],
)
def test_numpy_and_pandas_values_keep_their_types(values, expected):
    found = frame_of([snapshot({"v": value})[0] for value in values])
    assert_frame_equal(found, expected.to_frame("v"))


def test_a_map_that_is_rebuilt_or_always_empty_is_still_a_map():
    table = chunked(EVERYTHING.select("map"), 1, 1, 1)
    added = table.map(lambda row: {"map": {**(row["map"] or {}), "z": 0}}).collect()
    assert added["map"].to_list()[:3] == [{"a": 1, "z": 0}, {"z": 0}, {"z": 0}]
    assert table.map(lambda row: {"map": {}}).collect().dtypes == [MAP]


def test_maps_are_written_as_json_objects():
    gb.from_frame(EVERYTHING.select("map", "maps")[:1]).write_jsonl("out")
    assert cmr.read_jsonl("out").collect() == [{"map": {"a": 1}, "maps": [{"20": "a", "21": "b"}]}]


@pytest.mark.parametrize(
    ("values", "dtype"),
    [([1, 2**63, 0], pl.UInt64), ([1, -1, 2**63], pl.Int128), ([1, 2**127, 2**63], pl.UInt128)],
)
def test_large_integers_take_the_most_usual_type_that_holds_them(values, dtype):
    for n, value in enumerate(values):
        first = json.dumps({"v": 0, "l": [0]}) + "\n"
        Path(f"{n}.jsonl").write_text(first * 200 + json.dumps({"v": value, "l": [value]}))
    expected = pl.DataFrame(
        {"v": values, "l": [[v] for v in values]}, {"v": dtype, "l": pl.List(dtype)}
    )
    for sizes in [(), (1, 1)]:
        table = numbers(3, *sizes).map(lambda r: {"v": values[r["n"]], "l": [values[r["n"]]]})
        assert_frame_equal(table.collect(), expected)
    assert_frame_equal(gb.read_jsonl("*.jsonl").collect()[200::201], expected)


@pytest.mark.parametrize(
    ("unsigned", "other"),
    [(2**63, pl.Series([1])), (2**63, pl.Series([1], dtype=pl.UInt8)), (1, pl.Series([-1]))],
)
def test_others_can_read_a_union_with_uint64(unsigned, other):
    first = gb.from_frame(pl.DataFrame({"v": [unsigned]}, {"v": pl.UInt64}))
    first.union(gb.from_frame(other.to_frame("v"))).write_parquet("out")
    expected = sorted([unsigned, other[0]])
    assert sorted(v for (v,) in duckdb.sql("from 'out/*.parquet'").fetchall()) == expected
    assert sorted(pq.read_table("out")["v"].to_pylist()) == expected


@dataclass
class Point:
    x: int
    tags: list[str]


class Pair(NamedTuple):
    name: str
    point: Point


class Order(BaseModel):
    point: Point
    price: Decimal


def test_dataclasses_models_and_named_tuples_are_rows():
    def order(n):
        return Order(point=Point(n, ["t"]), price=Decimal("1.50"))

    points = numbers(2, 1).map(lambda row: Pair("a", Point(row["n"], ["t"])))
    pairs = [{"name": "a", "point": {"x": n, "tags": ["t"]}} for n in range(2)]
    assert points.collect().to_dicts() == pairs
    orders = gb.from_dataset(cmr.from_items(range(2)).map(order))
    assert orders.collect().to_dicts() == [
        {"point": p["point"], "price": Decimal("1.50")} for p in pairs
    ]
    total = numbers(4, 2).map(lambda row: Point(row["n"], ["t"]))
    total = total.recurse(lambda a, b: Point(a["x"] + b["x"], a["tags"]))
    assert total.collect().rows() == [(6, ["t"])]


@pytest.mark.parametrize("wrap", [bytes, lambda b: [{"in": b}], lambda b: np.frombuffer(b, "u1")])
def test_large_records_after_small_ones_make_small_batches(wrap):
    buffer, sizes = RecordBuffer([""], {}, cmr.UsageError), []
    for size in [1] * 700 + [500_000] * 24:
        if buffer.add("", *snapshot({"v": wrap(b"x" * size)})):
            sizes += [size_of(f) for _, f in buffer.take() if isinstance(f, pl.DataFrame)]
    assert 1 << 20 < max(sizes) < 5 << 20


@pytest.mark.parametrize("seed", range(5))
def test_slices_of_uneven_rows_are_bounded(seed):
    lengths = sorted(random.Random(seed).choices([1, 3000], [50, 1], k=5000))
    labels = pl.Enum([f"label {n}" for n in range(5000)])
    frame = pl.DataFrame({"v": ["x" * n for n in lengths]}).with_columns(
        s=pl.struct(pl.concat_list("v")), e=pl.lit("label 1", labels)
    )
    pieces = list(slices(frame, 20_000))
    assert max(map(size_of, pieces)) <= 40_000
    assert len(pieces) < 100
    assert_frame_equal(pl.concat(pieces), frame)


def emitted_table(function, pieces):
    """What a job gives, with a task for each piece."""
    task = SimpleNamespace(may_skip=False)
    applied, whole, frames = user_function(function, False, None, None), Inference(), []
    for piece in pieces:
        for _, item in Caller(applied)(iter([LinedUp([piece])]), task):
            if isinstance(item, Inference):
                whole.merge(item)
            else:
                whole.add(item)
                frames.append(item)
    return pl.concat(conform(frame, whole.schema()) for frame in frames)


@pytest.mark.parametrize("seed", range(25))
def test_types_do_not_depend_on_the_cuts(seed):
    draw = random.Random(seed)
    families = [
        (["i8", "u16", "i64", "u64", "i128"], [1, -1, 2**63, np.uint64(1), np.int8(3)]),
        (["ns"], [dt.datetime(2024, 1, 1), np.datetime64(1, "ms")]),
        (["enum", "category"], ["a", "other"]),
        (["price", "i8"], [Decimal("0.125"), 2]),
        (["f32", "u16"], [0.1, np.float32(2)]),
        (["map"], [{}]),
        (["grid"], [[[1]], []]),
    ]
    plans = {}
    for number, (columns, constants) in enumerate(families * 2):
        options = [*map(itemgetter, columns), *((lambda _, c=c: c) for c in [*constants, None])]
        name = columns[0] if number < len(families) else f"new{number}"
        plans[name] = draw.choices(draw.sample(options, 2), k=4)
    frame = EVERYTHING.with_row_index("n")

    def function(row):
        return {name: plan[row["n"]](row) for name, plan in plans.items()}

    assert_frame_equal(
        emitted_table(function, frame.iter_slices(1)), emitted_table(function, [frame])
    )


def test_a_decimal_that_does_not_fit_is_an_error_and_not_a_null():
    amounts = gb.from_frame(pl.DataFrame({"v": [Decimal("0.01"), Decimal("5000000000.00")]}))
    with pytest.raises(cmr.JobFailedError, match="38 digits"):
        amounts.map(lambda row: {"third": row["v"] / 3}).collect()


def test_nanoseconds_keep_their_hour_when_the_clocks_go_back_and_are_keys():
    ticks = [1699165800000000001, 1699165800000000002, 1699162200000000001]
    frame = pl.DataFrame({"t": ticks}).cast(pl.Datetime("ns", "America/New_York"))
    assert gb.from_frame(frame).map(lambda row: row).collect().equals(frame)
    counts = gb.from_frame(frame).to_dataset().map_reduce(lambda r: [(r["t"], 1)], combiner=sum)
    assert counts.count() == 3


def test_enums_and_uuids_are_stored_as_in_json():
    row = {"id": uuid.UUID(int=1), "kind": enum.Enum("Kind", {"A": "a"}).A}
    found = gb.from_dataset(cmr.from_items([row])).collect()
    assert found.rows() == [(str(row["id"]), "a")]


def test_rows_without_columns_are_refused_and_not_lost():
    bare = pl.DataFrame(height=3)
    bare.write_parquet("bare.parquet")
    with pytest.raises(cmr.DataError, match="from_frame has rows but no columns"):
        gb.from_frame(bare)
    with pytest.raises(cmr.JobFailedError, match=r"bare\.parquet has rows but no columns"):
        gb.read_parquet("bare.parquet").count()
    with pytest.raises(cmr.JobFailedError, match="from_dataset has rows but no columns"):
        gb.from_dataset(cmr.from_items([3]).map(lambda n: pl.DataFrame(height=n))).count()
    dropped = gb.from_frame(pl.DataFrame({"a": [1]})).map(lambda rows: rows.drop("a"), batch=True)
    with pytest.raises(cmr.JobFailedError, match="map has rows but no columns"):
        dropped.with_columns(b=1).collect()
