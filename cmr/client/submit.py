"""From compiled stages to a running job, and back to its result."""

import io
import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cmr.client import detaching, naming
from cmr.client import session as sessions
from cmr.client.job import Job, submitted
from cmr.client.progress import say
from cmr.connectors.submission import Submission
from cmr.errors import AccessError, Error, UsageError
from cmr.lowering.compiler import Compiled
from cmr.protocol import advance, jobs, names, presence, rows, takeovers
from cmr.protocol.records import Environment, Graph, JobRow, Limits
from cmr.protocol.view import JobView
from cmr.services import meter
from cmr.services.interfaces import is_remote
from cmr.settings import Settings, current_settings
from cmr.shipping.capture import Captured
from cmr.shipping.module_globals import changed_globals
from cmr.shipping.modules import code_digest, describe_environment
from cmr.shipping.variables import ship_variables

_SLOTS_WHEN_UNKNOWN = 8


@dataclass(kw_only=True)
class NamedSubmission(Submission):
    place: naming.Place


def new_submission(*, to_run: bool = True) -> Submission:
    settings = current_settings()
    if to_run and not settings.dry_run:
        meter.process.take()  # What the script has asked so far was not for this job.
        sessions.in_background(sessions.local_workers.warm_up(settings, 1))
    session = sessions.session()
    others = [w for w in session.call(presence.live_workers) if w.only is None]
    slots = settings.local_slots + sum(worker.slots for worker in others)
    if settings.wants_fleet:
        slots = max(slots, settings.local_slots + session.fleets.slots_for(settings))
    job, slots = session.call(jobs.new_id), slots or _SLOTS_WHEN_UNKNOWN
    if not (to_run and settings.name):
        return Submission(session, settings, job, slots)
    return NamedSubmission(
        session, settings, job, slots, place=naming.next_place(session, settings.name)
    )


def pass_over() -> None:
    """For a call that needs no job this time. A named run counts its calls."""
    if name := current_settings().name:
        naming.next_place(sessions.session(), name)


def store_job(compiled: Compiled) -> tuple[JobRow, Graph]:
    """Put everything in the store that the job's tasks will read."""
    submission = compiled.job
    programs, sources = _pickled(compiled)
    environment, modules = _environment(submission, sources)
    graph = Graph(
        stages=compiled.graph_stages(),
        logical_plan=compiled.logical_plan(),
        environment=environment,
        limits=_limits(submission.settings),
        read_buckets=_buckets_read(submission),
    )
    paths = submission.paths
    submission.put_files({paths.programs: programs, paths.graph: graph.dump().encode(), **modules})
    row = JobRow(
        id=submission.id,
        name=submission.settings.name or Path(sys.argv[0] if sys.argv else "").name,
        created=submission.access.call(rows.now),
        detached=submission.settings.detach,
        destinations=tuple(submission.destinations),
        pins=tuple(submission.pins),
    )
    return row, graph


def run(compiled: Compiled, *, wait: bool = True) -> Job:
    submission = compiled.job
    if submission.settings.dry_run:
        from cmr.report.estimate import dry_run  # It imports Polars.

        for check in submission.checks:
            check()
        print(dry_run(compiled))
        sys.exit()
    if submission.settings.detach:
        detaching.check(submission)
    job = (
        _start_named(compiled, submission.place)
        if isinstance(submission, NamedSubmission)
        else _start(compiled)
    )
    submitted[:] = [job]
    if submission.settings.detach or not wait:
        job.record_usage()
    if submission.settings.detach:
        return detaching.let_go(submission, job)
    job.follow(submission.settings)
    return job.wait() if wait else job


def _start(compiled: Compiled, on_stored: Callable[[], None] = lambda: None) -> Job:
    submission = compiled.job
    session = sessions.session(submission.access.url)
    tasks = max(lowered.load.tasks or 1 for lowered in compiled.stages.all)
    sessions.in_background(sessions.local_workers.warm_up(submission.settings, tasks))
    for destination in submission.destinations:
        if old := session.call(takeovers.take_over, destination, submission.id):
            say(f"Taking {destination} over from job {old}: its script is gone, with no worker.")
    for check in submission.checks:
        check()
    try:
        row, graph = store_job(compiled)
        fleets = (
            session.fleets.provide(submission.settings, row, graph)
            if is_remote(session.url)
            else []
        )
        on_stored()
        session.call(jobs.create, row, graph)
    except (UsageError, AccessError):
        for folder in (submission.paths.scratch, submission.paths.kept):
            session.store.delete_folder(folder)
        raise
    view = JobView(session.workspace, row.id, graph)
    job = Job(session.url, row.id, submission.after_success, view)
    submitted[:] = [job]
    try:
        for check in submission.before_start:
            check()
    except Error:
        job.cancel()
        raise
    session.call(lambda _: advance.begin(view))
    return job.worked_by(fleets)


def _start_named(compiled: Compiled, place: naming.Place) -> Job:
    """Go on with the job that an earlier run started, if one did, from wherever it has got to."""
    submission, sources = compiled.job, _pickled(compiled)[1]
    session = sessions.session(submission.access.url)
    code = code_digest(*describe_environment(sources, submission.settings.include))
    compiled.keys = compiled.stage_keys(code)
    named = place.describe(compiled, sources, code)
    row = place.earlier_job(submission, named)
    if row is None:
        return _start(compiled, lambda: place.take(named))
    view = session.call(JobView.open, row.id)
    job = Job(session.url, row.id, submission.after_success, view)
    if row.state == "succeeded":
        return job
    fleets = (
        session.fleets.provide(submission.settings, row, view.graph)
        if is_remote(session.url)
        else []
    )
    session.call(jobs.resume, row.id)
    return job.worked_by(fleets)


def _pickled(compiled: Compiled) -> tuple[bytes, list[str]]:
    """The script's arguments and the stages' programs, and the source code of its functions."""
    sources: dict[str, str] = {}

    class Pickler(pickle.Pickler):
        def reducer_override(self, value: object) -> Any:
            if isinstance(value, Captured):
                sources.update(value.sources)
            return NotImplemented

    buffer = io.BytesIO()
    Pickler(buffer, 5).dump((sys.argv, [lowered.program for lowered in compiled.stages.all]))
    return buffer.getvalue(), list(sources.values())


def _environment(
    submission: Submission, sources: list[str]
) -> tuple[Environment, dict[str, bytes]]:
    """With its recipe and variables stored, and the archive of its modules still to be."""
    store, url, settings = submission.access.store, submission.access.url, submission.settings
    environment, archive = describe_environment(sources, settings.include)
    digest = environment.modules
    modules = {names.modules_url(url, digest): archive} if archive and digest else {}
    if is_remote(url) or settings.requirements:
        from cmr.shipping.recipes import ship_recipe  # An embedded run must not pay for this.

        recipe = ship_recipe(store, url, environment.imports, settings.requirements)
        environment = environment.changed(recipe=recipe)
    if changes := changed_globals():
        modules[submission.paths.changed_globals] = pickle.dumps(changes)
        environment = environment.changed(changed_globals=submission.paths.changed_globals)
    variables = ship_variables(store, submission.paths.variables, settings.env)
    return environment.changed(variables=variables), modules


def _buckets_read(submission: Submission) -> tuple[str, ...]:
    outside = (
        e.url for e in submission.inputs if not e.url.startswith(f"{submission.access.url}/")
    )
    return tuple(sorted({url.split("/", 3)[2] for url in outside if is_remote(url)}))


def _limits(settings: Settings) -> Limits:
    lease_is_set = "lease_seconds" in settings.model_fields_set
    return Limits(
        lease_seconds=settings.lease_seconds if lease_is_set else None,
        task_seconds=settings.task_seconds,
        memory_bytes=settings.memory_bytes,
        max_bad_records=settings.max_bad_records,
    )
