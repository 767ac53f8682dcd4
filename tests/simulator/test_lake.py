"""Edits and bookmarks, at the points where order matters."""

import asyncio
from itertools import count

import pytest

import gridbatch_ops as gb
from cmr.client import session
from cmr.protocol import cleanup, jobs
from cmr.protocol.records import Failure
from gridbatch_ops.storage import pages
from gridbatch_ops.storage.sweep import sweep_table
from tests.simulator.lake_scenarios import delete, finish, land, load, merge
from tests.simulator.stories import act, hold_at, in_calm, simulated, state_at_end
from tests.simulator.table_scenarios import append, batch, new_table, rows_in, rows_of
from tests.simulator.test_every_point import is_write

SAVE = (
    lambda: gb.from_frame(batch(7)).distribute("key", 2).save("t", overwrite=True, wait=False),
    None,
)


async def held_back(world, start):
    """A job that is planned, and waits."""
    job = (await world.script(start)).id
    await act(world, "cancel", job)
    return job


@pytest.mark.parametrize(
    ("early", "late"),
    [(merge([5], 10), merge([5], 11)), (merge([1], 10), delete(1)), (SAVE, merge([5], 11))],
)
@simulated
async def test_of_two_edits_that_were_planned_together_the_later_is_refused(world, early, late):
    await new_table(world, [0])
    waiting = await held_back(world, late[0])
    world.add_worker()
    await world.run(early[0])
    rows = rows_of(world, "t")
    await act(world, "resume", waiting)
    assert (await state_at_end(world, waiting), rows_of(world, "t")) == ("failed", rows)


@simulated
async def test_a_gc_that_is_overtaken_removes_nothing(world):
    def sweep():
        sweep_table(session.session(), "t", 0, cleanup.Swept())

    world.patch.setattr(pages, "FAN_OUT", 2)
    await new_table(world, range(2))
    (page, *_) = (await world.script(lambda: gb.table("t"))).snapshot.manifest.file_pages
    caught, released = hold_at(world, "store get", page.name)
    slow = world.start(world.script(sweep))
    await caught.wait()
    for number in range(2, 6):
        await world.script(append(number))
    await world.script(sweep)
    released.set()
    await slow
    assert rows_of(world, "t") == rows_in(range(6))


@pytest.mark.parametrize("moved", [False, True])
@simulated
async def test_of_two_loads_that_listed_together_one_commits(world, moved):
    await new_table(world)
    land(world, 0)
    waiting = await held_back(world, load)
    caught, released = hold_at(world, "store put", "/.bookmarks/")
    world.add_worker(only=(first := (await world.script(load)).id))
    await caught.wait()
    if moved:
        released.set()
        await state_at_end(world, first)
    await act(world, "resume", waiting)
    world.add_worker(only=waiting)
    assert await state_at_end(world, waiting) == "failed"
    released.set()
    await asyncio.sleep(5)
    assert rows_of(world, "t") == rows_in([0])


def test_a_load_that_fails_at_any_point_is_made_good_by_the_next():
    async def fail_and_collect(workspace, job):
        await jobs.end(
            workspace, await jobs.get(workspace, job), "failed", Failure(kind="lost", message="")
        )
        await cleanup.collect_garbage(workspace, 0)

    async def story(world, place, killed):
        world.patch.setattr("cmr.client.bookmarks.finish", finish)
        await new_table(world)
        land(world, 0)
        job, first, writes = (await world.script(load)).id, world.add_worker(slots=1), count()

        def trap(process, operation, subject):
            counts = process is first and world.audit.jobs[job].publishing
            if counts and is_write(operation, subject) and next(writes) == place:
                killed.append(first.kill())

        world.trap = trap
        await asyncio.sleep(10)
        if killed:
            await world.script(lambda: session.session().call(fail_and_collect, job))
        land(world, 1)
        world.add_worker()
        await world.run(load)
        assert rows_of(world, "t") == rows_in([0, 1])

    for place in count():
        in_calm(story, place, killed := [])
        if not killed:
            break
    assert place > 10
