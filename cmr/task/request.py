"""What passes between a supervisor and the process that runs a task."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Concatenate, NamedTuple, ParamSpec, Protocol, TypeVar

from cmr.protocol.records import Environment, Failure, Resources, Result, StoredSpool, TaskId
from cmr.protocol.segments import Segment
from cmr.services.cache import CachingReader
from cmr.services.interfaces import Store
from cmr.services.workspace import Workspace
from cmr.task.gauge import Gauge

P = ParamSpec("P")
T = TypeVar("T")


class Share(NamedTuple):
    """A child task's records, of its parent's remainder."""

    gate: int
    start: int
    stop: int
    record_seconds: float
    spool: StoredSpool | None


class Grant(NamedTuple):
    """What a worker has set aside for a task."""

    needs: Resources | None = None
    devices: tuple[str, ...] | None = None
    """`None` in a job that says nothing of GPUs, whose tasks see them all."""


@dataclass(frozen=True)
class Request:
    workspace: str
    task: TaskId
    attempt: str
    environment: Environment
    budget_bytes: int
    label: str
    max_bad_records: int = 0
    profile: bool = False
    limit_seconds: float | None = None
    limit_bytes: int | None = None
    task_count: int = 1
    part: bytes = b""
    is_first: bool = False
    """No other attempt has begun, so the messages in its reduce queues are not hidden."""
    gates: tuple[int, ...] = ()
    share: Share | None = None
    failures: int = 0
    earlier_failure: Failure | None = None
    grant: Grant = field(default_factory=Grant)


@dataclass(frozen=True)
class Declined:
    """This worker cannot run the job. That costs the task no retry."""

    reason: str


Answer = Result | Failure | Declined


class Access(Protocol):
    """Blocking use of a workspace, from a task process or from a user's script."""

    @property
    def url(self) -> str: ...

    @property
    def store(self) -> Store: ...

    def call(
        self,
        function: Callable[Concatenate[Workspace, P], Awaitable[T]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T:
        """Run a function of `cmr.protocol` where the queues and the ledger are."""


class Link(Access, Protocol):
    """A task's line to its supervisor."""

    @property
    def cache(self) -> CachingReader: ...

    @property
    def gauge(self) -> Gauge: ...

    def clock(self) -> float: ...

    def send(self, segments: Sequence[Segment]) -> None:
        """Have segments sent to their reduce queues, without waiting for that."""
