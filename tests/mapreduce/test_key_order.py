"""Keys group as `dict` groups them, and come in the order of `sorted`."""

import datetime as dt
import enum
import itertools
import math
import random
from collections import namedtuple
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from pathlib import PurePosixPath
from uuid import UUID

import numpy as np
import pandas as pd
import pytest

import cmr
from cmr.mapreduce.keys import canonical
from cmr.mapreduce.ordering import sort_key
from cmr.shuffle.hashing import key_bytes

Point = namedtuple("Point", "x y")
Level = enum.IntEnum("Level", {"HIGH": 300, "LOW": -1, "ONE": 1})
Letter = enum.StrEnum("Letter", {"Z": "a", "A": "z"})


@dataclass(frozen=True, order=True)
class Version:
    name: str
    number: float


def number(r):
    n = r.choice([0, 1, 255, 2**53, 2**63, 10**30, 10**400]) * r.choice([1, -1]) + r.randint(-2, 2)
    ratio = Fraction(r.randint(-9, 9), r.choice([1, 2, 3, 10, 10**20, 10**400]))
    near = float(n) if abs(n) < 1e300 else r.choice([math.inf, -math.inf, -0.0, 5e-324])
    decimal = Decimal(ratio.numerator) / ratio.denominator
    others = [r.random() < 0.5, r.choice(list(Level)), Decimal(near), ratio + Fraction(1, 3)]
    return r.choice([n, n, near, ratio, n + ratio, float(ratio), decimal, *others])


def numpy_number(r):
    kind = r.choice([np.int8, np.int64, np.float16, np.float32, np.float64, np.bool_, int, float])
    return kind(r.randint(-40, 40) / 4)


def text(r):
    made = "".join(r.choices("\0\1azÿ\ud800\uffff\U0001f600", k=r.randint(0, 3)))
    return r.choice([made, made, r.choice(list(Letter)), np.str_("a" * len(made))])


def duration(r):
    return dt.timedelta(hours=r.randint(-30, 30), microseconds=r.choice([0, 0, 1, 256]))


def naive(r):
    return dt.datetime(r.choice([2, 1970, 9999]), 6, 1) + duration(r)


def aware(r):
    return naive(r).replace(tzinfo=dt.timezone(dt.timedelta(hours=r.randint(-3, 3))))


def nested(r):
    fields = (r.randint(0, 2), (text(r), number(r))[: r.randint(0, 2)], naive(r))
    return Point(*fields[:2]) if r.random() < 0.2 else fields[: r.randint(0, 3)]


FAMILIES = {
    "numbers": number,
    "numpy numbers": numpy_number,
    "text": text,
    "bytes": lambda r: bytes(r.choices([0, 1, 255], k=r.randint(0, 4))),
    "dates": lambda r: naive(r).date(),
    "naive": naive,
    "aware": aware,
    "times": lambda r: naive(r).time(),
    "aware times": lambda r: aware(r).timetz(),
    "durations": lambda r: r.choice([duration(r), duration(r), dt.timedelta.max, dt.timedelta.min]),
    "datetime64": lambda r: np.datetime64(r.randint(-3, 3) * 1000, r.choice(["s", "ms", "ns"])),
    "timedelta64": lambda r: np.timedelta64(r.randint(-3, 3) * 1000, r.choice(["s", "us", "ns"])),
    "pandas": lambda r: r.choice([pd.Timestamp(r.randint(-4, 4) * 250), dt.datetime(1970, 1, 1)]),
    "pairs": lambda r: (text(r), number(r)),
    "nested": nested,
    "uuids": lambda r: UUID(int=r.randint(0, 3) << r.randrange(0, 128, 8)),
    "dataclasses": lambda r: Version(text(r), number(r)),
    "paths": lambda r: PurePosixPath(*r.choices(["/", "a", "a-b", "b"], k=r.randint(0, 3))),
}


def grouped(keys):
    groups = {}
    for n, key in enumerate(keys):
        groups.setdefault(key, []).append(n)
    return sorted(groups.items())


@pytest.mark.parametrize("family", FAMILIES)
def test_bytes_compare_as_keys_do(family):
    r = random.Random(family)
    keys = sorted(FAMILIES[family](r) for _ in range(3000))
    for a, b in itertools.pairwise(keys):
        left, right = canonical(a), canonical(b)
        if a == b:
            assert (sort_key(left), key_bytes(left)) == (sort_key(right), key_bytes(right))
        else:
            assert sort_key(left) < sort_key(right), (a, b)


def run(tasks, combine):
    """Each list is a task's keys. Gives each key with the positions that it had."""
    numbers = itertools.count()
    items = cmr.from_items([[(key, [next(numbers)]) for key in keys] for keys in tasks])

    def joined(lists):
        return [n for some in lists for n in some]

    if combine:
        return items.map_reduce(list, combiner=joined, partitions=1).collect()
    return items.map_reduce(list, lambda k, lists: [(k, joined(lists))], partitions=1).collect()


@pytest.mark.parametrize("combine", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_keys_come_in_order_however_tasks_encoded_them(family, combine):
    r = random.Random(family)
    cmr.configure(split_bytes=1)
    tasks = [[FAMILIES[family](r) for _ in range(size)] for size in (1, 1, 2, 100)]
    assert repr(run(tasks, combine)) == repr(grouped(itertools.chain(*tasks)))


@pytest.mark.parametrize("combine", [False, True])
def test_keys_come_in_order_when_the_sort_spills(combine):
    r = random.Random(0)
    cmr.configure(memory_bytes=1 << 20, split_bytes=1)
    tasks = [[(r.randrange(3000), key(r)) for _ in range(4000)] for key in (number, lambda _: 1)]
    assert run(tasks, combine) == grouped(itertools.chain(*tasks))
