"""Commands that look at jobs, or stop and start them."""

import json
import time
from typing import TYPE_CHECKING, Annotated

import typer

import cmr
from cmr.cli.app import Json, LocalStack, WorkspaceOption
from cmr.terminal import echo

if TYPE_CHECKING:
    from cmr.client.job import Job
    from cmr.protocol.status import JobStatus

app = typer.Typer()
JobId = Annotated[str, typer.Argument(metavar="JOB")]
JobOrLatest = Annotated[
    str | None, typer.Argument(metavar="[JOB]", help="The default is the workspace's latest.")
]


def chosen(job: str | None) -> "Job":
    from cmr.client.session import session
    from cmr.protocol.jobs import all_jobs

    if job is None and not (rows := session().call(all_jobs)):
        raise cmr.UsageError(_no_jobs(session().url))
    return cmr.attach(rows[-1].id if job is None else job)


@app.command()
def jobs(
    as_json: Json = False, workspace: WorkspaceOption = None, localstack: LocalStack = False
) -> None:
    """List the workspace's jobs, oldest first."""
    from cmr.client.session import session
    from cmr.protocol.status import all_statuses

    statuses = session().call(all_statuses)
    if as_json:
        echo(json.dumps([status.model_dump(mode="json") for status in statuses], indent=2))
    elif statuses:
        echo("\n".join(map(_summary, statuses)))
    else:
        echo(_no_jobs(session().url), err=True)


@app.command()
def status(
    job: JobOrLatest = None,
    watch: Annotated[bool, typer.Option("--watch", help="Follow it until it ends.")] = False,
    as_json: Json = False,
    workspace: WorkspaceOption = None,
    localstack: LocalStack = False,
) -> None:
    """Show a job's progress, phase by phase."""
    from cmr.client.progress import ProgressDisplay
    from cmr.report.summary import as_text

    look = chosen(job).watcher() if watch else chosen(job).status
    with ProgressDisplay() as progress:
        while (found := look()).state == "running" and watch:
            progress.show(found)
            time.sleep(progress.pause_seconds)
    echo(json.dumps(found.model_dump(mode="json"), indent=2) if as_json else as_text(found))


@app.command()
def wait(job: JobId, workspace: WorkspaceOption = None, localstack: LocalStack = False) -> None:
    """Wait for a job, without working on it. Exits with 0 only if it succeeds."""
    from cmr.settings import Settings

    cmr.attach(job).watch(Settings(slots=0), as_owner=False)


@app.command()
def cancel(job: JobId, workspace: WorkspaceOption = None, localstack: LocalStack = False) -> None:
    """Stop a job. Its committed tasks are kept, for resume."""
    echo(f"Job {job} is {cmr.attach(job).cancel().state}.", err=True)


@app.command()
def resume(job: JobId, workspace: WorkspaceOption = None, localstack: LocalStack = False) -> None:
    """Go on with a job from its committed tasks.

    This machine works on it until it ends, unless CMR_SLOTS is 0 or the workspace is on AWS.
    """
    from cmr.client.session import session
    from cmr.protocol import jobs
    from cmr.services.interfaces import is_remote
    from cmr.settings import current_settings

    if current_settings().local_slots and not is_remote(session().url):
        cmr.attach(job).resume().wait()
    else:
        row = session().call(jobs.resume, job)
        if is_remote(session().url):
            session().fleets.wake(session().fleets.live())
        echo(f"Job {job} is {row.state}. To follow it: cmr wait {job}", err=True)


def _no_jobs(url: str) -> str:
    return f"There are no jobs in {url} yet. For another workspace, pass --workspace."


def _summary(status: "JobStatus") -> str:
    tasks = f"{status.tasks_done}/{status.tasks_total} tasks"
    return f"{status.id}  {status.state:10} {tasks:18} {status.name}"
