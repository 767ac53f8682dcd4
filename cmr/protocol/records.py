"""What jobs keep in the ledger and the store, and what travels in their messages."""

from array import array
from hashlib import sha256
from typing import Literal, NamedTuple

from pydantic import Field

from cmr.bucket_options import BucketOptions
from cmr.services.interfaces import SecretKey
from cmr.services.records import Model, VersionedModel

PLAN = -1
"""The number of the task that plans a stage. The stage's other tasks count from 0."""

State = Literal["running", "succeeded", "failed", "cancelled"]
Outcome = Literal["running", "committed", "failed", "lost", "released", "beaten"]


class TaskId(NamedTuple):
    job: str
    stage: int
    number: int
    path: tuple[int, ...] = ()
    """For a child task, its place among its parent's children, after its parent's own path."""

    def __str__(self) -> str:
        return ".".join(map(str, (self.number, *self.path)))

    @property
    def parent(self) -> "TaskId":
        return self._replace(path=self.path[:-1])

    def children(self, count: int) -> list["TaskId"]:
        return [self._replace(path=(*self.path, place)) for place in range(count)]


class Resources(Model):
    """What one task of a stage needs, or what a worker has."""

    cpus: float = 0
    gpus: float = 0
    memory_bytes: int = 0


class StageNumber(int):
    """Where a program holds one, a fingerprint can tell that it names another stage."""


class StageId(NamedTuple):
    job: str
    stage: int


class Stage(Model):
    name: str
    parents: tuple[int, ...] = ()
    reduces: bool = False
    """Its tasks drain reduce queues, and so come through the master reduce queue."""
    publishes: bool = False
    """It changes what the user sees, so the job can no longer be cancelled."""
    explanation: tuple[str, ...] = ()
    gates: tuple[int, ...] = ()
    """The places in its pipeline where a task may stop, and leave the rest to children."""
    expensive: bool = False
    """The user has marked one of its functions as expensive, by giving it call options."""
    needs: Resources | None = None
    adopts: StageId | None = None
    """The stage of an earlier job whose commits serve as its own."""


class Recipe(Model):
    """What to install, so that a host runs a job as its submitter's machine would."""

    python: str
    wheels: tuple[str, ...]
    """Packages that are on no index, stored by content. The first is our own."""
    requirements: tuple[str, ...] = ()
    preferences: tuple[str, ...] = ()
    """The submitter's versions of all that those depend on, to be used where they fit."""
    indexes: tuple[str, ...] = ()
    undeclared: tuple[str, ...] = ()
    """The requirements that only say what the submitter happens to have."""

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
    secret: SecretKey | None = None
    """What holds its environment variables."""
    variables_url: str | None = Field(default=None, alias="variables")
    """Where a job of cmr 0.1.0 has them, among its scratch data."""
    buckets: tuple[tuple[str, BucketOptions], ...] = ()
    profiles: tuple[str, ...] = ()
    """The AWS profiles that a worker must have, for the buckets that the job uses."""
    changed_globals: str | None = None
    """The URL of what the script has changed in its modules. That is scratch data."""

    @property
    def has_variables(self) -> bool:
        return bool(self.secret or self.variables_url)


class Limits(Model):
    """The submitter's settings. `None` leaves the choice to each worker."""

    lease_seconds: float | None = None
    task_seconds: float | None = None
    memory_bytes: int | None = None
    max_bad_records: int = 0
    profile: bool = False


class Graph(VersionedModel):
    """A job as submitted. Parents come before their children."""

    stages: tuple[Stage, ...]
    environment: Environment
    logical_plan: tuple[str, ...] = ()
    """As `explain` shows it."""
    limits: Limits = Field(default_factory=Limits)
    read_buckets: tuple[str, ...] = ()
    write_buckets: tuple[str, ...] = ()
    """Where its input lies outside the workspace, which cloud workers must be granted."""


class Suspects(NamedTuple):
    """The records in progress when an attempt failed. The next attempt stops before them."""

    gate: int
    start: int
    stop: int

    @property
    def are_blamed(self) -> bool:
        """An empty range blames no record, and only marks how far the attempt got."""
        return self.stop > self.start


class Failure(Model):
    kind: Literal["error", "refusal", "crash", "memory", "timeout", "outage", "lost"]
    """A refusal is not retried. An outage is retried as a lost lease is, the rest as errors."""
    message: str
    traceback: str = ""
    place: str = ""
    record: str = ""
    printed: str = ""
    """The end of the attempt's log."""
    task: TaskId | None = None
    suspects: Suspects | None = None
    of_a_service: bool = False
    """A service is at fault, so the pause before a retry is longer."""
    lost_race: bool = False
    """The refusal was a `LostRaceError`."""

    @property
    def is_death(self) -> bool:
        return self.kind in ("crash", "memory", "timeout")

    def __str__(self) -> str:
        lines = [
            self.traceback.rstrip(),
            self.message,
            self.place and f"  in: {self.place}",
            self.record and f"  record: {self.record}",
        ]
        return "\n".join(filter(None, lines))


class JobRow(VersionedModel):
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
    adopts_from: str | None = None
    adopted_by: tuple[str, ...] = ()
    """The jobs that have taken over its commits. gc keeps it for them, and it cannot be resumed."""
    output_adopted_by: str | None = None
    """The one adopting job that may have its staged files, since publishing moves them away."""

    @property
    def may_run(self) -> bool:
        return self.state != "succeeded" and not self.expired

    @property
    def has_its_output(self) -> bool:
        """Whether all that its tasks wrote for its sinks is still there to be published."""
        return not (self.publishing or self.output_adopted_by)


class Waiter(Model):
    """The script that waits for a job. It renews this as a lease."""

    process: str
    until: float


class ActiveRow(VersionedModel):
    """Exists from before an epoch of a job begins until it has been cleaned up."""

    job: str
    epoch: int
    due: float
    """When an idle worker should next see whether the job has stalled."""
    tasks_done: int = 0
    quiet_checks: int = 0
    waiter: Waiter | None = None


class TaskMessage(VersionedModel):
    """A message on a task queue. Without a stage it is a job's `start`."""

    job: str
    stage: int | None = None
    number: int = PLAN
    path: tuple[int, ...] = ()
    backup: bool = False

    @classmethod
    def of(cls, task: TaskId, *, backup: bool = False) -> "TaskMessage":
        return cls(**task._asdict(), backup=backup)


class Spill(NamedTuple):
    filled: bytes
    """A bit for each partition of its task, set if the spill has a segment for it."""
    cuts: int
    """How many entries of its index each partition has."""


class MapOutput(Model):
    """What an attempt shuffled, into a run of partitions. It does not say where each segment is."""

    attempt: str
    first: int
    packed_sizes: bytes
    spills: list[Spill]

    @property
    def sizes(self) -> "array[float]":
        """For each partition from `first`, the bytes of its rows in memory."""
        return array("f", self.packed_sizes)


class Assignment(Model):
    """One task, as its stage's plan lists it."""

    label: str
    part: bytes
    """Pickled, and read only by the task process."""


class Page(VersionedModel):
    assignments: list[Assignment]


class HeavyPartition(NamedTuple):
    """A partition that is far larger than the rest of its shuffle."""

    first_round: int
    last_round: int
    """The stages that shuffled it. They are the same, unless that took two rounds."""
    partition: int


class StagePlan(Model):
    """A stage's tasks: on one page held here, or on several in the store."""

    tasks: int
    tasks_per_page: int
    only_page: Page | None = None
    homes: tuple[int | None, ...] = ()
    """For each task, the chunk number of a stored table that it reads."""
    offers: dict[str, list[int]] = Field(default_factory=dict)
    """For each worker, the tasks that it should try first."""
    partitions: int = 0
    """How many its tasks shuffle into."""
    decisions: tuple[str, ...] = ()
    """What the planner chose from the sizes that it found."""
    heavy: tuple[tuple[HeavyPartition, int], ...] = ()
    """Each with the number of a task that reads it."""


class File(NamedTuple):
    output: str
    url: str
    size: int
    rows: int
    memory_bytes: int = 0
    """Of a chunk, once it is decoded."""


class Skipped(Model):
    """A bad record that `max_bad_records` let a job pass over, or a damaged file."""

    place: str
    error: str
    record: str


class StoredSpool(NamedTuple):
    """A remainder's records in files, where input cannot be reread. `start` numbers the first."""

    start: int
    files: list[File]


class Remainder(Model):
    """The records that a task leaves to its children, by their numbers at one of its gates."""

    gate: int
    cuts: tuple[int, ...]
    """Child i takes those from cut i to cut i + 1."""
    spool: StoredSpool | None = None
    record_seconds: float = 0
    """The task's time for each record that it did itself."""


def each_file_once(damaged_files: list[Skipped]) -> list[Skipped]:
    """In path order. Several tasks or readers may have found the same one."""
    firsts = {one.place: one for one in reversed(damaged_files)}
    return [firsts[path] for path in sorted(firsts)]


class HeavyKey(NamedTuple):
    """A key that has much of what a task shuffled, going by a sample."""

    name: str
    partition: int
    rows: int
    size_bytes: int


class Result(VersionedModel):
    """Everything that an attempt made. Readers see nothing but what a committed one names."""

    files: list[File] = Field(default_factory=list)
    shuffled: MapOutput | None = None
    note: bytes = b""
    """Pickled by the stage's program, for the planners of later stages."""
    counters: dict[str, int | float] = Field(default_factory=dict)
    metrics: dict[str, int] = Field(default_factory=dict)
    skipped: list[Skipped] = Field(default_factory=list)
    damaged_files: list[Skipped] = Field(default_factory=list)
    """Kept apart, since they do not count against `max_bad_records`."""
    plan: StagePlan | None = None
    remainder: Remainder | None = None
    continues: bool = False
    """It is a child task's, and so goes on with the part of the result before it."""
    heavy_keys: list[HeavyKey] = Field(default_factory=list)
    activities: dict[str, int] = Field(default_factory=dict)
    """The milliseconds that it spent on each."""
    stacks: dict[str, int] = Field(default_factory=dict)
    """The same for the stacks of the user's code, if the job is profiled."""


class Commit(Model):
    attempt: str
    """If it was adopted, this begins with the id of the attempt's job and a slash."""
    seconds: float
    children: int = 0
    tasks: int = 0
    """How many tasks a plan lists."""
    partitions: int = 0
    skipped: int = 0
    metrics: dict[str, int] = Field(default_factory=dict)
    result: Result | None = None
    """`None` when it was too large for the ledger, and is in the store."""

    @property
    def is_adopted(self) -> bool:
        return "/" in self.attempt


class Progress(NamedTuple):
    """How far a running attempt had got when it last renewed its lease."""

    records: int
    expected_records: int
    """0 if that is unknown."""
    end: float | None
    """When it should be done."""


class Attempt(Model):
    id: str
    worker: str
    epoch: int
    started: float
    until: float
    """The end of its lease while it runs, and afterwards when it ended."""
    outcome: Outcome = "running"
    backup: bool = False
    progress: Progress | None = None


class TaskRow(VersionedModel):
    attempts: tuple[Attempt, ...] = ()
    failure: Failure | None = None
    """Why the latest attempt that failed did so."""
    earlier_failures: tuple[Failure, ...] = ()
    """The latest few with other messages, oldest first."""
    refused_in_epoch: int | None = None
    commit: Commit | None = None
