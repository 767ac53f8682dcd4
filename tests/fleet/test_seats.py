"""The rules that cap a Lambda fleet and end its chains. `scripts/check_aws.py` runs a real one."""

import asyncio
import time
from dataclasses import replace

import cmr
from cmr.fleet import records, seats, turns
from cmr.fleet.records import FleetRow
from cmr.fleet.seats import KEEPER, Seats
from cmr.services.workspace import open_workspace
from cmr.settings import current_settings
from cmr.worker.serve import open_worker

FLEET = FleetRow(id="lambda-0", kind="lambda", description="", size=3, slots=1, until=1e12)


def test_a_seat_admits_one_invocation_and_only_so_many(monkeypatch):
    monkeypatch.setattr(seats, "CALLS_PER_SEAT", 3)
    calls, clock = [], [1000.0]

    async def scenario():
        async with open_workspace(".cmr") as opened:
            workspace = replace(opened, now=lambda: clock[0])
            await records.put(workspace, FLEET)
            places = Seats(workspace, FLEET.id, calls.append)
            await asyncio.gather(*(places.fill(FLEET, 1) for _ in range(5)))
            (call,) = calls
            assert await places.hold(call, "first")
            assert not await places.hold(call, "a duplicate")
            clock[0] += seats.HOLD_SECONDS + 1
            assert await places.hold(call, "a retry after a crash")
            assert not await places.hold(call, "first")
            for _ in range(5):  # As if every call were dropped.
                clock[0] += 100
                await places.fill(FLEET, 1)
            assert not await places.hold(call, "a late one")
            assert len(calls) == 3
            assert await places.live_fleet() is None

    asyncio.run(scenario())


def test_the_keeper_fills_seats_up_to_the_cap_and_gives_up_when_nothing_finishes(monkeypatch):
    monkeypatch.setattr(turns, "_LOOK_SECONDS", 0.02)
    monkeypatch.setattr(turns, "BARREN_TURNS", 1)
    cmr.configure(slots=0, split_bytes=2)
    with open("input.txt", "w") as file:
        file.write("a\n" * 10)
    job = cmr.read_text("input.txt").map(lambda _: time.sleep(60)).write_jsonl("out", wait=False)
    cmr.configure(slots=1)
    calls = []

    async def scenario():
        async with open_workspace(".cmr") as workspace:
            await records.put(workspace, FLEET)
            await Seats(workspace, FLEET.id, calls.append).fill(FLEET, KEEPER)
            # Until the phase is planned, the keeper's turn is as long as that takes.
            seconds, taken = 60, 0
            while len(keepers := [call for call in calls if call.seat == KEEPER]) > taken:
                async with open_worker(current_settings(), print, name=FLEET.id) as context:
                    places = Seats(context.workspace, FLEET.id, calls.append)
                    turn = asyncio.create_task(
                        turns.Turn(context, places, keepers[-1]).take(seconds)
                    )
                    while len(calls) < FLEET.size:
                        await asyncio.wait([turn], timeout=0.02)
                    if not taken:
                        context.worker.stop()
                    await turn
                seconds, taken = 0.4, taken + 1
            return taken, await records.find(workspace, FLEET.id)

    taken, fleet = asyncio.run(scenario())
    assert sorted(call.seat for call in calls) == [0, 0, 1, 2]
    assert taken == 2
    assert "no task finished" in fleet.ended
    assert job.state == "running"


def test_barren_turns_are_remembered_whoever_fills_the_keepers_seat():
    calls, headway = [], seats.Headway(left="the same", barren_turns=2)

    async def scenario():
        async with open_workspace(".cmr") as workspace:
            places = Seats(workspace, FLEET.id, calls.append)
            for fleet in (FLEET, FLEET, FLEET.changed(until=2e12)):  # The user asks for it again.
                await places.fill(fleet, KEEPER)
                await places.hold(calls[-1], "keeper")
                await places.vacate(calls[-1], "keeper", {}, headway)

    asyncio.run(scenario())
    assert [call.headway.barren_turns for call in calls] == [0, 2, 0]
