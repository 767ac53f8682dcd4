"""A crash before every call of a run, and zombies that wake at every call of their successor."""

import asyncio
from collections import Counter
from itertools import count

import pytest

import cmr
from cmr.protocol import names
from cmr.services.interfaces import TASK_QUEUES
from tests.simulator import scenarios
from tests.simulator.audit import OUTPUT
from tests.simulator.process import URL
from tests.simulator.stories import calls, in_calm, state_at_end, submit
from tests.simulator.world import LEASE_SECONDS

WRITES = ("send", "acknowledge", "swap", "add", "put", "copy", "delete", "create", "drop")


def is_write(operation, subject):
    return operation.split()[1].startswith(WRITES) and names.WORKERS not in str(subject)


@pytest.mark.parametrize("scenario", [scenarios.random_rounds, scenarios.diamond])
def test_without_faults_each_task_runs_once_and_nothing_is_left(scenario):
    async def story(world):
        world.add_worker()
        world.add_worker()
        (await scenario(world))()
        await asyncio.sleep(LEASE_SECONDS + 5)
        assert set(Counter(task for task, _ in world.runs).values()) == {1}
        assert not calls(world, "store get", "/spill-")
        assert not list(world.store.walk(f"{URL}/scratch"))
        assert {name: world.queues.bodies(name) for name in world.queues.queues} == {
            name: [] for name in TASK_QUEUES
        }
        assert not world.ledger.texts[names.ACTIVE]

    in_calm(story)


@pytest.mark.parametrize("scenario", [scenarios.overwrite, scenarios.shuffle])
def test_a_crash_before_any_write_costs_only_the_running_task(scenario):
    async def story(world, place):
        first, writes = world.add_worker(slots=1), count()

        def trap(process, operation, subject):
            if process is first and is_write(operation, subject) and next(writes) == place:
                first.kill()
                world.add_worker()

        world.trap = trap
        check = await scenario(world)
        check()
        await world.settle()
        check()
        assert not list(world.store.walk(f"{URL}/scratch"))
        assert not await world.queues.names(names.REDUCE_QUEUE_PREFIX)
        assert len(world.runs) <= len({task for task, _ in world.runs}) + 2

    for place in count():
        if len(in_calm(story, place).workers) == 1:
            break
    assert place > 30


def test_two_attempts_to_publish_may_interleave_in_any_way():
    async def story(world, sleeps_at, wakes_at):
        world.add_worker()
        await world.run(scenarios.writing(cmr.from_items(["x", "y"])))
        (zombie,), woken = world.workers, asyncio.Event()
        its_calls, others_calls = count(), count()

        def trap(process, operation, subject):
            if process is zombie:
                if OUTPUT in str(subject) and next(its_calls) == sleeps_at:
                    zombie.freeze(woken.wait())
                    world.add_worker()
            elif zombie.frozen and is_write(operation, subject) and next(others_calls) == wakes_at:
                process.freeze(asyncio.sleep(3))
                woken.set()

        world.trap = trap
        job = await submit(world)
        assert await state_at_end(world, job) == "succeeded"
        reached.append((zombie.frozen or woken.is_set(), woken.is_set()))
        woken.set()
        await world.settle()
        assert [number for number, _ in scenarios.records_in(world)] == [0]

    reached = []
    for sleeps_at in count():
        for wakes_at in count():
            in_calm(story, sleeps_at, wakes_at)
            if not reached[-1][1]:
                break
        if not reached[-1][0]:
            break
    assert sleeps_at >= 5
    assert len(reached) > 50
