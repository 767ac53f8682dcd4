"""Partition overwrites and single files, with one fault at one place."""

import asyncio

import pytest

import cmr
from cmr.protocol import jobs
from cmr.services.interfaces import Span
from tests.simulator.output_scenarios import FILE, partitions, put_as_hive, texts_in_the_lake
from tests.simulator.stories import hold_at, simulated, state_at_end


@pytest.mark.parametrize(
    ("frozen_at", "left"),
    [
        (("store copy", "k=3/"), "a"),
        (("store copy", "_partitions"), "a"),
        (("store delete", "k=1/"), "b"),
        (("store delete", "_pending"), "b"),
    ],
)
@simulated
async def test_the_next_job_undoes_or_completes_one_that_failed(world, frozen_at, left):
    world.add_worker()
    await world.run(partitions("a", 3))
    caught, released = hold_at(world, *frozen_at)
    failed = (await world.script(partitions("b", 3))).id
    await caught.wait()
    await jobs.end(world.process("fate").workspace, world.audit.jobs[failed], "failed")
    world.add_worker()
    await world.run(partitions("c"))
    released.set()
    await asyncio.sleep(5)
    assert texts_in_the_lake(world) == [(1, "c"), (2, "c"), (3, left)]


@simulated
async def test_a_zombie_spares_a_later_file_of_hives_name(world):
    world.add_worker()
    put_as_hive(world, 3, "old")
    caught, released = hold_at(world, "store delete_version", "000000_0")
    job = (await world.script(partitions("a", 3))).id
    await asyncio.wait([world.start(caught.wait(), lingers=True)], timeout=60)
    assert caught.is_set()
    world.add_worker()
    await state_at_end(world, job)
    put_as_hive(world, 3, "later")
    released.set()
    await asyncio.sleep(5)
    assert texts_in_the_lake(world)[2:] == [(3, "later"), (3, "a")]


@simulated
async def test_a_zombie_cannot_make_a_finished_job_pending_again(world):
    world.add_worker()
    zombie_caught, zombie_released = hold_at(world, "store copy", "_pending")
    job = (await world.script(partitions("a"))).id
    await zombie_caught.wait()
    caught, released = hold_at(world, "store delete", "/scratch/", skip=1)
    world.add_worker()
    await caught.wait()
    zombie_released.set()
    await asyncio.sleep(1)
    released.set()
    await state_at_end(world, job)
    assert texts_in_the_lake(world) == [(1, "a"), (2, "a")]


@simulated
async def test_a_zombie_has_no_single_file_to_copy(world):
    def writing(item):
        dataset = cmr.from_items([item])
        return lambda: dataset.write_text(FILE, single_file=True, overwrite=True, wait=False)

    world.patch.setattr("cmr.protocol.cleanup.clean_up", lambda *_: asyncio.sleep(0))
    world.add_worker()
    caught, released = hold_at(world, "store copy", FILE)
    first = (await world.script(writing("a"))).id
    await caught.wait()
    world.add_worker()
    await state_at_end(world, first)
    await state_at_end(world, (await world.script(writing("b"))).id)
    released.set()
    await asyncio.sleep(5)
    assert world.store.get(Span(FILE)) == b"b\n"
