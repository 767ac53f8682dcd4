"""What each process has asked of the services on a job's behalf. Only reports read this.

A process keeps one row for each job, with running totals, so writing it again does no harm.
"""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import cached_property
from typing import Annotated

from pydantic import Field

from cmr.errors import DataError, ServiceError
from cmr.protocol import names
from cmr.protocol.records import JobRow, TaskMessage
from cmr.services import meter
from cmr.services.interfaces import LedgerKey
from cmr.services.meter import Meter, Usage
from cmr.services.records import Model, VersionedModel
from cmr.services.workspace import Workspace

BETWEEN_TASKS = -1
"""Stands for a stage: submitting, watching, polling, heartbeats and cleaning up."""
_JOBS_KEPT = 16
_QUIET_SECONDS = 1


class WorkerSpan(Model):
    """When a worker that has had a message of the job joined, and whether it has left."""

    worker: str
    slots: int
    joined: float
    left: bool = False
    lambda_megabytes: int = 0


class UsageRow(VersionedModel):
    stages: dict[int, Usage]
    written: float
    span: Annotated[WorkerSpan | None, Field(alias="visit")] = None
    """`None` for a script's own requests."""


class JobUsage:
    """The requests of one process for one job, by stage."""

    def __init__(self, workspace: Workspace, job: str) -> None:
        self.workspace, self._job = workspace, job
        self._meters: dict[int, Meter] = {}
        self._written: dict[int, Usage] = {}
        self._writing = asyncio.Lock()
        self.running = True

    def meter(self, stage: int) -> Meter:
        if stage not in self._meters:
            self._meters[stage] = Meter()
        return self._meters[stage]

    def take_from(self, source: Meter) -> None:
        self.meter(BETWEEN_TASKS).add(source.take()._asdict())

    async def write(self, span: WorkerSpan | None = None) -> None:
        """A failed write is ignored: the next has the same totals, and no result needs them."""
        async with self._writing:
            stages = {stage: use for stage, m in self._meters.items() if any(use := m.read())}
            if stages != self._written:
                with suppress(ServiceError, DataError):
                    await self._write(
                        UsageRow(stages=stages, written=self.workspace.now(), span=span)
                    )

    @cached_property
    def _key(self) -> LedgerKey:
        return LedgerKey(names.usage_group(self._job), self.workspace.new_id())

    async def _write(self, row: UsageRow) -> None:
        ledger = self.workspace.ledger
        job_text, old = await ledger.get([names.job_key(self._job), self._key])
        job = JobRow.load(job_text) if job_text else None
        self.running = job is not None and job.state == "running"
        if job is None or job.expired or await ledger.swap(self._key, old, row.dump()):
            self._written = row.stages


class UsageRecorder:
    """A worker's usage by job. A poll or a heartbeat counts for the running job nearest in time."""

    def __init__(self, workspace: Workspace, worker: str, slots: int) -> None:
        self._workspace = workspace
        megabytes = int(os.environ.get("AWS_LAMBDA_FUNCTION_MEMORY_SIZE", 0))
        self._span = WorkerSpan(
            worker=worker, slots=slots, joined=workspace.now(), lambda_megabytes=megabytes
        )
        self._jobs: dict[str, JobUsage] = {}
        self._retired: list[JobUsage] = []
        self._waiting = Meter()
        self._begun = self._ended = 0
        self._quiet = asyncio.Event()

    def charge(self, message: TaskMessage) -> None:
        """Charge the rest of this asyncio task's requests to the message's job and stage."""
        usage = self._jobs.pop(message.job, None) or JobUsage(self._workspace, message.job)
        self._jobs[message.job] = usage
        if len(self._jobs) > _JOBS_KEPT:
            self._retired.append(self._jobs.pop(next(iter(self._jobs))))
        if message.stage is not None:
            usage.running = True  # It may have been resumed.
            usage.take_from(self._waiting)
        meter.charge(usage.meter(BETWEEN_TASKS if message.stage is None else message.stage))
        self._begun += 1
        serving = asyncio.current_task()
        assert serving
        serving.add_done_callback(self._message_ended)

    @asynccontextmanager
    async def recording(self, heartbeat_seconds: float) -> AsyncIterator[None]:
        """Write the usage at each heartbeat, when the work runs out, and when the worker leaves."""
        meter.charge(self._waiting)
        writing = asyncio.create_task(self._write_periodically(heartbeat_seconds))
        try:
            yield
        finally:
            writing.cancel()
            await asyncio.wait([writing])
        await self._write(self._span.changed(left=True))

    def _message_ended(self, _: object) -> None:
        self._ended += 1
        if self._ended == self._begun:
            self._quiet.set()

    async def _write_periodically(self, heartbeat_seconds: float) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(heartbeat_seconds):
                    await self._until_out_of_work()
            await self._write(self._span)

    async def _until_out_of_work(self) -> None:
        while True:
            await self._quiet.wait()
            self._quiet.clear()
            ended = self._ended
            await asyncio.sleep(_QUIET_SECONDS)
            if ended == self._begun:
                return

    async def _write(self, span: WorkerSpan) -> None:
        jobs, self._retired = [*self._retired, *self._jobs.values()], []
        if running := [usage for usage in jobs if usage.running]:
            running[-1].take_from(self._waiting)
        else:
            self._waiting.take()
        for usage in jobs:
            await usage.write(span)


async def usage_rows(workspace: Workspace, job: str) -> list[UsageRow]:
    texts = await workspace.ledger.rows(names.usage_group(job))
    return [UsageRow.load(text) for text in texts.values()]
