"""Commands that make, check, sweep and remove a workspace."""

import shlex
import sys
import time
from typing import Annotated

import typer
from typer import Option

from cmr.cli import fleet
from cmr.cli.app import LocalStack, WorkspaceOption
from cmr.errors import UsageError
from cmr.terminal import echo
from cmr.words import several

app = typer.Typer()


@app.command()
def init(
    url: Annotated[str, typer.Argument(metavar="s3://BUCKET/PREFIX")],
    read_bucket: Annotated[
        list[str] | None, Option(help="A bucket that cloud workers may read. Repeatable.")
    ] = None,
    write_bucket: Annotated[
        list[str] | None, Option(help="A bucket that they may also write to. Repeatable.")
    ] = None,
    localstack: LocalStack = False,
) -> None:
    """Make a workspace on AWS. The bucket may exist already."""
    from cmr.client.progress import say
    from cmr.fleet.provision import create_workspace

    create_workspace(url, read_buckets=read_bucket or (), write_buckets=write_bucket or (), say=say)
    echo(f"export CMR_WORKSPACE={shlex.quote(url)}")


@app.command()
def doctor(
    context: typer.Context,
    run: Annotated[
        bool, Option("--run", help="Also run a small job, and check its answer.")
    ] = False,
    ec2: fleet.Ec2 = None,
    spot: fleet.Spot = False,
    instance_type: fleet.InstanceType = None,
    subnet: fleet.Subnet = None,
    lambdas: fleet.Lambdas = None,
    workspace: WorkspaceOption = None,
    localstack: LocalStack = False,
) -> None:
    """Name any credential, permission or resource that is missing.

    With --ec2 or --lambda, the job of --run is done by cloud workers, which are then stopped.
    """
    from cmr.cli.self_check import self_check
    from cmr.client.session import session
    from cmr.fleet.doctor import examine
    from cmr.settings import current_settings

    fleet.export_settings(context.params)
    healthy = True
    for finding in examine(current_settings(), session):
        echo(finding)
        healthy = healthy and finding.verdict != "FAILED"
    if not healthy:
        raise typer.Exit(1)
    if run:
        echo(self_check())


@app.command()
def destroy(
    tables: Annotated[bool, Option("--tables", help="Remove stored tables too.")] = False,
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask.")] = False,
    workspace: WorkspaceOption = None,
    localstack: LocalStack = False,
) -> None:
    """Remove a workspace, with its jobs and its cloud workers. Your own files stay."""
    from cmr.client.progress import say
    from cmr.client.session import close_sessions, session
    from cmr.fleet.destroy import plan_removal
    from cmr.settings import current_settings

    plan = plan_removal(current_settings().workspace, session, say, tables=tables)
    say(str(plan))
    if not yes:
        if not sys.stdin.isatty():
            raise UsageError("Nothing was removed. Pass --yes to go ahead without being asked.")
        typer.confirm("Go ahead?", abort=True, err=True)
    plan.carry_out(close_sessions)


@app.command()
def checkpoints(
    drop: Annotated[
        str | None, Option(metavar="NAME", help="Forget this one, so that gc may remove it.")
    ] = None,
    workspace: WorkspaceOption = None,
    localstack: LocalStack = False,
) -> None:
    """List the checkpoints, each with the job that holds its rows."""
    from cmr.client.session import session
    from cmr.protocol import checkpoints

    rows = session().call(checkpoints.by_name)
    if drop is None:
        for name, row in rows.items():
            whole = session().call(checkpoints.is_whole, row)
            echo(f"{name}  job {row.job}{'' if whole else ', not finished'}")
    elif drop in rows:
        session().call(checkpoints.forget, drop)
    else:
        raise UsageError(f"There is no checkpoint {drop!r}. `cmr checkpoints` lists them.")


@app.command()
def bookmarks(
    reset: Annotated[
        str | None, Option(metavar="NAME", help="Forget its files, so that all are new again.")
    ] = None,
    release: Annotated[
        str | None,
        Option(metavar="NAME", help="Give up the failed job that holds it. Its files stay new."),
    ] = None,
    files: Annotated[
        str | None, Option(metavar="NAME", help="Print the files that it has moved past.")
    ] = None,
    workspace: WorkspaceOption = None,
    localstack: LocalStack = False,
) -> None:
    """List the bookmarks, each with the number of files that have been loaded under it."""
    from cmr.client.session import session
    from cmr.protocol import bookmarks, jobs

    access = session()
    rows = access.call(bookmarks.by_name)
    for name in filter(None, (reset, release, files)):
        if name not in rows:
            raise UsageError(f"There is no bookmark {name!r}. `cmr bookmarks` lists them.")
    if release and (claimant := rows[release].claimant):
        if (job := access.call(jobs.get, claimant)).state == "running":
            raise UsageError(f"Job {claimant} is still running. Finish it: cmr resume {claimant}")
        access.call(bookmarks.release, release, job)
    if reset:
        access.call(bookmarks.reset, reset)
    for url in sorted(access.call(bookmarks.load, files)[1]) if files else ():
        echo(url)
    for name, row in rows.items() if not (reset or release or files) else ():
        when = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(row.moved or 0))
        moved = f", last moved {when} by job {row.job}" if row.moved else ""
        claimed = f". Job {row.claimant} has yet to move it" if row.claimant else ""
        echo(f"{name}  {several(row.files, 'file')}{moved}{claimed}")


@app.command()
def gc(
    older_than_days: Annotated[
        float, Option(min=0, help="Keep the jobs and table versions of this many days.")
    ] = 7,
    workspace: WorkspaceOption = None,
    localstack: LocalStack = False,
) -> None:
    """Remove old jobs, old versions of tables, and whatever dead workers left."""
    from importlib.metadata import entry_points

    from cmr.client.session import session
    from cmr.protocol.cleanup import collect_garbage

    seconds = older_than_days * 24 * 3600
    swept = session().call(collect_garbage, seconds)
    for sweeper in entry_points(group="cmr.sweepers"):  # GridBatch's, which we cannot import.
        sweeper.load()(session(), seconds, swept)
    echo(
        f"Removed {several(len(swept.jobs), 'job')}, {several(swept.queues, 'queue')} and "
        f"{several(swept.files, 'file')} of {swept.size_bytes:,} bytes."
    )
