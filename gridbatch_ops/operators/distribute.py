"""Distribute: each row to the chunk of its key."""

import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import chain
from typing import Any

import cloudpickle
import polars as pl

from cmr.dataflow.builder import Builder, Demand, Node, Stream
from cmr.errors import UsageError
from cmr.frames.batches import partitioned, python_slices
from cmr.shipping.capture import capture_function, python_version
from cmr.shipping.modules import local_modules
from cmr.shuffle.hashing import HASH_VERSION, buckets
from cmr.shuffle.rounds import ask_partitioner, shuffle
from cmr.task.context import Task
from gridbatch_ops.operators.base import Operator, names_of, require
from gridbatch_ops.storage.manifest import Index, Partitioner


def everywhere(key: Any, chunks: int) -> range:
    """A partitioner that places each row in every chunk."""
    return range(chunks)


def new_index(by: Any, chunks: int, partitioner: Callable[[Any, int], Any] | None) -> Index:
    index = Index(columns=names_of(by, "by"), chunks=chunks, everywhere=partitioner is everywhere)
    custom = partitioner and not index.everywhere
    return (
        index.changed(partitioner=_stored_partitioner(partitioner))
        if partitioner and custom
        else index
    )


def _stored_partitioner(function: Callable[[Any, int], Any]) -> Partitioner:
    """Pickled whole, so that the table does not depend on a module that may change or go."""
    name = capture_function(function, "partitioner").name
    registered = cloudpickle.list_registry_pickle_by_value()
    with ExitStack() as undo:
        for module in (sys.modules[m] for m in local_modules() if m not in registered):
            cloudpickle.register_pickle_by_value(module)
            undo.callback(cloudpickle.unregister_pickle_by_value, module)
        return Partitioner(name=name, python=python_version(), pickled=cloudpickle.dumps(function))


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


def chunks_of(
    index: Index, frame: pl.DataFrame, fail: Callable[[Any, BaseException], Any]
) -> pl.Series:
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


def _route(index: Index, frame: pl.DataFrame, task: Task) -> tuple[pl.DataFrame, pl.Series]:
    return frame, chunks_of(index, frame, task.fail)


def cut(
    index: Index, frame: pl.DataFrame, fail: Callable[[Any, BaseException], Any]
) -> Iterator[tuple[int, pl.DataFrame]]:
    """The rows of each chunk that has any."""
    if frame.height:
        yield from partitioned(frame, chunks_of(index, frame, fail))


def is_laid_out(stream: Stream, index: Index) -> bool:
    layout: Index | None = stream.layout
    return bool(layout and layout.columns == index.columns and layout.places_like(index))


def distributed(builder: Builder, stream: Stream, index: Index, why: str = "") -> Stream:
    """The stream in that layout. It moves only if it must."""
    if is_laid_out(stream, index):
        return replace(stream, layout=index)
    require_placeable(index)
    by = f"by {', '.join(index.columns)}{why}"
    shuffled = shuffle(builder, stream, partial(_route, index), index.chunks, by)
    return Stream(shuffled, stream.size_bytes, index, index.chunks)


def keeps_together(stream: Stream, columns: Sequence[str]) -> bool:
    """Whether rows that are equal in these columns are all in one part."""
    return stream.parts == 1 or bool(stream.layout and set(stream.layout.columns) <= set(columns))


@dataclass(eq=False)
class Distribute(Operator):
    inputs: tuple[Node] = field()
    index: Index
    """With 0 chunks if their number is left to us."""

    def key(self, builder: Builder) -> tuple[str, ...]:
        return self.index.columns

    def schema(self, builder: Builder, *inputs: pl.Schema) -> pl.Schema:
        require(self.index.columns, inputs[0], "distribute")
        return inputs[0]

    def demands(self, builder: Builder, demand: Demand) -> list[Demand]:
        return [replace(demand.needing(self.index.columns), whole=True)]

    def compile(self, builder: Builder, inputs: list[Stream], demand: Demand) -> Stream:
        (stream,) = self.narrowed(builder, inputs, demand)
        return distributed(builder, stream, self.index_for(builder, stream))

    def index_for(self, builder: Builder, stream: Stream) -> Index:
        same_key = stream.layout and stream.layout.columns == self.index.columns
        chunks = (
            stream.layout.chunks if same_key else builder.partitions(stream.size_bytes, stored=True)
        )
        return self.index.changed(chunks=self.index.chunks or chunks)
