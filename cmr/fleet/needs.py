"""Whether fleets and workers can run a job's stages, and what to ask for if they cannot."""

from collections.abc import Sequence
from contextlib import suppress

from cmr.errors import AccessError
from cmr.fleet import functions, hardware
from cmr.fleet.account import Account
from cmr.protocol.records import Graph, Resources, Stage
from cmr.protocol.resources import due_stages, lacking, most_of, workers_offers
from cmr.protocol.view import JobView
from cmr.services.workspace import Workspace
from cmr.settings import Settings


def unmet_by(stages: Sequence[Stage], offered: Sequence[Resources]) -> list[Stage]:
    """The stages whose needs none of the offers meets."""
    return [stage for stage in stages if any(lacking([stage], offered))]


async def unfinished_stages(workspace: Workspace, job: str, graph: Graph) -> list[Stage]:
    """The unfinished stages that have needs. The job need not have been stored yet."""
    needy = {number: stage for number, stage in enumerate(graph.stages) if stage.needs}
    ready = await JobView(workspace, job, graph).ready_stages() if needy else {}
    return [stage for number, stage in needy.items() if ready.get(number) != []]


async def is_stranded(job: JobView, own: Resources) -> bool:
    """Whether neither this worker nor any other can move the job on."""
    due = await due_stages(job)
    if not due or unmet_by(due, [own]) != due:
        return False
    return unmet_by(due, await workers_offers(job.workspace, job.id)) == due


def advice(account: Account, settings: Settings, stages: Sequence[Stage]) -> str:
    """Options for one fleet that could run all of those stages."""
    needs = most_of(stage.needs for stage in stages)
    assert needs
    on_lambda = settings.lambdas and not settings.ec2
    if on_lambda and (megabytes := functions.megabytes_for(needs)):
        return f"Ask for --lambda-megabytes {megabytes}"
    name = None
    with suppress(AccessError):  # A user may be allowed only Lambda.
        name = hardware.smallest_type(account, needs)
    choice = f"--instance-type {name}" if name else "an --instance-type that has as much"
    why = "Lambda has no such worker. " if on_lambda else ""
    return f"{why}Ask for --ec2 {settings.ec2 or 1} with {choice}"
