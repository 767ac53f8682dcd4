"""Everything that a report shows, read from the workspace. The page only draws it."""

from collections import Counter, defaultdict
from typing import Any

from cmr.protocol import usage
from cmr.protocol.records import (
    Commit,
    Failure,
    Result,
    Skipped,
    Stage,
    TaskId,
    TaskRow,
    each_file_once,
)
from cmr.protocol.view import JobView
from cmr.protocol.watch import JobProgress, Watch
from cmr.report import cost, summary, timeline
from cmr.words import duration, several, size, task_name

_LISTED = 50
_RESULTS_AT_ONCE = 500
_SKEW_BARS = 400


class Reporter:
    """Asked again, as by the dashboard, it reads only what has changed."""

    def __init__(self, job: JobView) -> None:
        self._job = job
        self._watch = Watch(job, on_commit=self._committed)
        self._tried: list[timeline.Tried] = []
        self._failures: list[tuple[TaskId, Failure]] = []
        self._unread: list[tuple[int, Commit]] = []
        self._counters: Counter[str] = Counter()
        self._metrics: Counter[str] = Counter()
        self._partition_bytes: defaultdict[int, Counter[int]] = defaultdict(Counter)
        self._skipped: list[Skipped] = []
        self._skipped_count = 0
        self._damaged_files: list[Skipped] = []

    async def facts(self) -> dict[str, Any]:
        job, workspace = self._job, self._job.workspace
        progress = await self._watch.look()
        await self._read_results()
        begun = list(self._watch.begun())
        tried = self._tried + [(task, one) for task, row in begun for one in row.attempts]
        failures = self._failures + [(task, row.failure) for task, row in begun if row.failure]
        rows = await usage.usage_rows(workspace, job.id)
        history = await timeline.history(workspace, progress, tried, rows)
        files = each_file_once(self._damaged_files)
        skipped = files[:_LISTED] + self._skipped
        return {
            "id": job.id,
            "state": progress.state,
            "headline": summary.headline(progress),
            "created": progress.created,
            "workspace": workspace.url,
            "notes": [] if progress.state == "succeeded" else summary.notes(progress),
            "error": progress.error,
            "figures": self._figures(progress, history),
            "stages": self._stages(progress),
            "timeline": history.for_the_page(),
            "skew": [self._skew(stage) for stage in sorted(self._partition_bytes)],
            "counters": _listed(self._counters),
            "metrics": _listed(self._metrics),
            "failures": self._grouped(failures),
            "skipped": [[one.place, one.error, one.record] for one in skipped],
            "skipped_count": len(files) + self._skipped_count,
            "cost": cost.bill(job, history, rows),
        }

    def _committed(self, task: TaskId, row: TaskRow) -> None:
        assert row.commit
        self._tried += [(task, attempt) for attempt in row.attempts]
        self._unread.append((task.stage, row.commit))
        if row.failure:
            self._failures.append((task, row.failure))

    async def _read_results(self) -> None:
        while batch := self._unread[-_RESULTS_AT_ONCE:]:
            results = await self._job.results([commit for _, commit in batch])
            del self._unread[-len(batch) :]
            for (stage, _), result in zip(batch, results, strict=True):
                self._add(stage, result)

    def _add(self, stage: int, result: Result) -> None:
        self._counters.update(result.counters)
        self._metrics.update(result.metrics)
        self._skipped += result.skipped[: _LISTED - len(self._skipped)]
        self._skipped_count += len(result.skipped)
        self._damaged_files += result.damaged_files
        if (output := result.shuffled) and any(output.sizes):
            for partition, size_bytes in enumerate(output.sizes, output.first):
                self._partition_bytes[stage][partition] += int(size_bytes)

    def _figures(self, progress: JobProgress, history: timeline.History) -> list[tuple[str, str]]:
        deaths = sum(worker.fate == "died" for worker in history.workers)
        return [
            ("Time", duration(progress.seconds)),
            ("Tasks done", f"{progress.tasks_done:,} of {progress.tasks_total:,}"),
            ("Shuffled", size(self._metrics["shuffle_bytes"])),
            ("Workers", f"{len(history.workers):,}" + (f", {deaths:,} died" if deaths else "")),
            ("Failed or cut off", f"{progress.retries:,}"),
            ("Backups", f"{sum(bar.backup for bar in history.bars):,}"),
        ]

    def _stages(self, progress: JobProgress) -> list[dict[str, Any]]:
        return [
            {
                "name": stage.name,
                "parents": self._drawn_parents(stage),
                "steps": stage.explanation,
                "state": phase.state,
                "tasks": f"{phase.tasks_done:,} of {several(phase.tasks_total, 'task')}"
                if phase.tasks_total
                else "",
                "read": summary.amount(phase.records_in, phase.bytes_in),
                "wrote": summary.amount(phase.records_out, phase.bytes_out),
            }
            for stage, phase in zip(self._job.graph.stages, progress.phases, strict=True)
        ]

    def _drawn_parents(self, stage: Stage) -> list[int]:
        """A stage that publishes waits for all the work. One arrow is enough to show that."""
        implied = {p for parent in stage.parents for p in self._job.graph.stages[parent].parents}
        return [parent for parent in stage.parents if not (stage.publishes and parent in implied)]

    def _skew(self, stage: int) -> dict[str, Any]:
        """Partitions from the largest down. Of very many, the page gets an even sample."""
        declared, counted = self._job.graph.stages[stage], self._partition_bytes[stage]
        sizes = sorted(counted.values(), reverse=True)
        mean = sum(sizes) / len(sizes)
        return {
            "stage": stage,
            "title": f"{declared.name}: {several(len(sizes), 'partition')}",
            "caption": f"Partition {counted.most_common(1)[0][0]} is the largest: "
            f"{size(sizes[0])}, {sizes[0] / mean:.1f} times the mean of {size(mean)}.",
            "sizes": sizes[:: -(-len(sizes) // _SKEW_BARS)],
            "mean": mean,
        }

    def _grouped(self, failures: list[tuple[TaskId, Failure]]) -> list[dict[str, str]]:
        """One entry for each message, the commonest first."""
        counts = Counter(failure.message for _, failure in failures)
        examples = {failure.message: (task, failure) for task, failure in reversed(failures)}
        entries = []
        for message, count in counts.most_common(_LISTED):
            task, failure = examples[message]
            where = task_name(self._job.graph.stages[task.stage].name, task.number)
            others = f", and {several(count - 1, 'other task')}" if count > 1 else ""
            entries.append({"message": message, "where": where + others, "detail": str(failure)})
        return entries


def _listed(counts: Counter[str]) -> list[tuple[str, str]]:
    """As text, since a page's numbers are not exact past 2**53."""
    return [
        (name, f"{count:,}" if isinstance(count, int) else f"{count:,.10g}")
        for name, count in sorted(counts.items())
    ]
