"""Jobs that say when each task runs and stop where a test wants them, and a look at their rows."""

import os
import time
from collections import Counter
from pathlib import Path

import cmr
from cmr.client.session import in_background, session
from cmr.protocol.view import JobView

WORKER = ("-m", "cmr", "worker")


def gate(folder):
    """A function that notes its call, and waits while there is a file `hold-<its argument>`."""
    folder = str(folder)

    def through(name):
        with open(f"{folder}/calls", "a") as calls:
            calls.write(f"{name} {os.getpid()}\n")
        while os.path.exists(f"{folder}/hold-{name}"):
            time.sleep(0.02)
        return name

    return through


def calls():
    return Counter(name for name, _ in _lines())


def process_of(name):
    return next((int(pid) for called, pid in _lines() if called == name), None)


def _lines():
    return (
        [line.split() for line in Path("calls").read_text().splitlines()]
        if Path("calls").exists()
        else []
    )


def two_rounds(folder):
    """Five tasks in each of three stages, with one call of the gate in each."""
    through = gate(folder)

    def spread(number):
        through(f"map-{number}")
        cmr.increment("mapped")
        yield from ((key, number) for key in range(5))

    def again(pair):
        through(f"middle-{pair[0]}")
        yield from ((key, pair[1]) for key in range(5))

    def total(key, values):
        through(f"last-{key}")
        yield key, sum(values)

    def own(key, partitions):
        return key

    first = cmr.from_items(range(5)).map_reduce(spread, combiner=sum, partitions=5, partitioner=own)
    return first.map_reduce(again, total, partitions=5, partitioner=own)


TWO_ROUNDS_OUTPUT = [f"[{key},50]" for key in range(5)]


def output(folder="out"):
    assert Path(folder, "_SUCCESS").exists()
    parts = sorted(Path(folder).glob("part-*"))
    return [line.replace(" ", "") for part in parts for line in part.read_text().splitlines()]


def task_rows(job, stage=0):
    """Without the planner's."""
    rows = in_background(session().call(JobView.open, job.id).all_rows(stage)).result()
    return list(rows.values())[1:]


def outcomes(job, stage=0):
    return [[attempt.outcome for attempt in row.attempts] for row in task_rows(job, stage)]
