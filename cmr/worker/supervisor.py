"""A worker: it listens to both task queues, and does as many tasks at once as it has slots."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from math import inf
from typing import Any

from cmr.errors import DataError, ServiceError, UnavailableError
from cmr.protocol import presence, stalls
from cmr.protocol.calls import for_each
from cmr.protocol.records import TaskMessage
from cmr.protocol.usage import UsageRecorder
from cmr.protocol.view import JobView
from cmr.services.interfaces import TASK_QUEUES, Message, is_remote
from cmr.services.workspace import Workspace
from cmr.worker.attempt import GRACE_SECONDS, RENEWALS_PER_LEASE, Host
from cmr.worker.handler import FOR_ANOTHER_WORKER, PASS_ON_SECONDS, TaskHandler

OUTAGE_SECONDS = 300
"""How long a worker tolerates services that only fail, before it exits with their error."""
_REFUSAL_SECONDS = 10
_PAUSE_SECONDS = 1
_IDLE_AFTER_SECONDS = 0.25
_SPREAD_TASKS, _SPREAD_SECONDS = 2400, 1.5
_DECLINED_SECONDS = 1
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
        """A worker that is not `shared` works only on the jobs that it is told to `expect`."""
        self._workspace, self._host = workspace, host
        self._idle_exit_seconds, self._poll_seconds = idle_exit_seconds, poll_seconds
        self._handler = TaskHandler(workspace, host, shared=shared)
        self._usage = UsageRecorder(workspace, host.id, host.slots)
        self._busy_slots: set[object] = set()
        self._slot_freed = asyncio.Event()
        self._leaving, self._load_changed = host.leaving, asyncio.Event()
        self._most_busy_slots, self._idle_slots = 0, host.slots
        self._latest_task = 0
        self._joined = workspace.now()
        self._jobs_changed = asyncio.Event()
        self._message_done = asyncio.Event()
        self._next_queue: str | None = None
        """The task queue that gets the next free slot."""
        self._polling: list[str] = []
        self._failing: dict[str, tuple[float, float]] = {}  # By activity: first and last failure.
        self._error: Exception | None = None
        self._serving: list[asyncio.Task[None]] = []

    @property
    def declined(self) -> dict[str, str]:
        return self._handler.declined

    def expect(self, job: JobView) -> None:
        self._handler.keep(job)
        self._handler.foreign.discard(job.id)
        if self._handler.only is not None:
            self._handler.only.add(job.id)
            self._jobs_changed.set()

    def forget(self, job: str) -> None:
        if self._handler.only:
            self._handler.only.discard(job)

    async def until_a_job_ends(self, at_most_seconds: float) -> None:
        """Lets a script learn of the end from its own worker, sooner than by polling."""
        await _until(self._handler.job_ended, at_most_seconds)
        self._handler.job_ended.clear()

    def finish(self) -> None:
        """Take no more tasks, and leave when the running ones are done."""
        self._leaving.set()
        self._slot_freed.set()

    def stop(self, grace_seconds: float = GRACE_SECONDS) -> None:
        """Leave. A task that can split has that long to commit what it has done.

        The others are released at once, which costs them no retry.
        """
        self._host.stopping.set()
        asyncio.get_running_loop().call_later(grace_seconds, self._host.out_of_time.set)
        self.finish()

    async def run(self) -> None:
        async with self._usage.recording(self._host.lease_seconds / RENEWALS_PER_LEASE):
            await self._work()
        if self._error:
            raise self._error

    async def _work(self) -> None:
        monitors = (self._heartbeat(), self._tell_of_idle_slots())
        background = [asyncio.create_task(self._guard(monitor)) for monitor in monitors]
        try:
            listeners = (self._guard(self._listen(queue)) for queue in TASK_QUEUES)
            await asyncio.gather(*listeners, self._cut_polls_short())
            await asyncio.gather(*self._serving)
        finally:
            for running in (*background, *self._serving):
                running.cancel()
            await asyncio.wait([*background, *self._serving])
        with suppress(ServiceError):
            await presence.leave(self._workspace, self._host.id)

    async def _guard(self, work: Coroutine[Any, Any, None]) -> None:
        try:
            await work
        except Exception as error:
            self._error = self._error or error
            self.stop()

    async def _listen(self, queue: str) -> None:
        """A full worker alternates queues, or one job's maps would starve another's reduces."""
        served = False
        while not self._leaving.is_set():
            free = self._host.slots - len(self._busy_slots)
            if free <= 0 or self._next_queue not in (None, queue):
                self._next_queue = self._next_queue or (None if served else queue)
                served = False
                self._slot_freed.clear()
                await self._slot_freed.wait()
                continue
            async with self._tolerating_outages(queue):
                for message in await self._poll(queue, min(free, 10)):
                    served |= await self._start_serving(queue, message)
            if (
                self._idle_exit_seconds is not None
                and self._idle_seconds() > self._idle_exit_seconds
            ):
                self.finish()

    async def _poll(self, queue: str, limit: int) -> list[Message]:
        is_next = self._next_queue == queue  # Then the other queue waits, so do not long-poll.
        self._polling.append(queue)
        try:
            return await self._workspace.queues.receive(
                queue,
                limit,
                wait_seconds=0 if is_next else self._poll_seconds,
                hide_seconds=self._host.lease_seconds,
                unwanted=self._handler.foreign,
            )
        finally:
            self._polling.remove(queue)
            if is_next:
                self._next_queue = None
                self._slot_freed.set()

    async def _cut_polls_short(self) -> None:
        """End each long poll with a dummy message. A cancelled poll could leave a task hidden."""
        await self._leaving.wait()
        with suppress(ServiceError):
            await for_each(lambda q: self._workspace.queues.send(q, [_WAKE]), list(self._polling))

    async def _start_serving(self, queue: str, message: Message) -> bool:
        if message.body == _WAKE:
            await self._workspace.queues.acknowledge(queue, [message])
            return False
        if self._leaving.is_set() or len(self._busy_slots) >= self._host.slots:
            await self._workspace.queues.hide(queue, message, 0)  # The other queue took the slot.
            return False
        slot = object()
        self._busy_slots.add(slot)
        self._most_busy_slots = max(self._most_busy_slots, len(self._busy_slots))
        self._load_changed.set()
        serving = asyncio.create_task(self._guard(self._serve(queue, message, slot)))
        self._serving.append(serving)
        serving.add_done_callback(self._serving.remove)
        return True

    async def _serve(self, queue: str, message: Message, slot: object) -> None:
        def free_slot() -> None:
            self._busy_slots.discard(slot)
            self._load_changed.set()
            self._slot_freed.set()

        queues = self._workspace.queues
        due_seconds: float | None = _PAUSE_SECONDS
        unfit = foreign = met_before = False
        async with self._tolerating_outages("tasks"):
            try:
                task = TaskMessage.load(message.body)
                self._latest_task = max(task.number, 0)
                met_before = task.job in self._handler.foreign
                if self._handler.takes(task.job):
                    self._usage.charge(task)
                async with self._kept_hidden(queue, message, task):
                    due_seconds = await self._handler.handle(task, free_slot)
                unfit = due_seconds == FOR_ANOTHER_WORKER
                if unfit and task.job in self._handler.declined:
                    due_seconds = _DECLINED_SECONDS  # Or it would stay ahead of all other jobs.
                foreign = due_seconds is not None and not self._handler.takes(task.job)
            except DataError as error:  # Perhaps a newer worker can read it.
                self._host.say(f"Passing over a message: {error}")
                due_seconds = self._host.lease_seconds
        if due_seconds is None:
            self._message_done.set()
        if not (unfit or foreign):
            free_slot()
        with suppress(ServiceError):  # Either way, the message comes again.
            if due_seconds is None:
                await queues.acknowledge(queue, [message])
            else:
                await queues.hide(queue, message, max(due_seconds, 0))
        if unfit:  # Pause, or we would receive the message again before a fit worker could.
            await asyncio.sleep(PASS_ON_SECONDS)
        elif foreign and met_before:
            await self._work_without_a_message(free_slot)
        free_slot()

    async def _work_without_a_message(self, free_slot: Callable[[], None]) -> None:
        """SQS cannot pass over other jobs' messages, and might never get to ours.

        The task's own message stays in the queue, so another worker runs it if this one dies.
        """
        async with self._tolerating_outages("tasks"):
            with suppress(DataError):  # gc has removed the job.
                self._message_done.clear()
                if task := await self._handler.find_task():
                    self._usage.charge(task)
                    await self._handler.handle(task, free_slot)
                    self._message_done.set()
                else:  # Pause, so that the other job's workers can receive their message.
                    await _until(self._message_done, PASS_ON_SECONDS)

    @asynccontextmanager
    async def _kept_hidden(
        self, queue: str, message: Message, task: TaskMessage
    ) -> AsyncIterator[None]:
        async def extend() -> None:
            await asyncio.sleep(min(_PAUSE_SECONDS, self._host.lease_seconds / RENEWALS_PER_LEASE))
            seconds = self._host.lease_seconds
            while True:
                hidden_seconds, seconds = seconds, self._handler.lease_seconds(task.job)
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

    async def _heartbeat(self) -> None:
        workspace, host = self._workspace, self._host
        handler = self._handler
        while True:
            self._jobs_changed.clear()
            async with self._tolerating_outages("ledger"):
                await self._announce()
                await handler.release_ended_jobs()
                if not handler.attempts_running:
                    await stalls.nudge_stalled(
                        workspace, handler.open_job, host.lease_seconds, handler.takes
                    )
            await _until(self._jobs_changed, host.lease_seconds / RENEWALS_PER_LEASE)

    async def _tell_of_idle_slots(self) -> None:
        """Announce idle slots, so that running tasks split. One between two tasks is not idle."""
        while True:
            await self._load_changed.wait()
            # A whole fleet's load changes as a large stage begins, and DynamoDB limits a key's
            # writes. So workers stagger their writes by the number of their latest task.
            turn = self._latest_task % _SPREAD_TASKS if is_remote(self._workspace.url) else 0
            await asyncio.sleep(_IDLE_AFTER_SECONDS + turn / _SPREAD_TASKS * _SPREAD_SECONDS)
            idle = 0 if self._leaving.is_set() else self._host.slots - self._most_busy_slots
            if self._most_busy_slots == len(self._busy_slots):
                self._load_changed.clear()
            self._most_busy_slots = len(self._busy_slots)
            if idle != self._idle_slots:
                self._idle_slots = idle
                with suppress(ServiceError):  # The next heartbeat tells it.
                    await self._announce()

    async def _announce(self) -> None:
        workspace, host, only = self._workspace, self._host, self._handler.only
        me = presence.WorkerRow(
            id=host.id,
            slots=host.slots,
            joined=self._joined,
            until=workspace.now() + host.lease_seconds,
            declined=dict(self.declined),
            only=None if only is None else tuple(sorted(only)),
            process=workspace.processes.mine(),
            has=host.resources.has,
            free=host.resources.free,
            idle_slots=self._idle_slots,
        )
        await presence.announce(workspace, me)

    def _idle_seconds(self) -> float:
        if self._handler.attempts_running:
            return 0
        return self._workspace.now() - self._handler.last_worked

    @asynccontextmanager
    async def _tolerating_outages(self, activity: str) -> AsyncIterator[None]:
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
