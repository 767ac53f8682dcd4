"""The compiled loop must give back what it was given, however the shapes change along the way."""

import copy
import datetime as dt
import random
from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple

import polars as pl
import pytest

import cmr
from cmr.frames.buffering import as_record, gathered
from cmr.mapreduce.columns import KEY, VALUE, from_columns
from cmr.mapreduce.mapping import pairs
from cmr.shipping.capture import Captured

TASK = SimpleNamespace(may_skip=False)
SCALARS = [0, 1, True, 1.0, -0.0, 2**70, None, "", "a", "b" * 200, b"c", dt.date(2020, 1, 2)]


class Span(NamedTuple):
    first: object
    last: object


class Noted(Span):
    """It has attributes beside its fields."""


@dataclass
class Row:
    n: object
    text: object


def anything(draw, others, depth=0):
    if depth > 5 or draw.random() < 0.6:
        return draw.choice(SCALARS)
    inner = [anything(draw, others, depth + 1) for _ in range(2)]
    return draw.choice([tuple(inner), Span(*inner), tuple(inner[:1]), (), *others])


def through_frames(made):
    frames = list(pairs(Captured(lambda pair: [pair]), iter(made), TASK))
    columns = ((from_columns(KEY, frame), from_columns(VALUE, frame)) for frame in frames)
    return [pair for both in columns for pair in zip(*both, strict=True)], frames


@pytest.mark.parametrize("seed", range(60))
def test_pairs_come_back_with_their_types(seed):
    draw, made = random.Random(seed), []
    for _ in range(8):
        pair = anything(draw, [frozenset([1])]), anything(draw, [[1], {"a": 2}, Noted(1, 2)])
        made += [draw.choice([tuple] * 12 + [list, Span._make])(pair)] * draw.choice([1, 1, 20])
    assert repr(through_frames(made)[0]) == repr(list(map(tuple, made)))


def test_named_tuples_are_columns_and_shapes_that_alternate_make_few_frames():
    _, (*_, last) = through_frames([(Span("a", n), Span(n, (n, 0.5))) for n in range(50)])
    assert pl.Binary not in last.dtypes
    _, frames = through_frames([(n, [None, n, "a", (n,)][n % 4]) for n in range(10_000)])
    assert len(frames) < 10


def test_a_value_that_turns_mutable_is_kept_as_it_was_yielded():
    def mapper(n):
        yield from [("k", (0, 0))] * 100
        items = []
        yield "k", (items, items)
        items.append(n)

    def last(_, values):
        one, other = list(values)[-1]
        yield one, one is other

    assert cmr.from_items([7]).map_reduce(mapper, last).collect() == [([], True)]


def test_a_named_tuple_meets_the_plain_one_that_it_equals():
    class Local(NamedTuple):
        a: int
        b: str

    def mapper(n):
        yield (Local if n < 20 else lambda *both: both)(n % 3, "x"), Local(n, "y")

    cmr.configure(split_bytes=1)
    totals = cmr.from_items(range(40)).map_reduce(
        mapper, combiner=lambda values: Local(sum(v.a for v in values), "y"), partitions=3
    )
    found = sorted(totals.collect())
    assert found == [((k, "x"), (sum(range(k, 40, 3)), "y")) for k in range(3)]
    assert {type(total) for _, total in found} == {Local}


@pytest.mark.parametrize("seed", range(30))
def test_records_come_back_as_they_were_emitted(seed):
    draw, expected = random.Random(seed), []
    kinds = [Row, lambda n, text: {"n": n, "text": text}, lambda n, text: {"text": text, "n": n}]
    kinds += [lambda n, _: {"n": n}, lambda n, text: {"n": n, "tags": [text]}, Span]

    def rows():
        for kind in draw.choices(kinds, k=seed % 4 + 1):
            for _ in range(draw.choice([1, 40])):
                row = kind(draw.choice([1] * 9 + [None]), draw.choice(["a"] * 9 + ["b" * 200]))
                expected.append(copy.deepcopy(record := as_record(row)))
                yield row
                record.get("tags", []).clear()
                record["n"] = -1

    frames = [frame for _, frame in gathered(rows(), "step") if isinstance(frame, pl.DataFrame)]
    found = [record for frame in frames for record in frame.to_dicts()]
    assert list(map(present, found)) == list(map(present, expected))


def test_a_sequence_with_names_of_its_own_is_read_by_them():
    class Fetched(tuple):
        def __new__(cls, **fields):
            self = super().__new__(cls, fields.values())
            self._fields = tuple(fields)
            return self

    @dataclass
    class Listing(list):
        a: int

    for rows, expected in [
        ([Fetched(a=1, b=2), Fetched(b=3, a=4)], [(1, 2), (4, 3)]),
        ([Listing(5)], [(5,)]),
    ]:
        *_, (_, frame) = gathered(rows, "step")
        assert frame.rows() == expected


def present(record):
    return {name: value for name, value in record.items() if value is not None}
