"""What a user's function gives: whether it is finished, and how it is kept as it is now."""

import datetime as dt
import pickle
from collections.abc import AsyncIterator, Awaitable, Iterable, Iterator
from concurrent.futures import Future
from decimal import Decimal
from types import CoroutineType, GeneratorType, NoneType
from typing import Any, TypeVar

from cmr.errors import UsageError
from cmr.shipping.capture import freeze
from cmr.task.context import Task
from cmr.task.files import Piece, piece_bytes

T = TypeVar("T")
IMMUTABLE = frozenset(
    {str, bytes, int, float, complex, bool, NoneType, Decimal}
    | {dt.date, dt.datetime, dt.time, dt.timedelta}
)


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


def verdict(result: T) -> T:
    """What a filter's function gave. A generator would always count as true."""
    if isinstance(result, GeneratorType):
        raise UsageError("filter's argument must return true or false, not yield.")
    return finished(result)


def to_pieces(records: Iterator[Any], task: Task, limit_bytes: int = 0) -> Iterator[Piece]:
    """Each record is frozen as it arrives, since the function that made it may change it next."""
    limit_bytes = limit_bytes or piece_bytes(task) // 4
    frozen: list[bytes] = []
    size = 0
    for data in map(freeze, records):
        frozen.append(data)
        size += len(data)
        if size >= limit_bytes:
            yield Piece(pickle.dumps(frozen), len(frozen), memory_bytes=size)
            frozen, size = [], 0
    if frozen:
        yield Piece(pickle.dumps(frozen), len(frozen), memory_bytes=size)


def from_pieces(pieces: Iterable[bytes], task: Task | None = None) -> Iterator[Any]:
    for piece in pieces:
        yield from map(pickle.loads, pickle.loads(piece))
