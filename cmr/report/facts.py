"""Everything that a report shows, read from the workspace. The page only draws it."""

import asyncio
from collections import Counter
from dataclasses import asdict
from typing import Any

from cmr.protocol import jobs, usage
from cmr.protocol.records import Commit, Stage, TaskId, TaskRow
from cmr.protocol.view import JobView
from cmr.protocol.watch import JobProgress, RunningTask, Watch
from cmr.report import breakdown, cost, failures, summary, timeline
from cmr.report.advice import advice
from cmr.report.events import events
from cmr.report.figures import figures
from cmr.report.flame import flame
from cmr.report.skew import skews
from cmr.report.totals import JobTotals
from cmr.words import duration, moment, several, task_name

_RESULTS_AT_ONCE = 500
_SETTLING_SECONDS = 4
_PAUSE_SECONDS = 0.2


class Reporter:
    """Asked again, as by the dashboard, it reads only what has changed."""

    def __init__(self, job: JobView) -> None:
        self._job = job
        self._watch = Watch(job, on_commit=self._committed)
        self._tried: list[timeline.Tried] = []
        self._failures: list[failures.Failed] = []
        self._unread: list[tuple[int, Commit]] = []
        self._totals = JobTotals(len(job.stages))

    async def settled_facts(self) -> dict[str, Any]:
        """If the job has only just ended, this waits for its workers' last counts."""
        workspace = self._job.workspace
        ended = (await jobs.get(workspace, self._job.id)).ended or 0
        deadline = min(ended, workspace.now()) + _SETTLING_SECONDS
        while True:
            facts = await self.facts()
            if facts["cost"]["final"] or workspace.now() >= deadline:
                return facts
            await asyncio.sleep(_PAUSE_SECONDS)

    async def facts(self) -> dict[str, Any]:
        job, totals, stages = self._job, self._totals, self._job.graph.stages
        progress = await self._watch.look()
        await self._read_results()
        begun = list(self._watch.begun())
        tried = self._tried + [(task, one) for task, row in begun for one in row.attempts]
        failed = self._failures + [one for pair in begun for one in failures.failures_in(*pair)]
        rows = await usage.usage_rows(job.workspace, job.id)
        history = await timeline.history(job.workspace, progress, tried, rows)
        steps = breakdown.steps(totals.stages, history)
        uneven = list(skews(stages, totals.stages, history))
        profiled = job.graph.limits.profile
        return {
            **await self._standing(progress),
            "figures": list(figures(job, progress, totals, history)),
            "stages": self._stages(progress),
            "timeline": history.for_the_page(),
            "steps": breakdown.for_the_page(stages, steps),
            "advice": advice(stages, steps, uneven, history, profiled=profiled),
            "flame": flame(totals.stacks) if profiled else None,
            "skew": list(map(asdict, uneven)),
            "events": events(stages, totals.stages, history),
            "counters": _listed(totals.counters),
            "metrics": _listed(totals.metrics),
            "failures": failures.grouped(stages, failed),
            "skipped": [[one.place, one.error, one.record] for one in totals.first_skipped],
            "skipped_count": len(totals.skipped_files) + totals.skipped_records,
            "cost": cost.bill(job, progress, history, rows),
        }

    def _committed(self, task: TaskId, row: TaskRow) -> None:
        assert row.commit
        self._tried += [(task, attempt) for attempt in row.attempts]
        self._unread.append((task.stage, row.commit))
        self._failures += failures.failures_in(task, row)

    async def _read_results(self) -> None:
        while batch := self._unread[-_RESULTS_AT_ONCE:]:
            results = await self._job.results([commit for _, commit in batch])
            del self._unread[-len(batch) :]
            for (stage, commit), result in zip(batch, results, strict=True):
                self._totals.add(stage, commit, result)

    async def _standing(self, progress: JobProgress) -> dict[str, Any]:
        workspace, running = self._job.workspace, progress.state == "running"
        failure = (await jobs.get(workspace, progress.id)).failure if progress.error else None
        notes = summary.troubles(progress) if running else summary.notes(progress)
        return {
            "id": progress.id,
            "state": progress.state,
            "headline": summary.headline(progress),
            "created": progress.created,
            "started": moment(progress.created),
            "workspace": workspace.url,
            "notes": [] if progress.state == "succeeded" else notes,
            "error": progress.error,
            "failure": failure and failures.described(failure),
            "running": list(map(_running, progress.running)) if progress.workers else [],
        }

    def _stages(self, progress: JobProgress) -> list[dict[str, Any]]:
        return [
            {
                "name": stage.name,
                "parents": self._drawn_parents(stage),
                "steps": stage.explanation,
                "state": phase.state,
                "tasks": _tasks(phase.tasks_done, phase.tasks_total, own.children),
                "left": phase.state == "running" and summary.time_left(phase.seconds_left),
                "read": summary.amount(phase.records_in, phase.bytes_in),
                "wrote": summary.amount(phase.records_out, phase.bytes_out),
            }
            for stage, phase, own in zip(
                self._job.graph.stages, progress.phases, self._totals.stages, strict=True
            )
        ]

    def _drawn_parents(self, stage: Stage) -> list[int]:
        """A stage that publishes waits for all the work. One arrow is enough to show that."""
        implied = {p for parent in stage.parents for p in self._job.graph.stages[parent].parents}
        return [parent for parent in stage.parents if not (stage.publishes and parent in implied)]


def _tasks(done: int, total: int, children: int) -> str:
    from_splits = f", {children:,} of them from splits" if children else ""
    return f"{done:,} of {several(total, 'task')}{from_splits}" if total else ""


def _running(task: RunningTask) -> dict[str, Any]:
    left = "" if task.seconds_left is None else f"about {summary.time_left(task.seconds_left)} left"
    silent = ", which has fallen silent" * task.silent
    return {
        "name": task_name(task.phase, task.task, task.path),
        "where": f"{duration(task.seconds)} on {task.worker}{silent}",
        "how_far": ", ".join(filter(None, (summary.how_far(task), left))),
        "share": task.share,
    }


def _listed(counts: Counter[str]) -> list[tuple[str, str]]:
    """As text, since a page's numbers are not exact past 2**53."""
    return [
        (name, f"{count:,}" if isinstance(count, int) else f"{count:,.10g}")
        for name, count in sorted(counts.items())
    ]
