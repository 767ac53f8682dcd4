"""Opening the queues and the ledger of a workspace on AWS."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

import aioboto3
from aiobotocore.config import AioConfig

from cmr.services.aws.dynamodb import DynamoLedger
from cmr.services.aws.metering import metered
from cmr.services.aws.names import queue_prefix, resource_name
from cmr.services.aws.sdk import CLIENT_OPTIONS, configured_region, translated
from cmr.services.aws.sqs import LONGEST_POLL_SECONDS, SqsQueues
from cmr.services.interfaces import Ledger, Queues

_REPLY_SECONDS = 10


@asynccontextmanager
async def connect(url: str, region: str | None) -> AsyncIterator[tuple[Queues, Ledger]]:
    async with AsyncExitStack() as clients:

        async def client(service: str, read_timeout: int) -> Any:
            config = AioConfig(**CLIENT_OPTIONS, read_timeout=read_timeout)
            where = region or configured_region(session)
            opening = session.client(service, where, config=config)
            return metered(await clients.enter_async_context(opening))

        with translated("Signing in to AWS", url):
            session = aioboto3.Session()
            sqs = await client("sqs", LONGEST_POLL_SECONDS + _REPLY_SECONDS)
            dynamodb = await client("dynamodb", _REPLY_SECONDS)
        yield SqsQueues(sqs, queue_prefix(url)), DynamoLedger(dynamodb, resource_name(url))
