"""Running a job's failed task again in this process. It reads the workspace, and writes nothing."""

import os
import tempfile
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import TracebackType
from typing import Any, NamedTuple, TypeVar, cast

from cmr import __version__
from cmr.client.session import Session, in_background
from cmr.errors import UsageError
from cmr.protocol import jobs, rates
from cmr.protocol.records import Failure, JobRow, TaskId
from cmr.protocol.segments import Segment
from cmr.protocol.view import JobView, stage_commits
from cmr.services.aws import routes
from cmr.services.cache import CachingReader
from cmr.services.routing import RoutingStore
from cmr.settings import current_settings
from cmr.shipping.capture import python_version
from cmr.shipping.entering import set_up_modules
from cmr.shipping.modules import local_modules
from cmr.shipping.variables import fetch_variables
from cmr.task import execute, failures
from cmr.task.context import USER_ERRORS, Task
from cmr.task.gauge import Gauge
from cmr.task.request import Request
from cmr.task.routes import TaskRoutes
from cmr.worker.attempt import request_for

T = TypeVar("T")


class ReplayedFailure(NamedTuple):
    failure: Failure
    frames: TracebackType | None
    """The traceback, which ends in the user's own code if that was running."""


class _DiscardingStore(RoutingStore):
    """A task never reads what it has written, so that can be thrown away."""

    def put(self, url: str, data: bytes) -> None:
        pass

    def put_all(self, files: Iterable[tuple[str, bytes]]) -> None:
        for _ in files:
            pass


class _Link:
    def __init__(self, session: Session, folder: Path) -> None:
        self._session, self.url = session, session.url
        self.store = _DiscardingStore()
        self.cache = CachingReader(self.store, folder / "cache", 0)
        self.gauge = Gauge()

    def clock(self) -> float:
        return 0  # So that the task never splits.

    def send(self, segments: Sequence[Segment]) -> None:
        pass

    def call(self, function: Callable[..., Awaitable[T]], /, *args: Any, **kwargs: Any) -> T:
        if function is rates.reserve:
            return cast(T, 0)
        if function is not stage_commits:
            raise UsageError("This task changes the workspace, so it cannot be run apart.")
        return self._session.call(function, *args, **kwargs)


def failed_request(session: Session, job: str) -> Request:
    row = session.call(jobs.get, job)
    task = _failed_task(row)
    view = session.call(JobView.open, job)
    if view.graph.stages[task.stage].publishes:
        raise UsageError(
            f"Job {job} failed while publishing, which runs none of your code:\n{row.failure}\n"
            f"Put that right, and then run: cmr resume {job}"
        )
    theirs = view.graph.environment
    if (theirs.python, theirs.engine) != (python_version(), __version__):
        raise UsageError(
            f"Job {job} needs Python {theirs.python} and cmr {theirs.engine}. "
            f"This is Python {python_version()} and cmr {__version__}."
        )
    attempt, budget_bytes = session.workspace.new_id(), current_settings().budget_bytes
    return in_background(request_for(view, task, attempt, budget_bytes)).result()


def _failed_task(row: JobRow) -> TaskId:
    if row.failure is None:
        raise UsageError(f"Job {row.id} has not failed. Its state is: {row.state}.")
    if row.expired:
        raise UsageError(f"The data of job {row.id} has been removed. Run it again.")
    if row.failure.task is None:
        raise UsageError(f"No single task of job {row.id} failed:\n{row.failure}")
    return row.failure.task


@contextmanager
def replayed(session: Session, request: Request) -> Iterator[ReplayedFailure | None]:
    """Gives `None` if the task now succeeds. The job's modules stay on disk for a debugger."""
    with tempfile.TemporaryDirectory(prefix="cmr-debug-") as folder:
        link = _Link(session, Path(folder))
        os.environ.update(session.call(fetch_variables, request.environment))
        modules = Path(folder, "modules")
        set_up_modules(request.environment, link.url, link.store, link.cache, modules)
        own, routes.current = routes.current, TaskRoutes(session, request.environment)
        try:
            yield _run(Task(request, link))
        finally:
            routes.current = own


def _run(task: Task) -> ReplayedFailure | None:
    try:
        execute.run(task)
    except failures.RecordError as error:
        return ReplayedFailure(error.failure, _users_frames(error.__context__))
    except USER_ERRORS as error:
        failure = failures.describe(error).changed(place=task.request.label)
        return ReplayedFailure(failure, _users_frames(error))
    return None


def _users_frames(error: BaseException | None) -> TracebackType | None:
    """The traceback without cmr's frames, or those of libraries below the user's last frame."""
    entries, trace = [], error.__traceback__ if error else None
    while trace:
        if not failures.is_ours(trace.tb_frame.f_code.co_filename):
            entries.append(trace)
        trace = trace.tb_next
    own = {"__main__", *local_modules()}
    while entries and entries[-1].tb_frame.f_globals.get("__name__") not in own:
        entries.pop()
    for entry in reversed(entries):
        trace = TracebackType(trace, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return trace
