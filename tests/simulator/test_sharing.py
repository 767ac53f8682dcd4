"""Several scripts and jobs in one workspace: whose tasks a worker takes, and takeovers."""

import asyncio

import polars as pl
import pytest

import cmr
import gridbatch_ops as gb
from cmr.errors import UsageError
from cmr.protocol import takeovers
from cmr.worker.supervisor import Worker
from tests.simulator.audit import OUTPUT
from tests.simulator.scenarios import lines_of, records_in, words, writing
from tests.simulator.stories import hold_at, simulated, state_at_end, submit, taking, until
from tests.simulator.table_scenarios import append, new_table, rows_in, rows_of
from tests.simulator.world import LEASE_SECONDS


async def waited_for(world, **settings):
    """A job, and the script that waits for it."""
    script = world.process("script")
    cmr.configure(**settings)
    job = (await world.script(writing(cmr.from_items(["old"])), script)).id
    cmr.configure(**dict.fromkeys(settings))
    world.start(takeovers.keep_waiting(script.workspace, job, LEASE_SECONDS))
    return job, script


def rerun(world):
    return world.script(writing(cmr.from_items(["new"])))


@simulated
async def test_a_scripts_worker_gets_past_a_backlog_and_runs_none_of_it(world):
    backlog = await submit(world, tasks=200, folder=f"{OUTPUT}-other")
    planner = world.add_worker(slots=1)
    await until(lambda: len(world.queues.bodies("input")) >= 150)
    planner.kill()
    world.patch.setattr(world.queues, "send", lambda *_: asyncio.sleep(0))  # Ours never surface.
    mine = await submit(world, tasks=3)
    worker = world.add_worker(only=mine)
    async with asyncio.timeout(10):
        assert await state_at_end(world, mine) == "succeeded"
    assert {task.job for task, name in world.runs if name == worker.name} == {mine}
    assert world.audit.jobs[backlog].state == "running"


@simulated
async def test_one_jobs_maps_do_not_starve_anothers_reduces(world):
    async def slow_for_reduces(worker, queue, limit, poll=Worker._poll):
        await asyncio.sleep(0.3 * (queue == "reduce"))  # So it loses every race for a free slot.
        return await poll(worker, queue, limit)

    world.patch.setattr(Worker, "_poll", slow_for_reduces)
    lines = cmr.from_items(["a b c d"]).map_reduce(words, lines_of, partitions=4)
    small = (await world.script(writing(lines))).id
    world.task_seconds = lambda task: 1 if task.number >= 0 else 0
    first = world.add_worker(slots=1)
    await until(lambda: len(world.queues.bodies("reduce")) == 4)
    world.workers[first].stop()
    large = await submit(world, tasks=100, folder=f"{OUTPUT}-other")
    world.runs.clear()
    world.add_worker(slots=1)
    await until(lambda: len(world.runs) >= 12)
    jobs = [task.job for task, _ in world.runs[:12]]
    assert (jobs.count(small), jobs.count(large)) == (4, 8)
    assert jobs[jobs.index(small) :][:8] == [small, large] * 4


@pytest.mark.parametrize("one_machine", [True, False])
@simulated
async def test_a_rerun_takes_over_only_once_the_script_is_gone(world, one_machine):
    world.one_machine = one_machine
    old, script = await waited_for(world)
    await asyncio.sleep(3 * LEASE_SECONDS)
    with pytest.raises(UsageError, match="still writing"):
        await rerun(world)
    script.kill()
    async with asyncio.timeout(2 if one_machine else LEASE_SECONDS + 2):
        new = (await rerun(world)).id
    world.add_worker()
    assert await state_at_end(world, new) == "succeeded"
    assert new in world.audit.jobs[old].failure.message
    assert records_in(world) == ["new"]


@pytest.mark.parametrize("kept_by", ["worker", "detaching", "leaving"])
@simulated
async def test_a_job_that_is_not_abandoned_is_never_taken_over(world, kept_by):
    world.task_seconds = taking(1000)
    world.patch.setattr("cmr.client.detaching._let_go", [])
    job, script = await waited_for(world, detach=kept_by == "detaching")
    if kept_by == "worker":
        world.add_worker()
    elif kept_by == "leaving":
        await asyncio.sleep(1)
        await takeovers.stop_waiting(script.workspace, job)
    script.kill()
    await asyncio.sleep(3 * LEASE_SECONDS)
    with pytest.raises(UsageError, match="still writing"):
        await rerun(world)


@simulated
async def test_a_script_that_is_only_suspended_keeps_its_job(world):
    _, script = await waited_for(world)
    script.freeze(asyncio.sleep(10 * LEASE_SECONDS))
    await asyncio.sleep(3 * LEASE_SECONDS)
    with pytest.raises(UsageError, match="still writing"):
        await rerun(world)


@simulated
async def test_a_job_that_has_sent_to_its_queue_is_never_taken_over(world):
    def send():
        return cmr.from_items(["a"]).write_queue("q", wait=False)

    caught, _ = hold_at(world, "queue send", "out-q")
    worker, script = world.add_worker(), world.process("script")
    await world.script(send, script)
    await caught.wait()
    script.kill()
    worker.kill()
    with pytest.raises(UsageError, match="still writing"):
        await world.script(send)


@pytest.mark.parametrize(
    "cut_off", [("store copy", f"{OUTPUT}/part-", 1), ("store delete", "_SUCCESS")]
)
@simulated
async def test_a_rerun_replaces_what_a_killed_script_had_half_published(world, cut_off):
    world.patch.setattr("cmr.connectors.moves.SMALL_COPIES_PER_TASK", 1)
    caught, _ = hold_at(world, *cut_off)
    worker = world.add_worker(slots=1)
    script = world.process("script")
    await world.script(writing(cmr.from_items(["a", "b"])), script)
    await caught.wait()
    script.kill()
    worker.kill()
    job = await world.script(lambda: cmr.from_items(["c"]).write_jsonl(OUTPUT, wait=False))
    world.add_worker()
    assert await state_at_end(world, job.id) == "succeeded"
    assert records_in(world) == ["c"]


@simulated
async def test_a_copy_that_was_accepted_but_not_made_is_made_again(world):
    copy, seen = world.store.copy, set()
    world.patch.setattr(
        world.store, "copy", lambda *urls: copy(*urls) if urls in seen else seen.add(urls)
    )
    world.add_worker()
    await world.run(writing(cmr.from_items(["a", "b"])))
    assert records_in(world) == ["a", "b"]


@pytest.mark.parametrize("meanwhile", ["append", "compact"])
@simulated
async def test_a_table_saved_over_itself_loses_nothing_that_came_meanwhile(world, meanwhile):
    await new_table(world, [0, 1])
    kept = pl.first().is_not_null()
    job = await world.script(
        lambda: gb.table("t").filter(kept).save("t", overwrite=True, wait=False)
    )
    await world.script(append(2))
    if meanwhile == "compact":
        compaction = (await world.script(lambda: gb.table("t").compact(wait=False))).id
        world.add_worker(only=compaction)
        await state_at_end(world, compaction)
    world.add_worker()
    assert await state_at_end(world, job.id) == ("succeeded" if meanwhile == "append" else "failed")
    await world.script(append(0))
    assert rows_of(world, "t") == sorted(rows_in([0, 1, 2]))
