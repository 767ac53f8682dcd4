"""How far a job has got. It costs a few reads for each stage, however many tasks there are."""

from cmr.errors import DataError
from cmr.protocol import jobs
from cmr.protocol.calls import for_each
from cmr.protocol.records import Environment, Graph, JobRow, State
from cmr.protocol.view import JobView
from cmr.services.records import Model
from cmr.services.workspace import Workspace


class PhaseStatus(Model):
    name: str
    state: str
    tasks_done: int
    tasks_total: int
    """Zero until the phase is planned."""


class JobStatus(Model):
    id: str
    name: str
    state: State
    created: float
    ended: float | None
    tasks_done: int
    tasks_total: int
    phases: list[PhaseStatus]
    error: str | None


async def job_status(job: JobView, row: JobRow, ready: dict[int, list[int]]) -> JobStatus:
    phases, unready = [], "waiting" if row.state == "running" else "not run"
    for number, stage in enumerate(job.graph.stages):
        count = await job.task_count(number) if number in ready else None
        left = len(ready[number]) if count else 0
        state = unready if number not in ready else row.state if ready[number] else "succeeded"
        total = count or 0
        phases.append(
            PhaseStatus(name=stage.name, state=state, tasks_done=total - left, tasks_total=total)
        )
    return JobStatus(
        id=row.id,
        name=row.name,
        state=row.state,
        created=row.created,
        ended=row.ended,
        tasks_done=sum(phase.tasks_done for phase in phases),
        tasks_total=sum(phase.tasks_total for phase in phases),
        phases=phases,
        error=str(row.failure) if row.failure else None,
    )


async def all_statuses(workspace: Workspace) -> list[JobStatus]:
    async def status(row: JobRow) -> JobStatus:
        try:
            job = await JobView.open(workspace, row.id)
        except DataError:  # A loss of power took its graph. That must not hide the other jobs.
            blank = Graph(stages=(), environment=Environment(python="", engine=""))
            job = JobView(workspace, row.id, blank)
        return await job_status(job, row, await job.ready_stages())

    return await for_each(
        status, (row for row in await jobs.all_jobs(workspace) if not row.expired)
    )
