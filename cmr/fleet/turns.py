"""One invocation of a Lambda worker: when it leaves, and whom it invokes."""

import asyncio
from contextlib import suppress
from hashlib import sha256

from cmr.errors import Error
from cmr.fleet import records, seats
from cmr.fleet.demand import Demand, tasks_left
from cmr.fleet.records import FleetRow
from cmr.fleet.seats import KEEPER, Call, Headway, Seats
from cmr.protocol import presence
from cmr.protocol.calls import for_each, persist
from cmr.worker.serve import WorkerContext

IDLE_SECONDS = 5
BARREN_TURNS = 3
_LOOK_SECONDS = 1
_RENEW_SECONDS = 5
_CLAIMING_SHARE = 0.6
_LONGEST_EXIT_SECONDS = 20

Work = dict[str, dict[int, int]]
"""By job and stage, the tasks that may run now or are running."""


class Turn:
    def __init__(self, context: WorkerContext, places: Seats, call: Call) -> None:
        self._context, self._seats, self._call = context, places, call
        self._workspace = context.workspace
        self._demand = Demand(context.workspace)
        self._unsuitable: dict[str, str] = {}

    async def take(self, seconds_left: float) -> None:
        me = self._context.host.id
        if not (await self._seats.live_fleet() and await self._seats.hold(self._call, me)):
            self._context.host.say("This invocation has no seat, and so nothing to do.")
            return
        monitors = [self._mind_the_deadline(seconds_left), self._keep_the_seat()]
        if self._call.seat == KEEPER:
            monitors.append(self._call_others())
        # If this raises, the seat lapses, and Lambda's own retry of the call takes it.
        await self._context.run(*monitors)
        headway = await persist(self._take_stock) if self._call.seat == KEEPER else Headway()
        await persist(lambda: self._seats.vacate(self._call, me, self._declined, headway))
        if self._call.seat == KEEPER:
            await persist(self._hand_over)

    @property
    def _declined(self) -> dict[str, str]:
        return self._unsuitable | self._context.worker.declined

    async def _mind_the_deadline(self, seconds_left: float) -> None:
        """Claim no task late in the turn, and hand back any that outlasts it."""
        await asyncio.sleep(seconds_left * _CLAIMING_SHARE)
        self._context.worker.finish()
        exit_seconds = min(_LONGEST_EXIT_SECONDS, seconds_left / 4)
        await asyncio.sleep(seconds_left * (1 - _CLAIMING_SHARE) - exit_seconds)
        self._context.worker.stop()

    async def _keep_the_seat(self) -> None:
        while True:
            await asyncio.sleep(_RENEW_SECONDS)
            with suppress(Error):
                fleet = await self._seats.live_fleet()
                if not (fleet and await self._seats.hold(self._call, self._context.host.id)):
                    return self._context.worker.stop()
                if self._call.seat != KEEPER and await self._demand.running_jobs():
                    await self._seats.fill(fleet, KEEPER)  # In case the keeper has died.

    async def _call_others(self) -> None:
        needed = self._workspace.now()
        while self._workspace.now() - needed < IDLE_SECONDS:
            with suppress(Error):
                if (work := await self._work()) and (fleet := await self._seats.live_fleet()):
                    needed = self._workspace.now()
                    await self._fill_seats(fleet, work)
            await asyncio.sleep(_LOOK_SECONDS)
        self._context.worker.finish()

    async def _fill_seats(self, fleet: FleetRow, work: Work) -> None:
        taken = await seats.taken(self._workspace, fleet.id)
        tasks = sum(sum(stages.values()) for stages in work.values())
        if len(taken) >= fleet.size or tasks <= len(taken) * fleet.slots:
            return
        others = sum(
            worker.slots
            for worker in await presence.live_workers(self._workspace)
            if not worker.id.startswith(fleet.id)
            and any(map(worker.takes, work.keys() - worker.declined.keys()))
        )
        wanted = min(fleet.size, -(-(tasks - others) // fleet.slots))
        vacant = [seat for seat in range(fleet.size) if seat not in taken]
        more = vacant[: max(0, wanted - len(taken))]
        await for_each(lambda seat: self._seats.fill(fleet, seat), more)

    async def _take_stock(self) -> Headway:
        """Ends the fleet if too many turns have finished nothing."""
        if not (work := await self._work()):
            return Headway()
        left, before = sha256(repr(work).encode()).hexdigest(), self._call.headway
        barren = before.barren_turns + 1 if left == before.left else 0
        if barren >= BARREN_TURNS and (fleet := await self._seats.live_fleet()):
            reason = (
                f"no task finished in {BARREN_TURNS} invocations in a row. "
                "A task may be too long for Lambda: lower split_bytes, or use EC2"
            )
            await records.end(self._workspace, fleet.id, reason)
        return Headway(left=left, barren_turns=barren)

    async def _hand_over(self) -> None:
        """After the seat is free: a submitter that found it taken had stored its job by then."""
        if await self._work() and (fleet := await self._seats.live_fleet()):
            await self._seats.fill(fleet, KEEPER)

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
                work[job.id] = await tasks_left(job)
        return work
