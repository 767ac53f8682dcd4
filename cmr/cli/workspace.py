"""Commands that make and sweep a workspace."""

from typing import Annotated

import typer
from typer import Option

from cmr.cli.app import LocalStack, Workspace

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
    print(f"export CMR_WORKSPACE={url}")


@app.command()
def gc(
    older_than_days: Annotated[
        float, Option(min=0, help="Keep the jobs and table versions of this many days.")
    ] = 7,
    workspace: Workspace = None,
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
    print(
        f"Removed {len(swept.jobs):,} jobs, {swept.queues:,} queues and "
        f"{swept.files:,} files of {swept.size_bytes:,} bytes."
    )
