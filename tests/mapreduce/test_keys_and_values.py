import datetime as dt
import math
from collections import namedtuple
from decimal import Decimal
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cmr

UTC, EAST = dt.UTC, dt.timezone(dt.timedelta(hours=2))
Point = namedtuple("Point", "x y")


def each(pair):
    yield pair


def listed(key, values):
    yield key, list(values)


def groups(keys, **options):
    """The positions of the keys that met. Each key is mapped by a task of its own."""
    cmr.configure(split_bytes=1)
    pairs = cmr.from_items([(key, n) for n, key in enumerate(keys)])
    return sorted(found for _, found in pairs.map_reduce(each, listed, **options).collect())


def test_equal_keys_meet_whatever_their_types_and_hash_seeds():
    families = [
        ["a", "a"],
        [None, None],
        [("a", None), ("a", None)],
        [1, 1.0, True, Decimal(1), Fraction(1), 1 + 0j],
        [0.0, -0.0, False],
        [float("nan"), -float("nan"), Decimal("nan")],
        [0.5, Decimal("0.50"), Fraction(1, 2)],
        [0.1],
        [Decimal("0.1")],
        [2**70, float(2**70)],
        [2**70 + 1],
        [(1, 0.0), (True, -0.0), Point(1.0, 0)],
        [(math.nan, "x"), (float("nan"), "x")],
        [((1, "a"), 2), ((1.0, "a"), 2)],
        [(1, "a", 2)],
        ["1"],
        [b"1"],
        ["\ud800", "\ud800"],
        [()],
        [dt.date(2024, 1, 1)],
        [dt.datetime(2024, 1, 1)],
        [dt.datetime(2024, 1, 1, tzinfo=UTC), dt.datetime(2024, 1, 1, 2, tzinfo=EAST)],
        [dt.time(3), dt.time(3)],
        [dt.timedelta(days=1), dt.timedelta(hours=24)],
    ]
    positions = iter(range(1000))
    expected = [[next(positions) for _ in family] for family in families]
    assert groups([key for family in families for key in family], partitions=7) == expected


def test_a_task_of_strings_meets_a_task_of_mixed_keys():
    pairs = cmr.from_items([["a", "b"], ["a", 1, None]])
    counts = pairs.map_reduce(lambda keys: [(k, 1) for k in keys], combiner=sum, partitions=5)
    assert dict(counts.collect()) == {"a": 2, "b": 1, 1: 1, None: 1}


def test_the_first_of_equal_keys_stands_for_them():
    found = cmr.from_items([(1.0, 1), (True, 1), (1, 1)]).map_reduce(each, combiner=sum).collect()
    assert repr(found) == "[(1.0, 3)]"


@pytest.mark.parametrize(
    "values",
    [
        [1, True],
        [1.0, 1],
        [1.5, 2**60 + 1],
        ["\ud800", "a"],
        [2**64, 1],
        [None, 1],
        [(1, "a"), (True, None), (1.0, b"")],
        [(1, 2), Point(1, 2), [1, 2]],
        [bytearray(b"a"), b"a"],
        [dt.datetime(2024, 1, 1, tzinfo=EAST), dt.date(2024, 1, 1)],
    ],
)
def test_values_come_back_unchanged(values):
    together = cmr.from_items([values]).map_reduce(lambda vs: [(0, v) for v in vs], listed)
    apart = cmr.from_items(values).map_reduce(lambda value: [(0, value)], listed)
    assert repr(together.union(apart).collect()) == repr([(0, values)] * 2)


@pytest.mark.parametrize(
    ("combiner", "values"),
    [
        (sum, [2**63 - 1, 5]),
        (sum, [-(2**63), -1]),
        (sum, [True, True]),
        (sum, [True]),
        (sum, [1, 0.5]),
        (sum, [-0.0]),
        (sum, [math.inf, 1.0, 2.0]),
        (min, [0.0, -0.0]),
        (max, [-0.0, 0.0]),
        (max, [math.nan, 1.0]),
        (min, [1.0, math.nan]),
        (max, ["z", "é", "\U0001f600", "\uffff"]),
        (min, [(2, "a"), (1, "b")]),
    ],
)
def test_native_combiners_give_what_python_gives(combiner, values):
    pairs = cmr.from_items([values]).map_reduce(
        lambda vs: [("k", v) for v in vs], combiner=combiner
    )
    assert repr(pairs.collect()) == repr([("k", combiner(values))])


def test_each_value_is_as_it_was_when_yielded():
    def growing(_):
        seen = []
        for n in range(3):
            seen.append(n)
            yield "plain", seen
            yield "in a tuple", (seen,)

    found = dict(cmr.from_items([0]).map_reduce(growing, listed).collect())
    assert found["plain"] == [[0], [0, 1], [0, 1, 2]]
    assert found["in a tuple"] == [([0],), ([0, 1],), ([0, 1, 2],)]
    records = cmr.from_items([0]).flat_map(growing).collect()
    assert [value for _, value in records[::2]] == found["plain"]


simple_keys = st.one_of(st.integers(0, 3), st.sampled_from(["a", "b", None, 1.0, 2.5, True, b"a"]))
keys = st.one_of(simple_keys, st.tuples(simple_keys, simple_keys))


@settings(max_examples=25)
@given(
    pairs=st.lists(st.tuples(keys, st.integers(-(2**64), 2**64)), max_size=40),
    split_bytes=st.integers(30, 500),
    partitions=st.integers(1, 6),
    combiner=st.sampled_from([sum, max, lambda values: values[0]]),
)
def test_any_split_and_partitions_agree_with_a_dict(pairs, split_bytes, partitions, combiner):
    expected = {}
    for key, value in pairs:
        expected.setdefault(key, []).append(value)
    cmr.configure(split_bytes=split_bytes)
    items = cmr.from_items(pairs)
    reduced = items.map_reduce(each, listed, partitions=partitions)
    combined = items.map_reduce(each, combiner=combiner, partitions=partitions)
    found = reduced.union(combined).collect()
    assert len(found) == 2 * len(expected)
    assert dict(found[: len(expected)]) == expected
    assert dict(found[len(expected) :]) == {k: combiner(vs) for k, vs in expected.items()}


@pytest.mark.parametrize("combiner", [None, sum, lambda values: sum(values)])
def test_a_partition_larger_than_memory_keeps_its_order(combiner, monkeypatch):
    def pairs(start):
        for n in range(start, start + 20_000):
            yield ("heavy" if n % 2 else f"key {n % 9001}"), n

    def digest(key, values):
        values = list(values)
        yield key, (sum(values), values == sorted(values))

    cmr.configure(memory_bytes=1 << 20)
    starts = range(0, 60_000, 20_000)
    found = cmr.from_items(starts).map_reduce(pairs, digest, combiner=combiner, partitions=1)
    expected = {}
    for key, n in (pair for start in starts for pair in pairs(start)):
        expected[key] = expected.get(key, 0) + n
    assert sorted(found.collect()) == sorted((key, (n, True)) for key, n in expected.items())


def test_a_long_run_of_one_value_may_end_at_any_point():
    values = [1] * 200 + [True, 1, 2] + [None] * 1500 + ["a", [1], (1,), 1.0] + [0.0] * 9 + [-0.0]
    found = cmr.from_items([values]).map_reduce(lambda vs: [(0, v) for v in vs], listed).collect()
    assert repr(found) == repr([(0, values)])


def test_a_reducer_cannot_mistake_a_broken_value_for_its_own_error():
    class Broken:
        def __reduce__(self):
            return int, ("no number",)

    def forgiving(key, values):
        try:
            yield len(list(values))
        except ValueError:
            yield 0

    with pytest.raises(cmr.JobFailedError, match="no number"):
        cmr.from_items([1]).map_reduce(lambda n: [(n, Broken())], forgiving).collect()
