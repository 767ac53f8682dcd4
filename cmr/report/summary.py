"""A job's progress in words: for `cmr status`, the progress bar, a notebook and the report."""

import math
from html import escape

from cmr.protocol.resources import WHERE_TO_GET_THEM
from cmr.protocol.watch import JobProgress, PhaseProgress, RunningTask
from cmr.services.interfaces import is_remote
from cmr.terminal import harmless
from cmr.words import columns, command, duration, several, size, task_name

_BAR_CHARACTERS = 12
_HEADINGS = ["Stage", "State", "", "Tasks", "Read", "Wrote", "Left"]


def headline(job: JobProgress) -> str:
    name = f" ({job.name})" if job.name else ""
    how = {"running": "has been running for", "succeeded": "succeeded in", "failed": "failed after"}
    return (
        f"Job {job.id}{name} {how.get(job.state, 'was cancelled after')} {duration(job.seconds)}."
    )


def notes(job: JobProgress, *, expects_workers: bool = False) -> list[str]:
    """What tells stuck from slow, and what to do next."""
    if job.state == "cancelled":
        return [f"To go on with it: {command(job.workspace, 'resume', job.id)}"]
    if job.state == "failed":
        return [f"To run the failed task here: {command(job.workspace, 'debug', job.id, '--pdb')}"]
    if job.state == "succeeded":
        return [f"It took {_retries(job)}."] if job.retries else []
    lines = [_capacity(job)]
    if oldest := job.oldest:
        silent = ", which has fallen silent" if oldest.silent else ""
        task, done = task_name(oldest.phase, oldest.task, oldest.path), how_far(oldest)
        where = f"{duration(oldest.seconds)} on {oldest.worker}{silent}"
        lines.append(f"Oldest: {task}, {where}{done and f': {done}'}.")
    return lines + troubles(job, expects_workers=expects_workers)


def troubles(job: JobProgress, *, expects_workers: bool = False) -> list[str]:
    retrying = [f"Trying again after: {job.retrying.splitlines()[0]}"] if job.retrying else []
    return retrying + hindrances(job, expects_workers=expects_workers)


def _retries(job: JobProgress) -> str:
    return several(job.retries, "retry", "retries")


def _capacity(job: JobProgress) -> str:
    return f"{several(job.workers, 'worker')}, {several(job.slots, 'slot')}, {_retries(job)}."


def how_far(task: RunningTask) -> str:
    share = "" if task.share is None else f", about {math.floor(100 * task.share)}%"
    return f"{several(task.records, 'record')} done{share}" if task.records else ""


def time_left(seconds: float | None) -> str:
    return "unknown" if seconds is None else duration(max(seconds, 0.1))


def hindrances(job: JobProgress, *, expects_workers: bool) -> list[str]:
    lines = [f"A worker declined it: {reason}." for reason in job.declined]
    lines += [f"{lack} {WHERE_TO_GET_THEM}" for lack in job.lacking]
    if job.state != "running" or job.slots:
        return lines
    if expects_workers:
        return [*lines, "Waiting for the fleet's workers to start."]
    start = command(job.workspace, "worker")
    if is_remote(job.workspace):
        start += f", or {command(job.workspace, 'fleet', 'add', '--ec2', '1')}"
    trouble = "No worker can run it" if job.workers else "No worker is running"
    return [*lines, f"{trouble}. Start one with: {start}"]


def one_line(job: JobProgress) -> str:
    """For a log, where nothing can be redrawn."""
    phases = [
        f"{phase.name} {_tasks(phase)}".rstrip()
        + (f" (about {time_left(phase.seconds_left)} left)" if phase.seconds_left else "")
        for phase in job.phases
        if phase.state == "running"
    ]
    return " ".join([f"Job {job.id}: stage {', '.join(phases)}.", *notes(job)[:1]])


def as_text(job: JobProgress, *, expects_workers: bool = False) -> str:
    rows = [_HEADINGS, *(_cells(phase, _bar(phase)) for phase in job.phases)]
    table = [f"  {line}" for line in columns(rows, flush_left=3)]
    error = [job.error] if job.error else []
    below = notes(job, expects_workers=expects_workers)
    return harmless("\n".join([headline(job), *table, *error, *below]))


def as_html(job: JobProgress, *, expects_workers: bool = False) -> str:
    rows = ["".join(f"<th>{heading}</th>" for heading in _HEADINGS)]
    for phase in job.phases:
        cells = [escape(cell) for cell in _cells(phase, "")]
        cells[2] = f'<progress value="{_share(phase):.3f}"></progress>'
        rows.append("".join(f"<td>{cell}</td>" for cell in cells))
    table = "".join(f"<tr>{row}</tr>" for row in rows)
    below = "\n".join([job.error or "", *notes(job, expects_workers=expects_workers)]).strip()
    return (
        f"<div><b>{escape(headline(job))}</b><table>{table}</table><pre>{escape(below)}</pre></div>"
    )


def _cells(phase: PhaseProgress, bar: str) -> list[str]:
    return [
        phase.name,
        phase.state,
        bar,
        _tasks(phase),
        amount(phase.records_in, phase.bytes_in),
        amount(phase.records_out, phase.bytes_out),
        _left(phase),
    ]


def amount(records: int, size_bytes: int) -> str:
    parts = (records and several(records, "record"), size_bytes and size(size_bytes))
    return ", ".join(part for part in parts if part)


def _tasks(phase: PhaseProgress) -> str:
    return f"{phase.tasks_done:,}/{phase.tasks_total:,}" if phase.tasks_total else ""


def _left(phase: PhaseProgress) -> str:
    return time_left(phase.seconds_left) if phase.state == "running" else ""


def _share(phase: PhaseProgress) -> float:
    return 1 if phase.state == "succeeded" else phase.tasks_done / max(phase.tasks_total, 1)


def _bar(phase: PhaseProgress) -> str:
    return ("#" * int(_share(phase) * _BAR_CHARACTERS)).ljust(_BAR_CHARACTERS, ".")
