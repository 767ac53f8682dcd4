"""A task's row: who may run it, who won, and when to give up.

The first commit wins, for good. Leases only keep workers from repeating each other's work, so
a wrong clock costs time and never the answer.
"""

import asyncio
from collections.abc import Callable
from functools import partial

from cmr.protocol import names
from cmr.protocol.calls import persist
from cmr.protocol.records import (
    Attempt,
    Commit,
    Failure,
    Outcome,
    Progress,
    Result,
    TaskId,
    TaskRow,
)
from cmr.services.records import update_from
from cmr.services.workspace import Workspace

MAX_FAILURES = 3
MAX_LOST_LEASES = 20
_ATTEMPTS_KEPT = 64
_EARLIER_FAILURES_KEPT = 3
_EARLIER_TRACEBACK_CHARACTERS = 2000
INLINE_RESULT_BYTES = 3500
PAUSES_SECONDS = (0.5, 1.5)
PAUSES_FOR_A_SERVICE_SECONDS = (2.0, 10.0)


async def claim(workspace: Workspace, task: TaskId, attempt: Attempt) -> TaskRow:
    """Try to add the attempt. It holds the task if the row that comes back lists it."""

    def change(row: TaskRow) -> TaskRow:
        if attempt_in(row, attempt.id):
            return row
        row = row.changed(attempts=tuple(_expired(a, attempt.started) for a in row.attempts))
        if len(running(row)) > attempt.backup or verdict(row, attempt.epoch):
            return row
        return row.changed(attempts=(*_recent(row.attempts, attempt.epoch), attempt))

    return await _update(workspace, task, change, None)


async def renew(
    workspace: Workspace,
    task: TaskId,
    seen: TaskRow,
    attempt: str,
    until: float,
    progress: Progress | None,
) -> TaskRow:
    change = partial(_edit, attempt=attempt, until=until, progress=progress)
    return await _update(workspace, task, change, seen)


async def commit(
    workspace: Workspace, task: TaskId, seen: TaskRow, attempt: Attempt, result: Result
) -> TaskRow:
    """Offer a result. An attempt that has lost its lease may still win."""
    text = result.dump()
    inline = len(text) <= INLINE_RESULT_BYTES
    if not inline:
        url = names.JobPaths(workspace.url, task.job).result(attempt.id)
        await persist(lambda: asyncio.to_thread(workspace.store.put, url, text.encode()))
    now = workspace.now()
    won = Commit(
        attempt=attempt.id,
        seconds=now - attempt.started,
        children=len(result.remainder.cuts) - 1 if result.remainder else 0,
        tasks=result.plan.tasks if result.plan else 0,
        partitions=result.plan.partitions if result.plan else 0,
        skipped=len(result.skipped),
        metrics=result.metrics,
        result=result if inline else None,
    )

    def change(row: TaskRow) -> TaskRow:
        ended = [
            other.changed(outcome="committed", until=now)
            if other.id == attempt.id
            else other.changed(outcome="beaten", until=now)
            if other.outcome == "running"
            else other
            for other in row.attempts
        ]
        return row.changed(attempts=tuple(ended), commit=won)

    return await _update(workspace, task, change, seen)


async def adopt(workspace: Workspace, task: TaskId, commit: Commit) -> TaskRow:
    """Offer what an earlier job committed. Here too the first commit wins."""
    return await _update(workspace, task, lambda row: row.changed(commit=commit), None)


async def give_up(
    workspace: Workspace, task: TaskId, seen: TaskRow, attempt: Attempt, failure: Failure | None
) -> TaskRow:
    """End an attempt with no result. Without a failure, that costs the task no retry."""
    outcome: Outcome = (
        "released" if not failure else "lost" if failure.kind == "outage" else "failed"
    )

    def change(row: TaskRow) -> TaskRow:
        row = _edit(row, attempt.id, outcome=outcome, until=workspace.now())
        if failure and failure.kind == "refusal":
            row = row.changed(refused_in_epoch=attempt.epoch)
        return _with_failure(row, failure) if failure else row

    return await _update(workspace, task, change, seen)


def verdict(row: TaskRow, epoch: int) -> Failure | None:
    """Why the task has no retries left in this epoch, if so."""
    outcomes = [attempt.outcome for attempt in row.attempts if attempt.epoch == epoch]
    if row.refused_in_epoch == epoch or outcomes.count("failed") >= MAX_FAILURES:
        return row.failure
    if outcomes.count("lost") >= MAX_LOST_LEASES:
        latest = f" The latest error: {row.failure.message}" if row.failure else ""
        return Failure(
            kind="lost",
            message=f"A task was cut off {MAX_LOST_LEASES} times: its workers died, fell silent "
            f"for longer than the lease, or could not reach the services.{latest}",
        )
    return None


def pause_seconds(row: TaskRow, attempt: Attempt) -> float:
    """The wait before the next attempt, so that an outage does not use them all up at once."""
    if attempt.id in (failed := failed_in(row, attempt.epoch)):
        slow = row.failure and row.failure.of_a_service
        pauses = PAUSES_FOR_A_SERVICE_SECONDS if slow else PAUSES_SECONDS
        return pauses[min(failed.index(attempt.id), len(pauses) - 1)]
    lost = [other.id for other in row.attempts if other.outcome == "lost"]
    return min(len(lost), MAX_LOST_LEASES) if attempt.id in lost else 0


def is_due(row: TaskRow, now: float) -> bool:
    """Whether its message would be visible: no lease is live, and no pause is still to pass."""
    return all(
        attempt.until + pause_seconds(row, attempt) <= now
        for attempt in row.attempts
        if attempt.outcome in ("running", "lost", "failed")
    )


def failed_in(row: TaskRow, epoch: int) -> list[str]:
    return [a.id for a in row.attempts if (a.outcome, a.epoch) == ("failed", epoch)]


def running(row: TaskRow) -> list[Attempt]:
    return [attempt for attempt in row.attempts if attempt.outcome == "running"]


def attempt_in(row: TaskRow, attempt: str) -> bool:
    return any(listed.id == attempt for listed in row.attempts)


async def _update(
    workspace: Workspace, task: TaskId, change: Callable[[TaskRow], TaskRow], seen: TaskRow | None
) -> TaskRow:
    def unless_committed(row: TaskRow | None) -> TaskRow | None:
        return None if row and row.commit else change(row or TaskRow())

    key = names.task_key(task)
    row = await persist(lambda: update_from(workspace.ledger, key, TaskRow, unless_committed, seen))
    return row or TaskRow()


def _edit(row: TaskRow, attempt: str, **fields: object) -> TaskRow:
    edited = [
        a.changed(**fields) if a.id == attempt and a.outcome == "running" else a
        for a in row.attempts
    ]
    return row.changed(attempts=tuple(edited))


def _with_failure(row: TaskRow, failure: Failure) -> TaskRow:
    """Each renewal writes the whole row, so an earlier traceback keeps only its end."""
    earlier = [
        old.changed(traceback=old.traceback[-_EARLIER_TRACEBACK_CHARACTERS:])
        for old in (*row.earlier_failures, row.failure)
        if old and old.message != failure.message
    ]
    return row.changed(failure=failure, earlier_failures=tuple(earlier[-_EARLIER_FAILURES_KEPT:]))


def _expired(attempt: Attempt, now: float) -> Attempt:
    silent = attempt.outcome == "running" and attempt.until <= now
    return attempt.changed(outcome="lost") if silent else attempt


def _recent(attempts: tuple[Attempt, ...], epoch: int) -> list[Attempt]:
    """Keeps the row small, and never forgets an attempt that a budget counts."""
    return [
        attempt
        for age, attempt in zip(range(len(attempts), 0, -1), attempts, strict=True)
        if age < _ATTEMPTS_KEPT or (attempt.epoch >= epoch and attempt.outcome != "released")
    ]
