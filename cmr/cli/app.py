"""What the cmr and gridbatch commands share: options, and how errors end them."""

import os
import sys
from typing import Annotated

import typer

from cmr.errors import Error
from cmr.terminal import harmless


def export(name: str, value: object) -> None:
    """Options become variables, which is how a script and its children get their settings."""
    if value is not None:
        os.environ[f"CMR_{name.upper()}"] = str(value)


def _use_workspace(workspace: str | None) -> None:
    export("workspace", workspace)


def _use_localstack(wanted: bool) -> None:
    if wanted:
        from cmr.services.aws.localstack import aim_at_localstack

        aim_at_localstack()


WorkspaceOption = Annotated[
    str | None,
    typer.Option(
        "--workspace",
        "-w",
        callback=_use_workspace,
        help="A folder or s3://bucket/prefix. The default is CMR_WORKSPACE, or .cmr.",
    ),
]
LocalStack = Annotated[
    bool, typer.Option("--localstack", callback=_use_localstack, help="Use LocalStack for AWS.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def new_app(summary: str) -> typer.Typer:
    app = typer.Typer(
        help=summary,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
    )

    @app.callback()
    def options(workspace: WorkspaceOption = None, localstack: LocalStack = False) -> None:
        """Both also work after the command's name."""

    return app


def launch(app: typer.Typer) -> None:
    try:
        app()
    except Error as error:
        sys.exit(harmless(str(error)))
