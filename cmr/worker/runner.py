"""What a supervisor asks of whatever runs its tasks: child processes, or a simulation."""

from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Protocol

from cmr.protocol.records import Environment
from cmr.protocol.segments import Segment
from cmr.services.workspace import Workspace
from cmr.task.gauge import Gauge
from cmr.task.request import Answer, Declined, Request


@dataclass(frozen=True)
class Listener:
    """The supervisor's end of a task's link."""

    workspace: Workspace
    on_segments: Callable[[Sequence[Segment]], Awaitable[None]]
    on_output: Callable[[bytes], None]
    gauge: Gauge


class Runner(Protocol):
    @property
    def jobs(self) -> Collection[str]:
        """The jobs for which it holds idle processes."""

    async def release(self, job: str) -> None:
        """End a job's processes, with whatever they have loaded."""

    async def prepare(self, workspace: Workspace, environment: Environment) -> Declined | None:
        """Get ready to run a job's tasks, or say why this host cannot."""

    async def run(self, request: Request, listener: Listener) -> Answer:
        """Cancelling this stops the task at once."""
