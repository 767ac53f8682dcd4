"""Commands that run things on this machine: a script, or a worker."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from cmr.cli.app import LocalStack, Workspace, export

app = typer.Typer()

Slots = Annotated[
    int | None, Option(help="Tasks at once on this machine. The default is its cores.")
]
MemoryBytes = Annotated[str | None, Option(help="The budget of one slot, such as 2GB.")]
LeaseSeconds = Annotated[float | None, Option(help="Silence after which a task is taken over.")]


@app.command(context_settings={"allow_interspersed_args": False})
def run(
    script: Annotated[Path, typer.Argument(exists=True, dir_okay=False)],
    args: Annotated[list[str] | None, typer.Argument()] = None,
    slots: Slots = None,
    split_bytes: Annotated[str | None, Option(help="Input for each map task.")] = None,
    memory_bytes: MemoryBytes = None,
    lease_seconds: LeaseSeconds = None,
    task_seconds: Annotated[float | None, Option(help="The time limit of one task.")] = None,
    max_bad_records: Annotated[int | None, Option(help="Records that a job may skip.")] = None,
    workspace: Workspace = None,
    localstack: LocalStack = False,
) -> None:
    """Run a script here, and its jobs in the workspace."""
    export("slots", slots)
    export("split_bytes", split_bytes)
    export("memory_bytes", memory_bytes)
    export("lease_seconds", lease_seconds)
    export("task_seconds", task_seconds)
    export("max_bad_records", max_bad_records)
    os.execv(sys.executable, [sys.executable, str(script), *(args or ())])


@app.command()
def worker(
    slots: Slots = None,
    idle_exit: Annotated[
        float | None, Option(metavar="SECONDS", min=0, help="Leave after this long with no work.")
    ] = None,
    memory_bytes: MemoryBytes = None,
    lease_seconds: LeaseSeconds = None,
    workspace: Workspace = None,
    localstack: LocalStack = False,
) -> None:
    """Join the workspace from this machine, at any time."""
    import asyncio

    from cmr.client.progress import say
    from cmr.settings import configure, current_settings
    from cmr.worker.serve import serve

    configure(slots=slots, memory_bytes=memory_bytes, lease_seconds=lease_seconds)
    asyncio.run(serve(current_settings(), idle_exit_seconds=idle_exit, say=say))
