"""Who ran what, and when: a job's attempts laid out by worker, with joins and deaths."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from typing import Any, Literal, NamedTuple

from cmr.protocol import presence
from cmr.protocol.presence import WorkerRow
from cmr.protocol.records import Attempt, Outcome, TaskId
from cmr.protocol.usage import UsageRow
from cmr.protocol.watch import JobProgress
from cmr.services.workspace import Workspace

Tried = tuple[TaskId, Attempt]
Fate = Literal["stayed", "left", "died"]


class Bar(NamedTuple):
    """An attempt. Times are seconds from the job's start."""

    worker: int
    lane: int
    start: float
    stop: float
    stage: int
    number: int
    outcome: Outcome
    backup: bool
    path: tuple[int, ...]

    @property
    def seconds(self) -> float:
        return self.stop - self.start

    @property
    def is_wasted(self) -> bool:
        return self.outcome not in ("committed", "running")


class WorkerTimeline(NamedTuple):
    id: str
    joined: float
    until: float
    fate: Fate
    lanes: int
    slot_megabytes: float
    """On Lambda, and otherwise 0."""
    counted: bool
    """It has recorded its requests since its last attempt."""


@dataclass
class History:
    seconds: float
    workers: list[WorkerTimeline]
    bars: list[Bar]

    def for_the_page(self) -> dict[str, Any]:
        workers = [worker._asdict() for worker in self.workers]
        return {"seconds": self.seconds, "workers": workers, "bars": self.bars}


@dataclass
class _Traces:
    """All that one worker left behind."""

    id: str
    tried: list[Tried]
    rows: list[UsageRow]
    present: WorkerRow | None
    alive: bool

    @property
    def joined(self) -> float:
        times = [row.span.joined for row in self.rows if row.span]
        times += [self.present.joined] if self.present else []
        return min(times + [attempt.started for _, attempt in self.tried])

    @property
    def last_worked(self) -> float:
        """A lost or beaten attempt was ended by someone else, so only its start shows life."""
        return max(
            attempt.started if attempt.outcome in ("running", "lost", "beaten") else attempt.until
            for _, attempt in self.tried
        )

    @property
    def last_seen(self) -> float:
        return max([self.last_worked, *(row.written for row in self.rows)])

    @property
    def has_left(self) -> bool:
        return any(row.span and row.span.left for row in self.rows)

    @property
    def is_counted(self) -> bool:
        busy = any(attempt.outcome == "running" for _, attempt in self.tried)
        written = any(row.written >= self.last_worked for row in self.rows)
        return self.has_left or (written and not busy)

    def fate(self, job: JobProgress) -> Fate:
        end = job.created + job.seconds
        if self.has_left:
            return "left" if self.last_seen < end else "stayed"
        if self.alive:
            return "stayed"
        # gc forgets silent workers, but not the attempts that they lost.
        lost = any(a.outcome == "lost" and a.until > self.last_seen for _, a in self.tried)
        gone = self.present and (self.present.until < end or job.state == "running")
        return "died" if lost or gone else "stayed"


async def history(
    workspace: Workspace, job: JobProgress, tried: Sequence[Tried], rows: Sequence[UsageRow]
) -> History:
    present = {worker.id: worker for worker in await presence.all_workers(workspace)}
    by_worker: defaultdict[str, list[Tried]] = defaultdict(list)
    rows_of: defaultdict[str, list[UsageRow]] = defaultdict(list)
    for task, attempt in tried:
        by_worker[attempt.worker].append((task, attempt))
    for row in rows:
        if row.span:
            rows_of[row.span.worker].append(row)
    alive = {id for id, row in present.items() if not workspace.is_gone(row.process, row.until)}
    traces = [
        _Traces(id, its, rows_of[id], present.get(id), id in alive) for id, its in by_worker.items()
    ]
    made = History(round(job.seconds, 3), [], [])
    for worker in sorted(traces, key=lambda worker: worker.joined):
        _add(made, worker, job, workspace.now())
    return made


def _add(made: History, worker: _Traces, job: JobProgress, now: float) -> None:
    def clock(moment: float) -> float:
        return round(min(max(moment - job.created, 0), job.seconds), 3)

    fate = worker.fate(job)
    until = job.created + job.seconds if fate == "stayed" else worker.last_seen
    lanes: list[float] = []
    for task, attempt in sorted(worker.tried, key=lambda tried: tried[1].started):
        start, stop = clock(attempt.started), clock(min(attempt.until, until))
        lane = next((n for n, free in enumerate(lanes) if free <= start), len(lanes))
        cut_off = fate == "died" and attempt.until > until
        lanes[lane : lane + 1] = [inf if cut_off else stop]
        lapsed = attempt.outcome == "running" and attempt.until <= now
        outcome = "lost" if cut_off or lapsed else attempt.outcome
        place = (len(made.workers), lane, start, max(stop, start))
        made.bars.append(Bar(*place, task.stage, task.number, outcome, attempt.backup, task.path))
    span = worker.rows[0].span if worker.rows else None
    megabytes = span.lambda_megabytes / span.slots if span else 0
    stay = clock(worker.joined), clock(until), fate
    made.workers.append(WorkerTimeline(worker.id, *stay, len(lanes), megabytes, worker.is_counted))
