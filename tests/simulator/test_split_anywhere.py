"""Wherever tasks stop, a job gives what it gives when none does."""

import gzip
import io
from random import Random

import polars as pl
import pytest

import cmr
import gridbatch_ops as gb
from cmr.task.splitting import Splitter
from tests.simulator.scenarios import flattened, records_in, writing
from tests.simulator.stories import simulated, state_at_end

FRAME = pl.DataFrame({"n": range(14), "key": [n % 3 for n in range(14)]}).cast({"n": pl.UInt8})
INPUT = "s3://simulated/input"


def counted(value):
    cmr.increment("rows", len(value) if isinstance(value, list | pl.DataFrame) else 1)
    return value


def with_its_file(record):
    return record, cmr.current_file()


def in_two_shapes(row):
    return {"a": 1} if row["n"] < 9 else {"b": "x", "a": 0.5}


def lines():
    return cmr.read_jsonl(f"{INPUT}/lines.jsonl.gz")


def table():
    return gb.read_parquet(f"{INPUT}/rows.parquet")


JOBS = {
    "bad lines": lambda: lines().map(counted).filter(bool).map(with_its_file),
    "a fan-out": lambda: lines().flat_map(lambda n: [n] * (n % 3)).map(with_its_file).map(counted),
    "batches": lambda: lines().map_batches(counted, 4).map_batches(counted, 3),
    "a union": lambda: lines().map(str).union(lines()).map(counted),
    "a shuffle": lambda: lines().map_reduce(lambda n: [(0, n)], flattened).map(counted),
    "a head": lambda: lines().map(str).head(5),
    "types": lambda: table().map(in_two_shapes),
    "frames": lambda: (
        table().map(counted, schema=FRAME.schema).map(counted, batch=True, batch_size=4)
    ),
    "a sum": lambda: table().map(counted, schema=FRAME.schema).select(pl.col("key").sum()),
    "a window": lambda: table().map(counted).with_columns(pl.col("key").cum_sum()),
    "a sort": lambda: table().sort("key").map(counted).with_row_index(),
}


@pytest.mark.parametrize("name", JOBS)
@simulated
async def test_rows_counters_and_bad_records_are_the_same(world, name):
    async def outcome():
        made = await world.script(JOBS[name])
        job = await world.script(writing(made.to_dataset() if isinstance(made, gb.Table) else made))
        assert await state_at_end(world, job.id) == "succeeded"
        return records_in(world), *await world.script(lambda: (job.counters, job.skipped))

    FRAME.write_parquet(buffer := io.BytesIO(), row_group_size=5)
    world.store.put(f"{INPUT}/rows.parquet", buffer.getvalue())
    text = "".join(f"{n}\n" if n % 6 else "{\n" for n in range(13))
    world.store.put(f"{INPUT}/lines.jsonl.gz", gzip.compress(text.encode()))
    cmr.configure(split_bytes="1MB", max_bad_records=6)
    world.add_worker()
    whole, dice = await outcome(), Random(0)
    world.patch.setattr(
        Splitter, "_is_due", lambda s, _: s.position > s._start and dice.random() < 0.3
    )
    for _ in range(2):
        assert await outcome() == whole
    assert any(task.path for task, _ in world.runs) == (name != "a head")
