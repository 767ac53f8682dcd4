"""Running a worker on this host."""

import asyncio
import os
import signal
import socket
from collections.abc import Callable
from contextlib import closing

from cmr.services.workspace import open_workspace
from cmr.settings import Settings, host_cores
from cmr.worker.attempt import Host
from cmr.worker.slots import Slots
from cmr.worker.supervisor import Worker

# A worker leaves only when its polls have ended, so they are short.
_POLL_SECONDS = 2


def local_host(
    settings: Settings,
    slots: Slots,
    say: Callable[[str], None] = lambda _: None,
    echo: Callable[[bytes], None] = lambda _: None,
) -> Host:
    return Host(
        id=_process_name() + os.urandom(2).hex(),
        runner=slots,
        slots=slots.count,
        lease_seconds=settings.lease_seconds,
        budget_bytes=settings.budget_bytes,
        say=say,
        echo=echo,
    )


def is_in_this_process(worker: str) -> bool:
    return worker.startswith(_process_name())


def _process_name() -> str:
    return f"{socket.gethostname()[:24]}-{os.getpid()}-"


async def serve(
    settings: Settings, *, idle_exit_seconds: float | None, say: Callable[[str], None]
) -> None:
    """Work until idle for that long, or until SIGTERM or SIGINT."""
    with closing(Slots(settings.slots or host_cores())) as slots:
        slots.warm_up(slots.count)
        async with open_workspace(settings.workspace) as workspace:
            host = local_host(settings, slots, say)
            worker = Worker(
                workspace, host, idle_exit_seconds=idle_exit_seconds, poll_seconds=_POLL_SECONDS
            )
            for stop in (signal.SIGTERM, signal.SIGINT):
                asyncio.get_running_loop().add_signal_handler(stop, worker.stop)
            say(f"Worker {host.id} joined {workspace.url} with {host.slots} slots.")
            await worker.run()
            say(f"Worker {host.id} left.")
