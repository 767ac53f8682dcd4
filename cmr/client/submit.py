"""From compiled stages to a running job, and back to its result."""

import io
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cmr.client import detaching, naming
from cmr.client import session as sessions
from cmr.client.job import Job, submitted
from cmr.client.progress import say
from cmr.dataflow.builder import Builder
from cmr.dataflow.chunks import Count, read_files
from cmr.dataflow.flows import Flow
from cmr.errors import AccessError, Error, UsageError
from cmr.protocol import advance, jobs, names, presence, rows, takeovers
from cmr.protocol.records import Environment, Graph, JobRow, Limits, Result
from cmr.protocol.view import JobView, read_results, stage_commits
from cmr.services import meter
from cmr.services.interfaces import is_remote
from cmr.settings import Settings, current_settings
from cmr.shipping.capture import Captured
from cmr.shipping.module_globals import changed_globals
from cmr.shipping.modules import describe_environment
from cmr.shipping.variables import ship_variables

_SLOTS_WHEN_UNKNOWN = 8


@dataclass(kw_only=True)
class NamedBuilder(Builder):
    place: naming.Place


def new_builder(*, to_run: bool = True) -> Builder:
    settings = current_settings()
    if to_run and not settings.dry_run:
        meter.process.take()  # What the script has asked so far was not for this job.
        sessions.in_background(sessions.crew.warm_up(settings, 1))
    session = sessions.session()
    others = [w for w in session.call(presence.live_workers) if w.only is None]
    slots = settings.local_slots + sum(worker.slots for worker in others)
    if settings.wants_fleet:
        slots = max(slots, settings.local_slots + session.fleets.slots_for(settings))
    job, slots = session.call(jobs.new_id), slots or _SLOTS_WHEN_UNKNOWN
    if not (to_run and settings.name):
        return Builder(session, settings, job, slots)
    return NamedBuilder(
        session, settings, job, slots, place=naming.next_place(session, settings.name)
    )


def store_job(builder: Builder) -> tuple[JobRow, Graph]:
    """Put everything in the store that the job's tasks will read."""
    builder.finish()
    programs, sources = _pickled(builder)
    environment, modules = _environment(builder, sources)
    graph = Graph(
        stages=tuple(builder.stages),
        environment=environment,
        limits=_limits(builder.settings),
        read_buckets=_buckets_read(builder),
    )
    paths = builder.paths
    builder.put_files({paths.programs: programs, paths.graph: graph.dump().encode(), **modules})
    row = JobRow(
        id=builder.job,
        name=builder.settings.name or Path(sys.argv[0] if sys.argv else "").name,
        created=builder.access.call(rows.now),
        detached=builder.settings.detach,
        destinations=tuple(builder.destinations),
        pins=tuple(builder.pins),
    )
    return row, graph


def run(builder: Builder, *, wait: bool = True) -> Job:
    if builder.settings.dry_run:
        from cmr.report.estimate import dry_run  # It imports Polars.

        for check in builder.checks:
            check()
        print(dry_run(builder))
        sys.exit()
    if builder.settings.detach:
        detaching.check(builder)
    job = _start_named(builder) if isinstance(builder, NamedBuilder) else _start(builder)
    submitted[:] = [job]
    if builder.settings.detach or not wait:
        job.record_usage()
    if builder.settings.detach:
        return detaching.let_go(builder, job)
    job.follow(builder.settings)
    return job.wait() if wait else job


def _start(builder: Builder, on_stored: Callable[[], None] = lambda: None) -> Job:
    session = sessions.session(builder.access.url)
    tasks = max(stream.parts or 1 for stream in builder.streams) if builder.streams else 1
    sessions.in_background(sessions.crew.warm_up(builder.settings, tasks))
    for destination in builder.destinations:
        if old := session.call(takeovers.take_over, destination, builder.job):
            say(f"Taking {destination} over from job {old}: its script is gone, with no worker.")
    for check in builder.checks:
        check()
    try:
        row, graph = store_job(builder)
        fleets = (
            session.fleets.provide(builder.settings, row, graph) if is_remote(session.url) else []
        )
        on_stored()
        session.call(jobs.create, row, graph)
    except (UsageError, AccessError):
        for folder in (builder.paths.scratch, builder.paths.kept):
            session.store.delete_folder(folder)
        raise
    view = JobView(session.workspace, row.id, graph)
    job = Job(session.url, row.id, builder.after_success, view)
    submitted[:] = [job]
    try:
        for check in builder.before_start:
            check()
    except Error:
        job.cancel()
        raise
    session.call(lambda _: advance.begin(view))
    return job.worked_by(fleets)


def _start_named(builder: NamedBuilder) -> Job:
    """Go on with the job that an earlier run started, if one did, from wherever it has got to."""
    session = sessions.session(builder.access.url)
    builder.finish()
    sources = _pickled(builder)[1]
    modules = describe_environment(sources, builder.settings.include)[0].modules
    named = builder.place.describe(builder, sources, modules)
    row = builder.place.earlier_job(builder, named)
    if row is None:
        return _start(builder, lambda: builder.place.take(named))
    view = session.call(JobView.open, row.id)
    job = Job(session.url, row.id, builder.after_success, view)
    if row.state == "succeeded":
        return job
    fleets = (
        session.fleets.provide(builder.settings, row, view.graph) if is_remote(session.url) else []
    )
    session.call(jobs.resume, row.id)
    return job.worked_by(fleets)


def results(builder: Builder, stage: int) -> tuple[Job, list[Result]]:
    """Run the job, and give what the tasks of one stage committed."""
    if builder.settings.detach:
        raise detaching.cannot_wait("collect and count return a job's result")
    builder.fetched.append(stage)
    job = run(builder)
    commits = builder.access.call(stage_commits, builder.job, builder.fetched[-1])
    return job, list(read_results(builder.access.store, builder.paths, commits[1:]))


def count(builder: Builder, counts: Flow[int]) -> int:
    stage = builder.add_stage("map", Count(counts), counts, "count")
    builder.declared.append("count")
    job, found = results(builder, stage)
    job.record_usage()
    return sum(result.metrics["output_records"] for result in found)


@contextmanager
def collected(
    builder: Builder, stage: int, output: str = ""
) -> Iterator[tuple[list[Result], Iterator[bytes]]]:
    """Run the job, and give one stage's results and files. Only a named run keeps the files."""
    (job, found), store = results(builder, stage), builder.access.store
    files = [file for result in found for file in result.files if file.output == output]
    yield found, read_files(store, files)
    if not builder.settings.name:
        store.delete_folder(builder.paths.collected)
    job.record_usage()


def _pickled(builder: Builder) -> tuple[bytes, list[str]]:
    """The script's arguments and the stages' programs, and the source code of its functions."""
    sources: dict[str, str] = {}

    class Pickler(pickle.Pickler):
        def reducer_override(self, value: object) -> Any:
            if isinstance(value, Captured):
                sources.update(value.sources)
            return NotImplemented

    buffer = io.BytesIO()
    Pickler(buffer, 5).dump((sys.argv, builder.programs))
    return buffer.getvalue(), list(sources.values())


def _environment(builder: Builder, sources: list[str]) -> tuple[Environment, dict[str, bytes]]:
    """With its recipe and variables stored, and the archive of its modules still to be."""
    store, url, settings = builder.access.store, builder.access.url, builder.settings
    environment, archive = describe_environment(sources, settings.include)
    digest = environment.modules
    modules = {names.modules_url(url, digest): archive} if archive and digest else {}
    if is_remote(url) or settings.requirements:
        from cmr.shipping.recipes import ship_recipe  # An embedded run must not pay for this.

        recipe = ship_recipe(store, url, environment.imports, settings.requirements)
        environment = environment.changed(recipe=recipe)
    if changes := changed_globals():
        modules[builder.paths.changed_globals] = pickle.dumps(changes)
        environment = environment.changed(changed_globals=builder.paths.changed_globals)
    variables = ship_variables(store, builder.paths.variables, settings.env)
    return environment.changed(variables=variables), modules


def _buckets_read(builder: Builder) -> tuple[str, ...]:
    outside = (e.url for e in builder.inputs if not e.url.startswith(f"{builder.access.url}/"))
    return tuple(sorted({url.split("/", 3)[2] for url in outside if is_remote(url)}))


def _limits(settings: Settings) -> Limits:
    lease_is_set = "lease_seconds" in settings.model_fields_set
    return Limits(
        lease_seconds=settings.lease_seconds if lease_is_set else None,
        task_seconds=settings.task_seconds,
        memory_bytes=settings.memory_bytes,
        max_bad_records=settings.max_bad_records,
    )
