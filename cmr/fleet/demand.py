"""What work a workspace has. A fleet's workers stay, multiply and leave by this."""

from cmr.protocol import jobs, names
from cmr.protocol.records import ActiveRow
from cmr.protocol.view import JobView
from cmr.services.workspace import Workspace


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


async def tasks_left(job: JobView) -> dict[int, int]:
    """By stage, the tasks that may run now or are running."""
    return {stage: len(numbers) for stage, numbers in (await job.ready_stages()).items()}
