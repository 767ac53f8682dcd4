"""The cmr command. Each command imports what it needs, so that `--help` is quick."""

from cmr.cli import fleet, jobs, observe, run, workspace
from cmr.cli.app import launch, new_app

app = new_app("Run Python over data in S3 or on disk, with no master and no cluster.")
for commands in (run, jobs, observe, workspace):
    app.add_typer(commands.app)
app.add_typer(fleet.app, name="fleet")


def main() -> None:
    launch(app)
