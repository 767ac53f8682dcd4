"""The worker inside a script. It works on the jobs that the script follows, and on no other."""

import asyncio
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass, field

from cmr.client.progress import say
from cmr.errors import UnfitWorkerError
from cmr.protocol import cleanup, jobs, presence, takeovers
from cmr.protocol.calls import persist
from cmr.protocol.records import JobRow
from cmr.protocol.resources import WHERE_TO_GET_THEM, due_stages, lacking, workers_offers
from cmr.protocol.usage import JobUsage
from cmr.protocol.view import JobView
from cmr.services import meter
from cmr.services.interfaces import is_remote
from cmr.services.workspace import Workspace
from cmr.settings import Settings
from cmr.terminal import plain_output
from cmr.worker.serve import local_host
from cmr.worker.slots import Slots
from cmr.worker.supervisor import Worker
from cmr.worker.wire import Surroundings

_PATIENCE_SECONDS = 10
"""For a worker that was started together with the script."""


@dataclass
class LocalWorker:
    """The script's worker in one workspace. It stops when `jobs` is empty."""

    worker: Worker
    running: asyncio.Task[None]
    jobs: list[str] = field(default_factory=list)


class LocalWorkers:
    def __init__(self) -> None:
        self._slots: Slots | None = None
        self._by_workspace: dict[str, LocalWorker] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._following: dict[asyncio.Task[object], str] = {}

    async def warm_up(self, settings: Settings, processes: int) -> None:
        if settings.local_slots:
            self._slots_for(settings).warm_up(processes, settings.budget_bytes)

    async def follow(
        self,
        job: JobView,
        settings: Settings,
        surroundings: Surroundings | None,
        awaits_fleet: bool,
    ) -> JobRow:
        """Work, if the settings give slots, until the job has ended and been cleaned up.

        Without `surroundings` the job belongs to another script, and is only watched.
        """
        me = asyncio.current_task()
        assert me
        self._following[me] = job.id
        try:
            async with AsyncExitStack() as stack:
                local = None
                if surroundings:
                    await stack.enter_async_context(_waiting(job, settings))
                if surroundings and settings.local_slots:
                    local = stack.enter_context(self._worker_for(job, settings))
                    self._slots_for(settings).expect(job.id, surroundings)
                    stack.push_async_callback(self._slots_for(settings).release, job.id)
                row = await self._until_ended(job, local, awaits_fleet)
                await cleanup.clean_up(job, row)
            return row
        finally:
            del self._following[me]

    async def record_usage(self, usage: JobUsage) -> None:
        """Charge the job with the script's own requests. Only `close` waits for the write."""
        writing = asyncio.current_task()
        assert writing
        self._tasks.add(writing)
        writing.add_done_callback(self._tasks.discard)
        usage.take_from(meter.process)
        await usage.write()

    async def close(self, *, keep_processes: bool) -> None:
        for task, job in list(self._following.items()):
            say(f"Job {job} is not finished. To go on with it: cmr resume {job}")
            task.cancel()
        await asyncio.gather(*self._following, return_exceptions=True)
        await asyncio.gather(*self._tasks, return_exceptions=True)
        if self._slots and not keep_processes:
            self._slots.close()
            self._slots = None

    async def _until_ended(
        self, job: JobView, local: LocalWorker | None, awaits_fleet: bool
    ) -> JobRow:
        workspace = job.workspace
        # A local worker usually reports the job's end, so with one we can poll less often.
        pause_seconds = (0.2 if local else 0.05) if is_remote(workspace.url) else 0.02
        started = checked = workspace.now()
        while (row := await persist(lambda: jobs.get(workspace, job.id))).state == "running":
            seconds = min(2, max(pause_seconds, (workspace.now() - started) / 50))
            if local is None:
                await asyncio.sleep(seconds)
                continue
            if local.running.done():
                local.running.result()
            if reason := local.worker.declined.get(job.id):
                await _require_a_fit_worker(workspace, job.id, reason)
            if workspace.now() - checked > _PATIENCE_SECONDS and not awaits_fleet:
                checked = workspace.now()
                await _require_resources(job)
            await local.worker.until_a_job_ends(seconds)
        return row

    @contextmanager
    def _worker_for(self, job: JobView, settings: Settings) -> Iterator[LocalWorker]:
        url = job.workspace.url
        local = self._by_workspace.get(url)
        if local is None:
            host = local_host(settings, self._slots_for(settings), echo=_echo)
            worker = Worker(job.workspace, host, shared=False)
            local = self._by_workspace[url] = LocalWorker(worker, asyncio.create_task(worker.run()))
            self._tasks.add(local.running)
            local.running.add_done_callback(self._tasks.discard)
        local.jobs.append(job.id)
        local.worker.expect(job)
        try:
            yield local
        finally:
            local.jobs.remove(job.id)
            if not local.jobs:
                del self._by_workspace[url]
                local.worker.stop()
            elif job.id not in local.jobs:
                local.worker.forget(job.id)

    def _slots_for(self, settings: Settings) -> Slots:
        self._slots = self._slots or Slots(settings.local_slots)
        self._slots.count = settings.local_slots
        return self._slots


@asynccontextmanager
async def _waiting(job: JobView, settings: Settings) -> AsyncIterator[None]:
    renewing = asyncio.create_task(
        takeovers.keep_waiting(job.workspace, job.id, settings.lease_seconds)
    )
    try:
        yield
    except asyncio.CancelledError:
        renewing.cancel()
        await takeovers.stop_waiting(job.workspace, job.id)
        raise
    finally:
        renewing.cancel()


async def _require_a_fit_worker(workspace: Workspace, job: str, reason: str) -> None:
    workers = await presence.live_workers(workspace, job)
    if all(job in worker.declined for worker in workers):
        raise UnfitWorkerError(
            f"No worker can run job {job}. On this machine {reason}. Start `cmr worker` where "
            f"that is not so, or run `cmr cancel {job}`."
        )


async def _require_resources(job: JobView) -> None:
    """For the stages that could run now. Until then the progress line says what is lacking."""
    if due := await due_stages(job):
        for lack in lacking(due, await workers_offers(job.workspace, job.id)):
            raise UnfitWorkerError(
                f"No worker can run job {job.id}. {lack} {WHERE_TO_GET_THEM} "
                f"The job waits for that, unless you run `cmr cancel {job.id}`."
            )


def _echo(output: bytes) -> None:
    """What a function prints on the script's own machine is shown there too."""
    sys.stderr.write(plain_output(output.decode(errors="replace")))
