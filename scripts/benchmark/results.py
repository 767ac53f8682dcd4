"""Runs, kept in a JSON file by setting, workload and engine, so that one engine can be rerun."""

from statistics import median
from typing import Literal

from pydantic import BaseModel

from scripts.benchmark.workloads import PEERS

MEASURES = ["whole", "started"]
CONTENDING_RATIO = 1.5


class Run(BaseModel):
    whole: float | None = None
    started: float | None = None
    answer: str | None = None
    problem: str | None = None


Row = dict[str, list[Run]]
"""One workload's runs, by engine."""


class Results(BaseModel):
    version: Literal[1] = 1
    settings: dict[str, dict[str, Row]] = {}


def medians(row, measure):
    """The median seconds of each engine that finished all of its runs."""
    return {
        engine: median(getattr(run, measure) for run in runs)
        for engine, runs in row.items()
        if runs and not any(run.problem for run in runs)
    }


def best_peer(row, measure):
    """The fastest peer's seconds, or None if no peer finished."""
    seconds = medians(row, measure)
    return min((seconds[peer] for peer in PEERS if peer in seconds), default=None)


def contends(row, peer):
    return any(
        medians(row, measure)[peer] <= CONTENDING_RATIO * best_peer(row, measure)
        for measure in MEASURES
    )


def faults(rows):
    """A sentence for each engine that failed and each workload whose answers differ."""
    for workload, row in rows.items():
        for engine, runs in row.items():
            if any(run.problem == "failed" for run in runs):
                yield f"{workload} failed on {engine}."
        answers = {(engine, run.answer) for engine in row for run in row[engine] if run.answer}
        if len({answer for _, answer in answers}) > 1:
            yield f"The answers to {workload} differ: {sorted(answers)}"
