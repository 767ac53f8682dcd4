"""Rate limits, and steps that state what they need. The GPUs are only declared."""

import os
import time

import polars as pl
import pytest

import cmr
import gridbatch_ops as gb
from cmr.client import local_workers
from cmr.errors import UnfitWorkerError
from cmr.protocol.records import Resources
from cmr.worker.resources import ResourcePool


def test_calls_and_their_retries_keep_to_the_rate_across_tasks():
    tried = set()

    async def call(number):
        with open("times", "a") as times:  # noqa: ASYNC230
            times.write(f"{time.time()}\n")
        if number not in tried:
            tried.add(number)
            raise ConnectionError
        return number

    limited = cmr.from_items(range(40)).map(call, concurrency=50, calls_per_second=80, retries=1)
    cmr.configure(split_bytes=100)
    assert limited.collect() == list(range(40))
    times = sorted(pl.read_csv("times", has_header=False).to_series())
    assert len(times) == 80
    assert times[-1] - times[0] > 1 - 0.3


def seen(_):
    began = time.time()
    time.sleep(0.03)
    variables = os.environ["CUDA_VISIBLE_DEVICES"], os.environ["OMP_NUM_THREADS"]
    return {"devices": variables[0], "threads": variables[1], "began": began, "ended": time.time()}


def test_each_slot_sees_only_its_own_devices_and_has_its_threads(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,GPU-f00")
    cmr.configure(slots=6)
    found = cmr.from_items(range(8)).map(seen, gpus=1, cpus=3)
    calls = found.map(lambda call: call | {"after": seen(0)["devices"]}).collect()
    assert {call["devices"] for call in calls} == {"4", "GPU-f00"}
    assert {(call["threads"], call["after"]) for call in calls} == {("3", "")}
    for device in ("4", "GPU-f00"):
        spans = sorted((c["began"], c["ended"]) for c in calls if c["devices"] == device)
        assert (times := [moment for span in spans for moment in span]) == sorted(times)


def test_a_step_before_a_head_and_a_join_keeps_its_needs():
    cmr.configure(gpus=2)
    table = gb.from_frame(pl.DataFrame({"n": [1]}))
    found = table.map(seen, gpus=2, schema={"devices": pl.String} | OTHERS)
    assert found.join(table, how="cross").head(1).collect()["devices"].to_list() == ["0,1"]


OTHERS = {"threads": pl.String, "began": pl.Float64, "ended": pl.Float64}


def test_a_job_that_no_worker_can_run_says_what_is_lacking(monkeypatch):
    monkeypatch.setattr(local_workers, "_PATIENCE_SECONDS", 0.1)
    cmr.configure(gpus=0)
    with pytest.raises(UnfitWorkerError, match=r"needs 1 GPU and 900 TB of memory.* has 0 GPUs"):
        cmr.from_items([1]).map(str, gpus=1, memory_bytes="900TB").collect()


def test_shares_of_a_gpu_are_packed_so_that_a_whole_one_stays_free():
    pool = ResourcePool(8, "ab")
    tenths = [pool.take(Resources(gpus=0.1)) for _ in range(10)]
    assert {grant.devices for grant in tenths} == {("a",)}
    assert pool.take(Resources(gpus=2)) is None
    assert pool.take(Resources(gpus=1)).devices == ("b",)
    assert pool.take(Resources(gpus=0.1)) is None
    pool.give_back(tenths[0])
    assert pool.take(Resources(gpus=0.1)).devices == ("a",)


@pytest.mark.parametrize(
    "option",
    [{"gpus": 1.5}, {"gpus": -1}, {"cpus": 0}, {"memory_bytes": "lots"}, {"calls_per_second": 0}],
    ids=str,
)
def test_a_bad_option_is_named(option):
    with pytest.raises(cmr.UsageError, match=f"{next(iter(option))} is a"):
        cmr.from_items([1]).map(str, **option)
