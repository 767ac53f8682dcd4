"""Partitioned output and single files in the simulator."""

import json

import polars as pl

import cmr
import gridbatch_ops as gb
from cmr.formats.output_folders import files_in
from cmr.services.interfaces import Span
from tests.simulator.audit import LAKE, PAIR
from tests.simulator.scenarios import expect

FILE = "s3://simulated/single.txt"


def partitions(text, *others, overwrite="partitions"):
    table = gb.from_frame(pl.DataFrame({"k": [*PAIR, *others]}).with_columns(text=pl.lit(text)))
    return lambda: table.write_jsonl(LAKE, partition_by="k", overwrite=overwrite, wait=False)


def put_as_hive(world, key, text):
    world.store.put(f"{LAKE}/k={key}/000000_0", json.dumps({"text": text}).encode())


def texts_in_the_lake(world):
    """As a reader that knows nothing of us finds them."""
    files = files_in(world.store, LAKE)
    assert "_SUCCESS" in files
    assert len([name for name in files if name.startswith("_")]) == 2
    data = sorted((name, entry) for name, entry in files.items() if name.startswith("k="))
    return [(int(name[2]), json.loads(world.store.get(Span(e.url)))["text"]) for name, e in data]


async def partition_overwrites(world):
    """Each job's zombies meet the next one's partitions, and a file whose name Hive uses again."""
    put_as_hive(world, 3, "hive")
    await world.run(partitions("a", 3, 4))
    expect(texts_in_the_lake(world), [(1, "a"), (2, "a"), (3, "a"), (4, "a")])
    wanted = [(1, "b"), (2, "b")]
    if world.random.random() < 0.3:
        await world.run(partitions("b", overwrite=True))
    else:
        put_as_hive(world, 3, "hive again")
        await world.run(partitions("b"))
        wanted += [(3, "hive again"), (3, "a"), (4, "a")]
    return lambda: expect(texts_in_the_lake(world), wanted)


async def single_files(world):
    """The first job's zombies meet the second's file, which has the same name and size."""

    def writing(items):
        dataset = cmr.from_items(list(items))
        return lambda: dataset.write_text(FILE, single_file=True, overwrite=True, wait=False)

    for items in ("ab", "cd"):
        await world.run(writing(items))
    return lambda: expect(world.store.get(Span(FILE)), b"c\nd\n")
