"""Where the time in a job's slots went, by stage and by activity."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from cmr.protocol.records import Stage
from cmr.report.timeline import History
from cmr.report.totals import StageTotals
from cmr.task.activities import FUNCTION
from cmr.words import duration

_LEAST_SHARE = 0.01
_MOST_STEPS = 12
_WORDS = {
    FUNCTION: "Your function",
    "calls": "Waiting for your calls",
    "rate limit": "Waiting for the rate limit",
    "reading": "Reading input",
    "writing": "Writing output",
    "shuffling": "Shuffling",
    "storing": "Storing results for later",
    "computing": "Sorting, joining and making columns",
    "starting": "Starting and committing tasks",
    "unsampled": "Tasks of a release that kept no samples",
    "wasted": "Attempts that did not commit",
    "running": "Tasks that are still running",
}


class Step(NamedTuple):
    stage: int
    activity: str
    function: str
    seconds: float
    share: float


def steps(totals: Sequence[StageTotals], history: History) -> list[Step]:
    """The longest first."""
    by_stage = [defaultdict(float, own.seconds) for own in totals]
    for bar in history.bars:
        if bar.outcome != "committed":
            by_stage[bar.stage]["wasted" if bar.is_wasted else "running"] += bar.seconds
    whole = sum(sum(own.values()) for own in by_stage) or 1
    found = []
    for stage, own in enumerate(by_stage):
        for activity, seconds in own.items():
            kind = FUNCTION if activity.startswith(FUNCTION) else activity
            found.append(Step(stage, kind, activity[len(kind) + 1 :], seconds, seconds / whole))
    return sorted(found, key=lambda step: -step.seconds)


def for_the_page(stages: Sequence[Stage], found: Sequence[Step]) -> list[dict[str, Any]]:
    return [
        {
            "stage": step.stage,
            "label": f"{_WORDS[step.activity]} {step.function}".rstrip(),
            "where": f"stage {stages[step.stage].name}",
            "time": duration(step.seconds),
            "share": step.share,
        }
        for step in found[:_MOST_STEPS]
        if step.share >= _LEAST_SHARE
    ]
