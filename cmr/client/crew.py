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
from cmr.protocol.usage import Account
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


@dataclass
class Shift:
    worker: Worker
    running: asyncio.Task[None]
    jobs: list[str] = field(default_factory=list)


class Crew:
    def __init__(self) -> None:
        self._slots: Slots | None = None
        self._shifts: dict[str, Shift] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._following: dict[asyncio.Task[object], str] = {}

    async def warm_up(self, settings: Settings, processes: int) -> None:
        if settings.local_slots:
            self._slots_for(settings).warm_up(processes, settings.budget_bytes)

    async def follow(
        self, job: JobView, settings: Settings, surroundings: Surroundings | None
    ) -> JobRow:
        """Work, if the settings give slots, until the job has ended and been cleaned up.

        Without surroundings it only watches, and the job is none of this script's.
        """
        me = asyncio.current_task()
        assert me
        self._following[me] = job.id
        try:
            async with AsyncExitStack() as stack:
                shift = None
                if surroundings:
                    await stack.enter_async_context(_waiting(job, settings))
                if surroundings and settings.local_slots:
                    shift = stack.enter_context(self._shift(job, settings))
                    self._slots_for(settings).expect(job.id, surroundings)
                    stack.push_async_callback(self._slots_for(settings).release, job.id)
                row = await self._until_ended(job, shift)
                await cleanup.clean_up(job, row)
            return row
        finally:
            del self._following[me]

    async def record_usage(self, account: Account) -> None:
        """Charge it with the script's own requests. Only `dismiss` need wait for the write."""
        writing = asyncio.current_task()
        assert writing
        self._tasks.add(writing)
        writing.add_done_callback(self._tasks.discard)
        account.take_from(meter.process)
        await account.write()

    async def dismiss(self, *, keep_processes: bool) -> None:
        for task, job in list(self._following.items()):
            say(f"Job {job} is not finished. To go on with it: cmr resume {job}")
            task.cancel()
        await asyncio.gather(*self._following, return_exceptions=True)
        await asyncio.gather(*self._tasks, return_exceptions=True)
        if self._slots and not keep_processes:
            self._slots.close()
            self._slots = None

    async def _until_ended(self, job: JobView, shift: Shift | None) -> JobRow:
        workspace = job.workspace
        # Our own worker usually tells of the end, so with one there is less need to look.
        pause_seconds = (0.2 if shift else 0.05) if is_remote(workspace.url) else 0.02
        started = workspace.now()
        while (row := await persist(lambda: jobs.get(workspace, job.id))).state == "running":
            seconds = min(2, max(pause_seconds, (workspace.now() - started) / 50))
            if shift is None:
                await asyncio.sleep(seconds)
                continue
            if shift.running.done():
                shift.running.result()
            if reason := shift.worker.declined.get(job.id):
                await _require_a_fit_worker(workspace, job.id, reason)
            await shift.worker.until_a_job_ends(seconds)
        return row

    @contextmanager
    def _shift(self, job: JobView, settings: Settings) -> Iterator[Shift]:
        url = job.workspace.url
        shift = self._shifts.get(url)
        if shift is None:
            host = local_host(settings, self._slots_for(settings), echo=_echo)
            worker = Worker(job.workspace, host, shared=False)
            shift = self._shifts[url] = Shift(worker, asyncio.create_task(worker.run()))
            self._tasks.add(shift.running)
            shift.running.add_done_callback(self._tasks.discard)
        shift.jobs.append(job.id)
        shift.worker.expect(job)
        try:
            yield shift
        finally:
            shift.jobs.remove(job.id)
            if not shift.jobs:
                del self._shifts[url]
                shift.worker.stop()
            elif job.id not in shift.jobs:
                shift.worker.forget(job.id)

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


def _echo(output: bytes) -> None:
    """What a function prints on the script's own machine is shown there too."""
    sys.stderr.write(plain_output(output.decode(errors="replace")))
