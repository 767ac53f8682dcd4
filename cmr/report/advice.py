"""A few lines on what would make a job quicker, from where its time went."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import median

from cmr.protocol.records import Stage
from cmr.report.breakdown import Step
from cmr.report.skew import Skew
from cmr.report.timeline import Bar, History
from cmr.task.activities import FUNCTION
from cmr.words import duration, task_name

_WORTH_ADVICE_SECONDS = 2
_LARGE_SHARE = 0.3
_STRAGGLER_TIMES = 3
_MANY_TASKS_PER_SLOT = 20
_FOR = {
    "calls": "waiting for your calls. If the service can take more at once, raise concurrency.",
    "rate limit": "waiting for calls_per_second. More workers will not help: only a higher rate.",
    "reading": "reading. For a table, select fewer columns, pass schema=, or use Parquet.",
    "writing": "writing. Write less, or into fewer files.",
    "shuffling": "shuffling. Filter or combine first, or store the table once with distribute.",
    "starting": "starting and committing tasks. Longer ones would help: raise split_bytes.",
    "wasted": "attempts that did not commit. See the errors, and what the engine did.",
}


def advice(
    stages: Sequence[Stage],
    steps: Sequence[Step],
    skews: Sequence[Skew],
    history: History,
    *,
    profiled: bool,
) -> list[str]:
    if history.seconds < _WORTH_ADVICE_SECONDS:
        return []
    moot = set(_moot(history))
    steps = [step for step in steps if step.activity not in moot]
    return [*_on_waiting(history), *_on_straggler(stages, skews, history), *_on(steps, profiled)]


def _moot(history: History) -> Iterator[str]:
    """The activities whose advice would mislead."""
    slots = sum(worker.lanes for worker in history.workers)
    if len(history.bars) < _MANY_TASKS_PER_SLOT * slots:
        yield "starting"  # That time went on starting processes, which longer tasks need too.
    if not any(bar.outcome in ("failed", "lost") or bar.backup for bar in history.bars):
        yield "wasted"  # The job or its workers were told to stop.


def _on_waiting(history: History) -> Iterator[str]:
    idle_seconds = busy_until = 0.0
    for bar in sorted(history.bars, key=lambda bar: bar.start):
        idle_seconds += max(bar.start - busy_until, 0)
        busy_until = max(busy_until, bar.stop)
    idle_seconds += history.seconds - busy_until
    if idle_seconds >= max(_LARGE_SHARE * history.seconds, _WORTH_ADVICE_SECONDS):
        yield (
            f"For {duration(idle_seconds)} no task was running. The job was waiting for a worker, "
            "for a lease to run out, or to be resumed."
        )


def _on_straggler(
    stages: Sequence[Stage], skews: Sequence[Skew], history: History
) -> Iterator[str]:
    bars = [bar for bar in history.bars if bar.number >= 0 and not bar.is_wasted]
    longest: Bar | None = max(bars, key=lambda bar: bar.seconds, default=None)
    if not longest or longest.seconds < _LARGE_SHARE * history.seconds:
        return
    peers = [b.seconds for b in bars if b.stage == longest.stage and b is not longest]
    if peers and longest.seconds > _STRAGGLER_TIMES * median(peers) + 1:
        planned = task_name(stages[longest.stage].name, longest.number)
        task = task_name(stages[longest.stage].name, longest.number, longest.path)
        hot = (name for skew in skews for name, _, its in skew.keys if its.startswith(planned))
        cause = "Its records are slower than the rest, or its worker is."
        if key := next(hot, None):
            cause = f"It has the hot key {key}. Combine its rows earlier, split it, or drop it."
        yield f"One task held the job up for {duration(longest.seconds)}: {task}. {cause}"


def _on(steps: Sequence[Step], profiled: bool) -> Iterator[str]:
    shares = defaultdict[str, float](float)
    for step in steps:
        shares[step.activity] += step.share
    for activity, share in sorted(shares.items(), key=lambda pair: -pair[1]):
        if share >= _LARGE_SHARE and activity == FUNCTION:
            name = next((s.function for s in steps if s.activity == FUNCTION), "")
            lines = "The profile below shows" if profiled else "cmr run --profile shows"
            most = name and f", most of all on {name}"
            yield f"{share:.0%} of the time went on your own code{most}. {lines} which lines."
        elif share >= _LARGE_SHARE and activity in _FOR:
            yield f"{share:.0%} of the time went on {_FOR[activity]}"
