"""Merges, deletes and bookmarks in the simulator."""

import asyncio
import io
from contextlib import suppress
from itertools import permutations

import polars as pl

import cmr
import gridbatch_ops as gb
from cmr.client import session
from cmr.errors import DataError, UsageError
from cmr.protocol import bookmarks, jobs
from tests.simulator.scenarios import expect
from tests.simulator.table_scenarios import append, batch, new_table, rows_in, rows_of
from tests.simulator.world import CutOffError

LANDING = "s3://simulated/landing"
_LOST_THE_BOOKMARK = ["has been moved or reset", "failed as it committed"]


def merge(keys, number):
    rows = pl.DataFrame({"key": keys, "batch": number})
    return (
        lambda: gb.table("t").merge(rows, on="key", wait=False),
        lambda old: [row for row in old if row[0] not in keys] + rows.rows(),
    )


def delete(key):
    return (
        lambda: gb.table("t").delete(pl.col("key") == key, wait=False),
        lambda old: [row for row in old if row[0] != key],
    )


async def edits(world):
    """Two edits and an append at once. The table is as if they had come in some order."""
    compact = (lambda: gb.table("t").compact(wait=False)), list
    first = world.random.choice([merge([5], 10), merge([1, 5], 10), delete(1)])
    second = world.random.choice([merge([5], 11), merge([3], 11), delete(1), compact])

    async def soon(work):
        await asyncio.sleep(world.weather.seconds(0.001, 2))
        return await work

    await new_table(world, [0, 1])
    *done, _ = await asyncio.gather(
        *(soon(world.run(start, ["Conflict"])) for start, _ in (first, second)),
        soon(world.insist(append(2))),
    )

    def check():
        steps = [lambda old: old + rows_in([2])]
        steps += [effect for (_, effect), job in zip((first, second), done, strict=True) if job]
        # gc may take a job that has committed, whose rerun then meets the other's commit.
        more = [first[1], second[1]] * ("gc at once" in world.weather.struck)
        outcomes = []
        for count in range(len(more) + 1):
            for extra in permutations(more, count):
                for order in permutations([*steps, *extra]):
                    rows = rows_in([0, 1])
                    for step in order:
                        rows = step(rows)
                    outcomes.append(sorted(rows))
        assert rows_of(world, "t") in outcomes, rows_of(world, "t")

    return check


async def ended(workspace, job):
    while (row := await jobs.find(workspace, job)) and row.state == "running":  # noqa: ASYNC110
        await asyncio.sleep(5)


def finish(job):
    with suppress(UsageError, DataError):
        cmr.attach(job).resume()
    session.session().call(ended, job)


def load():
    new = gb.read_parquet(LANDING, bookmark="b")
    return gb.table("t").append(new, wait=False)


def land(world, number):
    buffer = io.BytesIO()
    batch(number).write_parquet(buffer)
    world.store.put(f"{LANDING}/{9 - number}.parquet", buffer.getvalue())


async def bookmarked(world):
    """Files land while scripts load them. Some scripts never look at their job again."""

    async def careless(number):
        await asyncio.sleep(world.weather.seconds(0.001, 60))
        land(world, number)
        with suppress(CutOffError, UsageError):
            await world.script(load)

    world.patch.setattr("cmr.client.bookmarks.finish", finish)
    await new_table(world)
    land(world, 0)
    await asyncio.gather(careless(1), careless(2))
    while (await world.insist(lambda: session.session().call(bookmarks.get, "b"))).files < 3:
        await world.run(load, _LOST_THE_BOOKMARK)
        await asyncio.sleep(5)
    return lambda: expect(rows_of(world, "t"), rows_in([0, 1, 2]))
