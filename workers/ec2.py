"""The worker of an EC2 instance. Its exit status tells the boot script whether to be replaced."""

import asyncio
import sys
import urllib.request
from contextlib import suppress
from http.client import HTTPException

from cmr.client.progress import say
from cmr.errors import Error, ServiceError
from cmr.fleet.account import Account
from cmr.fleet.demand import Demand
from cmr.fleet.ec2 import PROBATION
from cmr.fleet.needs import is_stranded
from cmr.services.workspace import Workspace
from cmr.settings import Settings
from cmr.worker.serve import WorkerContext, open_worker, stop_on_signals

INTERRUPTED = 75
_NOTICE_SECONDS = 1
_GRACE_SECONDS = 90  # Of the two minutes that a notice gives.
_LONGEST_LOOK_SECONDS = 10


def has_spot_notice(metadata_service: str) -> bool:
    """IMDSv2 answers 404 until there is one."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(method: str, path: str, headers: dict[str, str]) -> str:
        url = f"{metadata_service.rstrip('/')}/latest/{path}"
        with opener.open(
            urllib.request.Request(url, None, headers, method=method), None, 2
        ) as reply:
            return str(reply.read().decode())

    with suppress(OSError, HTTPException):
        token = ask("PUT", "api/token", {"X-aws-ec2-metadata-token-ttl-seconds": "60"})
        return bool(
            ask("GET", "meta-data/spot/instance-action", {"X-aws-ec2-metadata-token": token})
        )
    return False


async def leave_on_notice(context: WorkerContext, metadata_service: str) -> None:
    while not await asyncio.to_thread(has_spot_notice, metadata_service):  # noqa: ASYNC110
        await asyncio.sleep(_NOTICE_SECONDS)
    say("EC2 is taking this instance back. Handing its tasks over.")
    context.worker.stop(_GRACE_SECONDS)


async def is_needed(context: WorkerContext, demand: Demand) -> bool:
    """A job that waits for a machine that nobody has may wait for days."""
    has = context.host.resources.has
    for job in await demand.running_jobs():
        if job.id not in context.worker.declined and not await is_stranded(job, has):
            return True
    return False


async def leave_when_idle(context: WorkerContext, idle_seconds: float) -> None:
    """It stays through a job's narrow phases, since nothing would bring it back for a wide one."""
    demand, needed = Demand(context.workspace), context.workspace.now()
    while context.workspace.now() - needed < idle_seconds:
        await asyncio.sleep(min(_LONGEST_LOOK_SECONDS, idle_seconds / 4))
        with suppress(Error):
            if await is_needed(context, demand):
                needed = context.workspace.now()
    say(f"There has been no job for this worker for {idle_seconds:g} s.")
    context.worker.finish()


def end_probation(workspace: Workspace, group: str) -> None:
    account = Account(workspace.store, workspace.url)
    request = {"AutoScalingGroupName": group, "ScheduledActionName": PROBATION}
    try:  # Another instance may have come first.
        account.call(
            "autoscaling:DeleteScheduledAction", group, ignore=("ValidationError",), **request
        )
    except ServiceError as error:
        say(f"{error} Unless another worker can, the fleet will end early.")


async def work(workspace: str, group: str, metadata_service: str, idle_seconds: float) -> int:
    async with open_worker(Settings(workspace=workspace), say) as context:
        stop_on_signals(context.worker)
        await context.run(
            asyncio.to_thread(end_probation, context.workspace, group),
            leave_on_notice(context, metadata_service),
            leave_when_idle(context, idle_seconds),
        )
        return INTERRUPTED if context.host.stopping.is_set() else 0


if __name__ == "__main__":
    sys.exit(asyncio.run(work(sys.argv[1], sys.argv[2], sys.argv[3], float(sys.argv[4]))))
