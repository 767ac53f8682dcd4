"""What work a workspace has. A fleet's workers stay, multiply and leave by this."""

from collections import Counter
from collections.abc import Sequence

from cmr.fleet.records import FleetRow
from cmr.protocol import jobs, names
from cmr.protocol.presence import WorkerRow
from cmr.protocol.records import PLAN, ActiveRow, Resources, TaskId
from cmr.protocol.resources import room_for
from cmr.protocol.view import JobView
from cmr.services.workspace import Workspace

_MAX_TASKS_EXPANDED = 100
"""How many of a stage's tasks are checked for splits, since each check is a ledger read."""


class Demand:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._views: dict[str, JobView] = {}

    async def running_jobs(self) -> list[JobView]:
        """Oldest first."""
        active = await self._workspace.ledger.rows(names.ACTIVE)
        views = {}
        for job in sorted({ActiveRow.load(text).job for text in active.values()}):
            row = await jobs.find(self._workspace, job)
            if row and row.state == "running":
                views[job] = self._views.get(job) or await JobView.open(self._workspace, job)
        self._views = views
        return list(views.values())


async def tasks_left(job: JobView, has: Resources) -> list[TaskId]:
    """The ready or running tasks that a worker with those resources could do."""
    tasks: list[TaskId] = []
    for stage, numbers in (await job.ready_stages()).items():
        if numbers == [PLAN] or room_for(job.graph.stages[stage].needs, has):
            tasks += await job.awaited(stage, numbers[:_MAX_TASKS_EXPANDED])
            tasks += job.tasks(stage, numbers[_MAX_TASKS_EXPANDED:])
    return tasks


async def load_on(
    fleet: FleetRow, has: Resources, running: Sequence[JobView], workers: Sequence[WorkerRow]
) -> float:
    """How many of the fleet's workers the jobs would fill, after other workers take their share."""
    others = [worker for worker in workers if not worker.id.startswith(fleet.id)]
    unused = {worker.id: 1.0 for worker in others}  # As a share of each.
    load = 0.0
    for job in running:
        eligible = [w for w in others if w.takes(job.id) and job.id not in w.declined]
        tasks = Counter((task.stage, task.number == PLAN) for task in await tasks_left(job, has))
        for (stage, is_planner), count in tasks.items():
            needs, left = None if is_planner else job.graph.stages[stage].needs, float(count)
            for worker in eligible:
                if room := min(worker.slots, room_for(needs, worker.has)):
                    taken = min(left, room * unused[worker.id])
                    unused[worker.id] -= taken / room
                    left -= taken
            load += left / min(fleet.slots, room_for(needs, has))
    return load
