"""An index: which chunk of a table each row belongs in. Stored tables keep one in this form."""

import operator
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import chain
from typing import Any

import cloudpickle
import polars as pl
from pydantic import Field

from cmr.errors import UsageError
from cmr.expressions.bounds import sought_values
from cmr.expressions.expression import Expression
from cmr.frames.batches import partitioned, python_slices
from cmr.frames.checks import require
from cmr.services.records import Model
from cmr.shipping.capture import python_version
from cmr.shipping.digests import Pickled
from cmr.shuffle.builtin_hash import hash_by_value
from cmr.shuffle.hashing import HASH_VERSION, buckets
from cmr.task.context import USER_ERRORS
from cmr.task.failures import show

_MOST_SOUGHT_KEYS = 1_000_000

Fail = Callable[[Any, BaseException], object]
"""Told of a key, and of what a partitioner raised for it."""


class Partitioner(Model):
    name: str
    python: str
    pickled: bytes = Field(repr=False)

    def __cmr_digest__(self) -> object:
        return Pickled(self.pickled)


class Index(Model):
    """How the rows of an indexed table are laid out."""

    columns: tuple[str, ...]
    chunks: int
    partitioner: Partitioner | None = None
    everywhere: bool = False
    """Every task may read every chunk, so a join never moves the other side."""
    hash_version: int = HASH_VERSION

    def places_like(self, other: "Index") -> bool:
        """Whether equal keys have the same chunk number in both, whatever the columns' names."""
        return all(
            getattr(self, rule) == getattr(other, rule)
            for rule in ("chunks", "partitioner", "hash_version")
        ) and len(self.columns) == len(other.columns)

    def __str__(self) -> str:
        by = f" with {self.partitioner.name}" if self.partitioner else ""
        return f"{', '.join(self.columns)}{by} in {self.chunks} chunks"


def can_place(index: Index) -> bool:
    same_python = not index.partitioner or index.partitioner.python == python_version()
    return same_python and index.hash_version == HASH_VERSION


def may_call_hash(index: Index) -> bool:
    """A partitioner is stored with all of the user's code, so its pickle holds each name used."""
    return bool(index.partitioner and re.search(b"\x04hash|__hash__", index.partitioner.pickled))


def require_placeable(index: Index) -> None:
    if not can_place(index):
        maker = f"Python {index.partitioner.python}" if index.partitioner else "a newer cmr"
        raise UsageError(
            f"The index by {index} was made with {maker}, and only that can place rows in it. "
            "Use it, or distribute the table again and save it."
        )


def chunks_sought(
    index: Index, schema: Mapping[str, pl.DataType], conditions: Sequence[Expression]
) -> set[int] | None:
    """The only chunks with rows that can meet the conditions, if those list the keys."""
    keys = pl.DataFrame()
    for name in index.columns if can_place(index) and not index.partitioner else ():
        values = sought_values(conditions, name, schema[name])
        if values is None or len(values) * keys.height > _MOST_SOUGHT_KEYS:
            return None
        keys = keys.join(values.to_frame(), how="cross") if keys.width else values.to_frame()
    return set(buckets(keys.get_columns(), index.chunks)) if keys.width else None


def chunks_of(index: Index, frame: pl.DataFrame, fail: Fail) -> pl.Series:
    require(index.columns, frame.columns, "distribute")
    keys = frame[:, list(index.columns)]
    if index.partitioner is None:
        return buckets(keys.get_columns(), index.chunks)
    values = (s.rows() if s.width > 1 else s.to_series().to_list() for s in python_slices(keys))
    home = partial(_home, _load(index.partitioner.pickled))
    return ask_partitioner(home, chain.from_iterable(values), index.chunks, fail)


@cache
def _load(pickled: bytes) -> Any:
    return cloudpickle.loads(pickled)


def _home(partitioner: Callable[[Any, int], Any], key: Any, chunks: int) -> Any:
    """Of several chunks, a row is stored in the first. Any task can read it there."""
    answer = partitioner(key, chunks)
    if not isinstance(answer, Iterable) or isinstance(answer, str):
        return answer
    numbers = list(answer)
    valid = numbers and all(hasattr(n, "__index__") and 0 <= n < chunks for n in numbers)
    return (
        min(numbers)
        if valid and isinstance(answer, set | frozenset)
        else numbers[0]
        if valid
        else numbers
    )


def cut(index: Index, frame: pl.DataFrame, fail: Fail) -> Iterator[tuple[int, pl.DataFrame]]:
    """The rows of each chunk that has any."""
    if frame.height:
        yield from partitioned(frame, chunks_of(index, frame, fail))


def ask_partitioner(
    partitioner: Callable[[Any, int], Any],
    keys: Iterable[Any],
    count: int,
    fail: Fail,
) -> pl.Series:
    def answers() -> Iterator[int]:
        for key in keys:
            try:
                answer = partitioner(key, count)
            except USER_ERRORS as error:
                fail(key, error)
            if not hasattr(answer, "__index__") or not 0 <= answer < count:
                raise UsageError(
                    f"The partitioner gave {show(answer)} for the key {show(key)}. "
                    f"It must give a whole number from 0 to {count - 1}."
                )
            yield operator.index(answer)

    with hash_by_value():
        return pl.Series(list(answers()), dtype=pl.UInt32)
