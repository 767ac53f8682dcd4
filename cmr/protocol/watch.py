"""Following a job through its tasks' rows: records and bytes, retries, what is running now."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from heapq import nsmallest

from cmr.protocol import attempts, jobs, presence
from cmr.protocol.records import PLAN, Attempt, Progress, TaskId, TaskRow
from cmr.protocol.resources import lacking, offers
from cmr.protocol.status import JobStatus, PhaseStatus, job_status
from cmr.protocol.time_left import TimeLeft
from cmr.protocol.view import JobView, task_rows
from cmr.services.records import Model

_ROWS_AT_ONCE = 1000
_RUNNING_LISTED = 8


class RunningTask(Model):
    phase: str
    task: int
    """-1 for the one that plans the phase."""
    path: tuple[int, ...]
    worker: str
    seconds: float
    seconds_left: float | None
    records: int
    share: float | None
    """How many it has done, and what share of its own that is, as it last said."""
    silent: bool
    """Its lease has run out, so its worker is most likely dead."""


class PhaseProgress(PhaseStatus):
    tasks_running: int
    retries: int
    records_in: int
    bytes_in: int
    records_out: int
    bytes_out: int
    seconds_left: float | None


class JobProgress(JobStatus):
    phases: list[PhaseProgress]  # type: ignore[assignment]
    workspace: str
    seconds: float
    workers: int
    slots: int
    """Those of the live workers that can run this job."""
    declined: list[str]
    """Why the others cannot."""
    lacking: list[str]
    """What its stages need that none of them has."""
    retries: int
    retrying: str | None
    """The error of a task that has retries left."""
    oldest: RunningTask | None
    running: list[RunningTask]
    """The few oldest."""


class _Phase:
    def __init__(self) -> None:
        self.committed: set[TaskId] = set()
        self.begun: dict[TaskId, TaskRow] = {}
        self.children: set[TaskId] = set()
        self.metrics: Counter[str] = Counter()
        self.time_left = TimeLeft()
        self.retries = self.cursor = 0

    def running(self) -> dict[TaskId, Attempt]:
        return {
            task: first for task, row in self.begun.items() for first in attempts.running(row)[:1]
        }


class Watch:
    """A committed row is read once. With `sample`, a look reads only so many of those not begun."""

    def __init__(
        self,
        job: JobView,
        *,
        sample: int | None = None,
        on_commit: Callable[[TaskId, TaskRow], None] = lambda task, row: None,
    ) -> None:
        self._job, self._sample, self._on_commit = job, sample, on_commit
        self._phases: defaultdict[int, _Phase] = defaultdict(_Phase)

    def begun(self) -> Iterable[tuple[TaskId, TaskRow]]:
        """The tasks that had attempts and no commit at the latest look."""
        for phase in self._phases.values():
            yield from phase.begun.items()

    async def look(self) -> JobProgress:
        job, workspace = self._job, self._job.workspace
        row = await jobs.get(workspace, job.id)
        ready = await job.ready_stages()
        for stage, untallied in ready.items():
            await self._read(stage, untallied)
        status = await job_status(job, row, ready)
        live = await presence.live_workers(workspace, job.id) if row.state == "running" else []
        slots = sum(worker.slots for worker in live if job.id not in worker.declined)
        now = workspace.now()
        running = self._running(now) if row.state == "running" else []
        phases = [self._progress(n, phase, slots, now) for n, phase in enumerate(status.phases)]
        unfinished = (s for n, s in enumerate(job.graph.stages) if ready.get(n) != [])
        offered = offers(live, job.id)
        errors = (task.failure.message for _, task in self.begun() if task.failure)
        return JobProgress(
            **status.model_dump(exclude={"phases", "tasks_done", "tasks_total"}),
            tasks_done=sum(phase.tasks_done for phase in phases),
            tasks_total=sum(phase.tasks_total for phase in phases),
            phases=phases,
            workspace=workspace.url,
            seconds=max((row.ended or now) - row.created, 0),
            workers=len(live),
            slots=slots,
            declined=sorted({w.declined[job.id] for w in live if job.id in w.declined}),
            lacking=list(lacking(unfinished, offered)) if row.state == "running" else [],
            retries=sum(phase.retries for phase in phases),
            retrying=next(errors, None) if row.state == "running" else None,
            oldest=next(iter(running), None),
            running=running,
        )

    async def _read(self, stage: int, untallied: list[int]) -> None:
        job, phase = self._job, self._phases[stage]
        known = phase.committed.union(phase.begun)
        everything = job.tasks(stage, range(PLAN, await job.task_count(stage) or 0))
        left = job.tasks(stage, untallied)
        waiting = [task for task in [*left, *sorted(phase.children)] if task not in known]
        tallied = set(everything).difference(left, known)
        tasks = sorted({*tallied, *phase.begun, *self._some_of(waiting, phase)})
        while batch := tasks[:_ROWS_AT_ONCE]:
            del tasks[:_ROWS_AT_ONCE]
            for task, row in zip(batch, await task_rows(job.workspace, batch), strict=True):
                tasks += self._learn(task, row)
            await asyncio.sleep(0)  # SQLite never yields, and a worker may share this loop.

    def _some_of(self, waiting: list[TaskId], phase: _Phase) -> list[TaskId]:
        """The next in line, and a window that moves on with each look."""
        if self._sample is None or len(waiting) <= self._sample:
            return waiting
        half = self._sample // 2
        phase.cursor = phase.cursor + half if phase.cursor + half < len(waiting) else half
        return waiting[:half] + waiting[phase.cursor : phase.cursor + half]

    def _learn(self, task: TaskId, row: TaskRow) -> list[TaskId]:
        """Gives the children that it turns out to have."""
        phase = self._phases[task.stage]
        if not row.commit:
            phase.begun |= {task: row} if row.attempts else {}
            return []
        phase.begun.pop(task, None)
        phase.committed.add(task)
        phase.children.update(children := task.children(row.commit.children))
        phase.metrics.update(row.commit.metrics)
        phase.time_left.note(task, row.commit)
        phase.retries += _retries(row.attempts)
        self._on_commit(task, row)
        return children

    def _counted(self, stage: int, status: PhaseStatus) -> PhaseStatus:
        """With its children, which the tallies do not show."""
        if not (children := (phase := self._phases[stage]).children):
            return status
        total = status.tasks_total + len(children)
        done = total if status.state == "succeeded" else len(phase.committed) - 1
        return status.changed(tasks_done=done, tasks_total=total)

    def _running(self, now: float) -> list[RunningTask]:
        every = (pair for phase in self._phases.values() for pair in phase.running().items())
        oldest = nsmallest(_RUNNING_LISTED, every, key=lambda pair: pair[1].started)
        return [self._described(task, attempt, now) for task, attempt in oldest]

    def _described(self, task: TaskId, attempt: Attempt, now: float) -> RunningTask:
        records, expected, _ = attempt.progress or Progress(0, 0, None)
        silent, time_left = attempt.until <= now, self._phases[task.stage].time_left
        return RunningTask(
            phase=self._job.graph.stages[task.stage].name,
            task=task.number,
            path=task.path,
            worker=attempt.worker,
            seconds=max(now - attempt.started, 0),
            seconds_left=None if silent else time_left.of_task(task, attempt, now),
            records=records,
            share=records / expected if records < expected else None,
            silent=silent,
        )

    def _progress(self, stage: int, status: PhaseStatus, slots: int, now: float) -> PhaseProgress:
        phase, is_running = self._phases[stage], status.state == "running"
        live = {t: one for t, one in phase.running().items() if is_running and one.until > now}
        seconds_left = None
        if is_running and status.tasks_total:
            seconds_left = phase.time_left.of_stage(status.tasks_total, live, slots, now)
        return PhaseProgress(
            **dict(self._counted(stage, status)),
            tasks_running=len(live),
            retries=phase.retries + sum(_retries(row.attempts) for row in phase.begun.values()),
            records_in=phase.metrics["input_records"],
            bytes_in=phase.metrics["input_bytes"],
            records_out=phase.metrics["output_records"] + phase.metrics["shuffle_records"],
            bytes_out=phase.metrics["output_bytes"] + phase.metrics["shuffle_bytes"],
            seconds_left=seconds_left,
        )


def _retries(tried: Iterable[Attempt]) -> int:
    return sum(attempt.outcome in ("failed", "lost") for attempt in tried)
