"""GridBatch for the simulator: operators, and stored tables that change while gc sweeps them."""

import asyncio
from contextlib import suppress

import polars as pl

import gridbatch_ops as gb
from cmr import settings
from cmr.services.interfaces import Span
from cmr.task.sizing import Sizing
from gridbatch_ops.storage.manifest import TABLES, Manifest, Pointer, TablePaths
from gridbatch_ops.storage.pages import Pages
from tests.simulator.process import URL
from tests.simulator.scenarios import dice, expect, records_in, writing
from tests.simulator.world import CutOffError


def files_of(world, name):
    paths = TablePaths(URL, name)
    pointer = Pointer.load(world.ledger.texts[TABLES][name])
    manifest = Manifest.load(world.store.get(Span(paths.manifest(pointer.manifest))))
    return [paths.data(file.name) for file in Pages(world.store, paths).files(manifest)]


def files_of_all_tables(world):
    return [url for name in world.ledger.texts[TABLES] for url in files_of(world, name)]


def rows_of(world, name):
    frames = (pl.read_parquet(world.store.get(Span(url))) for url in files_of(world, name))
    return sorted(row for frame in frames for row in frame.rows())


def batch(number):
    """Its two rows fall in two chunks."""
    return pl.DataFrame({"key": [1, 3], "batch": number})


def rows_in(batches):
    return sorted(row for number in batches for row in batch(number).rows())


def append(number):
    return lambda: gb.table("t").append(batch(number), token=number)


async def new_table(world, batches=()):
    await world.insist(lambda: gb.create_table("t", batch(0).schema, "key", 2, exist_ok=True))
    for number in batches:
        await world.insist(append(number))


def dealt(record):
    yield dice.choice(["heads", "tails"]), record


async def join(world):
    left = pl.DataFrame({"key": [1, 3], "x": ["a", "b"]})
    right = pl.DataFrame({"key": [3, 3], "y": [5, 6]})
    joined = gb.from_frame(left).join(gb.from_frame(right), on="key", how="full")
    await world.run(lambda: joined.save("joined", overwrite=True, wait=False))
    serial = sorted(left.join(right, on="key", how="full").rows())
    return lambda: expect(rows_of(world, "joined"), serial)


def of_any_size(record):
    return record | {"pad": "x" * dice.choice([1, 400, 400])}


async def measured_join(world):
    """Its method depends on which attempt made the small side, and one key is hot."""
    world.patch.setattr(Sizing, "broadcast_bytes", lambda *_: 200)
    world.patch.setattr(Sizing, "partitions", lambda *_: 2)
    world.patch.setattr("cmr.execute.join.WORTH_SPLITTING_BYTES", 1)
    world.patch.setattr("cmr.settings._configured", settings._configured | {"split_bytes": 2000})
    left = (
        pl.DataFrame({"key": [1] * 300 + [2, 3, 4]})
        .with_row_index()
        .with_columns(x=pl.lit("x" * 30))
    )
    schema = {"key": pl.Int64, "pad": pl.String}
    right = gb.from_frame(pl.DataFrame({"key": [1]})).map(of_any_size, schema=schema)
    joined = gb.from_frame(left).join(right, on="key", how="left", together=False)
    table = joined.select("index", pl.col("pad").str.len_chars())
    await world.run(lambda: table.save("joined", overwrite=True, wait=False))

    def check():
        rows = rows_of(world, "joined")
        expect(rows, [(n, rows[0][1] if n < 300 else None) for n in range(303)])

    return check


def with_any_key(record):
    return record | {"key": dice.choice([1, 3])}


async def windows(world):
    """Each attempt gives other keys. The stages that read the rows again must agree on them."""
    world.patch.setattr("cmr.plan.windows.WORTH_TWO_PASSES_BYTES", 0)
    halves = (pl.DataFrame({"n": [n, n + 1], "key": 0, "pad": "x"}) for n in (0, 2))
    rows = gb.concat(map(gb.from_frame, halves))
    rows = rows.map(with_any_key, schema={"n": pl.Int64, "key": pl.Int64, "pad": pl.String})

    def windowed(rows):
        place = pl.int_range(pl.len()).over("key")
        return rows.with_columns(place=place).with_columns(total=pl.col("key").cum_sum())

    await world.run(lambda: windowed(rows).save("windowed", overwrite=True, wait=False))

    def check():
        found = rows_of(world, "windowed")
        dealt = pl.DataFrame({"n": range(4), "key": [row[1] for row in found], "pad": "x"})
        expect(found, windowed(dealt).rows())

    return check


async def several_outputs(world):
    """Each row is in one table or the other, though each attempt deals them differently."""
    rows = gb.from_frame(batch(0))
    heads, tails = rows.map(dealt, outputs=("heads", "tails"), schema=batch(0).schema)
    await world.run(lambda: gb.save({"heads": heads, "tails": tails}, overwrite=True, wait=False))
    return lambda: expect(sorted(rows_of(world, "heads") + rows_of(world, "tails")), rows_in([0]))


async def appends(world):
    """What is acknowledged is there once. What is not is there whole, or not at all."""

    async def without_a_token(number):
        with suppress(CutOffError):
            await world.script(lambda: gb.table("t").append(batch(number)))
            return number

    await new_table(world)
    writers = [world.insist(append(0)), world.insist(append(0)), *map(without_a_token, (1, 2))]
    acknowledged = {0, *filter(None, await asyncio.gather(*writers))}

    def check():
        rows = rows_of(world, "t")
        expect(rows, rows_in(acknowledged.union(number for _, number in rows)))

    return check


async def compaction(world):
    """Two compactions, and appends by a script and by a job, all at once."""

    async def soon(start):
        await asyncio.sleep(world.weather.seconds(0.001, 2))
        await start()

    def compact():
        return world.run(lambda: gb.table("t").compact(wait=False))

    def append_by_a_job():
        rows = gb.from_frame(batch(3).head(1))
        return world.run(lambda: gb.table("t").append(rows, token=3, wait=False))

    await new_table(world, [0, 1])
    second = world.random.choice([compact, append_by_a_job])
    await asyncio.gather(soon(compact), soon(second), soon(lambda: world.insist(append(2))))
    wanted = sorted(rows_in([0, 1, 2]) + ([] if second is compact else [(1, 3)]))
    return lambda: expect(rows_of(world, "t"), wanted)


async def snapshot_read(world):
    """A job reads one version, while the table is dropped and made again."""

    def drop():
        if gb.tables():
            gb.drop_table("t")

    async def replace():
        await asyncio.sleep(world.weather.seconds(0.01, 2))
        await world.insist(drop)
        await new_table(world, [1])

    async def read():
        excuses = ["There is no table", "has been dropped"]
        return await world.run(lambda: writing(gb.table("t"))(), excuses)

    await new_table(world, [0])
    job, _ = await asyncio.gather(read(), replace())

    def check():
        expect(rows_of(world, "t"), rows_in([1]))
        if job:
            found = sorted(tuple(record.values()) for record in records_in(world))
            assert found in (rows_in([0]), [], rows_in([1])), found

    return check
