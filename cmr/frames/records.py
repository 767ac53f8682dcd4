"""Frames as the dicts that a record function takes."""

from collections.abc import Callable, Iterator
from functools import cache
from itertools import chain
from typing import Any

import polars as pl

from cmr.frames.batches import python_slices
from cmr.frames.values import values_of
from cmr.task.context import Task

Record = dict[str, Any]
_WIDEST_LITERAL = 16


def all_records(frames: Iterator[pl.DataFrame], task: Task) -> Iterator[Record]:
    return chain.from_iterable(map(records_of, frames))


def records_of(frame: pl.DataFrame) -> Iterator[Record]:
    return chain.from_iterable(map(to_records, python_slices(frame)))


def to_records(frame: pl.DataFrame) -> list[Record]:
    if not 0 < frame.width <= _WIDEST_LITERAL:
        return values_of(frame.to_struct()) if frame.width else []
    return _builder(frame.width)(*frame.columns, zip(*map(values_of, frame), strict=True))


@cache
def _builder(width: int) -> Callable[..., list[Record]]:
    """A dict literal is four times as fast as `to_dicts`. Only numbers go into its source."""
    keys, values = (", ".join(f"{letter}{n}" for n in range(width)) for letter in "kv")
    fields = ", ".join(f"k{n}: v{n}" for n in range(width))
    build: Callable[..., list[Record]] = eval(
        f"lambda {keys}, rows: [{{{fields}}} for {values}, in rows]"
    )
    return build
