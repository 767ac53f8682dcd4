"""Jobs whose tasks split, need a GPU, or adopt the work of an earlier job."""

import asyncio
import json
from functools import partial

import polars as pl

import cmr
import gridbatch_ops as gb
from cmr import settings
from cmr.client import session
from cmr.protocol import checkpoints, names
from tests.simulator.loop import block_on
from tests.simulator.scenarios import (
    counters_of,
    dice,
    expect,
    flattened,
    records_in,
    stamp,
    writing,
)
from tests.simulator.world import CutOffError

BUG = "A bug in the last stage."


def numbers(count, tasks=1):
    """Each of these takes five bytes."""
    settings._configured["split_bytes"] = -(-5 * count // tasks)
    return cmr.from_items(range(count))


def pause(seconds):
    block_on(asyncio.sleep(seconds))


def slow_stamp(number):
    pause(dice.choice([0.3, 1, 12]))
    return stamp(number)


def slow_pairs(number):
    yield number % 2, slow_stamp(number)


def in_one_key(number):
    yield 0, number


def in_any_order(key, values):
    yield from dice.sample(found := list(values), len(found))


def slow_row(row):
    return dict(zip(("n", "mark"), slow_stamp(row["n"]), strict=True))


def slow_batch(frame):
    pause(dice.choice([0.3, 12]))
    return pl.DataFrame([stamp(n) for n in frame["n"]], ["n", "mark"], orient="row")


def broken_reducer(key, values):
    raise cmr.UsageError(BUG)


async def stamped_once(world, job, count, order=list):
    counters = await counters_of(world, job)

    def check():
        records = records_in(world)
        expect(order(number for number, _ in records), list(range(count)))
        assert counters in (None, {"total": sum(mark for _, mark in records)})

    return check


async def splitting(world):
    count = world.random.randint(2, 7)
    dataset = numbers(count, world.random.randint(1, 2)).map(slow_stamp)
    return await stamped_once(world, await world.run(writing(dataset)), count)


async def splitting_a_shuffle(world):
    """A key's values still come in input order."""
    dataset = numbers(5).map_reduce(slow_pairs, flattened, partitions=1)
    check = await stamped_once(world, await world.run(writing(dataset)), 5, sorted)
    found = [number for number, _ in records_in(world)]
    assert found in ([0, 2, 4, 1, 3], [1, 3, 0, 2, 4])
    return check


def three_of(number):
    return dice.sample(range(3 * number, 3 * number + 3), 3)


async def splitting_at_a_later_gate(world):
    dataset = numbers(2).flat_map(three_of).map(slow_stamp)
    return await stamped_once(world, await world.run(writing(dataset)), 6, sorted)


async def spooling(world):
    """No two attempts would read the same records in the same order."""
    dataset = numbers(5).map_reduce(in_one_key, in_any_order, partitions=1).map(slow_stamp)
    return await stamped_once(world, await world.run(writing(dataset)), 5, sorted)


async def splitting_a_table(world):
    table = gb.from_dataset(numbers(5).map(lambda n: {"n": n}))
    by_rows = world.random.random() < 0.5
    table = table.map(slow_row) if by_rows else table.map(slow_batch, batch=True, batch_size=2)
    dataset = table.to_dataset().map(lambda row: [row["n"], row["mark"]])
    return await stamped_once(world, await world.run(writing(dataset)), 5)


async def splitting_into_a_queue(world):
    stamped = numbers(4).map(slow_stamp)
    job = await world.run(lambda: stamped.write_queue("q", overwrite=True, wait=False))
    messages = map(json.loads, world.queues.bodies(names.output_queue("q")))
    by_id = {message["id"]: message["records"] for message in messages if message["job"] == job}
    records = sorted(record for some in by_id.values() for record in some)
    expect([number for number, _ in records], list(range(4)))
    await world.run(lambda: writing(cmr.read_queue("q"))())
    return lambda: expect(records_in(world), records)


async def on_gpus(world):
    """The runner checks each grant."""
    world.task_seconds = lambda task: world.random.choice([0, 2])
    dataset = cmr.from_items(range(3)).map(stamp, gpus=world.random.choice([0.5, 1, 2]))
    return await stamped_once(world, await world.run(writing(dataset)), 3)


async def resuming(world, old, dataset):
    """As a user would, who runs the script without `--resume` if told that it cannot be."""
    settings._configured["resume"] = old
    while True:
        try:
            job = await world.run(writing(dataset), ["is still writing"])
            if job:
                return job
            await asyncio.sleep(10)
            await _finish_the_others(world)
        except (cmr.UsageError, cmr.DataError) as error:
            forgotten = "no record of its code" in str(error) or world.audit.jobs[old].expired
            if forgotten or world.audit.jobs[old].publishing:
                settings._configured.pop("resume")
            elif "Try again" not in str(error) and "gc at once" not in world.weather.struck:
                raise


async def _finish_the_others(world):
    for job, row in list(world.audit.jobs.items()):
        if row.state == "running":
            await world.audit.until_ended(job)


async def resumed_after_a_fix(world):
    """The new reducer reads the old job's shuffle."""
    source = partial(numbers(4).map_reduce, slow_pairs, partitions=2)
    assert await world.run(writing(source(broken_reducer)), [BUG]) is None
    old = max(world.audit.jobs.values(), key=lambda row: row.created).id
    job = await resuming(world, old, source(flattened))
    if "resume" in settings._configured and world.audit.jobs[job].adopts_from:
        assert not [task for task, _ in world.runs if task[:2] == (job, 0)]
    return await stamped_once(world, job, 4, sorted)


async def resumed_halfway(world):
    """Its zombies may still commit, and its staged files are published by the new job."""
    dataset, process = numbers(5, 2), world.process("script")
    if shuffles := world.random.random() < 0.5:
        dataset = dataset.map_reduce(in_one_key, in_any_order, partitions=1)
    dataset = dataset.map(slow_stamp)
    try:
        await world.script(writing(dataset), process)
    except CutOffError:  # Perhaps before its first message.
        world.nudges = True
    await asyncio.sleep(world.weather.seconds(0.1, 60))
    if process.job in world.audit.jobs:
        job = await resuming(world, process.job, dataset)
    else:
        await asyncio.sleep(30)  # Its row may yet be written.
        await _finish_the_others(world)
        job = await world.run(writing(dataset))
    return await stamped_once(world, job, 5, sorted if shuffles else list)


async def checkpointed(world):
    stamped = numbers(3).map(slow_stamp).checkpoint("stamped")
    await world.run(writing(stamped))
    first = records_in(world)
    row = await world.insist(lambda: session.session().call(checkpoints.by_name))
    await world.run(writing(stamped.map(list)))
    second = records_in(world)
    expect([number for number, _ in second], [0, 1, 2])
    assert second == first or not row  # Its script may have died before it could name it.
    await world.insist(lambda: session.session().call(checkpoints.forget, "stamped"))
    return lambda: expect(records_in(world), second)
