"""Tasks that split, and resources, on the virtual clock."""

import asyncio
from collections import Counter
from threading import Lock

import pytest

import cmr
from cmr.protocol import stragglers
from cmr.protocol.records import Failure, TaskMessage
from cmr.services.interfaces import INPUT_QUEUE
from cmr.task import pace
from cmr.task.context import this_task
from tests.simulator import process
from tests.simulator.expensive_scenarios import numbers, pause
from tests.simulator.scenarios import records_in, stamp, writing
from tests.simulator.stories import calls, simulated, state_at_end, taking, until

called = []
SECONDS = {}
"""For a worker or a record that does not take the usual one."""


@pytest.fixture(autouse=True)
def _afresh():
    called.clear()
    SECONDS.clear()


def paid(number):
    worker = this_task().link.store._process.name
    called.append((number, worker, this_task().link.clock()))
    pause(SECONDS.get(number, SECONDS.get(worker, 1)))
    return number


def repeats():
    return len(called) - len({number for number, *_ in called})


def lose_all_messages(world):
    queue = world.queues.queues[INPUT_QUEUE]
    for number in [*queue.visible, *queue.timers]:
        queue.take_out(number)


async def start(world, count, tasks=1, function=paid):
    return (await world.script(writing(numbers(count, tasks).map(function)))).id


async def finish(world, job, count):
    assert await state_at_end(world, job) == "succeeded"
    assert records_in(world) == list(range(count))


@simulated
async def test_idle_slots_share_one_task_and_no_record_is_paid_twice(world):
    for _ in range(2):
        world.add_worker()
    await finish(world, await start(world, 60), 60)
    assert repeats() == 0
    assert world.loop.time() < 60 / 4 + 5


@simulated
async def test_the_records_that_an_earlier_step_makes_of_one_are_shared_out(world):
    world.add_worker(slots=4)
    job = await world.script(writing(cmr.from_items([20, 20]).flat_map(range).map(paid)))
    assert await state_at_end(world, job.id) == "succeeded"
    assert records_in(world) == [*range(20)] * 2
    assert len(called) == 40
    assert world.loop.time() < 15


@simulated
async def test_records_that_cannot_be_stored_are_not_split(world):
    world.add_worker()
    locked = cmr.from_items([5]).flat_map(lambda count: [(n, Lock()) for n in range(count)])
    await finish(world, (await world.script(writing(locked.map(lambda r: paid(r[0]))))).id, 5)


@simulated
async def test_a_worker_that_joins_is_given_work_at_once(world):
    world.add_worker(slots=1)
    job = await start(world, 18)
    await asyncio.sleep(5)
    late = world.add_worker(slots=1)
    await finish(world, job, 18)
    assert min(when for _, worker, when in called if worker == late.name) < 9


@simulated
async def test_a_worker_that_runs_out_of_work_says_so_and_is_given_more(world):
    SECONDS.update(dict.fromkeys(range(14), 0.2))
    world.add_worker()
    await finish(world, await start(world, 28, 2), 28)
    assert world.loop.time() < 13


@simulated
async def test_a_busy_fleet_splits_only_by_time_slices_and_a_kill_wastes_one(world):
    first = world.add_worker(slots=1)
    job = await start(world, 100)
    await asyncio.sleep(70)
    first.kill()
    world.add_worker(slots=1)
    await finish(world, job, 100)
    assert 0 < repeats() <= pace.SLICE_SECONDS
    assert len({task for task, _ in world.runs if task.path}) <= 8


@simulated
async def test_sigterm_keeps_the_finished_records(world):
    first = world.add_worker(slots=1)
    job = await start(world, 15)
    await asyncio.sleep(10)
    world.workers[first].stop()
    await asyncio.wait([first.death], timeout=3)
    assert first.death.done()
    world.add_worker(slots=1)
    await finish(world, job, 15)
    assert repeats() == 0


@simulated
async def test_sigterm_does_not_wait_long_for_a_record(world):
    SECONDS[5] = 1000
    worker = world.add_worker(slots=1)
    await start(world, 15)
    await asyncio.sleep(10)
    world.workers[worker].stop()
    await asyncio.wait([worker.death], timeout=10)
    assert worker.death.done()


@simulated
async def test_a_slow_worker_is_split_from_and_never_backed_up(world):
    SECONDS[world.add_worker(slots=1).name] = 3
    for _ in range(3):
        SECONDS[world.add_worker(slots=1).name] = 0.3
    await finish(world, await start(world, 200, 4), 200)
    assert repeats() == 0
    assert world.loop.time() < 1.3 * 200 * 0.3 / 3


@simulated
async def test_a_task_that_has_stopped_advancing_gets_a_backup(world):
    SECONDS[1] = 10_000
    world.add_worker(slots=1)
    job = await start(world, 3)
    await until(lambda: len(called) == 2)
    SECONDS.clear()
    world.add_worker(slots=1)
    await finish(world, job, 3)


@simulated
async def test_a_long_call_of_an_expensive_step_gets_no_backup(world):
    world.task_seconds = taking(10 * stragglers._SECONDS_WITHOUT_PEERS)
    for _ in range(2):
        world.add_worker()
    job = await world.script(writing(cmr.from_items([0]).map(abs, retries=1)))
    await finish(world, job.id, 1)
    assert len([task for task, _ in world.runs if task[1:3] == (0, 0)]) == 1


@simulated
async def test_copies_of_a_parents_message_do_not_breed(world):
    world.add_worker()
    job = await start(world, 40)
    await until(lambda: any(task.path for task, _ in world.runs))
    await asyncio.sleep(1)
    sent = len(calls(world, "queue send"))
    world.add_worker(slots=1)
    world.patch.setattr(pace.Pace, "is_due", lambda *_: False)
    await world.queues.send(INPUT_QUEUE, [TaskMessage(job=job, stage=0, number=0).dump()] * 5)
    await asyncio.sleep(3)
    assert len(calls(world, "queue send")) == sent


@simulated
async def test_children_whose_messages_are_lost_are_sent_again(world):
    world.nudges = True
    first = world.add_worker(slots=1)
    job = await start(world, 60)
    await until(lambda: any(task.path for task, _ in world.runs))
    first.kill()
    lose_all_messages(world)
    world.add_worker(slots=1)
    await finish(world, job, 60)


@simulated
async def test_a_parent_is_tallied_though_its_last_child_dies_between_the_two_tallies(world):
    def trap(victim, operation, subject):
        if operation == "ledger add" and "tally/" in str(subject) and not victims:
            victims.append(victim)
            victim.kill()
            lose_all_messages(world)
            world.add_worker()

    victims, world.trap, world.nudges = [], trap, True
    world.add_worker()
    await finish(world, await start(world, 6), 6)


def deadly(number):
    if SECONDS.get(number) == "fatal":
        raise Death
    return paid(number)


class Death(BaseException):
    pass


def with_deaths(world):
    execute = process.execute

    def dying(*arguments):
        try:
            return execute(*arguments)
        except Death:
            return Failure(kind="crash", message="It died.")

    world.patch.setattr(process, "execute", dying)


@simulated
async def test_a_death_is_narrowed_to_its_record(world):
    with_deaths(world)
    SECONDS[3] = "fatal"
    world.add_worker(slots=1)
    job = await start(world, 6, function=deadly)
    assert await state_at_end(world, job) == "failed"
    failure = world.audit.jobs[job].failure
    assert (failure.place, failure.record) == ("item 3", "3")


@simulated
async def test_deaths_stop_being_skipped_at_the_limit(world):
    with_deaths(world)
    SECONDS.update(dict.fromkeys(range(200), "fatal"))
    cmr.configure(max_bad_records=2)
    world.add_worker(slots=1)
    job = await start(world, 200, function=deadly)
    assert await state_at_end(world, job) == "failed"
    assert len(world.runs) < 200


def refused_for_a_while(number):
    if this_task().link.clock() < 10:
        raise ConnectionError
    return number


@simulated
async def test_retries_of_a_task_back_off(world):
    world.add_worker()
    await finish(world, await start(world, 1, function=refused_for_a_while), 1)


def wrong_at_the_end(number):
    return paid(number) / (9 - number)


@simulated
async def test_what_comes_before_a_failing_record_is_repeated_only_once(world):
    world.add_worker(slots=1)
    job = await start(world, 10, function=wrong_at_the_end)
    assert await state_at_end(world, job) == "failed"
    assert Counter(number for number, *_ in called)[0] == 2


@simulated
async def test_only_a_worker_with_a_free_gpu_takes_a_step_that_needs_one(world):
    world.task_seconds = taking(10)
    lacking = world.add_worker(slots=3, gpus=0)
    job = (await world.script(writing(cmr.from_items(range(4)).map(stamp, gpus=1)))).id
    await asyncio.sleep(60)
    status = await world.script(lambda: cmr.attach(job).status())
    assert status.lacking == ["Stage 1 map needs 1 GPU, which no worker has. The best has 0 GPUs."]
    assert len(calls(world, "queue receive")) < 2000
    world.add_worker(slots=3, gpus=2)
    assert await state_at_end(world, job) == "succeeded"
    assert 80 < world.loop.time() < 90
    assert not [
        t for t, worker in world.runs if t.stage == 0 <= t.number and worker == lacking.name
    ]
