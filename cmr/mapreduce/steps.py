"""The steps that take one record at a time. Each is lazy, so no record waits in a buffer."""

import pickle
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from concurrent.futures import Future
from itertools import islice
from types import CoroutineType, GeneratorType
from typing import Any, TypeVar

from cmr.dataflow.chunks import Piece, piece_bytes
from cmr.errors import UsageError
from cmr.shipping.capture import Captured, freeze
from cmr.task.context import USER_ERRORS, Task
from cmr.task.retries import Copies, pickled_copies, retrying

T = TypeVar("T")
Function = Captured[Callable[..., Any]]


def mapped(captured: Function, records: Iterator[Any], task: Task) -> Iterator[Any]:
    function, checked = retrying(captured.load(), task), None
    for record in records:
        try:
            if type(result := function(record)) is not checked:
                checked = type(finished(result))
        except USER_ERRORS as error:
            task.reject(record, error)
        else:
            yield result


def filtered(captured: Function, records: Iterator[Any], task: Task) -> Iterator[Any]:
    function, checked = retrying(captured.load(), task), None
    for record in records:
        try:
            if not (kept := function(record)):
                continue
            if type(kept) is not checked:
                if isinstance(kept, GeneratorType):
                    raise UsageError("filter's argument must return true or false, not yield.")
                checked = type(finished(kept))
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
    function: Callable[..., Iterable[Any]], task: Task, copies: Copies = pickled_copies
) -> Callable[..., Iterable[Any]]:
    """Where a record may be skipped, one that fails halfway must leave nothing behind."""

    def whole(*arguments: Any) -> Iterable[Any]:
        return map(pickle.loads, [freeze(made) for made in finished(function(*arguments))])

    return retrying(whole, task, copies) if task.may_skip else function


def finished(result: T) -> T:
    """Refuses what only stands for a result that is still to be computed."""
    if isinstance(result, Awaitable | AsyncIterator | Future):
        if isinstance(result, CoroutineType):
            result.close()  # Or Python would warn of it as well.
        raise UsageError(
            f"The function gave a {type(result).__name__}, and not its result. "
            "Wait for that inside the function, with asyncio.run for example."
        )
    return result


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
