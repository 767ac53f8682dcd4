"""Matching what a stage needs with what workers have."""

from collections.abc import Iterable, Iterator, Sequence
from math import inf

from cmr.protocol import presence
from cmr.protocol.presence import WorkerRow
from cmr.protocol.records import Resources, Stage
from cmr.protocol.view import JobView
from cmr.services.workspace import Workspace
from cmr.words import size

ROUNDING = 1e-6
"""Ten shares of 0.1 must fit into one."""
WHERE_TO_GET_THEM = "Start `cmr worker` on such a machine, or give a fleet that --instance-type."


def room_for(needs: Resources | None, there: Resources) -> float:
    """How many tasks fit."""
    pairs = ((amount, getattr(there, name)) for name, amount in needs or ())
    return min(((has + ROUNDING) // amount for amount, has in pairs if amount), default=inf)


def most_of(all_needs: Iterable[Resources | None]) -> Resources | None:
    given = [needs for needs in all_needs if needs]
    most = {name: max(getattr(n, name) for n in given) for name, _ in given[0]} if given else None
    return Resources(**most) if most else None


def idle_slots(workers: Iterable[WorkerRow], job: str, needs: Resources | None) -> int:
    """How many slots could begin a task with these needs now."""
    fit = (worker for worker in workers if worker.takes(job) and job not in worker.declined)
    return int(sum(min(worker.idle_slots, room_for(needs, worker.free)) for worker in fit))


def lacking(stages: Iterable[Stage], offered: Sequence[Resources]) -> Iterator[str]:
    """A sentence for each stage whose needs no worker meets."""
    for stage in stages:
        if stage.needs and not any(room_for(stage.needs, has) for has in offered):
            asked = [name for name, amount in stage.needs if amount]
            best = max(offered, key=lambda has: [getattr(has, n) for n in asked], default=None)
            most = f" The best has {described(best, asked)}." if best else ""
            yield f"Stage {stage.name} needs {described(stage.needs)}, which no worker has.{most}"


async def due_stages(job: JobView) -> list[Stage]:
    """The stages that could run now. For a job without needs it gives none, to save the reads."""
    if not any(stage.needs for stage in job.graph.stages):
        return []
    return [job.graph.stages[n] for n, left in (await job.ready_stages()).items() if left]


async def workers_offers(workspace: Workspace, job: str) -> list[Resources]:
    return offers(await presence.live_workers(workspace, job), job)


def offers(workers: Iterable[WorkerRow], job: str) -> list[Resources]:
    return [worker.has for worker in workers if job not in worker.declined]


def described(resources: Resources, names: Sequence[str] = ()) -> str:
    """The named resources in words. By default, those that are not 0."""
    cpus, gpus = resources.cpus, resources.gpus
    words = {
        "cpus": f"{cpus:g} CPU{'s' * (cpus != 1)}",
        "gpus": f"{gpus:g} GPU{'s' * (gpus != 1)}",
        "memory_bytes": f"{size(resources.memory_bytes)} of memory",
    }
    return " and ".join(words[n] for n in names or [name for name, amount in resources if amount])
