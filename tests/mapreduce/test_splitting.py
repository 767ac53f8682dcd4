"""Tasks that split, with real processes and real readers."""

import os
import time
from collections import Counter
from pathlib import Path

import polars as pl
import pytest

import cmr
import gridbatch_ops as gb


def noted(value):
    with open("calls", "a") as calls:
        calls.write(f"{value}\n")


def calls():
    return Counter(Path("calls").read_text().split())


def test_one_small_file_is_shared_out_and_each_line_is_paid_for_once():
    def label(line):
        noted(line)
        time.sleep(0.02)
        cmr.increment("dollars", 0.5)
        return line, os.path.basename(cmr.current_file()), os.getpid()

    Path("in.txt").write_bytes(b"".join(b"%d\n" % n if n % 40 else b"\xff\n" for n in range(161)))
    cmr.configure(slots=4, max_bad_records=5)
    found = cmr.read_text("in.txt").map(label).collect()
    job, lines = cmr.last_job(), [str(n) for n in range(161) if n % 40]
    assert [row[:2] for row in found] == [(line, "in.txt") for line in lines]
    assert len({pid for *_, pid in found}) > 1
    assert calls() == Counter(lines)
    assert [one.place.split()[-1] for one in job.skipped] == ["1", "41", "81", "121", "161"]
    assert (job.counters, job.metrics["input_records"]) == ({"dollars": 78}, 161)
    assert job.status().tasks_done == job.status().tasks_total > 1


def dying(how):
    def function(record):
        rows = record if isinstance(record, list | pl.DataFrame) else [record]
        if "'n': 7}" in str(rows.to_dicts() if isinstance(rows, pl.DataFrame) else rows):
            os.abort() if how == "crash" else time.sleep(1000)
        return record

    return function


STEPS = {
    "map": lambda t, f: t.to_dataset().map(f),
    "overlapped": lambda t, f: t.to_dataset().map(f, concurrency=4),
    "batches": lambda t, f: t.to_dataset().map_batches(f, 4),
    "a fan-out": lambda t, f: t.to_dataset().map_batches(list).flat_map(lambda r: [r]).map(f),
    "filtered": lambda t, f: t.to_dataset().filter(bool).map(f, concurrency=4),
    "a second map": lambda t, f: t.map(dict, schema={"n": pl.Int64}).map(f).to_dataset(),
    "rows": lambda t, f: t.map(f).to_dataset(),
    "frames": lambda t, f: t.map(f, batch=True).to_dataset(),
    "after a shuffle": lambda t, f: t.unique().sort("n").map(f).to_dataset(),
}


@pytest.mark.parametrize("step", STEPS)
def test_the_record_that_kills_its_process_is_skipped(step):
    pl.DataFrame({"n": range(12)}).write_parquet("in.parquet")
    cmr.configure(max_bad_records=1)
    found = STEPS[step](gb.read_parquet("in.parquet"), dying("crash")).collect()
    assert [row["n"] for row in found] == [n for n in range(12) if n != 7]
    (skipped,) = cmr.last_job().skipped
    assert skipped.record == "{'n': 7}"
    assert "SIGABRT" in skipped.error


def test_the_record_that_hangs_is_named():
    Path("in.jsonl").write_text("".join(f'{{"n": {n}}}\n' for n in range(12)))
    cmr.configure(task_seconds=0.4)
    with pytest.raises(cmr.JobFailedError, match=r"(?s)time limit.*line 8\n  record: \{'n': 7\}"):
        cmr.read_jsonl("in.jsonl").map(dying("hang")).count()


def test_no_record_is_skipped_for_a_model_that_crashes_as_it_loads():
    model = cmr.per_process(os.abort)
    cmr.configure(max_bad_records=10)
    with pytest.raises(cmr.JobFailedError, match="SIGABRT"):
        cmr.from_items([1]).map(lambda _: model()).count()


def test_waiting_for_the_rate_or_for_a_service_is_no_hang():
    def refused(number):
        raise ConnectionResetError

    cmr.configure(task_seconds=0.3, max_bad_records=10)
    assert cmr.from_items([1, 2]).map(abs, calls_per_second=2).collect() == [1, 2]
    with pytest.raises(cmr.JobFailedError):
        cmr.from_items([1]).map(refused, retries=20).collect()
