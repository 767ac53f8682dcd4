"""Queues on SQS."""

import asyncio
import math
from collections.abc import Container, Iterator, Sequence
from contextlib import suppress
from typing import Any

from cmr.errors import MissingError, UnavailableError, UsageError
from cmr.services.aws.calls import call, in_batches, pause, submit_all
from cmr.services.aws.refusals import refusal
from cmr.services.interfaces import INPUT_QUEUE, MAX_MESSAGE_BYTES, Message

LONGEST_POLL_SECONDS = 20
_LONGEST_HIDE_SECONDS = 12 * 3600
_BATCH_MESSAGES = 10
_CREATIONS_AT_ONCE = 8
_CREATION_ROUNDS = 4
# A new queue may deny its own existence for a second.
_NOT_READY_PAUSES_SECONDS = (0.1, 0.4, 0.5, 0.5)
_ATTRIBUTES = {
    "MessageRetentionPeriod": str(14 * 24 * 3600),
    "MaximumMessageSize": str(MAX_MESSAGE_BYTES),
    "SqsManagedSseEnabled": "true",
}
_GONE = ("QueueDoesNotExist",)
# SQS calls a receipt an invalid parameter once it has expired, or cannot be hidden for longer.
_STALE = (
    *_GONE,
    "ReceiptHandleIsInvalid",
    "InvalidIdFormat",
    "MessageNotInflight",
    "InvalidParameterValue",
    "InvalidParameterValueException",
)


class SqsQueues:
    def __init__(self, client: Any, prefix: str) -> None:
        self._client = client
        self._prefix = prefix
        self._creations = asyncio.Semaphore(_CREATIONS_AT_ONCE)
        self._lookup = asyncio.Lock()
        self._url_prefix = ""

    async def create(self, queue: str) -> None:
        # A shuffle makes hundreds of queues at once, which SQS throttles for longer than the
        # SDK's own retries last.
        async with self._creations:
            for setbacks in range(_CREATION_ROUNDS - 1):
                with suppress(UnavailableError):
                    return await self._create(self._prefix + queue)
                await pause(setbacks + 3)
            return await self._create(self._prefix + queue)

    async def _create(self, name: str) -> None:
        request: dict[str, Any] = {"QueueName": name, "Attributes": _ATTRIBUTES}
        await call(self._client, "sqs:CreateQueue", name, ignore=("QueueNameExists",), **request)

    async def drop(self, queue: str) -> None:
        await self._call("sqs:DeleteQueue", queue, ignore=_GONE)

    async def names(self, prefix: str) -> list[str]:
        # Without MaxResults, SQS stops at 1,000 and does not say that there are more.
        request: dict[str, Any] = {"QueueNamePrefix": self._prefix + prefix, "MaxResults": 1000}
        urls = []
        while True:
            page = await call(self._client, "sqs:ListQueues", f"{self._prefix}*", **request)
            urls += page.get("QueueUrls", [])
            if not page.get("NextToken"):
                return sorted(url.rpartition("/")[2].removeprefix(self._prefix) for url in urls)
            request["NextToken"] = page["NextToken"]

    async def address(self, queue: str) -> str:
        # SQS gives the first URL. The others of an account and region differ only in the name.
        async with self._lookup:
            if not self._url_prefix:
                name = self._prefix + INPUT_QUEUE
                reply = await call(self._client, "sqs:GetQueueUrl", name, QueueName=name)
                self._url_prefix = reply["QueueUrl"].removesuffix(INPUT_QUEUE)
        return self._url_prefix + queue

    async def send(self, queue: str, bodies: Sequence[str], group: str = "") -> None:
        tenant = {"MessageGroupId": group} if group else {}  # It makes a standard queue fair.

        async def submit(batch: list[str]) -> list[str]:
            entries = [{"Id": str(n), "MessageBody": body} | tenant for n, body in enumerate(batch)]
            reply = await self._call_when_ready("sqs:SendMessageBatch", queue, Entries=entries)
            return [batch[n] for n in self._to_repeat("sqs:SendMessage", queue, reply)]

        await submit_all(_fitting_batches(bodies), submit, f"The queue {self._prefix}{queue}")

    async def receive(
        self,
        queue: str,
        limit: int,
        *,
        wait_seconds: float,
        hide_seconds: float,
        unwanted: Container[str] = (),
    ) -> list[Message]:
        reply = await self._call_when_ready(
            "sqs:ReceiveMessage",
            queue,
            MaxNumberOfMessages=min(limit, _BATCH_MESSAGES),
            WaitTimeSeconds=_whole(wait_seconds, LONGEST_POLL_SECONDS),
            VisibilityTimeout=_whole(hide_seconds, _LONGEST_HIDE_SECONDS),
        )
        return [Message(got["Body"], got["ReceiptHandle"]) for got in reply.get("Messages", [])]

    async def hide(self, queue: str, message: Message, seconds: float) -> None:
        await self._call(
            "sqs:ChangeMessageVisibility",
            queue,
            ignore=_STALE,
            ReceiptHandle=message.receipt,
            VisibilityTimeout=_whole(seconds, _LONGEST_HIDE_SECONDS),
        )

    async def acknowledge(self, queue: str, messages: Sequence[Message]) -> None:
        async def submit(batch: list[Message]) -> list[Message]:
            entries = [{"Id": str(n), "ReceiptHandle": m.receipt} for n, m in enumerate(batch)]
            reply = await self._call("sqs:DeleteMessageBatch", queue, ignore=_GONE, Entries=entries)
            repeats = self._to_repeat("sqs:DeleteMessage", queue, reply or {}, ignore=_STALE)
            return [batch[n] for n in repeats]

        batches = in_batches(list(messages), _BATCH_MESSAGES)
        await submit_all(batches, submit, f"The queue {self._prefix}{queue}")

    async def _call(self, action: str, queue: str, **request: Any) -> Any:
        url = await self.address(queue)
        return await call(self._client, action, self._prefix + queue, QueueUrl=url, **request)

    async def _call_when_ready(self, action: str, queue: str, **request: Any) -> Any:
        for seconds in _NOT_READY_PAUSES_SECONDS:
            with suppress(MissingError):
                return await self._call(action, queue, **request)
            await asyncio.sleep(seconds)
        return await self._call(action, queue, **request)

    def _to_repeat(
        self, action: str, queue: str, reply: Any, ignore: tuple[str, ...] = ()
    ) -> list[int]:
        """The places in a batch of the entries that failed, and may succeed if sent again."""
        failures = [entry for entry in reply.get("Failed", []) if entry["Code"] not in ignore]
        for entry in failures:
            status = 400 if entry["SenderFault"] else 500
            subject = self._prefix + queue
            error = refusal(action, subject, status, entry["Code"], entry.get("Message", ""))
            if not isinstance(error, UnavailableError):
                raise error
        return [int(entry["Id"]) for entry in failures]


def _fitting_batches(bodies: Sequence[str]) -> Iterator[list[str]]:
    """The limit on the bytes of one message is also the limit on a batch."""
    batch: list[str] = []
    batch_bytes = 0
    for body in bodies:
        size = len(body.encode())
        if not 0 < size <= MAX_MESSAGE_BYTES:
            raise UsageError(f"A message holds 1 to {MAX_MESSAGE_BYTES:,} bytes, not {size:,}.")
        if len(batch) == _BATCH_MESSAGES or batch_bytes + size > MAX_MESSAGE_BYTES:
            yield batch
            batch, batch_bytes = [], 0
        batch.append(body)
        batch_bytes += size
    if batch:
        yield batch


def _whole(seconds: float, most: int) -> int:
    return math.ceil(min(max(seconds, 0), most))
