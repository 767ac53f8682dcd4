"""A job, as a script or a notebook holds it."""

import signal
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Self

from cmr.client import session as sessions
from cmr.client.progress import Progress, say
from cmr.errors import JobFailedError, UnavailableError, UsageError
from cmr.protocol import cleanup, jobs, presence
from cmr.protocol.records import JobRow, Result, Skipped, State
from cmr.protocol.status import JobStatus, job_status
from cmr.protocol.view import JobView
from cmr.services.interfaces import is_remote
from cmr.settings import Settings, current_settings

if TYPE_CHECKING:
    from cmr.fleet.records import FleetRow

_FIRST_PROGRESS_SECONDS = 0.7
_PROGRESS_SECONDS = 0.5


class Job:
    def __init__(
        self,
        workspace: str,
        id: str,
        after_success: Sequence[Callable[[], None]] = (),
        view: JobView | None = None,
    ) -> None:
        self.workspace = workspace
        self.id = id
        self._after_success = list(after_success)
        self._opened = view
        self._following: Future[JobRow] | None = None
        self._watchdog: Callable[[], None] | None = None

    @property
    def state(self) -> State:
        """`running`, `succeeded`, `failed` or `cancelled`."""
        return self._row().state

    @property
    def counters(self) -> dict[str, int]:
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
        """The bad records that `max_bad_records` let it pass over."""
        return [record for result in self._results() for record in result.skipped]

    def status(self) -> JobStatus:
        """Its progress, phase by phase."""
        return sessions.in_background(job_status(self._view, self._row())).result()

    def wait(self) -> Self:
        """Work on it until it ends. Raises `JobFailedError` unless it succeeded."""
        if current_settings().detach and self.state == "running":
            raise UsageError(f"A detached run cannot wait. Use: cmr wait {self.id}")
        return self.watch(current_settings(), cancel_if_interrupted=True)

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
            self._session.fleets.wake(fleets)
            self._watchdog = self._session.fleets.watchdog(self.id, fleets)
        return self

    def follow(self, settings: Settings) -> Future[JobRow]:
        if self._following is None or self._following.done():
            self._following = sessions.in_background(sessions.crew.follow(self._view, settings))
        return self._following

    def watch(self, settings: Settings, *, cancel_if_interrupted: bool) -> Self:
        try:
            with _terminating_as_an_exception():
                row = self._show_progress(self.follow(settings))
        except (KeyboardInterrupt, SystemExit):
            if cancel_if_interrupted:
                self._interrupt()
            raise
        if row.state != "succeeded":
            raise JobFailedError(_obituary(row))
        while self._after_success:
            self._after_success[0]()
            del self._after_success[0]
        return self

    def __repr__(self) -> str:
        return f"<Job {self.id}: {self.state}>"

    def _show_progress(self, following: Future[JobRow]) -> JobRow:
        with Progress(expects_workers=bool(self._watchdog)) as progress:
            seconds = _FIRST_PROGRESS_SECONDS
            while not wait([following], seconds).done:
                with suppress(UnavailableError):
                    progress.show(self.status(), lambda: self._session.call(presence.live_workers))
                    if self._watchdog:
                        self._watchdog()
                seconds = max(_PROGRESS_SECONDS, min(5, progress.seconds / 30))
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


def _obituary(row: JobRow) -> str:
    if row.failure is None:
        return f"Job {row.id} was cancelled. To go on with it: cmr resume {row.id}"
    return f"Job {row.id} failed.\n{row.failure}"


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
