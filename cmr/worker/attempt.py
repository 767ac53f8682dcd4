"""One attempt, from its claim until it has an answer or is no longer wanted."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from cmr.errors import Error, ServiceError
from cmr.protocol import advance, attempts, jobs, locality, presence, segments, stragglers
from cmr.protocol.records import PLAN, Attempt, Failure, Result, StagePlan, TaskId, TaskRow
from cmr.protocol.view import JobView
from cmr.task import failures
from cmr.task.request import Answer, Request
from cmr.worker.runner import Listener, Runner

RENEWALS_PER_LEASE = 3
_LOG_BYTES = 4 << 20


@dataclass(frozen=True)
class Host:
    """What all of a worker's attempts share."""

    id: str
    runner: Runner
    slots: int
    lease_seconds: float
    budget_bytes: int
    say: Callable[[str], None] = lambda _: None
    echo: Callable[[bytes], None] = lambda _: None
    stopping: asyncio.Event = field(default_factory=asyncio.Event)


class RunningAttempt:
    def __init__(
        self, host: Host, job: JobView, task: TaskId, attempt: Attempt, row: TaskRow
    ) -> None:
        self._host, self._job, self._task, self._attempt = host, job, task, attempt
        self.row = row
        """The task's, as last seen."""
        self._workspace = job.workspace
        self._log = bytearray()
        self._log_bytes = self._log_pieces = 0

    async def answer(self) -> Answer | None:
        """`None` if the worker is leaving, the job has ended or another attempt has won."""
        work = asyncio.create_task(self._work())
        racers: list[asyncio.Task[Any]] = [
            work,
            asyncio.create_task(self._watch()),
            asyncio.create_task(self._host.stopping.wait()),
        ]
        try:
            await asyncio.wait(racers, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for racer in racers:
                racer.cancel()
            await asyncio.wait(racers)
        results = [None if racer.cancelled() else racer.result() for racer in racers]
        await self._store_log()
        answer: Answer | None = results[0]
        return answer

    async def _work(self) -> Answer:
        job, task, first = self._job, self._task, len(self.row.attempts) == 1
        listener = Listener(
            self._workspace, partial(segments.send, job, task.stage), self._keep_output
        )
        try:
            if task.number == PLAN and (failure := await advance.too_many_skipped(job)):
                return failure
            request = await request_for(job, task, self._attempt.id, self._host.budget_bytes)
            answer = await self._host.runner.run(replace(request, is_first=first), listener)
            if isinstance(answer, Result) and answer.plan:
                await segments.create_queues(job, task.stage, answer.plan.partitions)
                if answer.plan.homes:
                    return answer.changed(plan=await self._with_offers(answer.plan))
            if isinstance(answer, Failure) and request.max_bad_records and task.number != PLAN:
                return failures.unskipped(answer, "the failure cannot be traced to one record")
        except Error as error:
            return failures.describe(error)
        return answer

    async def _with_offers(self, plan: StagePlan) -> StagePlan:
        workers = await presence.live_workers(self._workspace, self._job.id)
        offers = await asyncio.to_thread(locality.offer, plan.homes, workers) if workers[1:] else {}
        return plan.changed(homes=(), offers=offers)

    async def _watch(self) -> None:
        """Keep the lease, and ask for a backup if need be. Returns when there is no point."""
        workspace, job, task, attempt = self._workspace, self._job, self._task, self._attempt
        lease_seconds = attempt.until - attempt.started
        renew_seconds = lease_seconds / RENEWALS_PER_LEASE
        renewed, rivalled, allowed = attempt.started, attempt.backup, 0.0
        while True:
            look_seconds = max(
                stragglers.FIRST_LOOK_SECONDS, (workspace.now() - attempt.started) / 8
            )
            await asyncio.sleep(
                max(0, min(look_seconds, renewed + renew_seconds - workspace.now()))
            )
            now = workspace.now()
            age = now - attempt.started
            with suppress(ServiceError):  # Losing the lease is no reason to stop working.
                if not renewed <= now < renewed + renew_seconds:
                    renewed = now
                    self.row = await attempts.renew(
                        workspace, task, self.row, attempt.id, now + lease_seconds
                    )
                    job_row = await jobs.find(workspace, job.id)
                    if self.row.commit or job_row is None or job_row.state != "running":
                        return
                if rivalled:
                    if (await job.rows(task.stage, [task.number]))[0].commit:
                        return
                elif age > allowed:
                    allowed = await stragglers.seconds_allowed(job, task, age)
                    if age > allowed:
                        await advance.send(job, task.stage, [task.number], backup=True)
                        rivalled = True
                if age > 2:
                    await self._store_log()

    def _keep_output(self, output: bytes) -> None:
        self._host.echo(output)
        room = _LOG_BYTES - self._log_bytes
        if room > 0:
            self._log += output[:room]
            if len(output) >= room:
                self._log += b"\n[The log of a task is cut at 4 MiB.]\n"
        self._log_bytes += len(output)

    async def _store_log(self) -> None:
        if piece := bytes(self._log):
            url = self._job.paths.log(self._task, self._attempt.id, self._log_pieces)
            self._log_pieces += 1
            del self._log[:]
            with suppress(ServiceError):
                await asyncio.to_thread(self._workspace.store.put, url, piece)


async def request_for(job: JobView, task: TaskId, attempt: str, budget_bytes: int) -> Request:
    """Everything that a process needs to run the task, reading its segments from the spills."""
    limits = job.graph.limits
    request = Request(
        workspace=job.workspace.url,
        task=task,
        attempt=attempt,
        environment=job.graph.environment,
        budget_bytes=limits.memory_bytes or budget_bytes,
        label=f"the planning of {job.graph.stages[task.stage].name}",
        max_bad_records=limits.max_bad_records,
        limit_seconds=limits.task_seconds,
        limit_bytes=limits.memory_bytes,
    )
    if task.number == PLAN:
        return request
    assignment = await job.assignment(task.stage, task.number)
    return replace(
        request,
        label=assignment.label,
        task_count=await job.task_count(task.stage) or 0,
        part=assignment.part,
    )
