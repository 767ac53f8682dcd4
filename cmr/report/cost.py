"""A job's bill, by stage: the requests that were counted, and the time of all of its attempts."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from cmr.protocol.usage import BETWEEN_TASKS, UsageRow
from cmr.protocol.view import JobView
from cmr.protocol.watch import JobProgress
from cmr.report import prices
from cmr.report.figures import Figure
from cmr.report.timeline import History
from cmr.services.interfaces import is_remote
from cmr.services.meter import Usage, total
from cmr.words import dollars, duration, several, size

_DOLLARS = ["Stage", "Total", "Requests", "Slot time"]
_AMOUNTS = ["Stage", "SQS", "DynamoDB", "S3", "S3 read", "S3 written", "Slot time", "Of it wasted"]


@dataclass
class _Line:
    usages: list[Usage] = field(default_factory=list)
    seconds: float = 0
    wasted_seconds: float = 0
    time_dollars: float = 0

    @property
    def request_dollars(self) -> float:
        return prices.of_requests(total(self.usages))

    @property
    def dollars(self) -> float:
        return self.request_dollars + self.time_dollars

    def in_dollars(self, whole: "_Line") -> list[str]:
        parts = self.dollars, self.request_dollars, self.time_dollars
        return [dollars(part, whole.dollars) for part in parts]

    def amounts(self) -> list[str]:
        used = total(self.usages)
        return [
            *(f"{count:,}" for count in used.by_service().values()),
            *map(size, (used.bytes_read, used.bytes_written)),
            *map(duration, (self.seconds, self.wasted_seconds)),
        ]


def bill(
    job: JobView, progress: JobProgress, history: History, rows: Sequence[UsageRow]
) -> dict[str, Any]:
    stages, whole = _lines(history, rows)
    named = {stage.name: stages[n] for n, stage in enumerate(job.graph.stages)}
    dearest = max(named, key=lambda name: named[name].dollars)
    named |= {"Between tasks": stages[BETWEEN_TASKS], "Total": whole}
    used, remote = total(whole.usages), is_remote(job.workspace.url)
    in_all, requests, time = whole.in_dollars(whole)
    parts = f"{requests} for {several(used.requests, 'request')}, and {time} for its time in slots"
    final, caveat = _finality(progress, history)
    mark = "" if final else "so far" if progress.state == "running" else "not final"
    return {
        "figure": Figure("Cost" if remote else "Cost, if on AWS", in_all, mark, "cost"),
        "summary": (
            f"It cost about {in_all}: {parts}."
            if remote
            else f"This workspace is a folder, so the job cost nothing. On AWS it would have cost "
            f"{in_all}: {parts}."
        ),
        "final": final,
        "caveat": caveat,
        "small_print": f"Prices are those of {prices.DATED}. A slot is priced as a quarter of an "
        "m7i.xlarge with its disk and public address, or on Lambda by its memory. Idle time, S3 "
        "storage and transfer are left out.",
        "table": [_DOLLARS, *([name, *line.in_dollars(whole)] for name, line in named.items())],
        "amounts": [_AMOUNTS, *([name, *line.amounts()] for name, line in named.items())],
        "dearest": dearest if named[dearest].dollars and job.graph.stages[1:] else None,
        "usage": used._asdict(),
        "dollars": whole.dollars,
        "request_dollars": whole.request_dollars,
        "slot_seconds": whole.seconds,
        "wasted_seconds": whole.wasted_seconds,
        "time_dollars": whole.time_dollars,
    }


def _lines(history: History, rows: Sequence[UsageRow]) -> tuple[dict[int, _Line], _Line]:
    stages, whole = defaultdict[int, _Line](_Line), _Line()
    for row in rows:
        for stage, used in row.stages.items():
            stages[stage].usages.append(used)
            whole.usages.append(used)
    for bar in history.bars:
        price = prices.of_slot_time(bar.seconds, history.workers[bar.worker].slot_megabytes)
        for line in (stages[bar.stage], whole):
            line.seconds += bar.seconds
            line.wasted_seconds += bar.seconds * bar.is_wasted
            line.time_dollars += price
    return stages, whole


def _finality(progress: JobProgress, history: History) -> tuple[bool, str]:
    """Whether the figures will stay as they are, and what they lack."""
    if progress.state == "running":
        return False, "These figures are not final: the job is still running."
    behind = [worker for worker in history.workers if not worker.counted]
    if awaited := sum(worker.fate != "died" for worker in behind):
        return False, (
            f"These figures are not final: the last requests of {several(awaited, 'worker')} "
            "have not been recorded."
        )
    return True, "A worker that died took the count of its last requests with it." * bool(behind)
