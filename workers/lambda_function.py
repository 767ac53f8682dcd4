"""The handler of a Lambda worker."""

import asyncio
import os
from pathlib import Path
from typing import Any

import cmr
from cmr.client.progress import say
from cmr.fleet.account import Account
from cmr.fleet.concurrency import SCALER, ConcurrencyLeases, InvocationEvent, invoker
from cmr.fleet.invocation import IDLE_SECONDS, Invocation
from cmr.settings import current_settings
from cmr.worker.serve import open_worker


def handle(event: dict[str, Any], lambda_context: Any) -> None:
    # Task processes must find our libraries before the runtime's own boto3 and urllib3.
    os.environ["PYTHONPATH"] = str(Path(cmr.__file__).parents[1])
    asyncio.run(run_invocation(InvocationEvent.model_validate(event), lambda_context))


async def run_invocation(event: InvocationEvent, lambda_context: Any) -> None:
    fleet = os.environ["CMR_FLEET"]
    async with open_worker(
        current_settings(),
        say,
        name=f"{fleet}-{event.lease}-",
        idle_exit_seconds=None if event.lease == SCALER else IDLE_SECONDS,
        built_from=os.environ["CMR_RECIPE"],
    ) as context:
        account = Account(context.workspace.store, context.workspace.url)
        invocation = Invocation(
            context, ConcurrencyLeases(context.workspace, fleet, invoker(account, fleet)), event
        )
        await invocation.run(lambda_context.get_remaining_time_in_millis() / 1000)
