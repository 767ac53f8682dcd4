"""The embedded services, shared by processes that race."""

import asyncio
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from cmr.services.embedded.folder import FolderStore, replace_file
from cmr.services.interfaces import INPUT_QUEUE, LedgerKey, Span
from cmr.services.workspace import open_workspace

RACERS = 4
ROUNDS = 100
COUNTER, TALLY = LedgerKey("counter"), LedgerKey("tally")


async def race(location, racer, barrier):
    received, torn = [], 0
    barrier.wait()  # Even the making of the workspace is a race.
    async with open_workspace(location) as workspace:
        queues, ledger, store = workspace.queues, workspace.ledger, workspace.store
        barrier.wait()
        for number in range(racer * ROUNDS, (racer + 1) * ROUNDS):
            while True:
                (old,) = await ledger.get([COUNTER])
                if await ledger.swap(COUNTER, old, str(int(old or 0) + 1)):
                    break
            await ledger.add(TALLY, number)
            await queues.send(INPUT_QUEUE, [str(number)])
            messages = await queues.receive(INPUT_QUEUE, 3, wait_seconds=0, hide_seconds=600)
            received += [int(message.body) for message in messages]
            await queues.acknowledge(INPUT_QUEUE, messages)
            store.put(f"{location}/file", bytes([racer]) * 50_000)
            data = store.get(Span(f"{location}/file"))
            torn += data != data[:1] * 50_000 or not data
    return received, torn


def keep(barrier):
    global _barrier
    _barrier = barrier


def enter_race(location, racer):
    return asyncio.run(race(location, racer, _barrier))


def test_racing_processes_lose_and_repeat_nothing(tmp_path, enter, run):
    location = str(tmp_path / "workspace")
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(RACERS, spawn, keep, (spawn.Barrier(RACERS, timeout=60),)) as pool:
        results = list(pool.map(enter_race, [location] * RACERS, range(RACERS)))
    everything = list(range(RACERS * ROUNDS))
    assert sorted(number for received, _ in results for number in received) == everything
    assert [torn for _, torn in results] == [0] * RACERS
    ledger = enter(open_workspace(location)).ledger
    assert run(ledger.get([COUNTER])) == [str(len(everything))]
    assert run(ledger.members([TALLY])) == [set(everything)]


def test_a_file_being_written_is_not_listed(tmp_path):
    listed = []

    def write(draft):
        open(draft, "x").close()
        listed.extend(FolderStore().walk(str(tmp_path)))

    replace_file(f"{tmp_path}/file", write)
    assert listed == []


def test_a_link_to_a_parent_is_not_followed_for_ever(tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "loop").symlink_to(tmp_path)
    assert [entry.url for entry in FolderStore().walk(str(tmp_path))] == [f"{tmp_path}/file"]


def test_groups_take_turns_and_unwanted_ones_are_passed_over(tmp_path):
    async def received():
        async with open_workspace(str(tmp_path / "w")) as workspace:
            for group, count in (("large", 50), ("small", 2), ("theirs", 3)):
                await workspace.queues.send(INPUT_QUEUE, [group] * count, group)
            options = {"wait_seconds": 0, "hide_seconds": 60, "unwanted": {"theirs"}}
            return [
                (await workspace.queues.receive(INPUT_QUEUE, 1, **options))[0] for _ in range(6)
            ]

    bodies = [message.body for message in asyncio.run(received())]
    assert bodies == ["large", "small", "large", "small", "large", "large"]
