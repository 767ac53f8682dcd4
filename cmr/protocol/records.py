"""What jobs keep in the ledger and the store, and what travels in their messages."""

from hashlib import sha256
from typing import Literal, NamedTuple

from pydantic import Field

from cmr.services.records import Model, Record

PLAN = -1
"""The number of the task that plans a stage. The stage's other tasks count from 0."""

State = Literal["running", "succeeded", "failed", "cancelled"]
Outcome = Literal["running", "committed", "failed", "lost", "released", "beaten"]


class TaskId(NamedTuple):
    job: str
    stage: int
    number: int


class Stage(Model):
    name: str
    parents: tuple[int, ...] = ()
    reduces: bool = False
    """Its tasks drain reduce queues, and so come through the master reduce queue."""
    partitions: int = 0
    """The number of reduce queues that it feeds."""
    publishes: bool = False
    """It changes what the user sees, so the job can no longer be cancelled."""
    explanation: tuple[str, ...] = ()


class Recipe(Model):
    """What to install, so that a host runs a job as its submitter's machine would."""

    python: str
    wheels: tuple[str, ...]
    """Packages that are on no index, stored by content. The first is our own."""
    requirements: tuple[str, ...] = ()
    preferences: tuple[str, ...] = ()
    """The submitter's versions of all that those depend on, to be used where they fit."""
    indexes: tuple[str, ...] = ()

    @property
    def digest(self) -> str:
        return sha256(self.model_dump_json().encode()).hexdigest()[:32]


class Environment(Model):
    """What a task process needs before it can load a job's functions."""

    python: str
    engine: str
    modules: str | None = None
    """The digest of the archive of local modules."""
    roots: tuple[str, ...] = ()
    """Where the submitter found those modules."""
    imports: tuple[str, ...] = ()
    """The installed top-level modules that the job's code imports."""
    directory: int | None = None
    """Which of the roots tasks run in, for a job that includes files."""
    recipe: Recipe | None = None
    variables: str | None = None
    """The URL of its environment variables, which go with its scratch data."""
    changed_globals: str | None = None
    """The URL of what the script has changed in its modules. That is scratch data too."""


class Limits(Model):
    """The submitter's settings. `None` leaves the choice to each worker."""

    lease_seconds: float | None = None
    task_seconds: float | None = None
    memory_bytes: int | None = None
    max_bad_records: int = 0


class Graph(Record):
    """A job as submitted. Parents come before their children."""

    stages: tuple[Stage, ...]
    environment: Environment
    limits: Limits = Field(default_factory=Limits)
    read_buckets: tuple[str, ...] = ()
    """Where its input lies outside the workspace, which cloud workers must be granted."""


class Failure(Model):
    kind: Literal["error", "refusal", "crash", "memory", "timeout", "outage", "lost"]
    """A refusal is not retried. An outage is retried as a lost lease is, the rest as errors."""
    message: str
    traceback: str = ""
    place: str = ""
    record: str = ""
    task: TaskId | None = None

    def __str__(self) -> str:
        lines = [
            self.traceback.rstrip(),
            self.message,
            self.place and f"  in: {self.place}",
            self.record and f"  record: {self.record}",
        ]
        return "\n".join(filter(None, lines))


class JobRow(Record):
    id: str
    name: str
    created: float
    state: State = "running"
    epoch: int = 0
    detached: bool = False
    publishing: bool = False
    expired: bool = False
    """gc has taken its data, or is about to."""
    ended: float | None = None
    failure: Failure | None = None
    destinations: tuple[str, ...] = ()
    pins: tuple[str, ...] = ()
    """What gc must keep for it: versions of stored tables, and jobs whose output it reads."""

    @property
    def may_run(self) -> bool:
        return self.state != "succeeded" and not self.expired


class Waiter(Model):
    """The script that waits for a job. It renews this as a lease."""

    process: str
    until: float


class ActiveRow(Record):
    """Exists from before an epoch of a job begins until it has been cleaned up."""

    job: str
    epoch: int
    due: float
    """When an idle worker should next see whether the job has stalled."""
    tasks_done: int = 0
    quiet_checks: int = 0
    waiter: Waiter | None = None


class Order(Record):
    """A message on a task queue. Without a stage it is a job's `start`."""

    job: str
    stage: int | None = None
    number: int = PLAN
    backup: bool = False


class Segment(NamedTuple):
    """One partition's piece of a spill."""

    task: int
    attempt: str
    spill: int
    start: int
    size: int
    rows: int


class Want(Model):
    """The segments that the winning attempts of a stage made for one partition, in order."""

    stage: int
    partition: int
    segments: list[Segment]


class Assignment(Model):
    """One task, as its stage's plan lists it."""

    label: str
    part: bytes
    """Pickled, and read only by the task process."""
    wants: tuple[Want, ...] = ()


class Page(Record):
    assignments: list[Assignment]


class Plan(Model):
    """A stage's tasks: on one page held here, or on several in the store."""

    tasks: int
    tasks_per_page: int
    only_page: Page | None = None
    homes: tuple[int | None, ...] = ()
    """For each task, the chunk number of a stored table that it reads."""
    offers: dict[str, list[int]] = Field(default_factory=dict)
    """For each worker, the tasks that it should try first."""


class File(NamedTuple):
    output: str
    url: str
    size: int
    rows: int


class Skipped(Model):
    """A bad record that `max_bad_records` let a job pass over."""

    place: str
    error: str
    record: str


class Result(Record):
    """Everything that an attempt made. Readers see nothing but what a committed one names."""

    files: list[File] = Field(default_factory=list)
    segments: dict[int, list[Segment]] = Field(default_factory=dict)
    note: bytes = b""
    """Pickled by the stage's program, for the planners of later stages."""
    counters: dict[str, int] = Field(default_factory=dict)
    metrics: dict[str, int] = Field(default_factory=dict)
    skipped: list[Skipped] = Field(default_factory=list)
    plan: Plan | None = None


class Commit(Model):
    attempt: str
    seconds: float
    tasks: int = 0
    """How many tasks a plan lists."""
    skipped: int = 0
    metrics: dict[str, int] = Field(default_factory=dict)
    result: Result | None = None
    """`None` when it was too large for the ledger, and is in the store."""


class Attempt(Model):
    id: str
    worker: str
    epoch: int
    started: float
    until: float
    """The end of its lease while it runs, and afterwards when it ended."""
    outcome: Outcome = "running"
    backup: bool = False


class TaskRow(Record):
    attempts: tuple[Attempt, ...] = ()
    failure: Failure | None = None
    """Why the latest attempt that failed did so."""
    refused_in_epoch: int | None = None
    commit: Commit | None = None
