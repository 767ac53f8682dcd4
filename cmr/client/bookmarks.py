"""Finishing the job that claimed a bookmark, so that it is known which files are new."""

from collections.abc import Sequence
from contextlib import suppress

from cmr.client.job import attach
from cmr.client.progress import say
from cmr.client.session import session
from cmr.connectors.listing import Inputs
from cmr.errors import JobFailedError, UsageError
from cmr.plan.nodes import Node, Read
from cmr.plan.rewriting import inputs_first
from cmr.protocol import bookmarks, jobs
from cmr.protocol.records import PLAN, JobRow
from cmr.protocol.view import JobView
from cmr.settings import current_settings
from cmr.words import command


def settle_bookmarks(plan: Sequence[Node]) -> bool:
    """Whether any of its bookmarks had a claimant, whose output may have changed just now."""
    reads = (node for node in inputs_first(plan) if isinstance(node, Read))
    names = {a.bookmark for read in reads for a in read.arguments if isinstance(a, Inputs)}
    claimed = [name for name in sorted(filter(None, names)) if _claimant(name)]
    for name in claimed if not current_settings().dry_run else ():
        _settle(name)
    return bool(claimed)


def _settle(name: str) -> None:
    access = session()
    if (row := _claimant(name)) and not _has_committed_nothing(row):
        say(f"Job {row.id} has begun to commit what it read by the bookmark {name}. Finishing it.")
        with suppress(JobFailedError):
            finish(row.id)
        row = _claimant(name)
    if row and _has_committed_nothing(row):
        access.call(bookmarks.release, name, row)
    elif row and row.state != "running":
        raise UsageError(
            f"Job {row.id} failed as it committed what it read by the bookmark {name}: "
            f"{row.failure and row.failure.message}\nMend that, and run the script again. Or, if "
            f"its output lacks those rows: {command(access.url, 'bookmarks', '--release', name)}"
        )


def finish(job: str) -> None:
    attach(job).resume().wait()


def _claimant(name: str) -> JobRow | None:
    access = session()
    claimant = access.call(bookmarks.get, name).claimant
    row = access.call(jobs.find, claimant) if claimant else None
    return row if row and row.may_run else None


def _has_committed_nothing(row: JobRow) -> bool:
    """True if the claim or the job's only first commit was refused: no output can be visible."""
    failure = row.failure
    if not (failure and failure.task and failure.kind == "refusal") or failure.of_a_service:
        return False
    stages = session().call(JobView.open, row.id).graph.stages
    claims = {number for number, stage in enumerate(stages) if stage.name.endswith(" claim")}
    commits = {number for number, stage in enumerate(stages) if stage.publishes} - claims
    first = [number for number in commits if commits.isdisjoint(stages[number].parents)]
    refused = failure.task.stage
    return refused in claims or (first == [refused] and failure.task.number == PLAN)
