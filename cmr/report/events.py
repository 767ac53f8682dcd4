"""What the engine did by itself, in words: choices, splits, adoptions, backups and redone work."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from cmr.protocol.records import Stage
from cmr.report.timeline import Bar, History
from cmr.report.totals import StageTotals
from cmr.words import duration, listed_in_words, several


def events(
    stages: Sequence[Stage], totals: Sequence[StageTotals], history: History
) -> list[list[str]]:
    """Each with the name of its stage."""
    bars = defaultdict[int, list[Bar]](list)
    for bar in history.bars:
        bars[bar.stage].append(bar)
    return [
        [stage.name, line]
        for number, (stage, own) in enumerate(zip(stages, totals, strict=True))
        for line in (*_planned(stage, own), *_recovered(bars[number], history))
    ]


def _planned(stage: Stage, own: StageTotals) -> Iterator[str]:
    if stage.adopts and own.adopted:
        yield f"Adopted {several(own.adopted, 'task')} from job {stage.adopts.job}, at no cost."
    for decision in own.plan.decisions if own.plan else ():
        yield f"Decided: {decision}."
    if own.splits:
        yield f"Split {several(own.splits, 'task')}, leaving work for {own.children:,} more."


def _recovered(bars: Sequence[Bar], history: History) -> Iterator[str]:
    if lost := [bar for bar in bars if bar.outcome == "lost"]:
        workers = listed_in_words(sorted({history.workers[bar.worker].id for bar in lost}))
        yield f"Lost {_work(lost)} on {workers}. None of that work is kept."
    if failed := [bar for bar in bars if bar.outcome == "failed"]:
        yield f"Gave up {_work(failed)} for an error."
    if backups := [bar for bar in bars if bar.backup]:
        won = sum(bar.outcome == "committed" for bar in backups)
        yield f"Started {several(len(backups), 'backup')} for slow tasks, of which {won:,} won."


def _work(bars: Sequence[Bar]) -> str:
    return f"{several(len(bars), 'attempt')} ({duration(sum(bar.seconds for bar in bars))})"
