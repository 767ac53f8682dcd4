"""A page of a workspace's jobs, newest first."""

from typing import Any

from cmr.errors import DataError
from cmr.protocol import jobs
from cmr.protocol.calls import for_each
from cmr.protocol.records import JobRow
from cmr.protocol.status import job_status
from cmr.protocol.view import JobView
from cmr.report.figures import stages_done
from cmr.services.workspace import Workspace
from cmr.words import command, duration, moment

JOBS_PER_PAGE = 50


async def job_list(workspace: Workspace, words: str, page: int) -> dict[str, Any]:
    """Of those whose id, name, state and start hold all of the words."""
    rows = [row for row in reversed(await jobs.all_jobs(workspace)) if not row.expired]
    wanted = words.casefold().split()
    found = [row for row in rows if all(word in _text(row) for word in wanted)]
    pages = max(-(-len(found) // JOBS_PER_PAGE), 1)
    page = min(max(page, 1), pages)
    first = (page - 1) * JOBS_PER_PAGE
    shown = found[first : first + JOBS_PER_PAGE]
    among = f" that match, among {len(rows):,}" if wanted else ""
    return {
        "workspace": workspace.url,
        "jobs": await for_each(lambda row: _listed(workspace, row), shown),
        "page": page,
        "pages": pages,
        "extent": f"{first + 1:,} to {first + len(shown):,} of {len(found):,}{among}",
        "first_step": None if rows else f"{command(workspace.url, 'run')} your_script.py",
    }


def _text(row: JobRow) -> str:
    return f"{row.id} {row.name} {row.state} {moment(row.created)}".casefold()


async def _listed(workspace: Workspace, row: JobRow) -> dict[str, str]:
    return {
        "id": row.id,
        "name": row.name,
        "state": row.state,
        "started": moment(row.created),
        "time": duration(max((row.ended or workspace.now()) - row.created, 0)),
        "note": await _note(workspace, row),
    }


async def _note(workspace: Workspace, row: JobRow) -> str:
    if row.state != "running":
        return row.failure.message.partition("\n")[0] if row.failure else ""
    try:
        job = await JobView.open(workspace, row.id)
    except DataError as error:  # That must not hide the other jobs.
        return str(error)
    status = await job_status(job, row, await job.ready_stages())
    return stages_done([phase.state for phase in status.phases])
