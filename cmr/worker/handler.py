"""The life of a task: what a worker does about one message.

A message is acknowledged only after everything that follows from it is durable, and every step
is safe to repeat.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable

from cmr.protocol import adoption, advance, attempts, cleanup, jobs
from cmr.protocol.records import (
    PLAN,
    Attempt,
    Failure,
    JobRow,
    Result,
    TaskId,
    TaskMessage,
    TaskRow,
)
from cmr.protocol.resources import room_for
from cmr.protocol.view import JobView, task_rows
from cmr.services.workspace import Workspace
from cmr.task.request import Declined, Grant
from cmr.worker.attempt import Host, RunningAttempt

_JOBS_KEPT = 16
_LOOKED_AT = 32
PASS_ON_SECONDS = 0.2
FOR_ANOTHER_WORKER = -1.0
"""In place of the seconds until a message is due: at once, but this worker cannot take it now."""


class TaskHandler:
    """Handles the task messages of one worker."""

    def __init__(self, workspace: Workspace, host: Host, *, shared: bool) -> None:
        self._workspace, self._host = workspace, host
        self.only: set[str] | None = None if shared else set()
        """The only jobs that a script's worker runs, as it has their directory and variables."""
        self.foreign: set[str] = set()
        """The running jobs of other scripts whose messages this worker has received."""
        self._jobs: dict[str, JobView] = {}
        self._offers: dict[tuple[str, int], deque[int]] = {}
        self.declined: dict[str, str] = {}
        self.job_ended = asyncio.Event()
        self.attempts_running = 0
        self.last_worked = workspace.now()

    async def open_job(self, job: str) -> JobView:
        return self.keep(self._jobs.get(job) or await JobView.open(self._workspace, job))

    def keep(self, view: JobView) -> JobView:
        self._jobs[view.id] = view
        if len(self._jobs) > _JOBS_KEPT:
            oldest = self._jobs.pop(next(iter(self._jobs)))
            self.declined.pop(oldest.id, None)
            self._offers = {key: own for key, own in self._offers.items() if key[0] != oldest.id}
        return view

    def takes(self, job: str) -> bool:
        return self.only is None or job in self.only

    def lease_seconds(self, job: str) -> float:
        view = self._jobs.get(job)
        return (view and view.graph.limits.lease_seconds) or self._host.lease_seconds

    async def handle(self, message: TaskMessage, free_slot: Callable[[], None]) -> float | None:
        """`None` if the message may be acknowledged, or else the seconds until it is due again."""
        row = await jobs.find(self._workspace, message.job)
        if row is None or row.expired:
            return None
        if row.state == "running" and not self.takes(row.id):
            self.foreign.add(row.id)
            return 0
        job = await self.open_job(message.job)
        if message.stage is None:
            if row.state == "running":
                await advance.restart(job, row)
            else:
                await cleanup.clean_up(job, row)
                self.job_ended.set()
                await self._host.runner.release(row.id)
            return None
        if row.state == "running" and job.graph.stages[message.stage].publishes:
            row = await jobs.begin_publishing(self._workspace, row)
        if row.state != "running":
            return None
        task = TaskId(message.job, message.stage, message.number, message.path)
        if adopted := await adoption.adopt(job, task):
            return await self._after_commit(job, row, task, adopted, ours=False)
        planned = not (task.number == PLAN or task.path or message.backup)
        if planned and await self._do_own_first(job, row, task):
            return 0
        return await self._do(job, row, task, message.backup, free_slot)

    async def find_task(self) -> TaskMessage | None:
        """Find a due task in the ledger, when our messages wait behind another job's backlog."""
        random, free = self._workspace.random, self._host.resources.free
        for job_id in random.sample(own := sorted(self.only or ()), len(own)):
            row = await jobs.find(self._workspace, job_id)
            if row is None or row.state != "running" or job_id in self.declined:
                continue
            job = await self.open_job(job_id)
            ready = await job.ready_stages()
            if not any(ready.values()):
                return TaskMessage(job=job_id)
            for stage, left in ready.items():
                if not room_for(job.graph.stages[stage].needs, free) and left != [PLAN]:
                    continue
                tasks = await job.awaited(stage, random.sample(left, min(len(left), _LOOKED_AT)))
                for task, state in zip(tasks, await task_rows(job.workspace, tasks), strict=True):
                    if attempts.is_due(state, self._workspace.now()):
                        return TaskMessage.of(task)
        return None

    async def release_ended_jobs(self) -> None:
        """Only one worker gets the message that tells of a job's end."""
        for job in self._host.runner.jobs:
            row = await jobs.find(self._workspace, job)
            if row is None or row.state != "running":
                await self._host.runner.release(job)

    async def _do_own_first(self, job: JobView, row: JobRow, task: TaskId) -> bool:
        """Run a task that the plan offers to this worker, if this message is for another.

        A claim needs no message. The task's message stays in the queue, in case this worker dies.
        """
        offered = (await job.plan(task.stage)).offers.get(self._host.id, [])
        own = self._offers.setdefault((job.id, task.stage), deque(offered))
        if task.number in own:
            own.remove(task.number)
        elif own and job.id not in self.declined and not job.graph.stages[task.stage].adopts:
            instead = task._replace(number=own.pop())
            if await self._do(job, row, instead, False, lambda: None) is not None:
                # That task's message may be hidden for a whole lease, because of our claim.
                await advance.send(job, [instead])
            return True
        return False

    async def _do(
        self, job: JobView, row: JobRow, task: TaskId, backup: bool, free_slot: Callable[[], None]
    ) -> float | None:
        """Run a task, reserving the stage's CPUs, GPUs and memory for as long as it has a slot."""
        if await self._declines(job):
            return FOR_ANOTHER_WORKER
        pool, stages = self._host.resources, job.graph.stages
        needs = stages[task.stage].needs if task.number != PLAN else None
        if (grant := pool.take(needs) if needs else Grant()) is None:
            return FOR_ANOTHER_WORKER
        uses_gpus = any(stage.needs and stage.needs.gpus for stage in stages)
        shown = grant._replace(devices=(grant.devices or ()) if uses_gpus else None)

        def free() -> None:
            pool.give_back(grant)
            free_slot()

        try:
            return await self._claim_and_run(job, row, task, backup, shown, free)
        finally:
            pool.give_back(grant)

    async def _claim_and_run(
        self,
        job: JobView,
        row: JobRow,
        task: TaskId,
        backup: bool,
        grant: Grant,
        free_slot: Callable[[], None],
    ) -> float | None:
        now, lease_seconds = self._workspace.now(), self.lease_seconds(job.id)
        attempt = Attempt(
            id=self._workspace.new_id(),
            worker=self._host.id,
            epoch=row.epoch,
            started=now,
            until=now + lease_seconds,
            backup=backup,
        )
        if backup and self._is_mine(await job.row(task)):
            # A backup on the straggler's own worker would be as slow.
            return PASS_ON_SECONDS * self._workspace.random.uniform(0.5, 1)
        state = await attempts.claim(self._workspace, task, attempt)
        if claimed := attempts.attempt_in(state, attempt.id) and not state.commit:
            run = RunningAttempt(self._host, job, task, attempt, state, grant)
            state = await self._attempt(job, task, attempt, run, free_slot)
        if state.commit:
            ours = state.commit.attempt == attempt.id
            return await self._after_commit(job, row, task, state, ours=ours)
        if failure := attempts.verdict(state, row.epoch):
            await jobs.end(self._workspace, row, "failed", failure.changed(task=task))
        elif claimed and job.id in self.declined:
            return FOR_ANOTHER_WORKER
        elif claimed:
            return min(attempts.pause_seconds(state, attempt), lease_seconds)
        elif not backup:
            until = min((other.until for other in attempts.running(state)), default=now)
            return min(max(until - now, 0), lease_seconds)
        return None

    async def _after_commit(
        self, job: JobView, row: JobRow, task: TaskId, state: TaskRow, *, ours: bool
    ) -> float | None:
        assert state.commit
        if task.number == PLAN:
            job.learn_plan(task.stage, state.commit)
            seconds = advance.seconds_left_to_send(state, self._workspace.now())
            if not ours and seconds > 0:
                return min(seconds, self.lease_seconds(job.id))
        await advance.after_commit(job, row, task, state.commit)
        return None

    async def _attempt(
        self,
        job: JobView,
        task: TaskId,
        attempt: Attempt,
        run: RunningAttempt,
        free_slot: Callable[[], None],
    ) -> TaskRow:
        self.attempts_running += 1
        try:
            answer = await run.answer()
        finally:
            self.attempts_running -= 1
            self.last_worked = self._workspace.now()
        free_slot()
        if isinstance(answer, Result):
            state = await attempts.commit(self._workspace, task, run.row, attempt, answer)
        else:
            if isinstance(answer, Declined):
                self._decline(job, answer)
            failure = answer if isinstance(answer, Failure) else None
            state = await attempts.give_up(self._workspace, task, run.row, attempt, failure)
        if state.commit and state.commit.attempt == attempt.id:
            self._report(job, task, state.commit.seconds)
            if isinstance(answer, Result) and answer.plan:
                job.learn_plan(task.stage, state.commit, answer.plan)
        else:  # Nothing can name these files now, and the job's clean-up may be over.
            folder = job.paths.attempt_folder(attempt.id)
            await asyncio.to_thread(self._workspace.store.delete_folder, folder)
        return state

    def _is_mine(self, state: TaskRow) -> bool:
        now = self._workspace.now()
        return any(a.worker == self._host.id and a.until > now for a in attempts.running(state))

    async def _declines(self, job: JobView) -> bool:
        if job.id not in self.declined:
            prepare = self._host.runner.prepare(self._workspace, job.graph.environment)
            declined = await (self._building(prepare) if job.graph.environment.recipe else prepare)
            if declined:
                self._decline(job, declined)
        return job.id in self.declined or self._host.stopping.is_set()

    async def _building(self, prepare: Awaitable[Declined | None]) -> Declined | None:
        """Building an environment may take minutes. That is not idling, nor may it delay a stop."""
        building = asyncio.ensure_future(prepare)
        stopping = asyncio.create_task(self._host.stopping.wait())
        idle_seconds = self._workspace.now() - self.last_worked
        self.attempts_running += 1
        try:
            await asyncio.wait([building, stopping], return_when=asyncio.FIRST_COMPLETED)
            return building.result() if building.done() else None
        finally:
            building.cancel()
            stopping.cancel()
            self.attempts_running -= 1
            self.last_worked = max(self.last_worked, self._workspace.now() - idle_seconds)

    def _decline(self, job: JobView, declined: Declined) -> None:
        if job.id not in self.declined:
            self._host.say(f"Leaving job {job.id} to other workers: {declined.reason}.")
        self.declined[job.id] = declined.reason

    def _report(self, job: JobView, task: TaskId, seconds: float) -> None:
        if task.number != PLAN:
            stage = job.graph.stages[task.stage].name
            self._host.say(f"Job {job.id}: did task {task} of stage {stage} in {seconds:.2f} s")
