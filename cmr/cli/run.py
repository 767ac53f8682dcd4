"""Commands that run things on this machine: a script, or a worker."""

import os
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from cmr.cli import fleet
from cmr.cli.app import LocalStack, WorkspaceOption
from cmr.cli.fleet import export_settings
from cmr.errors import UsageError
from cmr.words import RUN_OPTIONS

app = typer.Typer()

SlotsOption = Annotated[
    int | None, Option(help="Tasks at once on this machine. The default is its cores.")
]
Gpus = Annotated[int | None, Option(help="GPUs of this machine. The default is those it has.")]
MemoryBytes = Annotated[str | None, Option(help="The budget of one slot, such as 2GB.")]
LeaseSeconds = Annotated[float | None, Option(help="Silence after which a task is taken over.")]


@app.command(context_settings={"allow_interspersed_args": False})
def run(
    context: typer.Context,
    script: Annotated[Path, typer.Argument(exists=True, dir_okay=False)],
    args: Annotated[list[str] | None, typer.Argument()] = None,
    slots: SlotsOption = None,
    gpus: Gpus = None,
    split_bytes: Annotated[str | None, Option(help="Input for each map task.")] = None,
    memory_bytes: MemoryBytes = None,
    lease_seconds: LeaseSeconds = None,
    task_seconds: Annotated[float | None, Option(help="The time limit of one task.")] = None,
    max_bad_records: Annotated[int | None, Option(help="Records that a job may skip.")] = None,
    name: Annotated[
        str | None, Option(help="A rerun under this name attaches to the jobs that it started.")
    ] = None,
    resume: Annotated[
        str | None, Option(metavar="JOB", help="Keep the work of that job that still holds.")
    ] = None,
    keep_done_tasks: Annotated[
        bool,
        Option("--keep-done-tasks", help="With --resume, even where the code has changed."),
    ] = False,
    detach: Annotated[
        bool, Option("--detach", help="Print each job's id, and do not wait for it.")
    ] = False,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Describe and price the script's first job, and stop.")
    ] = False,
    profile: Annotated[
        bool, Option("--profile", help="Add a flame graph of your code to each job's report.")
    ] = False,
    requirements: fleet.Requirements = None,
    include: Annotated[
        list[str] | None, Option(metavar="PATH", help="A file or folder for tasks. Repeatable.")
    ] = None,
    env: Annotated[
        list[str] | None, Option(metavar="NAME[=VALUE]", help="A variable for tasks. Repeatable.")
    ] = None,
    ec2: fleet.Ec2 = None,
    spot: fleet.Spot = False,
    instance_type: fleet.InstanceType = None,
    subnet: fleet.Subnet = None,
    idle_seconds: fleet.IdleSeconds = None,
    lambdas: fleet.Lambdas = None,
    lambda_megabytes: fleet.LambdaMegabytes = None,
    lambda_seconds: fleet.LambdaSeconds = None,
    max_hours: fleet.MaxHours = None,
    workspace: WorkspaceOption = None,
    localstack: LocalStack = False,
) -> None:
    """Run a script here, and its jobs in the workspace."""
    if script.name in ("cmr.py", "gridbatch_ops.py"):
        raise UsageError(f"Rename {script}: `import {script.stem}` would find the script itself.")
    if keep_done_tasks and not (resume or os.environ.get("CMR_RESUME")):
        raise UsageError("--keep-done-tasks goes with --resume JOB.")
    options = context.params | {"env": [_set_variable(given) for given in env or ()]}
    export_settings(options)
    os.environ[RUN_OPTIONS] = shlex.join(_typed(context, options))
    os.environ.setdefault("PYTHONHASHSEED", "0")  # What is made from a set is the same in a rerun.
    os.execv(sys.executable, [sys.executable, str(script), *(args or ())])


def _typed(context: typer.Context, options: dict[str, object]) -> Iterator[str]:
    """The options that a failed job's message repeats. `--env` has lost its values."""
    for option in context.command.params:
        value, flag = options.get(option.name or ""), option.opts[0]
        if flag.startswith("--") and flag not in ("--resume", "--keep-done-tasks", "--workspace"):
            for each in value if isinstance(value, list | tuple) else [value]:
                if each is not None and each is not False:
                    yield from [flag] if each is True else [flag, str(each)]


def _set_variable(given: str) -> str:
    """Only its name becomes a setting, so that no message can show its value."""
    name, equals, value = given.partition("=")
    if not name.isidentifier():
        raise typer.BadParameter("It takes NAME or NAME=VALUE.", param_hint="--env")
    if equals:
        os.environ[name] = value
    return name


@app.command()
def worker(
    slots: SlotsOption = None,
    gpus: Gpus = None,
    idle_exit: Annotated[
        float | None, Option(metavar="SECONDS", min=0, help="Leave after this long with no work.")
    ] = None,
    memory_bytes: MemoryBytes = None,
    lease_seconds: LeaseSeconds = None,
    workspace: WorkspaceOption = None,
    localstack: LocalStack = False,
) -> None:
    """Join the workspace from this machine, at any time."""
    import asyncio

    from cmr.client.progress import say
    from cmr.services.workspace import sign_in_for
    from cmr.settings import configure, current_settings
    from cmr.worker.serve import serve

    configure(slots=slots, gpus=gpus, memory_bytes=memory_bytes, lease_seconds=lease_seconds)
    sign_in_for(current_settings().workspace)
    asyncio.run(serve(current_settings(), idle_exit_seconds=idle_exit, say=say))
