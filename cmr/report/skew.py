"""The shuffles that are uneven: their heaviest keys, and the tasks that those slow."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median

from cmr.protocol.records import HeavyPartition, Stage
from cmr.report.timeline import Bar, History
from cmr.report.totals import StageTotals
from cmr.words import duration, several, size, task_name

_MOST_BARS = 400
_MOST_KEYS = 5
_KEYS_SHARE_OF_A_PARTITION = 0.1


@dataclass
class Skew:
    stage: int
    """The one that reads the shuffle."""
    title: str
    caption: str
    sizes: list[int]
    """From the largest down. Of very many, an even sample."""
    mean: float
    keys: list[list[str]]
    """For each: its name, its rows and size, and the tasks that it slows."""


def skews(
    stages: Sequence[Stage], totals: Sequence[StageTotals], history: History
) -> Iterator[Skew]:
    for number, (stage, own) in enumerate(zip(stages, totals, strict=True)):
        readers = defaultdict[tuple[int, int], dict[int, list[int]]](dict)
        for heavy, task in _heavy(stages, own):
            readers[heavy[:2]].setdefault(heavy.partition, []).append(task)
        for (first, last), tasks in readers.items():
            bars = [bar for bar in history.bars if bar.stage == number and bar.number >= 0]
            slowed = {partition: _slowed(stage, its, bars) for partition, its in tasks.items()}
            title = f"From stage {stages[first].name} to stage {stage.name}"
            yield _skew(number, title, totals[first], totals[last], slowed)


def _heavy(stages: Sequence[Stage], own: StageTotals) -> Iterator[tuple[HeavyPartition, int]]:
    """An adopted plan numbers stages as its own job did. Only the job before this one is known."""
    if not own.plan or own.plan.tasks < 2:
        return
    ours = {
        stage.adopts.stage if own.planned_by and stage.adopts else number: number
        for number, stage in enumerate(stages)
        if not own.planned_by or (stage.adopts and stage.adopts.job == own.planned_by)
    }
    for (first, last, partition), task in own.plan.heavy:
        if first in ours and last in ours:
            yield HeavyPartition(ours[first], ours[last], partition), task


def _skew(
    stage: int, title: str, first: StageTotals, last: StageTotals, slowed: dict[int, str]
) -> Skew:
    counted = last.partition_bytes
    sizes, largest = sorted(counted.values(), reverse=True), max(slowed, key=counted.__getitem__)
    mean = sum(sizes) / len(sizes)
    keys = [
        [name, f"{several(first.key_rows[name, partition], 'row')}, {size(size_bytes)}", tasks]
        for (name, partition), size_bytes in first.key_bytes.most_common()
        if (tasks := slowed.get(partition))
        and size_bytes >= _KEYS_SHARE_OF_A_PARTITION * counted[partition]
    ]
    caption = (
        f"Partition {largest} is the largest of {len(sizes):,}: {size(sizes[0])}, "
        f"{sizes[0] / mean:.1f} times the mean of {size(mean)}."
    )
    if not keys:
        caption += f" No one key stood out in the sample. It goes to {slowed[largest]}."
    return Skew(
        stage, title, caption, sizes[:: -(-len(sizes) // _MOST_BARS)], mean, keys[:_MOST_KEYS]
    )


def _slowed(stage: Stage, tasks: list[int], bars: Sequence[Bar]) -> str:
    """The first of the tasks that read a partition, and how long they took beside the rest."""
    named = task_name(stage.name, tasks[0])
    if tasks[1:]:
        named += f" and {len(tasks) - 1:,} more that share it"
    own = [bar for bar in bars if bar.number in tasks]
    others = [bar.seconds for bar in bars if bar.number not in tasks and bar.outcome == "committed"]
    if not own:
        return named
    longest = max(own, key=lambda bar: bar.seconds)
    so_far = " so far" * (longest.outcome == "running")
    usual = f", where others take {duration(median(others))}" if others else ""
    return f"{named}: {duration(longest.seconds)}{so_far}{usual}"
