"""Which workers are alive. Only status, hints and takeovers read this: no answer depends on it."""

from math import inf

from pydantic import Field

from cmr.protocol import names
from cmr.protocol.records import Resources
from cmr.services.interfaces import LedgerKey
from cmr.services.records import VersionedModel, update
from cmr.services.workspace import Workspace

_LOOKS_PER_SECOND = 20


class WorkerRow(VersionedModel):
    id: str
    slots: int
    joined: float
    until: float
    declined: dict[str, str] = Field(default_factory=dict)
    """The jobs that it cannot run, and why."""
    only: tuple[str, ...] | None = None
    """For a script's own worker, the script's jobs. A shared worker takes any."""
    process: str = ""
    has: Resources = Field(default_factory=Resources)
    free: Resources = Field(default_factory=Resources)
    idle_slots: int = 0

    def takes(self, job: str) -> bool:
        return self.only is None or job in self.only


class Census:
    """A worker's cached list of the live workers. The more there are, the less often it is read."""

    def __init__(self) -> None:
        self._workers: list[WorkerRow] = []
        self._taken = -inf

    async def workers(self, workspace: Workspace) -> list[WorkerRow]:
        if abs(workspace.now() - self._taken) * _LOOKS_PER_SECOND >= max(len(self._workers), 4):
            self._taken = workspace.now()
            self._workers = await live_workers(workspace)
        return self._workers


async def announce(workspace: Workspace, worker: WorkerRow) -> None:
    await update(workspace.ledger, LedgerKey(names.WORKERS, worker.id), WorkerRow, lambda _: worker)


async def leave(workspace: Workspace, worker: str) -> None:
    await workspace.ledger.delete([LedgerKey(names.WORKERS, worker)])


async def live_workers(workspace: Workspace, job: str | None = None) -> list[WorkerRow]:
    """All of them, or those that would take that job."""
    return [
        worker
        for worker in await all_workers(workspace)
        if not workspace.is_gone(worker.process, worker.until) and (not job or worker.takes(job))
    ]


async def forget_silent(workspace: Workspace) -> None:
    silent = [worker for worker in await all_workers(workspace) if worker.until <= workspace.now()]
    await workspace.ledger.delete([LedgerKey(names.WORKERS, worker.id) for worker in silent])


async def all_workers(workspace: Workspace) -> list[WorkerRow]:
    return [WorkerRow.load(text) for text in (await workspace.ledger.rows(names.WORKERS)).values()]
