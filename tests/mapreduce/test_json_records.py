import enum
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from uuid import UUID

import numpy as np
import pydantic
import pytest

import cmr
from cmr.errors import DataError
from cmr.formats.writing import json_line

Colour = enum.Enum("Colour", {"RED": "red"})
NANOSECONDS = "2024-01-01T00:00:00.123456789"


@dataclass(slots=True)
class Box:
    item: Any


class Model(pydantic.BaseModel):
    item: Any


class Page(pydantic.BaseModel):
    url: pydantic.HttpUrl


def test_dataclasses_and_models_are_written_as_objects():
    at = np.datetime64(NANOSECONDS)
    cases = [
        (Model(item=Box(UUID(int=1))), {"item": {"item": str(UUID(int=1))}}),
        (Page(url="https://example.com/a"), {"url": "https://example.com/a"}),
        ([Colour.RED, Path("a/b"), np.True_, np.float32(0.5)], ["red", "a/b", True, 0.5]),
        (Model(item=at), {"item": NANOSECONDS}),
        (np.array(at), NANOSECONDS),
        (np.array([[at, "NaT"]], dtype="M8[ns]"), [[NANOSECONDS, None]]),
        (np.array([(1, at)], dtype="i8,M8[ns]"), [[1, NANOSECONDS]]),
        (np.datetime64("2024-01-01"), "2024-01-01"),
        ({"1": np.arange(2)}, {"1": [0, 1]}),
    ]
    records = cmr.from_items([Box(value) for value, _ in cases])
    records.write_jsonl("out")
    records.write_queue("out")
    expected = [{"item": value} for _, value in cases]
    assert cmr.read_jsonl("out").collect() == cmr.read_queue("out").collect() == expected


@pytest.mark.parametrize("wrap", [Box, lambda item: Model(item=[Box(item)])])
@pytest.mark.parametrize(
    ("value", "message"),
    [
        (math.nan, "Out of range"),
        (np.float32("inf"), "Out of range"),
        ({1: 2}, "1 is not"),
        (b"a", "type bytes"),
        ({1}, "type set"),
        (np.array([1], dtype="m8[ns]"), "type timedelta64"),
        (Box, "type type"),
    ],
)
def test_what_json_cannot_hold_is_refused_inside_them_too(wrap, value, message):
    with pytest.raises(DataError, match=message):
        json_line(wrap(value))
