import datetime as dt
import random
from decimal import Decimal

import polars as pl
import pytest

import gridbatch_ops as gb
from cmr.execute import key_filter
from cmr.execute.directory import DenseDirectory, HashDirectory
from tests.gridbatch.tables import assert_same_rows, chunked

KEYS = {
    "text": lambda n: (f"a long prefix {n}",),
    "decimal": lambda n: (Decimal(n) / 4,),
    "sparse": lambda n: (n << 40,),
    "time": lambda n: (dt.datetime(2020, 1, 1) + dt.timedelta(days=n),),
    "several": lambda n: (n // 50, str(n % 50).encode(), n % 2 == 0),
}


def keys_of(kind, numbers):
    return pl.DataFrame(list(map(KEYS[kind], numbers)), orient="row", infer_schema_length=None)


@pytest.mark.parametrize("kind", KEYS)
def test_every_key_is_found_and_no_other(kind):
    numbers = random.Random(0).sample(range(8000), 4000)
    directory = HashDirectory.of(keys_of(kind, numbers), 1 << 30)
    assert len(directory.tables) > 1
    rows, asked = {n: row for row, n in enumerate(numbers)}, keys_of(kind, range(8000))
    found = directory.find(pl.concat([asked, asked.clear(1)]))
    assert found.to_list() == [*map(rows.get, range(8000)), None]
    assert directory.find(asked.clear()).is_empty()
    for repeated in numbers[::400]:
        assert HashDirectory.of(keys_of(kind, [*numbers, repeated]), 1 << 30) is None


@pytest.mark.parametrize("step", [1, 1000, 2**32, 2**48])
def test_evenly_spaced_keys_spread_over_the_slots(step):
    directory = HashDirectory.of(pl.select(k=pl.int_range(10_000) * step), 1 << 30)
    assert directory.tables[0].count() > 8000


@pytest.mark.parametrize("width", [pl.UInt8, pl.Int32, pl.UInt64])
def test_a_key_that_the_other_side_cannot_hold_matches_nothing(width):
    left = pl.DataFrame({"k": [0, 1, 7, 255, None]}, {"k": width})
    right = pl.DataFrame({"k": [-1, 7, 2**32 + 1, 2**32]})
    test = key_filter._test_for(right["k"])
    for _ in range(2):
        assert left.filter(test(left["k"]))["k"].to_list() == [7]
    assert test(right["k"]).all()
    assert test(left["k"].cast(pl.Float64)) is None


@pytest.mark.parametrize("least", [-(2**63), -5, 2**63 - 3])
def test_a_number_far_outside_a_dense_directory_is_not_found(least):
    directory = DenseDirectory.of(pl.DataFrame({"k": [least + 2, least]}), 8, 1 << 20)
    far = least + (2**32 if least < 0 else -(2**32))
    assert directory.find(pl.DataFrame({"k": [least, far, None]})).to_list() == [1, None, None]
    assert directory.find(pl.DataFrame({"k": [least + 1, least + 2]})).to_list() == [None, 0]


@pytest.mark.parametrize("how", ["inner", "left", "semi", "anti"])
def test_a_large_broadcast_side_gives_what_polars_does(how):
    left = pl.DataFrame({"k": [*map(str, range(300)), "3", None]}).with_row_index("left")
    right = pl.select(k=(3 * pl.int_range(400_000)).cast(pl.String)).with_row_index("right")
    everywhere = gb.from_frame(right).distribute("k", 1, partitioner=gb.everywhere)
    joined = chunked(left, 150, 0).join(everywhere, on="k", how=how, together=False)
    assert_same_rows(joined.collect(), left.join(right, "k", how))
