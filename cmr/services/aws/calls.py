"""Calls to SQS and DynamoDB: singly, and as batches of which a part may fail."""

import asyncio
import random
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeVar

from aiohttp import ClientError
from botocore import xform_name

from cmr.errors import UnavailableError
from cmr.services.aws.sdk import translated

T = TypeVar("T")

_BATCHES_AT_ONCE = 16
_FRUITLESS_ROUNDS = 6
_PAUSE_SECONDS = 0.05


async def call(
    client: Any, action: str, subject: str, *, ignore: tuple[str, ...] = (), **request: Any
) -> Any:
    """The reply to an action such as `sqs:CreateQueue`, or `None` for an error in `ignore`."""
    method = getattr(client, xform_name(action.partition(":")[2]))
    if action.startswith("sqs:"):
        action = action.removesuffix("Batch")  # IAM knows these only by their single forms.
    with translated(action, subject, ignore=ignore):
        try:
            return await method(**request)
        except (ClientError, TimeoutError) as error:  # aiobotocore lets some of these through.
            raise UnavailableError(f"{action} on {subject} failed ({error!r}).") from None
    return None


async def pause(setbacks: int) -> None:
    await asyncio.sleep(_PAUSE_SECONDS * 2**setbacks * random.uniform(0.5, 1))


async def submit_all(
    batches: Iterable[list[T]], submit: Callable[[list[T]], Awaitable[list[T]]], what: str
) -> None:
    """Submit several batches at once. `submit` returns the items that must be submitted again."""
    waiting = list(batches)
    shared = iter(waiting)

    async def work() -> None:
        for batch in shared:
            await _submit_whole(batch, submit, what)

    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(min(len(waiting), _BATCHES_AT_ONCE)):
                group.create_task(work())
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


async def _submit_whole(
    batch: list[T], submit: Callable[[list[T]], Awaitable[list[T]]], what: str
) -> None:
    fruitless = 0
    while left := await submit(batch):
        fruitless = fruitless + 1 if len(left) == len(batch) else 0
        if fruitless == _FRUITLESS_ROUNDS:
            raise UnavailableError(f"{what} kept putting off {len(left)} items of a batch.")
        batch = left
        await pause(fruitless)


def in_batches(items: list[T], size: int) -> list[list[T]]:
    return [items[start : start + size] for start in range(0, len(items), size)]
