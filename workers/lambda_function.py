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
from cmr.worker.serve import joining


def handle(event: dict[str, Any], context: Any) -> None:
    # Task processes must find our libraries before the runtime's own boto3 and urllib3.
    os.environ["PYTHONPATH"] = str(Path(cmr.__file__).parents[1])
    asyncio.run(take_a_turn(Call.model_validate(event), context))


async def take_a_turn(call: Call, context: Any) -> None:
    fleet = os.environ["CMR_FLEET"]
    async with joining(
        current_settings(),
        say,
        name=f"{fleet}-{call.seat}-",
        idle_exit_seconds=None if call.seat == KEEPER else IDLE_SECONDS,
        built_from=os.environ["CMR_RECIPE"],
    ) as post:
        account = Account(post.workspace.store, post.workspace.url)
        turn = Turn(post, Seats(post.workspace, fleet, invoker(account, fleet)), call)
        await turn.take(context.get_remaining_time_in_millis() / 1000)
