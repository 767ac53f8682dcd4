"""A job, as a script or a notebook holds it."""

import os
import signal
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from cmr.client import session as sessions
from cmr.client import tracebacks
from cmr.client.progress import ProgressDisplay, say
from cmr.errors import JobFailedError, UnavailableError, UsageError
from cmr.protocol import cleanup, jobs
from cmr.protocol.records import JobRow, Result, Skipped, State, each_file_once
from cmr.protocol.usage import JobUsage
from cmr.protocol.view import JobView
from cmr.protocol.watch import JobProgress, Watch
from cmr.report.explain import decisions, explanation
from cmr.services.interfaces import is_remote
from cmr.settings import Settings, current_settings
from cmr.words import command, resume_command
from cmr.worker.wire import Surroundings

if TYPE_CHECKING:
    from cmr.fleet.records import FleetRow

_FIRST_PROGRESS_SECONDS = 0.7
_PROGRESS_SAMPLE_TASKS = 64
_USAGE_SECONDS = 10

tracebacks.shorten()


class Job:
    """A handle on a job. The job itself lives in the workspace, and outlives this process."""

    def __init__(
        self,
        workspace: str,
        id: str,
        after_success: Sequence[Callable[[], None]] = (),
        view: JobView | None = None,
    ) -> None:
        self.workspace = workspace
        self.id = id
        self.after_success = list(after_success)
        self._opened = view
        self._following: Future[JobRow] | None = None
        self._watchdog: Callable[[], None] | None = None
        self._usage: JobUsage | None = None
        self._recording: Future[None] | None = None
        self.prepare_for_resuming: Callable[[], bool] = lambda: False
        """Stores the job's fingerprints, and says whether it could. Only its submitter can."""

    @property
    def state(self) -> State:
        """`running`, `succeeded`, `failed` or `cancelled`."""
        return self._row().state

    @property
    def counters(self) -> dict[str, float]:
        """The totals of `cmr.increment` over the tasks that have committed."""
        totals: Counter[str] = Counter()
        for result in self._results():
            totals.update(result.counters)
        return dict(totals)

    @property
    def metrics(self) -> Counter[str]:
        """The engine's own counters, such as `shuffle_bytes`. One that never rose reads as 0."""
        totals: Counter[str] = Counter()
        for commit in sessions.in_background(self._view.commits()).result():
            totals.update(commit.metrics)
        return totals

    @property
    def skipped(self) -> list[Skipped]:
        """The damaged files, and then the bad records, that it was allowed to pass over."""
        results = self._results()
        files = each_file_once([file for result in results for file in result.damaged_files])
        return files + [record for result in results for record in result.skipped]

    def status(self) -> JobProgress:
        """Its progress, phase by phase."""
        return sessions.in_background(Watch(self._view).look()).result()

    def explain(self) -> str:
        """Its plan and stages, with what their planners have decided from measured sizes."""
        graph = self._view.graph
        return explanation(graph.logical_plan, graph.stages, self.decisions())

    def decisions(self) -> list[tuple[str, ...]]:
        return sessions.in_background(decisions(self._view)).result()

    def report(self, path: str | os.PathLike[str] | None = None) -> Path:
        """Write its report, one HTML file. The default is `report-<id>.html`."""
        from cmr.report.page import write_report

        target = Path(path or f"report-{self.id}.html")
        write_report(target, self.facts())
        return target

    def facts(self) -> dict[str, Any]:
        """What its report shows."""
        from cmr.report.facts import Reporter

        if self._recording:
            wait([self._recording])
        return sessions.in_background(Reporter(self._view).settled_facts()).result()

    def wait(self) -> Self:
        """Work on it until it ends. Raises `JobFailedError` unless it succeeded."""
        if current_settings().detach and self.state == "running":
            raise UsageError(f"A detached run cannot wait. Use: cmr wait {self.id}")
        return self.watch(current_settings(), as_owner=True)

    def cancel(self) -> Self:
        """Stop it. Its committed tasks are kept, for `resume`."""
        row = self._session.call(jobs.cancel, self.id)
        sessions.in_background(cleanup.clean_up(self._view, row)).result()
        return self

    def resume(self) -> Self:
        """Go on from its committed tasks, in the background. Follow with `wait`."""
        if self._following and self.state != "running":
            wait([self._following])
        self._session.call(jobs.resume, self.id)
        if is_remote(self.workspace):
            self.worked_by(self._session.fleets.live())
        self.follow(current_settings())
        return self

    def worked_by(self, fleets: Sequence["FleetRow"]) -> Self:
        """Wake those fleets. A wait will fail, and not hang, if they end before the job does."""
        if fleets:
            from cmr.fleet.watchdog import Watchdog  # It imports boto3.

            self._session.fleets.wake(fleets)
            self._watchdog = Watchdog(
                self._session, self._session.fleets, self.id, fleets, say
            ).check
        return self

    def follow(self, settings: Settings, *, as_owner: bool = True) -> Future[JobRow]:
        if self._following is None or self._following.done():
            surroundings = Surroundings.here(self.workspace) if as_owner else None
            following = sessions.local_workers.follow(
                self._view, settings, surroundings, awaits_fleet=bool(self._watchdog)
            )
            self._following = sessions.in_background(following)
        return self._following

    def watcher(self) -> Callable[[], JobProgress]:
        """As `status`, but cheap to call again and again."""
        watch = Watch(self._view, sample=_PROGRESS_SAMPLE_TASKS)
        return lambda: sessions.in_background(watch.look()).result()

    def record_usage(self) -> None:
        """Charge it with the requests that this process has made since it was last done."""
        if self._usage is None or self._usage.workspace is not self._session.workspace:
            self._usage = JobUsage(self._session.workspace, self.id)
        self._recording = sessions.in_background(sessions.local_workers.record_usage(self._usage))

    def watch(self, settings: Settings, *, as_owner: bool) -> Self:
        """An owner lends the job its slots, and cancels it if interrupted."""
        try:
            with _terminating_as_an_exception():
                row = self._show_progress(self.follow(settings, as_owner=as_owner))
        except (KeyboardInterrupt, SystemExit):
            if as_owner:
                self._interrupt()
            raise
        while self.after_success and row.state == "succeeded":
            self.after_success[0]()
            del self.after_success[0]
        self.record_usage()
        if row.state != "succeeded":
            message = _failure_message(self.workspace, row, self.prepare_for_resuming())
            raise JobFailedError(message, lost_race=bool(row.failure and row.failure.lost_race))
        self.prepare_for_resuming = lambda: False  # It holds the whole plan.
        return self

    def __repr__(self) -> str:
        return f"<Job {self.id}: {self.state}>"

    def _repr_html_(self) -> str:
        from cmr.report.summary import as_html

        return as_html(self.status())

    def _show_progress(self, following: Future[JobRow]) -> JobRow:
        look = self.watcher()
        with ProgressDisplay(expects_workers=bool(self._watchdog)) as progress:
            seconds, usage_due = _FIRST_PROGRESS_SECONDS, 0.0
            while not wait([following], seconds).done:
                with suppress(UnavailableError):
                    self.prepare_for_resuming()
                    progress.show(look())
                    if self._watchdog:
                        self._watchdog()
                if progress.seconds > usage_due:
                    usage_due = progress.seconds + _USAGE_SECONDS
                    self.record_usage()
                seconds = progress.pause_seconds
        row = following.result()
        if row.state == "succeeded" and row.ended:
            say(f"Job {row.id} succeeded in {row.ended - row.created:.1f} s.")
        return row

    def _interrupt(self) -> None:
        try:
            self.cancel()
            if self._following:
                wait([self._following], 5)
        except UsageError as error:
            say(str(error))
        if self.state == "cancelled":
            say(f"Job {self.id} is cancelled. To go on with it: cmr resume {self.id}")
            if self.prepare_for_resuming():
                say(f"Or, with the script as it is then: {resume_command(self.workspace, self.id)}")

    @property
    def _session(self) -> sessions.Session:
        return sessions.session(self.workspace)

    @property
    def _view(self) -> JobView:
        if self._opened is None or self._opened.workspace is not self._session.workspace:
            self._opened = self._session.call(JobView.open, self.id)
        return self._opened

    def _row(self) -> JobRow:
        return self._session.call(jobs.get, self.id)

    def _results(self) -> list[Result]:
        commits = sessions.in_background(self._view.commits()).result()
        return sessions.in_background(self._view.results(commits)).result()


submitted: list[Job] = []


def attach(job_id: str) -> Job:
    """A job of the workspace, whichever process started it."""
    session = sessions.session()
    return Job(session.url, session.call(jobs.get, job_id).id)


def last_job() -> Job:
    """The latest job that this process started."""
    if not submitted:
        raise UsageError("This process has not started a job yet.")
    return submitted[-1]


def _failure_message(workspace: str, row: JobRow, resumable: bool) -> str:
    if row.failure is None:
        return f"Job {row.id} was cancelled. To go on with it: cmr resume {row.id}"
    lines = [f"Job {row.id} failed.", str(row.failure)]
    if row.failure.task and row.failure.traceback:
        lines.append(f"To run the failed task here: {command(workspace, 'debug', row.id, '--pdb')}")
    if resumable:
        lines.append(f"After a fix, to keep the work done: {resume_command(workspace, row.id)}")
    return "\n".join(lines)


@contextmanager
def _terminating_as_an_exception() -> Iterator[None]:
    def terminate(number: int, _: object) -> None:
        raise SystemExit(128 + number)

    main = threading.current_thread() is threading.main_thread()
    if not main or signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, terminate)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
