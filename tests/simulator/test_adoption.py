"""A job that adopts the commits of an earlier one, against zombies, gc and other adopters."""

import asyncio

import pytest

import cmr
from cmr.protocol import jobs
from cmr.protocol.records import PLAN
from tests.simulator.expensive_scenarios import (
    broken_reducer,
    numbers,
    pause,
    slow_pairs,
    stamped_once,
)
from tests.simulator.scenarios import flattened, records_in, stamp, writing
from tests.simulator.stories import act, hold_at, simulated, state_at_end, until
from tests.simulator.world import collect_garbage

paces = [1]


def paced(number):
    pause(paces[-1])
    return stamp(number)


def rounds(reducer):
    return numbers(4).map_reduce(slow_pairs, reducer, partitions=2)


async def start(world, dataset, resume=None):
    cmr.configure(resume=resume)
    return (await world.script(writing(dataset))).id


async def failed_in_its_last_stage(world):
    world.add_worker()
    old = await start(world, rounds(broken_reducer))
    assert await state_at_end(world, old) == "failed"
    await asyncio.sleep(5)
    return old


async def cancelled_with_its_files_staged(world):
    """One task has committed, and the other has not begun."""
    worker = world.add_worker(slots=1)
    world.task_seconds = lambda task: 1000 * (task.number == 1)
    old = await start(world, numbers(2, 2).map(stamp))
    await until(lambda: any(key.endswith("/0/0") for key in world.audit.commits))
    await asyncio.sleep(1)
    await act(world, "cancel", old)
    worker.kill()
    world.task_seconds = lambda task: 0
    return old


@simulated
async def test_an_adopted_stage_is_not_run_and_its_counters_count(world):
    old = await failed_in_its_last_stage(world)
    job = await start(world, rounds(flattened), old)
    assert await state_at_end(world, job) == "succeeded"
    assert not [task for task, _ in world.runs if task[:2] == (job, 0)]
    (await stamped_once(world, job, 4, sorted))()


@simulated
async def test_a_reducer_of_an_adopted_plan_reads_the_old_jobs_spills(world):
    world.patch.setattr("cmr.shuffle.spills.INLINE_SEGMENT_BYTES", 0)
    worker = world.add_worker(slots=1)
    world.task_seconds = lambda task: 1000 * (task.stage == 1 and task.number >= 0)
    old = await start(world, rounds(flattened))
    await until(lambda: any(task.stage == 1 and task.number >= 0 for task, _ in world.runs))
    await act(world, "cancel", old)
    worker.kill()
    world.task_seconds = lambda task: 0
    world.add_worker()
    job = await start(world, rounds(flattened), old)
    assert await state_at_end(world, job) == "succeeded"
    assert not [task for task, _ in world.runs if task[:3] == (job, 1, PLAN)]
    (await stamped_once(world, job, 4, sorted))()


@simulated
async def test_a_stage_is_not_adopted_after_one_that_is_redone(world):
    def job_of(first, reducer):
        return numbers(2).map(first, retries=1).map_reduce(lambda r: [(0, r)], reducer)

    world.add_worker()
    old = await start(world, job_of(str, broken_reducer))
    await state_at_end(world, old)
    await state_at_end(world, await start(world, job_of(float, flattened), old))
    assert records_in(world) == [0.0, 1.0]


@simulated
async def test_an_adopted_job_cannot_be_resumed_and_gc_keeps_it_for_its_adopter(world):
    old = await failed_in_its_last_stage(world)
    for worker in world.workers:
        worker.kill()
    job = await start(world, rounds(flattened), old)
    with pytest.raises(cmr.UsageError, match=f"Job {job} has taken over"):
        await act(world, "resume", old)
    await world.script(lambda: collect_garbage(0))
    world.add_worker()
    assert await state_at_end(world, job) == "succeeded"
    assert not world.audit.jobs[old].expired


@pytest.mark.parametrize("late", ["gc", "adopter"])
@simulated
async def test_of_gc_and_an_adopter_only_one_gets_a_job(world, late):
    old = await failed_in_its_last_stage(world)
    caught, released = hold_at(world, "ledger swap", f"group='jobs', name='{old}'")
    collecting = jobs.expire(world.process("gc").workspace, world.audit.jobs[old])
    adopting = start(world, rounds(flattened), old)
    held, other = (collecting, adopting) if late == "gc" else (adopting, collecting)
    held = asyncio.create_task(held)
    await caught.wait()
    await other
    released.set()
    (outcome,) = await asyncio.gather(held, return_exceptions=True)
    assert world.audit.jobs[old].expired == (late == "adopter") == isinstance(outcome, cmr.Error)


@simulated
async def test_gc_keeps_a_job_for_an_adopter_that_has_no_row_yet(world):
    old = await failed_in_its_last_stage(world)
    caught, released = hold_at(world, "ledger swap", "active")
    adopting = asyncio.create_task(start(world, rounds(flattened), old))
    await caught.wait()
    await world.script(lambda: collect_garbage(0))
    released.set()
    assert await state_at_end(world, await adopting) == "succeeded"
    assert not world.audit.jobs[old].expired


@simulated
async def test_staged_files_are_adopted_by_only_one_job(world):
    old = await cancelled_with_its_files_staged(world)
    world.add_worker()
    same = numbers(2, 2).map(stamp)
    for dataset, resume in [(same, old), (cmr.from_items([]), None), (same, old)]:
        job = await start(world, dataset, resume)
        assert await state_at_end(world, job) == "succeeded"
    assert (job, 0, PLAN, ()) in dict(world.runs)


@simulated
async def test_a_zombie_cannot_publish_what_its_job_has_adopted_once_another_has_the_folder(world):
    old = await cancelled_with_its_files_staged(world)
    caught, released = hold_at(world, "store copy", "part-00000")
    world.add_worker(slots=1)
    job = await start(world, numbers(2, 2).map(stamp), old)
    await caught.wait()
    row = world.audit.jobs[job]
    await jobs.end(world.process("reader").workspace, row, "failed")
    world.add_worker()
    assert await state_at_end(world, await start(world, cmr.from_items(["z"]))) == "succeeded"
    released.set()
    await asyncio.sleep(10)
    assert records_in(world) == ["z"]


@simulated
async def test_the_adopter_of_a_job_that_failed_as_it_published_keeps_its_chunks(world):
    dataset = numbers(2).map(stamp, retries=1).map(list)
    caught, _ = hold_at(world, "store copy", "part-00000")
    stuck = world.add_worker(slots=1)
    old = await start(world, dataset)
    await caught.wait()
    stuck.kill()
    await jobs.end(world.process("reader").workspace, world.audit.jobs[old], "failed")
    world.add_worker()
    job = await start(world, dataset, old)
    assert await state_at_end(world, job) == "succeeded"
    (await stamped_once(world, job, 2))()


@simulated
async def test_a_child_is_adopted_only_with_its_parent(world):
    """The old job's zombies commit a parent with other cuts, and its children, after ours."""
    dataset, paces[:] = numbers(30).map(paced), [1]
    caught, _ = hold_at(world, "ledger add", "tally/")
    first = world.add_worker()
    old = await start(world, dataset)
    await caught.wait()
    first.kill()
    rows = world.ledger.texts
    late = {key: rows.pop(key) for key in list(rows) if key.startswith(f"task/{old}/0/0")}
    paces.append(0.1)
    job = await start(world, dataset, old)
    caught, released = hold_at(world, "ledger get", f"sent/{job}/0/0")
    world.add_worker()
    await caught.wait()
    rows.update(late)
    released.set()
    assert await state_at_end(world, job) == "succeeded"
    assert [number for number, _ in records_in(world)] == list(range(30))


@simulated
async def test_a_checkpoint_counts_once_it_is_whole_and_gc_then_spares_it(world):
    dataset = numbers(2).map(stamp).checkpoint("stamped")
    await act(world, "cancel", await start(world, dataset))
    world.add_worker()
    outputs = []
    for _ in range(2):
        assert await state_at_end(world, await start(world, dataset)) == "succeeded"
        outputs.append(records_in(world))
        await asyncio.sleep(5)
        await world.script(lambda: collect_garbage(0))
    assert outputs[0] == outputs[1]
