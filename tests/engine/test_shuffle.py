import datetime as dt
from decimal import Decimal
from functools import partial
from types import SimpleNamespace

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cmr
from cmr.execute.shuffle import two_levels
from cmr.shuffle.hashing import buckets, key_bytes
from cmr.shuffle.spills import SpillWriter, Target
from cmr.task.sizing import Sizing
from tests.gridbatch.tables import numbers

ALL = 2**31
MB, GB = 1 << 20, 1 << 30


@pytest.mark.parametrize(
    ("value", "hashed"),
    [
        # From the appendix of the Apache Iceberg specification.
        (34, 2017239379),
        ("iceberg", 1210000089),
        (dt.date(2017, 11, 16), -653330422),
        (dt.time(22, 31, 8), -662762989),
        (dt.datetime(2017, 11, 16, 22, 31, 8), -2047944441),
        (
            dt.datetime(2017, 11, 16, 14, 31, 8, tzinfo=dt.timezone(dt.timedelta(hours=-8))),
            -2047944441,
        ),
        (b"\x00\x01\x02\x03", -188683207),
        # Equal numbers hash alike.
        (34.0, 2017239379),
        (Decimal("34.00"), 2017239379),
    ],
)
def test_the_hash_is_icebergs(value, hashed):
    assert buckets([pl.Series([value])], ALL).item() == hashed % ALL


columns = st.one_of(
    st.lists(st.none() | values, min_size=1, max_size=5).map(
        lambda v, t=dtype: pl.Series(v, dtype=t)
    )
    for values, dtype in [
        (st.integers(-(2**63), 2**63 - 1), pl.Int64),
        (st.integers(0, 2**64 - 1), pl.UInt64),
        (st.integers(-128, 127), pl.Int8),
        (st.booleans(), pl.Boolean),
        (st.floats(), pl.Float64),
        (st.floats(width=32), pl.Float32),
        (st.text(), pl.String),
        (st.text(), pl.Categorical),
        (st.binary(), pl.Binary),
        (st.dates(), pl.Date),
        (st.times(), pl.Time),
        (st.datetimes(dt.datetime(1700, 1, 1), dt.datetime(2200, 1, 1)), pl.Datetime("ns")),
        (st.datetimes(), pl.Datetime("ms")),
        (st.timedeltas(dt.timedelta(-9999), dt.timedelta(9999)), pl.Duration),
    ]
)


@given(columns)
def test_a_key_hashes_alike_in_a_column_and_as_an_object(column):
    for fields, keys in (([column], column), ([column, column], zip(column, column, strict=True))):
        as_objects = pl.Series([key_bytes(key) for key in keys], dtype=pl.Binary)
        assert buckets(fields, ALL).equals(buckets([as_objects], ALL), check_names=False)


def test_two_rounds_give_what_one_does(monkeypatch):
    cmr.configure(split_bytes=100)
    lists = cmr.from_items(range(200)).map_reduce(
        lambda n: [(n % 23, n)], lambda key, values: [(key, list(values))], partitions=17
    )
    totals = numbers(100, 10, 10, 10).distribute("n", 18).group_by(pl.col("n") % 3).agg(pl.len())
    expected = lists.collect(), sorted(totals.collect().rows())
    monkeypatch.setattr("cmr.connectors.submission.Sizing", partial(Sizing, one_round_segments=10))
    assert "round 2 of 2" in lists.explain()
    assert "round 2 of 2" in totals.explain()
    assert (lists.collect(), sorted(totals.collect().rows())) == expected
    assert "in two rounds" in cmr.last_job().explain()
    assert cmr.last_job().metrics["segments_from_store"] == 0


@pytest.mark.parametrize(
    ("remote", "budget_bytes", "joining", "stored", "partition_bytes"),
    [
        (False, 3 * GB, False, False, 256 * MB),
        (False, 3 * GB, True, False, 512 * MB),
        (False, 48 * MB, False, False, 8 * MB),
        (False, 48 * MB, False, True, 64 * MB),
        (True, 3 * GB, False, False, GB),
        (True, 3 * GB, True, False, 512 * MB),
        (True, 3 * GB, False, True, 512 * MB),
        (True, GB // 2, False, False, 512 * MB),
    ],
)
def test_the_partitions_of_a_large_shuffle(remote, budget_bytes, joining, stored, partition_bytes):
    sizing = Sizing(4, budget_bytes, remote, joining=joining)
    assert sizing.partitions(256 * GB, stored=stored) == 256 * GB // partition_bytes


@pytest.mark.parametrize(
    ("remote", "partitions", "batch_bytes"),
    [(True, 4, 32 * MB), (True, 400, 100 * MB), (True, 4000, 256 * MB), (False, 4000, 32 * MB)],
)
def test_more_partitions_take_larger_batches_up_to_half_a_spill(remote, partitions, batch_bytes):
    task, sizing = SimpleNamespace(budget_bytes=3 * GB), Sizing(4, 3 * GB, remote)
    assert SpillWriter(task, Target(0, partitions), sizing, partitions).batch_bytes == batch_bytes


def test_tasks_that_spill_twice_send_to_fewer_groups():
    sizing, size_bytes = Sizing(slots=2000, budget_bytes=2_500_000_000, remote=True), 10**13
    once, twice = (two_levels(sizing, size_bytes, tasks, 20_000) for tasks in (21_000, 19_000))
    assert (once.width, once.groups) == (142, 141)
    assert (twice.width, twice.groups) == (191, 105)
