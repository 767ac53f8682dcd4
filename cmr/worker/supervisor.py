"""A worker: it listens to both task queues, and does as many tasks at once as it has slots."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from math import inf
from typing import Any

from cmr.errors import DataError, ServiceError, UnavailableError
from cmr.protocol import presence, stalls
from cmr.protocol.calls import for_each
from cmr.protocol.records import Order
from cmr.protocol.usage import Logbook
from cmr.protocol.view import JobView
from cmr.services.interfaces import TASK_QUEUES, Message
from cmr.services.workspace import Workspace
from cmr.worker.attempt import RENEWALS_PER_LEASE, Host
from cmr.worker.orders import PASS_ON_SECONDS, Orders

OUTAGE_SECONDS = 300
"""How long a worker bears services that only fail, before it exits with their error."""
_REFUSAL_SECONDS = 10
_PAUSE_SECONDS = 1
_WAKE = "wake"


class Worker:
    def __init__(
        self,
        workspace: Workspace,
        host: Host,
        *,
        shared: bool = True,
        idle_exit_seconds: float | None = None,
        poll_seconds: float = 1,
    ) -> None:
        """One that is not `shared` works only on the jobs that it is told to `expect`."""
        self._workspace, self._host = workspace, host
        self._idle_exit_seconds, self._poll_seconds = idle_exit_seconds, poll_seconds
        self._orders = Orders(workspace, host, shared=shared)
        self._logbook = Logbook(workspace, host.id, host.slots)
        self._seated: set[object] = set()
        self._room = asyncio.Event()
        self._leaving = asyncio.Event()
        self._jobs_changed = asyncio.Event()
        self._order_done = asyncio.Event()
        self._turn: str | None = None
        self._polling: list[str] = []
        self._failing: dict[str, tuple[float, float]] = {}  # Its first failure, and its latest.
        self._error: Exception | None = None
        self._serving: list[asyncio.Task[None]] = []

    @property
    def declined(self) -> dict[str, str]:
        return self._orders.declined

    def expect(self, job: JobView) -> None:
        self._orders.keep(job)
        self._orders.foreign.discard(job.id)
        if self._orders.only is not None:
            self._orders.only.add(job.id)
            self._jobs_changed.set()

    def forget(self, job: str) -> None:
        if self._orders.only:
            self._orders.only.discard(job)

    async def until_a_job_ends(self, at_most_seconds: float) -> None:
        """Spares a script that waits beside its worker the delay of a poll."""
        await _until(self._orders.job_ended, at_most_seconds)
        self._orders.job_ended.clear()

    def finish(self) -> None:
        """Take no more tasks, and leave when those in hand are done."""
        self._leaving.set()
        self._room.set()

    def stop(self) -> None:
        """Hand the tasks in hand back, at no cost to them, and leave."""
        self._host.stopping.set()
        self.finish()

    async def run(self) -> None:
        async with self._logbook.kept(self._host.lease_seconds / RENEWALS_PER_LEASE):
            await self._work()
        if self._error:
            raise self._error

    async def _work(self) -> None:
        tending = asyncio.create_task(self._guard(self._tend()))
        try:
            listeners = (self._guard(self._listen(queue)) for queue in TASK_QUEUES)
            await asyncio.gather(*listeners, self._cut_polls_short())
            await asyncio.gather(*self._serving)
        finally:
            for task in (tending, *self._serving):
                task.cancel()
            await asyncio.wait([tending, *self._serving])
        with suppress(ServiceError):
            await presence.leave(self._workspace, self._host.id)

    async def _guard(self, work: Coroutine[Any, Any, None]) -> None:
        try:
            await work
        except Exception as error:
            self._error = self._error or error
            self.stop()

    async def _listen(self, queue: str) -> None:
        """On a full worker the queues take turns, or one job's maps starve another's reduces."""
        served = False
        while not self._leaving.is_set():
            free = self._host.slots - len(self._seated)
            if free <= 0 or self._turn not in (None, queue):
                self._turn = self._turn or (None if served else queue)
                served = False
                self._room.clear()
                await self._room.wait()
                continue
            async with self._bearing_outages(queue):
                for message in await self._poll(queue, min(free, 10)):
                    served |= await self._seat(queue, message)
            if (
                self._idle_exit_seconds is not None
                and self._idle_seconds() > self._idle_exit_seconds
            ):
                self.finish()

    async def _poll(self, queue: str, limit: int) -> list[Message]:
        in_turn = self._turn == queue  # The other queue waits meanwhile, so this must be brief.
        self._polling.append(queue)
        try:
            return await self._workspace.queues.receive(
                queue,
                limit,
                wait_seconds=0 if in_turn else self._poll_seconds,
                hide_seconds=self._host.lease_seconds,
                unwanted=self._orders.foreign,
            )
        finally:
            self._polling.remove(queue)
            if in_turn:
                self._turn = None
                self._room.set()

    async def _cut_polls_short(self) -> None:
        """A poll is never abandoned, or the message that it took would stay hidden. So feed it."""
        await self._leaving.wait()
        with suppress(ServiceError):
            await for_each(lambda q: self._workspace.queues.send(q, [_WAKE]), list(self._polling))

    async def _seat(self, queue: str, message: Message) -> bool:
        if message.body == _WAKE:
            await self._workspace.queues.acknowledge(queue, [message])
            return False
        if self._leaving.is_set() or len(self._seated) >= self._host.slots:
            await self._workspace.queues.hide(queue, message, 0)  # The other queue took the slot.
            return False
        seat = object()
        self._seated.add(seat)
        serving = asyncio.create_task(self._guard(self._serve(queue, message, seat)))
        self._serving.append(serving)
        serving.add_done_callback(self._serving.remove)
        return True

    async def _serve(self, queue: str, message: Message, seat: object) -> None:
        def free_slot() -> None:
            self._seated.discard(seat)
            self._room.set()

        queues = self._workspace.queues
        due_seconds: float | None = _PAUSE_SECONDS
        unfit = foreign = met_before = False
        async with self._bearing_outages("tasks"):
            try:
                order = Order.load(message.body)
                met_before = order.job in self._orders.foreign
                if self._orders.takes(order.job):
                    self._logbook.charge(order)
                async with self._kept_hidden(queue, message, order):
                    due_seconds = await self._orders.obey(order, free_slot)
                unfit = due_seconds is not None and order.job in self.declined
                foreign = due_seconds is not None and not self._orders.takes(order.job)
            except DataError as error:  # Perhaps a newer worker can read it.
                self._host.say(f"Passing over a message: {error}")
                due_seconds = self._host.lease_seconds
        if due_seconds is None:
            self._order_done.set()
        if not (unfit or foreign):
            free_slot()
        with suppress(ServiceError):  # Either way, the message comes again.
            if due_seconds is None:
                await queues.acknowledge(queue, [message])
            else:
                await queues.hide(queue, message, due_seconds)
        if unfit:  # Stand back, or we would take it again before a fit worker could.
            await asyncio.sleep(PASS_ON_SECONDS)
        elif foreign and met_before:
            await self._work_without_a_message(free_slot)
        free_slot()

    async def _work_without_a_message(self, free_slot: Callable[[], None]) -> None:
        """SQS cannot pass over other jobs' messages, and might never get to ours.

        The task's own message stays in the queue, so another worker runs it if this one dies.
        """
        async with self._bearing_outages("tasks"):
            with suppress(DataError):  # gc has removed the job.
                self._order_done.clear()
                if order := await self._orders.find_order():
                    self._logbook.charge(order)
                    await self._orders.obey(order, free_slot)
                    self._order_done.set()
                else:  # Stand back, so that the other job's workers can have its message.
                    await _until(self._order_done, PASS_ON_SECONDS)

    @asynccontextmanager
    async def _kept_hidden(self, queue: str, message: Message, order: Order) -> AsyncIterator[None]:
        async def extend() -> None:
            await asyncio.sleep(min(_PAUSE_SECONDS, self._host.lease_seconds / RENEWALS_PER_LEASE))
            seconds = self._host.lease_seconds
            while True:
                hidden_seconds, seconds = seconds, self._orders.lease_seconds(order.job)
                if seconds == hidden_seconds:
                    await asyncio.sleep(seconds / RENEWALS_PER_LEASE)
                # If this fails, as SQS makes it after 12 hours, the lease still turns others away.
                with suppress(ServiceError):
                    await self._workspace.queues.hide(queue, message, seconds)

        extending = asyncio.create_task(extend())
        try:
            yield
        finally:
            extending.cancel()

    async def _tend(self) -> None:
        workspace, host = self._workspace, self._host
        joined = workspace.now()
        orders = self._orders
        while True:
            self._jobs_changed.clear()
            async with self._bearing_outages("ledger"):
                me = presence.WorkerRow(
                    id=host.id,
                    slots=host.slots,
                    joined=joined,
                    until=workspace.now() + host.lease_seconds,
                    declined=dict(self.declined),
                    only=None if orders.only is None else tuple(sorted(orders.only)),
                    process=workspace.processes.mine(),
                )
                await presence.announce(workspace, me)
                await orders.release_ended_jobs()
                if not orders.attempts_running:
                    await stalls.nudge_stalled(
                        workspace, orders.open_job, host.lease_seconds, orders.takes
                    )
            await _until(self._jobs_changed, host.lease_seconds / RENEWALS_PER_LEASE)

    def _idle_seconds(self) -> float:
        if self._orders.attempts_running:
            return 0
        return self._workspace.now() - self._orders.last_worked

    @asynccontextmanager
    async def _bearing_outages(self, activity: str) -> AsyncIterator[None]:
        """Pause after a service fails, and give up when one activity has done nothing else."""
        began = self._workspace.now()
        try:
            yield
        except ServiceError as error:
            now = self._workspace.now()
            since, latest = self._failing.get(activity, (now, -inf))
            if began - latest > 2 * self._host.lease_seconds + _PAUSE_SECONDS:  # A new outage.
                self._host.say(f"{error} Trying again.")
                since = now
            self._failing[activity] = since, now
            passing = isinstance(error, UnavailableError)
            if now - since > (OUTAGE_SECONDS if passing else _REFUSAL_SECONDS):
                raise
            await asyncio.sleep(_PAUSE_SECONDS)
        else:
            self._failing.pop(activity, None)


async def _until(event: asyncio.Event, at_most_seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(at_most_seconds):
            await event.wait()
