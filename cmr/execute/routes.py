"""Where each row of a table goes, and how a shuffle's planner chooses among how many places."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import polars as pl

from cmr.execute.operators import Operator
from cmr.execute.shuffle import Partitioning, Route, by_size
from cmr.expressions.expression import Expression
from cmr.frames.checks import require
from cmr.frames.nesting import item_type
from cmr.frames.schemas import is_text
from cmr.plan.groups import names_of_keys
from cmr.shuffle.hashing import buckets
from cmr.shuffle.index import Index, chunks_of
from cmr.task.context import Task
from cmr.task.sizing import Sizing

_COMBINED_SHARE = 8
_COMBINED_FLOOR_BYTES = 64 << 20


def by_hash(
    step: str, keys: Sequence[str], frame: pl.DataFrame, count: int, task: Task
) -> pl.Series:
    require(keys, frame.columns, step)
    if not keys or count == 1:
        return pl.zeros(frame.height, pl.UInt32, eager=True)
    return buckets([frame[key] for key in keys], count)


def by_keys(keys: Sequence[Expression], frame: pl.DataFrame, count: int, task: Task) -> pl.Series:
    """Only one table's rows need agree on it, so it may hash whatever is quickest."""
    names = names_of_keys(keys, frame.schema, "group_by")
    leaves = [leaf for name in names for leaf in _leaves(frame[name].alias("key"))] * (count > 1)
    return buckets(leaves, count) if leaves else pl.zeros(frame.height, pl.UInt32, eager=True)


def _leaves(key: pl.Series) -> list[pl.Series]:
    """Columns that are equal where the keys are, and that need no Python to hash."""
    if isinstance(key.dtype, pl.Struct):
        return [leaf for field in key.struct.unnest() for leaf in _leaves(field.alias("key"))]
    if isinstance(key.dtype, pl.List | pl.Array):
        item = item_type(key.dtype)
        if item.is_integer() or is_text(item):
            return [key.cast(pl.List(pl.String)).list.join(",")]
    return [key.to_physical() if key.dtype.is_decimal() else key]


def values_in(names: Sequence[str], frame: pl.DataFrame) -> list[Any]:
    """Each row's key, for a report."""
    keys = frame[:, list(names)]
    return keys.rows() if keys.width > 1 else keys.to_series().to_list()


def values_of(keys: Sequence[Expression], frame: pl.DataFrame) -> list[Any]:
    return values_in(names_of_keys(keys, frame.schema, "group_by"), frame)


def into_index(index: Index) -> Partitioning:
    return Partitioning(partial(_by_index, index), index.chunks)


def _by_index(index: Index, frame: pl.DataFrame, count: int, task: Task) -> pl.Series:
    return chunks_of(index, frame, task.fail)


def as_declared(partitioning: Partitioning, task: Task) -> Partitioning:
    return partitioning


def as_measured(
    route: Route, input: Operator, sizing: Sizing, combined: bool, task: Task
) -> Partitioning:
    size_bytes = input.size_bytes(task)
    return by_size(route, sizing, once_combined(size_bytes) if combined else size_bytes)


def once_combined(size_bytes: int) -> int:
    """A guess. If combining shrinks less, the reducers share out each partition."""
    return max(size_bytes // _COMBINED_SHARE, min(size_bytes, _COMBINED_FLOOR_BYTES))


def if_displaced(
    input: Operator, decide: Callable[[Task], Partitioning], task: Task
) -> Partitioning | None:
    if input.is_displaced(task):
        return decide(task)
    task.decisions.append("the rows are still in order, so none move")
    return None


def unless_clustered(
    input: Operator, decide: Callable[[Task], Partitioning], task: Task
) -> Partitioning | None:
    if input.is_clustered(task):
        task.decisions.append("equal keys are together already, so no rows move")
        return None
    return decide(task)
