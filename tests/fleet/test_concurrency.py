"""The rules that cap a Lambda fleet and end its chains. `scripts/check_aws.py` runs a real one."""

import asyncio
import time
from dataclasses import replace

import cmr
from cmr.fleet import concurrency, invocation, records
from cmr.fleet.concurrency import SCALER, ConcurrencyLeases
from cmr.fleet.records import FleetRow
from cmr.services.workspace import open_workspace
from cmr.settings import current_settings
from cmr.worker.serve import open_worker

FLEET = FleetRow(id="lambda-0", kind="lambda", description="", size=3, slots=1, until=1e12)


def test_a_lease_admits_one_invocation_and_only_so_many(monkeypatch):
    monkeypatch.setattr(concurrency, "MAX_INVOCATIONS_PER_LEASE", 3)
    events, clock = [], [1000.0]

    async def scenario():
        async with open_workspace(".cmr") as opened:
            workspace = replace(opened, now=lambda: clock[0])
            await records.put(workspace, FLEET)
            leases = ConcurrencyLeases(workspace, FLEET.id, events.append)
            await asyncio.gather(*(leases.start(FLEET, 1) for _ in range(5)))
            (event,) = events
            assert await leases.acquire(event, "first")
            assert not await leases.acquire(event, "a duplicate")
            clock[0] += concurrency.LEASE_SECONDS + 1
            assert await leases.acquire(event, "a retry after a crash")
            assert not await leases.acquire(event, "first")
            for _ in range(5):  # As if every event were dropped.
                clock[0] += 100
                await leases.start(FLEET, 1)
            assert not await leases.acquire(event, "a late one")
            assert len(events) == 3
            assert await leases.live_fleet() is None

    asyncio.run(scenario())


def test_the_scaler_starts_invocations_up_to_the_cap_and_gives_up_when_nothing_finishes(
    monkeypatch,
):
    monkeypatch.setattr(invocation, "_POLL_SECONDS", 0.02)
    monkeypatch.setattr(invocation, "MAX_STALLED_INVOCATIONS", 1)
    cmr.configure(slots=0, split_bytes=2)
    with open("input.txt", "w") as file:
        file.write("a\n" * 10)
    job = cmr.read_text("input.txt").map(lambda _: time.sleep(60)).write_jsonl("out", wait=False)
    cmr.configure(slots=1)
    events = []

    async def scenario():
        async with open_workspace(".cmr") as workspace:
            await records.put(workspace, FLEET)
            await ConcurrencyLeases(workspace, FLEET.id, events.append).start(FLEET, SCALER)
            # Until the phase is planned, the scaler must not reach its deadline.
            seconds, taken = 60, 0
            while len(scalers := [event for event in events if event.lease == SCALER]) > taken:
                async with open_worker(current_settings(), print, name=FLEET.id) as context:
                    leases = ConcurrencyLeases(context.workspace, FLEET.id, events.append)
                    running = asyncio.create_task(
                        invocation.Invocation(context, leases, scalers[-1]).run(seconds)
                    )
                    while len(events) < FLEET.size:
                        await asyncio.wait([running], timeout=0.02)
                    if not taken:
                        context.worker.stop()
                    await running
                seconds, taken = 0.4, taken + 1
            return taken, await records.find(workspace, FLEET.id)

    taken, fleet = asyncio.run(scenario())
    assert sorted(event.lease for event in events) == [0, 0, 1, 2]
    assert taken == 2
    assert "no task finished" in fleet.ended
    assert job.state == "running"


def test_stalled_invocations_are_remembered_whoever_starts_the_next_scaler():
    events, progress = [], concurrency.ScalerProgress(remaining="the same", stalled_invocations=2)

    async def scenario():
        async with open_workspace(".cmr") as workspace:
            leases = ConcurrencyLeases(workspace, FLEET.id, events.append)
            for fleet in (FLEET, FLEET, FLEET.changed(until=2e12)):  # The user asks for it again.
                await leases.start(fleet, SCALER)
                await leases.acquire(events[-1], "scaler")
                await leases.release(events[-1], "scaler", {}, progress)

    asyncio.run(scenario())
    assert [event.progress.stalled_invocations for event in events] == [0, 2, 0]


def test_leases_and_events_keep_their_stored_field_names():
    progress = '"headway":{"left":"digest","barren_turns":2}'
    event = f'{{"format":1,"seat":3,"ticket":"t",{progress}}}'
    row = (
        '{"format":1,"ticket":"t","until":1.0,"holder":null,"calls":7,"counted_for":2.0,'
        f'"declined":{{}},{progress}}}'
    )
    assert concurrency.InvocationEvent.load(event).dump() == event
    assert concurrency.LeaseRow.load(row).dump() == row
