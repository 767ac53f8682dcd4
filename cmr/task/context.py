"""The task in hand: what a stage's program reads from, and reports to."""

import math
import operator
import pickle
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from decimal import Decimal
from numbers import Real
from threading import Lock
from typing import Any, NamedTuple, NoReturn, Protocol, TypeVar

from cmr.errors import DataError, UsageError
from cmr.protocol.names import JobPaths
from cmr.protocol.records import (
    Commit,
    Failure,
    File,
    HeavyKey,
    HeavyPartition,
    MapOutput,
    Remainder,
    Result,
    Skipped,
)
from cmr.protocol.view import read_results, stage_commits
from cmr.task import failures, forks
from cmr.task.blame import Blame, blame
from cmr.task.request import Link, Request
from cmr.task.splitting import Splitter

T = TypeVar("T")
_RESULTS_AT_ONCE = 5000
USER_ERRORS = (Exception, SystemExit)
"""What to catch around a user's function."""


class Part(NamedTuple):
    """One task's share of a stage. `detail` is for the program alone, and must pickle."""

    detail: Any
    label: str
    home: int | None = None
    heavy: tuple[HeavyPartition, ...] = ()
    """The heavy partitions that it reads."""


class Program(Protocol):
    """What a stage does. Either method may run more than once, and at the same time."""

    def plan(self, task: "Task") -> Sequence[Part]: ...

    def run(self, detail: Any, task: "Task") -> None: ...


class Task:
    def __init__(self, request: Request, link: Link) -> None:
        self.request = request
        self.link = link
        self.store = link.store
        self.id = request.task
        self.budget_bytes = request.budget_bytes
        self.paths = JobPaths(request.workspace, request.task.job)
        self.folder = self.paths.attempt_folder(request.attempt)

        self.file: str | None = None
        """The input file in hand, as the user would name it."""
        self.place: Callable[[], object] = lambda: request.label
        """Where the record in hand came from. Its `str` may be costly, so is for bad ones."""
        self.expected_records = 0
        """The source's estimate of how many records it will give, or 0."""
        self.progress: Callable[[], tuple[int, int]] = lambda: (0, 0)
        """The records done, and those expected in all or else 0. Another thread calls it."""

        self.files: list[File] = []
        self.shuffled: MapOutput | None = None
        self.heavy_keys: list[HeavyKey] = []
        self.note: object = None
        self.counters: Counter[str] = Counter()
        self.metrics: Counter[str] = Counter()
        self.skipped: list[Skipped] = []
        self.damaged_files: list[Skipped] = []

        self.splitters: list[Splitter] = []
        self.remainders: list[Callable[[], Remainder | None]] = []
        """One for each splitter, called when the program has ended."""
        self.last_checks: list[Callable[[], None]] = []
        """Called when the program has ended. One that raises fails the attempt."""

        self.partitions = 0
        """A planner sets how many its stage shuffles into."""
        self.decisions: list[str] = []
        self._known: dict[object, Any] = {}

    @property
    def may_skip(self) -> bool:
        return self.request.max_bad_records > 0

    @property
    def leads_its_stage(self) -> bool:
        return self.id.number == 0 and not self.id.path

    def count(self, counters: Counter[str]) -> None:
        with _counting:
            self.counters.update(counters)

    def reject(self, record: object, error: BaseException, place: object = None) -> None:
        """Skip a record that a parser or a user's function failed on, or else fail the task.

        A parser passes a `DataError`, which is not retried.
        """
        failure = self._failure(record, error, place)
        if (verdict := blame(error, record)) is not Blame.RECORD:
            self._raise_unskipped(failure, verdict)
        if len(self.skipped) < self.request.max_bad_records:
            message = failures.clip(failure.message, 300)
            self.skipped.append(Skipped(place=failure.place, error=message, record=failure.record))
            return
        if self.may_skip or isinstance(error, DataError):
            failure = failures.over_the_limit(failure, self.request.max_bad_records)
        raise failures.RecordError(failure)

    def fail(self, record: object, error: BaseException) -> NoReturn:
        """For a function whose failure cannot be put down to one input record."""
        self._raise_unskipped(self._failure(record, error, self.request.label), Blame.SEVERAL)

    def _raise_unskipped(self, failure: Failure, verdict: Blame) -> NoReturn:
        raise failures.RecordError(
            failures.unskipped(failure, verdict.value) if self.may_skip else failure
        )

    def _failure(self, record: object, error: BaseException, place: object) -> Failure:
        forks.exit_if_copy(error)
        if isinstance(error, ModuleNotFoundError) and self.lacks(error):
            raise error
        return failures.describe(error, in_user_code=True).changed(
            place=failures.clip(str(place or self.place())),
            record=failures.show(record),
            of_a_service=blame(error, record) is Blame.SERVICE,
        )

    def lacks(self, error: ModuleNotFoundError) -> bool:
        """Whether the submitter has the module, so that the fault is this worker's."""
        return error.name in self.request.environment.imports

    def results(self, stage: int, job: str = "") -> Iterator[Result]:
        """What the tasks of an earlier stage committed, in order. They may be very many."""
        job = job or self.id.job
        commits = self.once(("commits", job, stage), lambda: self._commits(job, stage, 0))
        for start in range(0, commits[0].tasks, _RESULTS_AT_ONCE):
            some = self._commits(job, stage, start) if start else commits
            yield from read_results(self.store, JobPaths(self.request.workspace, job), some[1:])

    def notes(self, stage: int) -> list[Any]:
        return list(map(note_of, self.results(stage)))

    def plan_note(self, stage: int) -> Any:
        def read() -> Any:
            commits = self.link.call(stage_commits, self.id.job, stage, 0, 0)
            return note_of(next(read_results(self.store, self.paths, commits)))

        return self.once(("plan", stage), read)

    def once(self, key: object, find: Callable[[], T]) -> T:
        """Call `find` once for each key, and remember its result for this attempt."""
        if key not in self._known:
            self._known[key] = find()
        value: T = self._known[key]
        return value

    def _commits(self, job: str, stage: int, start: int) -> list[Commit]:
        return self.link.call(stage_commits, job, stage, start, start + _RESULTS_AT_ONCE)


def note_of(result: Result) -> Any:
    return pickle.loads(result.note) if result.note else None


class OverlappedCall(NamedTuple):
    """One try of a function that runs beside others, and so not for the record in hand."""

    file: str | None
    counters: Counter[str]


in_a_call: ContextVar[OverlappedCall | None] = ContextVar("call", default=None)
_task: ContextVar[Task] = ContextVar("task")
_running: list[Task] = []  # For threads that a user's function starts, which have no context.
_counting = Lock()


@contextmanager
def running(task: Task) -> Iterator[None]:
    token = _task.set(task)
    _running.append(task)
    try:
        yield
    finally:
        _running.remove(task)
        _task.reset(token)


def current_task() -> Task | None:
    return _task.get(_running[-1] if _running else None)


def this_task() -> Task:
    task = current_task()
    assert task, "Only a task may call this."
    return task


def increment(name: str, n: float = 1) -> None:
    """Add to one of the job's counters. Only the attempt that wins is counted.

    Outside a job it does nothing, so a function that counts can be tested by calling it.
    """
    number: Any = operator.index(n) if hasattr(n, "__index__") else n
    finite = type(number) is int or (isinstance(number, Real | Decimal) and math.isfinite(number))
    if not (isinstance(name, str) and finite):
        raise UsageError(f"cmr.increment takes a name and a finite number, not {name!r} and {n!r}.")
    if holder := in_a_call.get() or current_task():
        with _counting:
            holder.counters[name] += number if isinstance(number, int) else float(number)  # type: ignore[assignment]


def current_file() -> str:
    """The input file that the record in hand came from."""
    task = in_a_call.get() or current_task()
    if task is None or task.file is None:
        raise UsageError(
            "cmr.current_file() works only in a function that reads records from files. "
            "After a shuffle, carry the name in the key or the value."
        )
    return task.file
