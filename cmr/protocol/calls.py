"""Making many service calls at once, and making one until it goes through."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from itertools import islice
from typing import TypeVar

from cmr.errors import UnavailableError

T = TypeVar("T")
U = TypeVar("U")

_CALLS_AT_ONCE = 64
_PAUSES_SECONDS = (0.1, 0.5, 2, 5, 10)


async def for_each(call: Callable[[T], Awaitable[U]], items: Iterable[T]) -> list[U]:
    """Raises the first error only when the calls beside it have ended, so none is left running."""
    results: list[U] = []
    remaining = iter(items)
    while batch := list(islice(remaining, _CALLS_AT_ONCE)):
        for result in await asyncio.gather(*map(call, batch), return_exceptions=True):
            if isinstance(result, BaseException):
                raise result
            results.append(result)
    return results


async def persist(call: Callable[[], Awaitable[T]]) -> T:
    """Ride out a short outage, for a repeatable call whose failure would waste work."""
    for pause_seconds in _PAUSES_SECONDS:
        try:
            return await call()
        except UnavailableError:
            await asyncio.sleep(pause_seconds)
    return await call()
