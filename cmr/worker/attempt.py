"""One attempt, from its claim until it has an answer or is no longer wanted."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from cmr.errors import Error, ServiceError
from cmr.protocol import (
    advance,
    attempts,
    jobs,
    locality,
    presence,
    resources,
    segments,
    stragglers,
)
from cmr.protocol.records import (
    PLAN,
    Attempt,
    Failure,
    Result,
    StagePlan,
    Suspects,
    TaskId,
    TaskRow,
)
from cmr.protocol.view import JobView
from cmr.task import failures
from cmr.task.gauge import Gauge
from cmr.task.request import Answer, Grant, Request, Share
from cmr.worker.forecast import Forecast
from cmr.worker.resources import ResourcePool
from cmr.worker.runner import Listener, Runner

RENEWALS_PER_LEASE = 3
GRACE_SECONDS = 8
"""`docker stop` kills after 10."""
_LOOK_FOR_IDLE_SLOTS_SECONDS = 1
_LOG_BYTES = 4 << 20
_PRINTED_BYTES = 2000


@dataclass(frozen=True)
class Host:
    """What all of a worker's attempts share."""

    id: str
    runner: Runner
    slots: int
    lease_seconds: float
    budget_bytes: int
    resources: ResourcePool = field(default_factory=ResourcePool)
    say: Callable[[str], None] = lambda _: None
    echo: Callable[[bytes], None] = lambda _: None
    stopping: asyncio.Event = field(default_factory=asyncio.Event)
    leaving: asyncio.Event = field(default_factory=asyncio.Event)
    """The worker takes no more tasks. Running tasks that can stop early do."""
    out_of_time: asyncio.Event = field(default_factory=asyncio.Event)
    census: presence.Census = field(default_factory=presence.Census)


class RunningAttempt:
    def __init__(
        self, host: Host, job: JobView, task: TaskId, attempt: Attempt, row: TaskRow, grant: Grant
    ) -> None:
        self._host, self._job, self._task, self._attempt = host, job, task, attempt
        self.row = row
        """The task's ledger row, as last seen."""
        self._workspace, self._grant = job.workspace, grant
        self._stage, self._gauge = job.graph.stages[task.stage], Gauge()
        self._record_seconds = 0.0
        """For a child task, its parent's time for each record."""
        self._log, self._printed = bytearray(), b""
        self._log_bytes = self._log_pieces = 0

    async def answer(self) -> Answer | None:
        """`None` if the worker is leaving, the job has ended or another attempt has won."""
        work = asyncio.create_task(self._work())
        racers: list[asyncio.Task[Any]] = [
            work,
            asyncio.create_task(self._watch()),
            asyncio.create_task(self._until_stopping()),
        ]
        try:
            await asyncio.wait(racers, return_when=asyncio.FIRST_COMPLETED)
            if not (work.done() or self.row.commit) and self._is_worth_keeping():
                racers.append(asyncio.create_task(self._grace()))
                await asyncio.wait([work, racers[-1]], return_when=asyncio.FIRST_COMPLETED)
        finally:
            for racer in racers:
                racer.cancel()
            await asyncio.wait(racers)
        results = [None if racer.cancelled() else racer.result() for racer in racers]
        await self._store_log()
        answer: Answer | None = results[0]
        return answer

    async def _until_stopping(self) -> None:
        await self._host.leaving.wait()
        self._gauge.must_stop = True
        await self._host.stopping.wait()

    def _is_worth_keeping(self) -> bool:
        long = self._workspace.now() - self._attempt.started > GRACE_SECONDS
        return bool(self._gauge.record_seconds or (long and self._gauge.may_split))

    async def _grace(self) -> None:
        """Wait while the task finishes its current records, and commits those that it has done."""
        self._gauge.must_stop = True
        if self._host.stopping.is_set():
            await self._host.out_of_time.wait()
        else:
            await asyncio.sleep(GRACE_SECONDS)

    async def _work(self) -> Answer:
        job, task, row = self._job, self._task, self.row
        send = partial(segments.send, job, task.stage)
        listener = Listener(self._workspace, send, self._keep_output, self._gauge)
        failed = len(attempts.failed_in(row, self._attempt.epoch))
        try:
            if task.number == PLAN and (failure := await advance.too_many_skipped(job)):
                return failure
            request = await request_for(job, task, self._attempt.id, self._host.budget_bytes)
            self._record_seconds = request.share.record_seconds if request.share else 0
            request = replace(
                request,
                is_first=len(row.attempts) == 1 and not task.path,
                failures=failed,
                earlier_failure=row.failure if failed else None,
                grant=self._grant,
            )
            answer = await self._host.runner.run(request, listener)
            if isinstance(answer, Result) and answer.plan:
                await segments.create_queues(job, task.stage, answer.plan.partitions)
                if answer.plan.homes:
                    return answer.changed(plan=await self._with_offers(answer.plan))
            if isinstance(answer, Failure):
                # The traceback of a death is its last output already.
                printed = "" if answer.is_death else self._printed.decode(errors="replace")
                answer = answer.changed(suspects=self._suspects(answer), printed=printed)
                skips = request.max_bad_records and task.number != PLAN
                if skips and not (
                    answer.suspects
                    and answer.suspects.are_blamed
                    and failed + 1 < attempts.MAX_FAILURES
                ):
                    return failures.unskipped(answer, "the failure cannot be traced to one record")
        except Error as error:
            return failures.describe(error)
        return answer

    def _suspects(self, failure: Failure) -> Suspects | None:
        gauge = self._gauge
        gate, start, stop = map(int, (gauge.gate, gauge.position, gauge.horizon))
        excused = gauge.loading or (failure.kind == "timeout" and gauge.met_an_outage)
        if failure.is_death and stop > start and not excused:
            return Suspects(gate, start, stop)
        return Suspects(gate, start, start) if gauge.record_seconds else None

    async def _with_offers(self, plan: StagePlan) -> StagePlan:
        workers = await presence.live_workers(self._workspace, self._job.id)
        offers = await asyncio.to_thread(locality.offer, plan.homes, workers) if workers[1:] else {}
        return plan.changed(homes=(), offers=offers)

    async def _watch(self) -> None:
        """Keep the lease, and ask for a backup if need be. Returns once the task or job ends."""
        workspace, job, task, attempt = self._workspace, self._job, self._task, self._attempt
        lease_seconds = attempt.until - attempt.started
        renew_seconds = lease_seconds / RENEWALS_PER_LEASE
        renewed, has_backup, allowed = attempt.started, attempt.backup, 0.0
        gauge, advanced, horizon = self._gauge, attempt.started, 0.0
        forecast = Forecast(gauge)
        while True:
            look_seconds = max(
                stragglers.FIRST_LOOK_SECONDS, (workspace.now() - attempt.started) / 8
            )
            if gauge.may_split:
                look_seconds = min(look_seconds, _LOOK_FOR_IDLE_SLOTS_SECONDS)
            await asyncio.sleep(
                max(0, min(look_seconds, renewed + renew_seconds - workspace.now()))
            )
            now = workspace.now()
            age = now - attempt.started
            forecast.look(now)
            with suppress(ServiceError):  # Losing the lease is no reason to stop working.
                if not renewed <= now < renewed + renew_seconds:
                    renewed = now
                    self.row = await attempts.renew(
                        workspace,
                        task,
                        self.row,
                        attempt.id,
                        now + lease_seconds,
                        forecast.report(now),
                    )
                    job_row = await jobs.find(workspace, job.id)
                    if self.row.commit or job_row is None or job_row.state != "running":
                        return
                if gauge.horizon != horizon:
                    advanced, horizon = now, gauge.horizon
                if gauge.record_seconds:
                    workers = await self._host.census.workers(workspace)
                    gauge.idle_slots = resources.idle_slots(workers, job.id, self._stage.needs)
                if has_backup:
                    if (row := await job.row(task)).commit:
                        self.row = row
                        return
                elif self._may_have_stalled(now - advanced) and age > allowed:
                    allowed = await stragglers.seconds_allowed(job, task, age)
                    if age > allowed:
                        await advance.send(job, [task], backup=True)
                        has_backup = True
                if age > 2:
                    await self._store_log()

    def _may_have_stalled(self, still_seconds: float) -> bool:
        """A slow task that still advances splits. A backup would pay for its calls twice."""
        pace = self._gauge.record_seconds or self._record_seconds
        expensive = self._stage.expensive and self._task.number != PLAN
        return still_seconds >= stragglers.patience_seconds(pace, expensive=expensive)

    def _keep_output(self, output: bytes) -> None:
        self._host.echo(output)
        self._printed = (self._printed + output)[-_PRINTED_BYTES:]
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
    limits, stage = job.graph.limits, job.graph.stages[task.stage]
    request = Request(
        workspace=job.workspace.url,
        task=task,
        attempt=attempt,
        environment=job.graph.environment,
        budget_bytes=limits.memory_bytes or budget_bytes,
        label=f"the planning of {stage.name}",
        max_bad_records=limits.max_bad_records,
        profile=limits.profile,
        limit_seconds=limits.task_seconds,
        limit_bytes=limits.memory_bytes,
    )
    if task.number == PLAN:
        return request
    assignment = await job.assignment(task.stage, task.number)
    needed_bytes = stage.needs.memory_bytes if stage.needs else 0
    return replace(
        request,
        label=assignment.label,
        task_count=await job.task_count(task.stage) or 0,
        part=assignment.part,
        gates=stage.gates,
        share=await _share_of(job, task) if task.path else None,
        limit_bytes=limits.memory_bytes and max(limits.memory_bytes, needed_bytes),
    )


async def _share_of(job: JobView, child: TaskId) -> Share:
    (result,) = await job.results([await job.commit_of(child.parent)])
    left, place = result.remainder, child.path[-1]
    assert left
    return Share(left.gate, left.cuts[place], left.cuts[place + 1], left.record_seconds, left.spool)
