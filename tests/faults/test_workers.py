"""Workers that are told to leave, are killed, join late, or cannot run the job."""

import json
from collections import Counter
from pathlib import Path
from random import Random

import pytest

import cmr
from tests.conftest import command, python, until
from tests.faults.watching import (
    TWO_ROUNDS_OUTPUT,
    WORKER,
    calls,
    gate,
    outcomes,
    output,
    task_rows,
)


def test_sigterm_hands_a_task_back_at_once_and_at_no_cost(tmp_path, spawn):
    cmr.configure(slots=0, lease_seconds=3600)  # So that waiting for the lease would be a hang.
    Path("hold-a").touch()
    worker = spawn(*WORKER, "--slots", 1, CMR_LEASE_SECONDS=3600)
    job = cmr.from_items(["a"]).map(gate(tmp_path)).write_text("out", wait=False)
    until(calls)
    worker.terminate()
    assert worker.wait(30) == 0
    assert outcomes(job) == [["released"]]
    Path("hold-a").unlink()
    cmr.configure(slots=1)
    assert outcomes(cmr.attach(job.id).wait()) == [["released", "committed"]]


def test_after_everything_is_killed_at_80_percent_one_worker_finishes(tmp_path, spawn):
    Path("job.py").write_text(
        "from tests.faults.watching import two_rounds\ntwo_rounds('.').write_jsonl('out')"
    )
    held = [Path(f"hold-last-{key}") for key in (2, 3, 4)]
    for file in held:
        file.touch()
    settings = {"CMR_LEASE_SECONDS": 1.5, "PYTHONPATH": Path(__file__).parents[2]}
    doomed = [spawn("job.py", **settings), spawn(*WORKER, "--slots", 1, **settings)]
    until(lambda: {f"last-{key}" for key in range(5)} <= set(calls()))
    (listed,) = json.loads(command("jobs", "--json").stdout)
    job = cmr.attach(listed["id"])
    until(lambda: job.status().tasks_done == 12)
    assert job.status().tasks_total == 15
    for process in doomed:
        process.kill()
        process.wait()
    before = calls()
    for file in held:
        file.unlink()

    spawn(*WORKER, "--slots", 1)
    until(lambda: job.state == "succeeded")
    assert set(calls() - before) == {"last-2", "last-3", "last-4"}
    assert (output(), job.counters) == (TWO_ROUNDS_OUTPUT, {"mapped": 5})


@pytest.mark.parametrize("lacking", ["package", "python"])
def test_an_unfit_worker_says_why_and_uses_no_retry(tmp_path, monkeypatch, spawn, lacking):
    def with_a_package(number):
        import rare_package

        return rare_package.ANSWER

    installed = tmp_path / "site-packages"
    installed.mkdir()
    (installed / "rare_package.py").write_text("ANSWER = 42")
    monkeypatch.syspath_prepend(installed)
    pretending = (
        "import cmr.worker.slots as s; s.python_version = lambda: '3.99'; import cmr.__main__"
    )
    unfit = spawn(*(WORKER if lacking == "package" else ("-c", pretending, "worker")), CMR_SLOTS=1)
    cmr.configure(slots=0)
    job = cmr.from_items([0]).map(with_a_package).write_text("out", wait=False)
    reason = next(line for line in unfit.stderr if "Leaving job" in line)
    assert ("'rare_package'" if lacking == "package" else "this is 3.99") in reason

    spawn(*WORKER, "--slots", 1, PYTHONPATH=installed)
    job.wait()
    assert output() == ["42"]
    assert set(outcomes(job)[0]) <= {"released", "committed"}


WORDCOUNT = """
import cmr, os, time

def words(line):
    if line == "wait":
        open("waiting", "w").close()
        while not os.path.exists("go"):
            time.sleep(0.02)
    for word in line.split():
        yield word, 1

counts = cmr.read_text("text").map_reduce(words, combiner=sum, partitions=2)
print(counts.write_jsonl(os.environ["OUTPUT"], wait=False).id)
"""


def test_on_aws_workers_finish_a_job_whose_submitter_has_gone(on_aws, aws, aws_bucket, spawn):
    random = Random(0)
    texts = ["wait", *(" ".join(f"w{random.randrange(300)}" for _ in range(2000)) for _ in "abc")]
    Path("text").mkdir()
    for number, text in enumerate(texts):
        Path(f"text/{number}.txt").write_text(text)
    Path("job.py").write_text(WORDCOUNT)
    first = spawn(*WORKER, "--slots", 1)
    submitter = python("job.py", CMR_SLOTS=0, CMR_SPLIT_BYTES=10_000, OUTPUT=f"{aws_bucket}/out")
    job = cmr.attach(submitter.stdout.strip())
    until(Path("waiting").exists)
    second = spawn(*WORKER, "--slots", 1)
    next(line for line in second.stderr if "did task" in line)
    Path("go").touch()
    until(lambda: job.state == "succeeded")

    s3, bucket = aws("s3"), aws_bucket.removeprefix("s3://")
    parts = s3.list_objects_v2(Bucket=bucket, Prefix="out/part-")["Contents"]
    lines = b"".join(s3.get_object(Bucket=bucket, Key=p["Key"])["Body"].read() for p in parts)
    counted = sorted(map(tuple, map(json.loads, lines.splitlines())))
    assert counted == sorted(Counter(" ".join(texts).split()).items())
    rows = task_rows(job)
    winners = {a.worker for row in rows for a in row.attempts if a.outcome == "committed"}
    assert {int(name.split("-")[-2]) for name in winners} == {first.pid, second.pid}
    metrics = job.metrics
    assert metrics["segments_from_queue"] == metrics["segments_sent"] > 0
    assert metrics["segments_from_store"] == 0
