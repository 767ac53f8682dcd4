"""Commands that show what a job printed, why it failed and what it cost."""

import json
import sys
import time
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from cmr.cli.app import Json, LocalStack, WorkspaceOption
from cmr.cli.jobs import JobOrLatest, chosen
from cmr.terminal import PlainStream, echo, plain_output

app = typer.Typer()
_FOLLOW_SECONDS = 1


@app.command()
def logs(
    job: JobOrLatest = None,
    follow: Annotated[bool, Option("--follow", "-f", help="Go on until the job ends.")] = False,
    stage: Annotated[int | None, Option(min=1, help="Only this stage, by its number.")] = None,
    task: Annotated[int | None, Option(min=0, help="Only the tasks of this number.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print a JSON object to a line.")] = False,
    workspace: WorkspaceOption = None,
    localstack: LocalStack = False,
) -> None:
    """Show what a job's functions printed and logged, by task."""
    from cmr.client.session import in_background, session
    from cmr.protocol.view import JobView
    from cmr.report.logs import Logs
    from cmr.words import task_name

    found = chosen(job)
    reader = Logs(session().call(JobView.open, found.id), stage and stage - 1, task)
    latest, going_on = None, True
    while going_on:
        going_on = follow and found.state == "running"  # Ask first, or the last piece is missed.
        while batch := in_background(reader.more()).result():
            for log in batch:
                if not as_json and log.attempt != latest:
                    echo(f"==> {task_name(log.phase, log.task)}, on {log.worker}: {log.outcome}")
                echo(
                    json.dumps(log.model_dump())
                    if as_json
                    else plain_output(log.text).removesuffix("\n")
                )
                latest = log.attempt
        time.sleep(_FOLLOW_SECONDS * going_on)
    if latest is None:
        echo(f"Job {found.id} has no such output.", err=True)


@app.command()
def debug(
    job: JobOrLatest = None,
    use_pdb: Annotated[bool, Option("--pdb", help="Open pdb where your function fails.")] = False,
    workspace: WorkspaceOption = None,
    localstack: LocalStack = False,
) -> None:
    """Run a job's failed task again, in this process.

    It runs the code that was submitted on the same input, and writes nothing.
    It exits with 1 if the task fails.
    """
    import faulthandler
    import pdb

    from cmr.client.progress import say
    from cmr.client.replay import failed_request, replayed
    from cmr.client.session import session

    request = failed_request(session(), chosen(job).id)
    say(f"Running the failed task of job {request.task.job} again: {request.label}")
    faulthandler.enable(all_threads=False)
    with (
        redirect_stdout(PlainStream(sys.stdout)),
        redirect_stderr(PlainStream(sys.stderr)),
        replayed(session(), request) as replay,
    ):
        if replay is None:
            say(f"This time it succeeded. To go on with the job: cmr resume {request.task.job}")
            return
        say(str(replay.failure))
        if use_pdb and replay.frames:
            pdb.post_mortem(replay.frames)
        elif use_pdb:
            say("None of your code was running, so pdb has nothing to show.")
    raise typer.Exit(1)


@app.command()
def explain(
    job: JobOrLatest = None, workspace: WorkspaceOption = None, localstack: LocalStack = False
) -> None:
    """Show a job's plan and stages, and what was decided as it ran."""
    echo(chosen(job).explain())


@app.command()
def report(
    job: JobOrLatest = None,
    output: Annotated[
        Path | None, Option("--output", "-o", dir_okay=False, help="The default: report-JOB.html")
    ] = None,
    as_json: Json = False,
    workspace: WorkspaceOption = None,
    localstack: LocalStack = False,
) -> None:
    """Write one HTML file: stages, timeline, errors and cost."""
    echo(json.dumps(chosen(job).facts()) if as_json else chosen(job).report(output))


@app.command()
def dashboard(
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free one.")] = 8642,
    workspace: WorkspaceOption = None,
    localstack: LocalStack = False,
) -> None:
    """Serve the workspace's reports, live, to this machine only."""
    from cmr.client.session import session
    from cmr.report.dashboard import Dashboard

    with Dashboard(session, port) as server:
        echo(server.url)
        server.serve_forever()


@app.command()
def demo(
    output: Annotated[
        Path, Option("--output", "-o", dir_okay=False, help="Where its report goes.")
    ] = Path("cmr-demo.html"),
) -> None:
    """Kill a job's submitter and workers, and get the same answer."""
    from cmr.cli.demo import run_demo

    run_demo(output)
