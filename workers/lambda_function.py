"""The handler of a Lambda worker."""

import asyncio
import os
from pathlib import Path
from typing import Any

import cmr
from cmr.client.progress import say
from cmr.fleet.account import Account
from cmr.fleet.seats import KEEPER, Call, Seats, invoker
from cmr.fleet.turns import IDLE_SECONDS, Turn
from cmr.settings import current_settings
from cmr.worker.serve import open_worker


def handle(event: dict[str, Any], lambda_context: Any) -> None:
    # Task processes must find our libraries before the runtime's own boto3 and urllib3.
    os.environ["PYTHONPATH"] = str(Path(cmr.__file__).parents[1])
    asyncio.run(take_a_turn(Call.model_validate(event), lambda_context))


async def take_a_turn(call: Call, lambda_context: Any) -> None:
    fleet = os.environ["CMR_FLEET"]
    async with open_worker(
        current_settings(),
        say,
        name=f"{fleet}-{call.seat}-",
        idle_exit_seconds=None if call.seat == KEEPER else IDLE_SECONDS,
        built_from=os.environ["CMR_RECIPE"],
    ) as context:
        account = Account(context.workspace.store, context.workspace.url)
        turn = Turn(context, Seats(context.workspace, fleet, invoker(account, fleet)), call)
        await turn.take(lambda_context.get_remaining_time_in_millis() / 1000)
