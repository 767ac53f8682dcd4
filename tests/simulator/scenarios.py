"""Jobs for the simulator, written with the public API. Each returns a check of its output."""

import asyncio
import json
from collections import Counter
from random import Random

import cmr
from cmr.execute import shuffle as shuffles
from cmr.protocol import names
from cmr.services.interfaces import Span
from cmr.shuffle import spills
from cmr.task.context import this_task
from cmr.task.sizing import Sizing
from tests.simulator.audit import OUTPUT

dice = Random()
"""For functions that give another answer in each attempt."""


def records_in(world, folder=OUTPUT):
    """As a reader that knows nothing of us finds them."""
    assert world.store.stat(f"{folder}/_SUCCESS")
    parts = sorted(entry.url for entry in world.store.walk(folder) if "/part-" in entry.url)
    return [json.loads(line) for url in parts for line in world.store.get(Span(url)).splitlines()]


async def counters_of(world, job):
    """`None` if gc may have taken them."""
    if "gc at once" not in world.weather.rates:
        return await world.insist(lambda: cmr.attach(job).counters)
    return None


def writing(dataset, folder=OUTPUT):
    return lambda: dataset.write_jsonl(folder, overwrite=True, wait=False)


def expect(found, wanted):
    assert found == wanted, f"{found} is not {wanted}"


def stamp(number):
    cmr.increment("total", mark := dice.randrange(1 << 30))
    return [number, mark]


def words(line):
    for word in line.split():
        cmr.increment("words")
        yield word, line


def lines_of(word, lines):
    yield word, list(lines)


def scattered(number):
    for copy in range(2):
        cmr.increment("total", mark := dice.randrange(1 << 30))
        yield dice.randrange(4), (number, copy, mark)


def flattened(key, values):
    yield from values


def by_number(value):
    yield value[0], value[2]


async def one_stage(world):
    count = world.random.randint(0, 3)
    job = await world.run(writing(cmr.from_items(range(count)).map(stamp)))
    counters = await counters_of(world, job)

    def check():
        records = records_in(world)
        expect([number for number, _ in records], list(range(count)))
        assert counters is None or counters.get("total", 0) == sum(mark for _, mark in records)

    return check


async def overwrite(world):
    """The first job's zombies meet the second's output."""
    for items in ("ab", "c"):
        await world.run(writing(cmr.from_items(list(items))))
        expect(records_in(world), list(items))
    return lambda: expect(records_in(world), ["c"])


async def rivals(world):
    """Two jobs want one folder at once."""

    async def write(items):
        await asyncio.sleep(world.weather.seconds(0.001, 1))
        job = await world.run(writing(cmr.from_items(items)), ["is still writing"])
        return job and items

    winners = await asyncio.gather(write(["a"]), write(["b"]))
    assert any(winners)

    def check():
        assert records_in(world) in winners

    return check


async def shuffle(world):
    lines = ["a b", "b c a", "a"][: world.random.randint(1, 3)]
    index = cmr.from_items(lines).map_reduce(words, lines_of, partitions=2)
    job = await world.run(writing(index))
    pairs = [(word, line) for line in lines for word in line.split()]
    assert await counters_of(world, job) in (None, {"words": len(pairs)})
    serial = {word: [line for key, line in pairs if key == word] for word, _ in pairs}
    return lambda: expect(sorted(map(tuple, records_in(world))), sorted(serial.items()))


async def random_rounds(world):
    """Keys and values differ in each attempt, so any mix of two attempts shows."""
    first = cmr.from_items(range(2)).map_reduce(scattered, flattened, partitions=2)
    job = await world.run(writing(first.map_reduce(by_number, lines_of, partitions=2)))
    counters = await counters_of(world, job)

    def check():
        marks = dict(records_in(world))
        expect({number: len(found) for number, found in marks.items()}, {0: 2, 1: 2})
        assert counters in (None, {"total": sum(map(sum, marks.values()))})

    return check


async def relayed(world):
    """A shuffle in two rounds."""
    world.patch.setattr(
        shuffles, "two_levels", lambda *_: shuffles.TwoLevels(width=2, groups=2, bands=2)
    )
    lines = ["a b c d", "d c a e", "e a"]
    await world.run(writing(cmr.from_items(lines).map_reduce(words, lines_of, partitions=3)))
    serial = [[word, [line for line in lines if word in line]] for word in "abcde"]
    return lambda: expect(sorted(records_in(world)), serial)


async def diamond(world):
    """Two stages read one that is random, and a third waits for both. One has nothing to do."""
    stamped = cmr.from_items(range(2)).map(stamp)
    left, right = stamped.map(list), stamped.map(tuple)
    nothing = cmr.from_items([]).map(stamp)
    both = left.union(nothing).union(right)
    await world.run(writing(both.union(left).union(right).union(nothing)))

    def check():
        records = records_in(world)
        expect([number for number, _ in records[:2]], [0, 1])
        expect(records, records[:2] * 4)

    return check


async def output_queue(world):
    def write():
        return cmr.from_items(range(2)).map(stamp).write_queue("q", overwrite=True, wait=False)

    job = await world.run(write)
    messages = map(json.loads, world.queues.bodies(names.output_queue("q")))
    sent = Counter((m["id"], *m["records"][0]) for m in messages if m["job"] == job)
    records = [[number, mark] for _, number, mark in sorted(sent)]
    expect([number for number, _ in records], [0, 1])
    await world.run(lambda: writing(cmr.read_queue("q"))())
    return lambda: expect(records_in(world), records)


def padded(number):
    """So much that a partition is cut finer for some attempts' spills than for others'."""
    for key in range(6):
        cmr.increment("total", mark := dice.randrange(1 << 30))
        yield key, (number, mark, "x" * dice.choice([1, 60, 600]))


def marks_of(key, values):
    yield key, [(number, mark) for number, mark, _ in values]


async def resized(world, partitions):
    """A shuffle whose reducers are chosen from what it turns out to hold."""
    world.patch.setattr(Sizing, "partitions", lambda _, size_bytes: partitions(size_bytes))
    for module in (spills, shuffles):
        world.patch.setattr(module, "WORTH_SPLITTING_BYTES", 1)
    job = await world.run(writing(cmr.from_items(range(2)).map_reduce(padded, marks_of)))
    counters = await counters_of(world, job)

    def check():
        found = records_in(world)
        numbers = sorted((key, [number for number, _ in marks]) for key, marks in found)
        expect(numbers, [(key, [0, 1]) for key in range(6)])
        assert counters in (None, {"total": sum(m for _, marks in found for _, m in marks)})

    return check


async def swelling(world):
    return await resized(world, lambda size_bytes: 1 + size_bytes // 1000)


async def coalesced(world):
    return await resized(world, lambda size_bytes: 3 if size_bytes < 100 else 1)


async def first_few(world):
    """A later wave runs only if the attempts that won have found too few."""
    some = cmr.from_items(range(3)).flat_map(once_or_twice)
    await world.run(writing(some.head(2)))

    def check():
        assert records_in(world) in ([0, 0], [0, 1])

    return check


def once_or_twice(number):
    return [number] * dice.randint(1, 2)


class Listed(cmr.Sink):
    """A file for each attempt, and a list of those that count."""

    def write(self, batches, attempt):
        url = f"s3://simulated/listed/{attempt}"
        this_task().store.put(url, json.dumps([r for batch in batches for r in batch]).encode())
        return [url]

    def commit(self, files, job):
        this_task().store.put("s3://simulated/listed/all", json.dumps(files).encode())


async def custom_sink(world):
    stamped = cmr.from_items(range(2)).map(stamp)
    counters = await counters_of(
        world, await world.run(lambda: stamped.write(Listed(), wait=False))
    )

    def check():
        urls = json.loads(world.store.get(Span("s3://simulated/listed/all")))
        records = [record for url in urls for record in json.loads(world.store.get(Span(url)))]
        expect([number for number, _ in records], [0, 1])
        assert counters in (None, {"total": sum(mark for _, mark in records)})

    return check
