"""What a Lambda invocation does before it can work, and how it keeps its lease meanwhile."""

import asyncio
import time
from contextlib import suppress

from cmr.errors import Error, MissingError
from cmr.fleet import concurrency, lambda_environment, records
from cmr.fleet.concurrency import SCALER, TRIAL, InvocationEvent
from cmr.fleet.lambda_environment import OutOfTimeError, archive_url, home_of
from cmr.services.routing import RoutingStore
from cmr.services.workspace import open_workspace

_EXTEND_SECONDS = 15
_EXIT_SECONDS = 3
_TRIAL_SECONDS = 40  # The submitter's client gives up on a reply after 60.


async def unpack(workspace: str, fleet: str, event: InvocationEvent, deadline: float) -> bool:
    """Gives whether the job's environment is ready. If it never can be, the scaler ends the fleet.

    Nobody sees an asynchronous invocation fail, so a waiting script would otherwise hang.
    """
    deadline -= _EXIT_SECONDS
    limit = min(deadline, time.monotonic() + _TRIAL_SECONDS) if event.ticket == TRIAL else deadline
    arguments = RoutingStore(workspace), archive_url(workspace, fleet), home_of(fleet), limit
    extending = asyncio.create_task(_keep_reserved(workspace, fleet, event))
    try:
        await asyncio.to_thread(lambda_environment.unpack, *arguments)
        return True
    except MissingError as error:
        reason = f"{str(error).rstrip('.')}, which `cmr fleet add` would make again"
    except OutOfTimeError:
        if limit < deadline:
            return False
        reason = (
            "the job's packages were not unpacked within the function's timeout. "
            "Raise --lambda-seconds, or --lambda-megabytes, which also buys CPU"
        )
    finally:
        extending.cancel()
        await asyncio.wait([extending])
    if event.ticket == TRIAL:
        raise Error(f"{reason}.")
    if event.lease == SCALER:
        async with open_workspace(workspace) as opened:
            # A late or duplicate invocation has no reservation, and must not end the fleet.
            if await concurrency.extend_reservation(opened, fleet, event):
                await records.end(opened, fleet, reason)
                await concurrency.clear(opened, fleet)  # So that it can be woken at once.
    return False


async def _keep_reserved(workspace: str, fleet: str, event: InvocationEvent) -> None:
    """Extends the reservation, which would otherwise lapse and cause another slow cold start."""
    while True:
        await asyncio.sleep(_EXTEND_SECONDS)
        with suppress(Error):
            async with open_workspace(workspace) as opened:
                await concurrency.extend_reservation(opened, fleet, event)
