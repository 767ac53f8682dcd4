"""The tiles at the top of a job's page. Each is counted from what the page draws below it."""

from collections.abc import Iterator
from typing import NamedTuple

from cmr.protocol.view import JobView
from cmr.protocol.watch import JobProgress
from cmr.report.summary import time_left
from cmr.report.timeline import History
from cmr.report.totals import JobTotals
from cmr.words import duration, several, size


class Figure(NamedTuple):
    label: str
    value: str
    note: str = ""
    link: str = ""
    """The id of the section that says more."""


def figures(
    job: JobView, progress: JobProgress, totals: JobTotals, history: History
) -> Iterator[Figure]:
    yield Figure("Time", duration(progress.seconds))
    if progress.state == "running":
        yield _time_left(job, progress)
    yield _tasks(progress)
    yield _workers(progress, history)
    bad = sum(bar.outcome in ("failed", "lost") for bar in history.bars)
    yield Figure("Failed or cut off", f"{bad:,}", "attempts" * bool(bad), "events" * bool(bad))
    if (files := len(totals.skipped_files)) or totals.skipped_records:
        also = f"and {several(files, 'damaged file')}" if files else ""
        yield Figure("Skipped records", f"{totals.skipped_records:,}", also, "skipped")
    if shuffled_bytes := totals.metrics["shuffle_bytes"]:
        yield Figure("Shuffled", size(shuffled_bytes))


def _time_left(job: JobView, progress: JobProgress) -> Figure:
    """A later stage has no tasks until it is planned, so nothing can be said of it."""
    lefts = [phase.seconds_left for phase in progress.phases if phase.state == "running"]
    known = [left for left in lefts if left is not None]
    value = f"about {time_left(sum(known))}" if known and known == lefts else time_left(None)
    pairs = zip(job.graph.stages, progress.phases, strict=True)
    later = sum(phase.state == "waiting" and not stage.publishes for stage, phase in pairs)
    return Figure("Time left", value, f"then {several(later, 'more stage')}" if later else "")


def _tasks(progress: JobProgress) -> Figure:
    """No total is given until it is known, since each stage and each split adds to it."""
    done = f"{progress.tasks_done:,}"
    if progress.state == "succeeded":
        return Figure("Tasks done", f"{done} of {progress.tasks_total:,}")
    return Figure("Tasks done", done, stages_done([phase.state for phase in progress.phases]))


def stages_done(states: list[str]) -> str:
    return f"{states.count('succeeded')} of {several(len(states), 'stage')} done"


def _workers(progress: JobProgress, history: History) -> Figure:
    deaths = sum(worker.fate == "died" for worker in history.workers)
    count, died = f"{len(history.workers):,}", f", {deaths:,} died" if deaths else ""
    if progress.state == "running":
        return Figure("Workers now", f"{progress.workers:,}", f"{count} took part{died}")
    return Figure("Workers", count + died)
