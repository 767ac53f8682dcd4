"""From compiled stages to a running job, and back to its result."""

import io
import pickle
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cmr.client import session as sessions
from cmr.client import tracebacks
from cmr.client.job import Job, submitted
from cmr.dataflow.builder import Builder
from cmr.dataflow.chunks import Count
from cmr.dataflow.flows import Flow
from cmr.errors import Error, UsageError
from cmr.protocol import jobs, names, presence, rows
from cmr.protocol.records import Environment, Graph, JobRow, Limits, Result
from cmr.protocol.view import JobView, read_results, stage_commits
from cmr.services.interfaces import Span
from cmr.settings import Settings, current_settings
from cmr.shipping.capture import Captured
from cmr.shipping.modules import describe_environment
from cmr.worker.serve import is_in_this_process

_SLOTS_WHEN_UNKNOWN = 8

tracebacks.shorten()


def new_builder(*, to_run: bool = True) -> Builder:
    settings = current_settings()
    if to_run:
        sessions.in_background(sessions.crew.warm_up(settings, 1))
    session = sessions.session()
    others = [w for w in session.call(presence.live_workers) if not is_in_this_process(w.id)]
    slots = settings.local_slots + sum(worker.slots for worker in others)
    job = session.call(jobs.new_id)
    return Builder(session, settings, job, slots or _SLOTS_WHEN_UNKNOWN)


def store_job(builder: Builder) -> tuple[JobRow, Graph]:
    """Put everything in the store that the job's tasks will read."""
    builder.finish()
    programs, environment = _pack(builder)
    for prepare in builder.before_submit:
        prepare()
    builder.access.store.put(builder.paths.programs, programs)
    graph = Graph(
        stages=tuple(builder.stages), environment=environment, limits=_limits(builder.settings)
    )
    row = JobRow(
        id=builder.job,
        name=Path(sys.argv[0] if sys.argv else "").name,
        created=builder.access.call(rows.now),
        destinations=tuple(builder.destinations),
        pins=tuple(builder.pins),
    )
    return row, graph


def run(builder: Builder, *, wait: bool = True) -> Job:
    session = sessions.session(builder.access.url)
    try:
        row, graph = store_job(builder)
        session.call(jobs.create, row, graph)
    except UsageError:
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
    session.call(jobs.start, row.id)
    job.follow(builder.settings)
    return job.wait() if wait else job


def results(builder: Builder, stage: int) -> list[Result]:
    """Run the job, and give what the tasks of one stage committed."""
    run(builder)
    commits = builder.access.call(stage_commits, builder.job, stage)
    return list(read_results(builder.access.store, builder.paths, commits[1:]))


def count(builder: Builder, counts: Flow[int]) -> int:
    stage = builder.add_stage("map", Count(counts), counts, "count")
    return sum(result.metrics["output_records"] for result in results(builder, stage))


@contextmanager
def collected(
    builder: Builder, stage: int, output: str = ""
) -> Iterator[tuple[list[Result], Iterator[bytes]]]:
    """Run the job, and give one stage's results and files. The files are then removed."""
    found, store = results(builder, stage), builder.access.store
    files = [file for result in found for file in result.files if file.output == output]
    yield found, store.get_all(Span(file.url) for file in files)
    store.delete_folder(builder.paths.collected)


def _pack(builder: Builder) -> tuple[bytes, Environment]:
    sources: dict[str, str] = {}

    class Pickler(pickle.Pickler):
        def reducer_override(self, value: object) -> Any:
            if isinstance(value, Captured):
                sources.update(value.sources)
            return NotImplemented

    buffer = io.BytesIO()
    Pickler(buffer, 5).dump(builder.programs)
    environment, archive = describe_environment(sources.values())
    if archive and environment.modules:
        builder.access.store.put(
            names.modules_url(builder.access.url, environment.modules), archive
        )
    return buffer.getvalue(), environment


def _limits(settings: Settings) -> Limits:
    lease_is_set = "lease_seconds" in settings.model_fields_set
    return Limits(
        lease_seconds=settings.lease_seconds if lease_is_set else None,
        task_seconds=settings.task_seconds,
        memory_bytes=settings.memory_bytes,
        max_bad_records=settings.max_bad_records,
    )
