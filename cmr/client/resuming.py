"""`--resume`: running a script as it is now, and keeping the work of a job that it ran before."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from cmr.client.progress import say
from cmr.connectors.submission import Change, Submission
from cmr.errors import MissingError, UsageError
from cmr.lowering.compiler import Compiled
from cmr.lowering.matching import Fingerprints, Match, OldJob, match_stages, takes_output
from cmr.protocol import jobs
from cmr.protocol.fingerprints import JobFingerprints
from cmr.protocol.names import JobPaths
from cmr.protocol.records import PLAN, JobRow, StageId
from cmr.protocol.status import PhaseStatus, job_status
from cmr.protocol.view import JobView
from cmr.services.interfaces import Span
from cmr.services.workspace import Workspace
from cmr.shipping.modules import main_script
from cmr.shipping.reach import Code
from cmr.task.request import Access
from cmr.words import command

_EARLIER_JOBS = 32


class Earlier(NamedTuple):
    workspace: str
    job: str
    store_fingerprints: Callable[[], object]


earlier_jobs: deque[Earlier] = deque(maxlen=_EARLIER_JOBS)
"""This script's jobs that wrote output. Their fingerprints are stored when a later job's are."""


written_anew: set[str] = set()
"""The outputs of the jobs that this script ran, and did not reuse."""


class Resumable(NamedTuple):
    row: JobRow
    fingerprints: JobFingerprints


@dataclass
class Adoption:
    """What a new job takes from an old one."""

    row: JobRow
    matches: list[Match]
    phases: list[PhaseStatus]

    @property
    def worth(self) -> tuple[int, int]:
        kept = [self.phases[match.old] for match in self.matches if match.old is not None]
        return sum(phase.tasks_done for phase in kept), len(kept)

    def apply(self, compiled: Compiled) -> None:
        stages = compiled.stages.all
        for number, (lowered, match) in enumerate(zip(stages, self.matches, strict=True)):
            stage = lowered.stage
            if match.old is not None:
                needs = None if match.finished else stage.needs
                stage = stage.changed(adopts=StageId(self.row.id, match.old), needs=needs)
                stages[number] = lowered._replace(stage=stage)
            if not stage.publishes:
                compiled.job.notices.append(f"  Stage {stage.name}: {self.fate(match)}.")

    def hand_over(self, compiled: Compiled) -> None:
        output = any(takes_output(s) for s in compiled.stages.all if s.stage.adopts)
        compiled.job.access.call(jobs.hand_over, self.row, compiled.job.id, output=output)

    def fate(self, match: Match) -> str:
        if match.old is None:
            return f"to be run, because {match.why}"
        kept = "kept" if match.finished else "its committed tasks are kept"
        return kept + (f", in spite {match.why}" if match.why else "")


def resumable_jobs(access: Access, job: str) -> list[Resumable]:
    """That job, and those that have resumed it since, latest first. One that runs is cancelled."""
    found, pending = [], [access.call(jobs.get, job)]
    if pending[0].expired:
        raise UsageError(f"gc has removed the data of job {job}. Run the script without --resume.")
    while pending:
        row = pending.pop()
        later = (access.call(jobs.find, adopter) for adopter in row.adopted_by)
        pending += [adopter for adopter in later if adopter and not adopter.expired]
        if fingerprints := _stored(access, row.id):
            found.append(Resumable(row, fingerprints))
    if not found:
        raise UsageError(
            f"Job {job} has no record of its code, so what has changed cannot be told. "
            f"To go on with the code that it has: {command(access.url, 'resume', job)}"
        )
    return sorted(found, key=lambda each: each.row.created, reverse=True)


def finished_before(job: Submission, new: Fingerprints, old: Sequence[Resumable]) -> str | None:
    """A job of an earlier run that did just this, and whose output is still there."""
    ran = list(dict.fromkeys(j for each in old for j in (*each.fingerprints.earlier, each.row.id)))
    used = {earlier.job for earlier in earlier_jobs}
    for candidate in (each for each in ran if each not in used and not job.fetched):
        row, theirs = job.access.call(jobs.find, candidate), _stored(job.access, candidate)
        if not (row and theirs and row.state == "succeeded"):
            continue
        # It has used its files up, so to run it again would replace its output by an empty one.
        loaded = any(bookmark.since == candidate for bookmark in job.bookmarks.values())
        if not (loaded or _are_same(new, theirs.stages)):
            continue
        intact = all(_holds(name, output, candidate) for name, output in job.outputs.items())
        if intact and theirs.outputs == tuple(job.outputs):
            why = "moved its bookmark" if loaded else "nothing of it has changed"
            say(f"Job {candidate} has done this step of the script, and {why}.")
            earlier_jobs.append(Earlier(job.access.url, candidate, lambda: None))
            return candidate
    return None


def best_adoption(
    compiled: Compiled, new: Fingerprints, old: Sequence[Resumable]
) -> Adoption | None:
    job, found = compiled.job, []
    for row, theirs in old:
        if row.state == "running":
            say(f"Cancelling job {row.id}, to take over its work.")
            row = job.access.call(jobs.cancel, row.id)
        if row.may_run:
            phases, planned = job.access.call(_progress, row)
            former = OldJob(theirs.stages, planned, row.has_its_output)
            keep = job.settings.keep_done_tasks
            matches = match_stages(compiled.stages.all, new, former, keep_done_tasks=keep)
            found.append(Adoption(row, matches, phases))
    best = max(found, key=lambda adoption: adoption.worth, default=None)
    if best and any(best.worth):
        job.notices.append(f"Resuming job {best.row.id}, as job {job.id}.")
        best.apply(compiled)
        return best
    if best:  # It may well be another step of the script.
        first = f"Its first stage is {best.fate(best.matches[0])}"
        job.notices.append(f"Job {job.id} can keep nothing of job {best.row.id}. {first}.")
    return None


def storing_fingerprints(
    compiled: Compiled, code: Code, known: Fingerprints | None
) -> Callable[[], bool]:
    """To call once the job may be worth resuming. A job that is quick and succeeds never pays."""
    job, before = compiled.job, [e for e in earlier_jobs if e.workspace == compiled.job.access.url]

    def store() -> bool:
        try:
            stages = list(known or compiled.fingerprints(code))
        except Exception as error:  # A captured value may do anything, and the job must go on.
            say(f"Job {job.id} will not take --resume: {type(error).__name__}: {error}")
            return False
        stored = JobFingerprints(
            stages=stages, slots=job.slots, outputs=tuple(job.outputs), earlier=ids
        )
        job.access.store.put(job.paths.fingerprints, stored.dump().encode())
        return True

    def with_earlier() -> bool:
        for earlier in before:
            earlier.store_fingerprints()
        return own()

    written_anew.update(job.outputs)
    own, ids = cache(store), tuple(earlier.job for earlier in before)
    if main_script() and not job.fetched:
        earlier_jobs.append(Earlier(job.access.url, job.id, own))
    return with_earlier


def _holds(name: str, output: Change, job: str) -> bool:
    """Whether passing over that job leaves the output as running it would."""
    if output.replaced:
        return (output.last_changed_by or output.writer)() == job
    return output.writer() is not None and name not in written_anew


def _are_same(new: Fingerprints, old: Fingerprints) -> bool:
    return len(new) == len(old) and all(
        a.reads == b.reads and not a.own.changes_since(b.own) if a and b else a is b
        for a, b in zip(new, old, strict=True)
    )


def _stored(access: Access, job: str) -> JobFingerprints | None:
    try:
        return JobFingerprints.load(access.store.get(Span(JobPaths(access.url, job).fingerprints)))
    except MissingError:
        return None


async def _progress(workspace: Workspace, row: JobRow) -> tuple[list[PhaseStatus], dict[int, bool]]:
    view = await JobView.open(workspace, row.id)
    ready = await view.ready_stages()
    planned = {n: not left for n, left in ready.items() if left != [PLAN]}
    return (await job_status(view, row, ready)).phases, planned
