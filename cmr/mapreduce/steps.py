"""The steps that take one record at a time. Each is lazy, so no record waits in a buffer."""

import pickle
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

from cmr.dataflow.chunks import Piece, piece_bytes
from cmr.shipping.capture import Captured, freeze
from cmr.task.context import USER_ERRORS, Task

Function = Captured[Callable[..., Any]]


def mapped(captured: Function, records: Iterator[Any], task: Task) -> Iterator[Any]:
    function = captured.load()
    for record in records:
        try:
            result = function(record)
        except USER_ERRORS as error:
            task.reject(record, error)
        else:
            yield result


def filtered(captured: Function, records: Iterator[Any], task: Task) -> Iterator[Any]:
    function = captured.load()
    for record in records:
        try:
            if not function(record):
                continue
        except USER_ERRORS as error:
            task.reject(record, error)
        else:
            yield record


def flat_mapped(captured: Function, records: Iterator[Any], task: Task) -> Iterator[Any]:
    function = all_or_nothing(captured.load(), task)
    for record in records:
        try:
            yield from function(record)
        except USER_ERRORS as error:
            task.reject(record, error)


def all_or_nothing(
    function: Callable[..., Iterable[Any]], task: Task
) -> Callable[..., Iterable[Any]]:
    """Where a record may be skipped, one that fails halfway must leave nothing behind."""
    if not task.may_skip:
        return function
    return lambda *arguments: map(pickle.loads, [freeze(made) for made in function(*arguments)])


def first(n: int, records: Iterator[Any], task: Task) -> Iterator[Any]:
    return islice(records, n)


def counted(records: Iterator[Any], task: Task) -> Iterator[int]:
    yield sum(1 for _ in records)


def to_pieces(records: Iterator[Any], task: Task) -> Iterator[Piece]:
    """Each record is frozen as it arrives, since the function that made it may change it next."""
    limit_bytes = piece_bytes(task) // 4
    frozen: list[bytes] = []
    size = 0
    for data in map(freeze, records):
        frozen.append(data)
        size += len(data)
        if size >= limit_bytes:
            yield Piece(pickle.dumps(frozen), len(frozen))
            frozen, size = [], 0
    if frozen:
        yield Piece(pickle.dumps(frozen), len(frozen))


def from_pieces(pieces: Iterable[bytes], task: Task | None = None) -> Iterator[Any]:
    for piece in pieces:
        yield from map(pickle.loads, pickle.loads(piece))
