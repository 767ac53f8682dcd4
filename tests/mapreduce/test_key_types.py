import datetime as dt
import enum
from dataclasses import dataclass, field, make_dataclass
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from uuid import UUID

import numpy as np
import pandas as pd
import pydantic
import pytest

import cmr
from tests.conftest import python

Colour = enum.Enum("Colour", {"RED": 1, "ROUGE": 1, "GREEN": [2], "BLUE": [3]})
Access = enum.Flag("Access", "READ WRITE")


@dataclass(frozen=True)
class Cell:
    x: object
    note: object = field(default=None, compare=False)


class Subcell(Cell):
    pass


class User(pydantic.BaseModel, frozen=True, extra="allow"):
    name: str | None


def test_keys_group_as_in_a_dict_and_keep_their_types():
    twins = [make_dataclass("Twin", ["x"], frozen=True) for _ in range(2)]
    keys = [
        *(1, np.True_, np.uint64(1), np.float32(0.1), 0.1, 1j),
        *(np.complex64(1j), np.str_("a"), "a", np.bytes_(b"a"), b"a", Path("a")),
        *(PurePosixPath("a/"), UUID(int=1), UUID(int=1), UUID(int=1).bytes),
        *(Colour.RED, Colour.ROUGE, Colour.GREEN, Colour.BLUE, Access.READ, ~Access(0), Access(3)),
        *(Cell(1, ["any"]), Cell(1.0), Subcell(1), (1,), Cell(Cell(None)), twins[0](1)),
        *(twins[1](1), frozenset([0, 8]), frozenset([8.0, 0]), frozenset(), frozenset(["a", 1])),
        *(User(name="a"), User(name="a"), User(name="a", age=1), User(name=None)),
        *(np.datetime64("2024-02"), np.datetime64("2024-02-01T00:00:00")),
        *(np.timedelta64(1, "Y"), np.timedelta64(12, "M"), np.timedelta64(1, "s")),
        *(dt.timedelta(seconds=1), pd.Timedelta(10**9), pd.Timedelta(10**9 + 1), pd.NaT, pd.NaT),
    ]
    expected = {}
    for n, key in enumerate(keys):
        expected.setdefault(key, []).append(n)
    cmr.configure(split_bytes=200)
    items = cmr.from_items(list(enumerate(keys)))
    found = items.map_reduce(lambda p: [p[::-1]], lambda k, ns: [(list(ns), k)], partitions=7)
    found = [(ns, type(key), key) for ns, key in sorted(found.collect())]
    assert found == [(ns, type(key), key) for key, ns in expected.items()]


def test_a_scripts_own_classes_are_keys():
    Path("job.py").write_text("""
import dataclasses, enum, pydantic, cmr
class Kind(enum.Enum):
    B = 0
    A = 1
@dataclasses.dataclass(frozen=True, order=True)
class Key:
    n: int
    kind: Kind
class Model(pydantic.BaseModel, frozen=True):
    n: int
cmr.configure(split_bytes=1)
def keys(n):
    return [(Key(n % 2, Kind(n % 2)), 1), (Kind.A, 1), (Model(n=1), 1)]
found = cmr.from_items(range(6)).map_reduce(keys, combiner=sum, partitions=3).collect()
assert len(found) == 4
assert dict(found) == {Key(0, Kind.B): 3, Key(1, Kind.A): 3, Kind.A: 6, Model(n=1): 6}
""")
    python("job.py")


class Caseless(str):
    def __eq__(self, other):
        return self.lower() == other.lower()

    def __hash__(self):
        return hash(self.lower())


@dataclass(frozen=True)
class Rounded:
    x: float

    def __eq__(self, other):
        return round(self.x) == round(other.x)


class Edge(NamedTuple):
    one: int
    other: int

    def __eq__(self, other):
        return set(self) == set(other)

    def __hash__(self):
        return hash(frozenset(self))


@dataclass(unsafe_hash=True)
class Thawed:
    x: int


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ([1], "list. Keys are"),
        (("a", {1}), "set. Keys are"),
        (Cell([1]), "list"),
        (object(), "object"),
        (np.array([1]), "ndarray"),
        (Caseless("a"), "Caseless. It has an __eq__"),
        (Rounded(1.0), "Rounded. It has an __eq__"),
        (Edge(1, 2), "Edge. It has an __eq__"),
        (("a", Edge(1, 2)), "Edge. It has an __eq__"),
        (Thawed(1), "Thawed. Declare it with frozen=True"),
    ],
)
def test_what_cannot_be_a_key_is_named(key, message):
    with pytest.raises(cmr.JobFailedError, match=f"A key cannot be a {message}"):
        cmr.from_items([key]).map_reduce(lambda k: [(k, 1)], combiner=sum).collect()


def test_a_bad_key_among_good_ones_of_its_type_is_shown():
    def mapper(n):
        yield ("a", [n] if n == 3 else n), 1

    cmr.configure(max_bad_records=5)
    with pytest.raises(cmr.JobFailedError, match=r"(?s)cannot be a list.*record: 3"):
        cmr.from_items([0]).flat_map(lambda _: range(99)).map_reduce(mapper, combiner=sum).count()


def test_hash_in_a_partitioner_depends_on_no_address():
    code = """
import dataclasses, pydantic
from cmr.shuffle.index import ask_partitioner
Cell = dataclasses.make_dataclass("Cell", ["x"], frozen=True)
class Model(pydantic.BaseModel, frozen=True):
    x: None
keys = [None, ("a", None), Cell(None), Model(x=None), frozenset([None]), float("nan"), float("nan")]
found = ask_partitioner(lambda key, n: hash(key) % n, keys, 9973, None).to_list()
assert found[0] == 0xFCA86420 % 9973 and found[-1] == found[-2]
homes = {key: n for n, key in enumerate(keys)}
assert ask_partitioner(lambda key, _: homes[key], keys, 7, None).to_list() == list(range(7))
print(found)
"""
    assert len({python("-c", code, PYTHONHASHSEED=0).stdout for _ in range(2)}) == 1
