"""Check the model of a job's requests against real runs, and then price a shuffle of 1 TB.

    scripts/python -m scripts.cost_model [--emulator NAME]

Each run shuffles lines of random text, which no combiner or compression shrinks. The model is
given the shape that a dry run predicts. Only the tasks' durations are taken from the run.
"""

import argparse
import os
import random
import sys
import tempfile
from base64 import b85encode
from contextlib import chdir
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import mean
from unittest.mock import patch

import cmr
from cmr.client import submit
from cmr.client.session import close_sessions, in_background, session
from cmr.connectors.folder import FolderWriter
from cmr.connectors.submission import Submission
from cmr.fleet.provision import create_workspace
from cmr.formats.writing import text_format
from cmr.lowering.compiler import compile_plan
from cmr.plan.nodes import Write
from cmr.protocol.usage import usage_rows
from cmr.protocol.view import JobView
from cmr.report import estimate, model, prices
from cmr.services.meter import total
from cmr.settings import Settings
from cmr.words import columns, dollars
from scripts.emulators import EMULATORS

TOLERANCE = 0.10
LINE_BYTES = 1000


@dataclass(frozen=True)
class Trial:
    name: str
    megabytes: float
    tasks: int
    partitions: int
    two_rounds: bool = False
    memory_bytes: int = 1 << 30


TRIALS = [
    Trial("one round, segments in messages", 4, 32, 32),
    Trial("one round, segments in S3", 48, 32, 32),
    Trial("one round, two spills a task", 96, 16, 32, memory_bytes=24 << 20),
    Trial("two rounds, segments in messages", 4, 64, 64, two_rounds=True),
    Trial("two rounds, segments in S3", 100, 100, 100, two_rounds=True),
]


def compile_shuffle(submission, source, destination, partitions=None):
    def by_prefix(line):
        yield line[:10], line[10:]

    def rejoined(prefix, rests):
        return (prefix + rest for rest in rests)

    lines = cmr.read_text(source).map_reduce(by_prefix, rejoined, partitions=partitions)
    writer = FolderWriter.of(destination, text_format(None), overwrite=False)
    return compile_plan([Write((lines.node,), writer)], submission)


def run(trial, workspace):
    """The job, and what it was compiled to."""
    folder = f"{workspace}-data/{os.urandom(4).hex()}"
    draw, count = random.Random(0), int(trial.megabytes * 1e6 / LINE_BYTES)
    text = b"\n".join(b85encode(draw.randbytes(LINE_BYTES * 4 // 5)) for _ in range(count))
    split_bytes = len(text) // trial.tasks + 1
    cmr.configure(
        workspace=workspace, slots=2, split_bytes=split_bytes, memory_bytes=trial.memory_bytes
    )
    session().store.put(f"{folder}/in.txt", text)
    submission = submit.new_submission()
    sizing = replace(submission.sizing, one_round_segments=0 if trial.two_rounds else 10**9)
    with patch.object(submission, "sizing", sizing):
        compiled = compile_shuffle(
            submission, f"{folder}/in.txt", f"{folder}/out", trial.partitions
        )
    job = submit.run(compiled)
    close_sessions(keep_processes=True)  # So that the last requests are written up.
    return job, compiled


def compare(job, compiled):
    """The requests that the model gives, and those that were counted."""
    shapes, crew = estimate.shapes(compiled), estimate.cluster_of(compiled.job)
    view = session().call(JobView.open, job.id)
    timed = [replace(shape, task_seconds=mean_seconds(view, n)) for n, shape in enumerate(shapes)]
    rows = session().call(usage_rows, job.id)
    return model.job_usage(timed, crew), total(use for row in rows for use in row.stages.values())


def mean_seconds(view, stage):
    planner, *tasks = in_background(view.all_rows(stage)).result().values()
    return mean(row.commit.seconds for row in tasks or [planner])


def errors(modelled, counted):
    return (
        modelled.requests / counted.requests - 1,
        prices.of_requests(modelled) / prices.of_requests(counted) - 1,
    )


def terabyte(workspace, slots, memory_bytes=None):
    """What the compiler plans for 1,000 files of 1 GB. They are sparse, and only listed."""
    settings = Settings(workspace=workspace, slots=0, memory_bytes=memory_bytes)
    submission = Submission(session(workspace), settings, "job", slots)
    with tempfile.TemporaryDirectory() as folder:
        for number in range(1000):
            with open(Path(folder, f"{number}.txt"), "wb") as file:
                file.truncate(10**9)
        compiled = compile_shuffle(submission, folder, f"{workspace}-data/terabyte")
    shapes = estimate.shapes(compiled)
    return shapes, model.job_usage(shapes, estimate.cluster_of(compiled.job))


def check_trials(workspace):
    table = [["Run", "Counted", "Model", "Error", "Counted cost", "Model", "Error"]]
    worst = 0
    for trial in TRIALS:
        modelled, counted = compare(*run(trial, workspace))
        in_requests, in_dollars = errors(modelled, counted)
        worst = max(worst, abs(in_requests), abs(in_dollars))
        requests = [f"{usage.requests:,}" for usage in (counted, modelled)]
        costs = [dollars(prices.of_requests(usage)) for usage in (counted, modelled)]
        table.append([trial.name, *requests, f"{in_requests:+.1%}", *costs, f"{in_dollars:+.1%}"])
    print("\n".join(columns(table)), end="\n\n")
    return worst


def price_a_terabyte(workspace):
    table = [["1 TB on", "Tasks", "Segments", "Requests", "SQS", "DynamoDB", "S3", "Total"]]
    for slots, memory in ((16, None), (64, None), (256, None), (1000, None), (64, "1.2GB")):
        shapes, usage = terabyte(workspace, slots, memory)
        tasks = sum(shape.tasks for shape in shapes)
        segments = sum(shape.feeds.segments for shape in shapes if shape.feeds)
        costs = [*prices.by_service(usage).values(), prices.of_requests(usage)]
        table.append(
            [
                f"{slots:,} slots" + (f" of {memory}" if memory else ""),
                *(f"{count:,}" for count in (tasks, segments, usage.requests)),
                *(f"${cost:.3f}" for cost in costs),
            ]
        )
    print("\n".join(columns(table)))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--emulator", choices=["ministack", "moto"], default="ministack")
    emulator = EMULATORS[parser.parse_args().emulator]
    with emulator() as variables, tempfile.TemporaryDirectory() as folder, chdir(folder):
        for name in [name for name in os.environ if name.startswith(("AWS_", "CMR_"))]:
            del os.environ[name]
        os.environ.update(variables)
        workspace = "s3://cost-model/workspace"
        create_workspace(workspace, read_buckets=(), write_buckets=(), say=lambda _: None)
        worst = check_trials(workspace)
        price_a_terabyte(workspace)
        close_sessions()
    if worst > TOLERANCE:
        sys.exit(f"The model is out by {worst:.1%}, and {TOLERANCE:.0%} is allowed.")


if __name__ == "__main__":
    main()
