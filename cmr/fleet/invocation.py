"""One invocation of a Lambda worker: when it ends, and which other invocations it starts."""

import asyncio
from contextlib import suppress
from hashlib import sha256

from cmr.errors import Error
from cmr.fleet import concurrency, records
from cmr.fleet.concurrency import SCALER, ConcurrencyLeases, InvocationEvent, ScalerProgress
from cmr.fleet.demand import Demand, tasks_left
from cmr.fleet.records import FleetRow
from cmr.protocol import presence
from cmr.protocol.calls import for_each, persist
from cmr.protocol.records import TaskId
from cmr.worker.serve import WorkerContext

IDLE_SECONDS = 5
MAX_STALLED_INVOCATIONS = 3
_POLL_SECONDS = 1
_RENEW_SECONDS = 5
_CLAIMING_SHARE = 0.6
_LONGEST_EXIT_SECONDS = 20

Work = dict[str, list[TaskId]]
"""By job, the tasks that may run now or are running."""


class Invocation:
    def __init__(
        self, context: WorkerContext, leases: ConcurrencyLeases, event: InvocationEvent
    ) -> None:
        self._context, self._leases, self._event = context, leases, event
        self._workspace = context.workspace
        self._demand = Demand(context.workspace)
        self._unsuitable: dict[str, str] = {}

    async def run(self, seconds_left: float) -> None:
        me = self._context.host.id
        if not (await self._leases.live_fleet() and await self._leases.acquire(self._event, me)):
            self._context.host.say(
                "This invocation has no concurrency lease, and so nothing to do."
            )
            return
        monitors = [self._watch_deadline(seconds_left), self._renew_lease()]
        if self._event.lease == SCALER:
            monitors.append(self._scale_out())
        # If this raises, the lease lapses, and Lambda's own retry of the event acquires it.
        await self._context.run(*monitors)
        progress = (
            await persist(self._check_progress) if self._event.lease == SCALER else ScalerProgress()
        )
        await persist(lambda: self._leases.release(self._event, me, self._declined, progress))
        if self._event.lease == SCALER:
            await persist(self._start_next_scaler)

    @property
    def _declined(self) -> dict[str, str]:
        return self._unsuitable | self._context.worker.declined

    async def _watch_deadline(self, seconds_left: float) -> None:
        """Stop claiming tasks well before the deadline, and release any that cannot split."""
        await asyncio.sleep(seconds_left * _CLAIMING_SHARE)
        self._context.worker.finish()
        exit_seconds = min(_LONGEST_EXIT_SECONDS, seconds_left / 4)
        await asyncio.sleep(seconds_left * (1 - _CLAIMING_SHARE) - exit_seconds)
        self._context.worker.stop(exit_seconds / 2)

    async def _renew_lease(self) -> None:
        while True:
            await asyncio.sleep(_RENEW_SECONDS)
            with suppress(Error):
                fleet = await self._leases.live_fleet()
                if not (fleet and await self._leases.acquire(self._event, self._context.host.id)):
                    return self._context.worker.stop()
                if self._event.lease != SCALER and await self._demand.running_jobs():
                    await self._leases.start(fleet, SCALER)  # In case the scaler has died.

    async def _scale_out(self) -> None:
        needed = self._workspace.now()
        while self._workspace.now() - needed < IDLE_SECONDS:
            with suppress(Error):
                if (work := await self._work()) and (fleet := await self._leases.live_fleet()):
                    needed = self._workspace.now()
                    await self._start_workers(fleet, work)
            await asyncio.sleep(_POLL_SECONDS)
        self._context.worker.finish()

    async def _start_workers(self, fleet: FleetRow, work: Work) -> None:
        taken = await concurrency.taken(self._workspace, fleet.id)
        tasks = sum(map(len, work.values()))
        if len(taken) >= fleet.size or tasks <= len(taken) * fleet.slots:
            return
        others = sum(
            worker.slots
            for worker in await presence.live_workers(self._workspace)
            if not worker.id.startswith(fleet.id)
            and any(map(worker.takes, work.keys() - worker.declined.keys()))
        )
        wanted = min(fleet.size, -(-(tasks - others) // fleet.slots))
        free = [lease for lease in range(fleet.size) if lease not in taken]
        more = free[: max(0, wanted - len(taken))]
        await for_each(lambda lease: self._leases.start(fleet, lease), more)

    async def _check_progress(self) -> ScalerProgress:
        """Ends the fleet if too many scalers in a row have seen no task finish."""
        if not any((work := await self._work()).values()):  # None is left for this fleet.
            return ScalerProgress()
        remaining, before = sha256(repr(work).encode()).hexdigest(), self._event.progress
        stalled = before.stalled_invocations + 1 if remaining == before.remaining else 0
        if stalled >= MAX_STALLED_INVOCATIONS and (fleet := await self._leases.live_fleet()):
            reason = (
                f"no task finished in {MAX_STALLED_INVOCATIONS} invocations in a row. "
                "A task may be too long for Lambda: lower split_bytes, or use EC2"
            )
            await records.end(self._workspace, fleet.id, reason)
        return ScalerProgress(remaining=remaining, stalled_invocations=stalled)

    async def _start_next_scaler(self) -> None:
        """Only after the release: a submitter that saw the lease taken has stored its job."""
        if await self._work() and (fleet := await self._leases.live_fleet()):
            await self._leases.start(fleet, SCALER)

    async def _work(self) -> Work:
        work: Work = {}
        for job in await self._demand.running_jobs():
            if job.id in self._declined:
                continue
            if refusal := await self._context.host.runner.prepare(
                job.workspace, job.graph.environment
            ):
                self._unsuitable[job.id] = refusal.reason
            else:
                work[job.id] = await tasks_left(job, self._context.host.resources.has)
        return work
