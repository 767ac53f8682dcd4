"""From compiled stages to a running job, and back to its result."""

import io
import pickle
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from cmr.client import buckets, detaching, naming, resuming
from cmr.client import session as sessions
from cmr.client.job import Job, submitted
from cmr.client.progress import say
from cmr.connectors.submission import Submission
from cmr.errors import AccessError, Error, ServiceError, UsageError
from cmr.fleet import records as fleet_records
from cmr.formats.writing import ESCAPED_FORMULAS
from cmr.lowering.compiler import Compiled
from cmr.protocol import advance, jobs, names, presence, rows, secrets, takeovers
from cmr.protocol.records import Environment, Graph, JobRow, Limits
from cmr.protocol.view import JobView
from cmr.services import meter
from cmr.services.interfaces import SecretKey, is_remote
from cmr.settings import Settings, current_settings
from cmr.shipping.capture import Captured
from cmr.shipping.reach import Code
from cmr.shipping.variables import packed_variables, variables_in
from cmr.words import several

_SLOTS_WHEN_UNKNOWN = 8


@dataclass(kw_only=True)
class _Submission(Submission):
    place: naming.Place | None
    old_jobs: Sequence[resuming.Resumable]


def new_submission(*, to_run: bool = True) -> Submission:
    settings = current_settings()
    if to_run and not settings.dry_run:
        meter.process.take()  # What the script has asked so far was not for this job.
        sessions.in_background(sessions.local_workers.warm_up(settings, 1))
    session = sessions.session()
    others = [w for w in session.call(presence.live_workers) if w.only is None]
    slots = settings.local_slots + sum(worker.slots for worker in others)
    if others and is_remote(session.url):
        slots += session.call(fleet_records.slots_in_reserve, others)
    if settings.wants_fleet:
        slots = max(slots, settings.local_slots + session.fleets.slots_for(settings))
    old = resuming.resumable_jobs(session, settings.resume) if to_run and settings.resume else []
    return _Submission(
        session,
        settings,
        session.call(jobs.new_id),
        # Planned for another number, a job might get other stages.
        old[0].fingerprints.slots if old else slots or _SLOTS_WHEN_UNKNOWN,
        resumable=[each.row.id for each in old if each.row.may_run],
        place=naming.next_place(session, settings.name) if to_run and settings.name else None,
        old_jobs=old,
    )


def pass_over() -> None:
    """For a call that needs no job this time. A named run counts its calls."""
    if name := current_settings().name:
        naming.next_place(sessions.session(), name)


def _store_job(compiled: Compiled, programs: bytes, code: Code) -> tuple[JobRow, Graph]:
    """Put everything in the store that the job's tasks will read."""
    submission = compiled.job
    environment, modules = _environment(submission, code)
    if _variable_names(submission):
        environment = environment.changed(secret=_store_variables(submission, programs, modules))
    graph = Graph(
        stages=compiled.graph_stages(),
        logical_plan=compiled.logical_plan(),
        environment=environment,
        limits=_limits(submission.settings),
        read_buckets=buckets.read_by(submission),
        write_buckets=buckets.written_by(submission),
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
        adopts_from=next((stage.adopts.job for stage in graph.stages if stage.adopts), None),
    )
    return row, graph


def run(compiled: Compiled, *, wait: bool = True) -> Job:
    submission = compiled.job
    for line in buckets.crossings(submission):
        say(line)
    if submission.settings.dry_run:
        from cmr.report.estimate import dry_run  # It imports Polars.

        for check in submission.checks:
            check()
        print(dry_run(compiled))
        sys.exit()
    if submission.settings.detach:
        detaching.check(submission)
    programs, sources = _pickled(compiled)
    code = Code.now(sources, submission.settings)
    assert isinstance(submission, _Submission)
    if place := submission.place:
        named = place.describe(compiled, sources, code)
        row = place.earlier_job(submission, named)
        take = partial(place.take, named)
        job = _go_on_with(row, submission) if row else _start(compiled, programs, code, take)
    else:
        job = _start(compiled, programs, code)
    submitted[:] = [job]
    if submission.settings.detach or not wait:
        job.prepare_for_resuming()
        job.record_usage()
    if submission.settings.detach:
        return detaching.let_go(submission, job)
    if submission.escaping:
        job.after_success.append(partial(_report_formulas, job, submission.escaping))
    job.follow(submission.settings)
    return job.wait() if wait else job


def _report_formulas(job: Job, outputs: Sequence[str]) -> None:
    if count := job.metrics[ESCAPED_FORMULAS]:
        say(
            f"cmr: Put ' before {several(count, 'cell')} of {', '.join(outputs)} that a "
            "spreadsheet would run as a formula. For exact text, pass escape_formulas=False."
        )


def _start(
    compiled: Compiled, programs: bytes, code: Code, on_stored: Callable[[], None] = lambda: None
) -> Job:
    submission, fingerprints, adoption = compiled.job, None, None
    assert isinstance(submission, _Submission)
    session = sessions.session(submission.access.url)
    if old := submission.old_jobs:
        fingerprints = compiled.fingerprints(code)
        if done := resuming.finished_before(submission, fingerprints, old):
            return Job(session.url, done)
        adoption = resuming.best_adoption(compiled, fingerprints, old)
    tasks = max(lowered.load.tasks or 1 for lowered in compiled.stages.all)
    sessions.in_background(sessions.local_workers.warm_up(submission.settings, tasks))
    for destination in submission.destinations:
        if gone := session.call(takeovers.take_over, destination, submission.id):
            say(f"Taking {destination} over from job {gone}: its script is gone, with no worker.")
    for check in submission.checks:
        check()
    with _withdrawn_on(submission, Error, KeyboardInterrupt):
        row, graph = _store_job(compiled, programs, code)
        fleets = (
            session.fleets.provide(submission.settings, row, graph)
            if is_remote(session.url)
            else []
        )
        on_stored()
        if adoption:
            adoption.hand_over(compiled)
    with _withdrawn_on(submission, UsageError, AccessError):  # After any other, it may have a row.
        session.call(jobs.create, row, graph)
    view = JobView(session.workspace, row.id, graph)
    job = Job(session.url, row.id, submission.after_success, view)
    job.prepare_for_resuming = resuming.storing_fingerprints(compiled, code, fingerprints)
    submitted[:] = [job]
    if fingerprints:  # So that the same command can be given again.
        submission.before_start.append(job.prepare_for_resuming)
    for notice in submission.notices:
        say(notice)
    try:
        for check in submission.before_start:
            check()
    except Error:
        job.cancel()
        raise
    session.call(lambda _: advance.begin(view))
    if adoption:
        with suppress(ServiceError):
            session.call(secrets.discard, adoption.row.id)
    return job.worked_by(fleets)


@contextmanager
def _withdrawn_on(submission: Submission, *errors: type[BaseException]) -> Iterator[None]:
    """Remove what was stored for a job that will never have a row."""
    try:
        yield
    except errors:
        with suppress(ServiceError):  # gc will do it, and the first error says more.
            if _variable_names(submission):
                submission.access.call(secrets.discard, submission.id)
            for folder in (submission.paths.scratch, submission.paths.kept):
                submission.access.store.delete_folder(folder)
        raise


def _go_on_with(row: JobRow, submission: Submission) -> Job:
    """The job that an earlier run started under this name, from wherever it has got to."""
    session = sessions.session(submission.access.url)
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
    imports = (f"import {module}" for module in sorted(compiled.job.imports))
    return buffer.getvalue(), [*sources.values(), *imports]


def _environment(submission: Submission, code: Code) -> tuple[Environment, dict[str, bytes]]:
    """With its recipe stored, and the archive of its modules still to be."""
    store, url, settings = submission.access.store, submission.access.url, submission.settings
    environment, archive = buckets.with_options(submission, code.environment), code.archive
    digest = environment.modules
    modules = {names.modules_url(url, digest): archive} if archive and digest else {}
    if is_remote(url) or settings.requirements:
        from cmr.shipping.recipes import ship_recipe  # An embedded run must not pay for this.

        recipe = ship_recipe(store, url, environment.imports, settings.requirements)
        environment = environment.changed(recipe=recipe)
    if changes := code.changes:
        modules[submission.paths.changed_globals] = pickle.dumps(changes)
        environment = environment.changed(changed_globals=submission.paths.changed_globals)
    return environment, modules


def _variable_names(submission: Submission) -> list[str]:
    return [*submission.settings.env, *buckets.key_variables(submission)]


def _store_variables(submission: Submission, programs: bytes, files: dict[str, bytes]) -> SecretKey:
    given = _variable_names(submission)
    data = packed_variables(given)
    if is_remote(submission.access.url):
        pickles = programs + files.get(submission.paths.changed_globals, b"")
        for name in variables_in(pickles, given):
            say(
                f"cmr: The job's functions or arguments hold the value of {name}, so it is stored "
                "in S3 with them. If it is a secret, read os.environ inside the function."
            )
    return submission.access.call(secrets.store, submission.id, data)


def _limits(settings: Settings) -> Limits:
    lease_is_set = "lease_seconds" in settings.model_fields_set
    return Limits(
        lease_seconds=settings.lease_seconds if lease_is_set else None,
        task_seconds=settings.task_seconds,
        memory_bytes=settings.memory_bytes,
        max_bad_records=settings.max_bad_records,
        profile=settings.profile,
    )
