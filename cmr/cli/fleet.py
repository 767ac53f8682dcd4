"""Commands for cloud workers, and the options that ask for them."""

import json
import time
from collections.abc import Mapping
from typing import Annotated

import typer
from typer import Option

from cmr.cli.app import Json, LocalStack, WorkspaceOption, export
from cmr.errors import UsageError
from cmr.terminal import echo

app = typer.Typer(help="Add, list and stop cloud workers.", no_args_is_help=True)

Ec2 = Annotated[int | None, Option(metavar="N", help="Instances on EC2.")]
Spot = Annotated[bool, Option("--spot", help="Use spot instances.")]
InstanceType = Annotated[
    list[str] | None, Option(help="All x86 or all Arm. Repeatable. The default has 4 cores.")
]
Subnet = Annotated[
    list[str] | None, Option(help="Repeatable. The default is those of the default VPC.")
]
IdleSeconds = Annotated[float | None, Option(help="How long an instance waits for a job (300).")]
Lambdas = Annotated[int | None, Option("--lambda", metavar="N", help="Lambda workers, at most.")]
LambdaMegabytes = Annotated[int | None, Option(help="The memory of each (2048).")]
LambdaSeconds = Annotated[int | None, Option(help="The longest that one runs at a time (900).")]
MaxHours = Annotated[float | None, Option(help="When cloud workers end, whatever is left (12).")]
Requirements = Annotated[
    str | None, Option(metavar="FILE", help="What to install, in place of what the code imports.")
]


def export_settings(options: Mapping[str, object]) -> None:
    """Each option that was given and is the name of a setting."""
    from cmr.settings import Settings

    for name, value in options.items():
        if name in Settings.model_fields and value is not False:
            export(name, (",".join(value) or None) if isinstance(value, list | tuple) else value)


@app.command()
def add(
    context: typer.Context,
    ec2: Ec2 = None,
    spot: Spot = False,
    instance_type: InstanceType = None,
    subnet: Subnet = None,
    idle_seconds: IdleSeconds = None,
    lambdas: Lambdas = None,
    lambda_megabytes: LambdaMegabytes = None,
    lambda_seconds: LambdaSeconds = None,
    max_hours: MaxHours = None,
    requirements: Requirements = None,
    workspace: WorkspaceOption = None,
    localstack: LocalStack = False,
) -> None:
    """Add cloud workers, before or during a job. Prints the ids of their fleets."""
    from cmr.client.session import session
    from cmr.settings import current_settings

    export_settings(context.params)
    if not current_settings().wants_fleet:
        raise UsageError("Say how many workers to add, with --ec2 N or --lambda N.")
    for fleet in session().fleets.add(current_settings()):
        echo(fleet.id)


@app.command("list")
def list_fleets(
    as_json: Json = False, workspace: WorkspaceOption = None, localstack: LocalStack = False
) -> None:
    """Show each fleet, with the workers that it has and may have."""
    from cmr.client.session import session

    fleets = session().fleets.statuses()
    if as_json:
        echo(json.dumps([fleet.model_dump(mode="json") for fleet in fleets], indent=2))
        return
    for fleet in fleets:
        until = time.strftime("until %Y-%m-%d %H:%M %Z", time.localtime(fleet.until))
        life = f"over: {fleet.ended}" if fleet.ended else until
        echo(f"{fleet.id:16} {fleet.workers}/{fleet.size} workers  {fleet.description}  {life}")


@app.command()
def stop(
    fleets: Annotated[list[str] | None, typer.Argument(metavar="[FLEET]...")] = None,
    workspace: WorkspaceOption = None,
    localstack: LocalStack = False,
) -> None:
    """End and remove those fleets, or all of them. Their jobs wait for other workers."""
    from cmr.client.session import session

    stopped = session().fleets.stop(fleets or ())
    echo(f"Stopped {', '.join(stopped)}." if stopped else "There is no fleet.", err=True)
