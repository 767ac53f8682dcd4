"""Cancel, resume, stalls, destinations and gc, each raced at the one place where it matters."""

import asyncio
from contextlib import nullcontext, suppress

import pytest

import cmr
import gridbatch_ops as gb
from cmr.client.session import session
from cmr.connectors.destinations import Destination, Move, Publication
from cmr.errors import UsageError
from cmr.formats.output_folders import marker_name
from cmr.protocol import jobs, names, outputs
from cmr.services.interfaces import INPUT_QUEUE
from tests.simulator import scenarios
from tests.simulator.audit import OUTPUT
from tests.simulator.process import URL
from tests.simulator.scenarios import records_in, writing
from tests.simulator.stories import (
    act,
    calls,
    hold_at,
    runs_of,
    simulated,
    state_at_end,
    submit,
    taking,
    until,
)
from tests.simulator.table_scenarios import append, batch, new_table, rows_in, rows_of
from tests.simulator.world import LEASE_SECONDS, CutOffError, collect_garbage

DAY_SECONDS = 24 * 3600


async def gc(world, older_than_seconds=0):
    await world.script(lambda: collect_garbage(older_than_seconds))


async def fail(world, job):
    workspace = world.process("saboteur").workspace
    await jobs.end(workspace, await jobs.get(workspace, job), "failed")


async def write(world, *items):
    return (await world.script(writing(cmr.from_items(items)))).id


@simulated
async def test_cancel_stops_running_tasks_and_starts_no_more(world):
    world.task_seconds = taking(15)
    world.add_worker(slots=1)
    job = await submit(world, tasks=3)
    await until(lambda: len(world.runs) == 2)
    await act(world, "cancel", job)
    await world.settle()
    assert len(world.runs) == 2
    assert not calls(world, "store put", "/staged-")


@simulated
async def test_cancel_is_refused_once_publishing_has_begun(world):
    caught, released = hold_at(world, "store copy", OUTPUT)
    world.add_worker()
    job = await submit(world)
    await caught.wait()
    with pytest.raises(UsageError, match="already publishing"):
        await act(world, "cancel", job)
    released.set()
    assert await state_at_end(world, job) == "succeeded"


@pytest.mark.parametrize("overtaken_by", ["publishing", "success"])
@simulated
async def test_a_cancel_that_is_overtaken_changes_nothing(world, overtaken_by):
    job = await submit(world)
    asleep, woken = hold_at(world, "ledger swap", job)
    cancelling = world.loop.create_task(act(world, "cancel", job))
    await asleep.wait()
    caught, released = hold_at(world, "store copy", OUTPUT)
    world.add_worker()
    await caught.wait()
    if overtaken_by == "success":
        released.set()
        await state_at_end(world, job)
    woken.set()
    with suppress(UsageError):
        await cancelling
    released.set()
    assert await state_at_end(world, job) == "succeeded"


@simulated
async def test_a_verdict_from_before_a_resume_does_not_end_the_new_epoch(world):
    job, workspace = await submit(world), world.process("zombie").workspace
    seen = await jobs.get(workspace, job)
    await act(world, "cancel", job)
    await act(world, "resume", job)
    assert (await jobs.end(workspace, seen, "failed")).state == "running"


@simulated
async def test_success_is_final(world):
    job, workspace = await submit(world), world.process("zombie").workspace
    seen = await jobs.get(workspace, job)
    world.add_worker()
    await state_at_end(world, job)
    assert (await jobs.end(workspace, seen, "failed")).state == "succeeded"
    assert (await jobs.resume(workspace, job)).state == "succeeded"


@simulated
async def test_resume_sends_again_the_tasks_whose_messages_were_dropped(world):
    world.task_seconds = taking(1)
    world.add_worker(slots=1)
    job = await submit(world, tasks=3)
    await until(lambda: runs_of(world, 1))
    await act(world, "cancel", job)
    await asyncio.sleep(LEASE_SECONDS)
    await act(world, "resume", job)
    assert await state_at_end(world, job) == "succeeded"
    assert [len(runs_of(world, number)) for number in range(3)] == [1, 1, 1]


@simulated
async def test_a_job_that_lost_all_its_messages_after_its_last_tally_succeeds(world):
    world.nudges = True
    worker = world.add_worker()
    job = await submit(world)
    await until(lambda: calls(world, "store copy", "part-"))
    caught, _ = hold_at(world, "ledger swap", "'jobs'")
    await caught.wait()
    worker.kill()
    world.queues.lose_all(INPUT_QUEUE)
    world.add_worker()
    assert await state_at_end(world, job) == "succeeded"


@pytest.mark.parametrize("verb", ["submit", "resume"])
@simulated
async def test_idle_workers_finish_a_job_whose_client_died(world, verb):
    world.nudges = True
    if verb == "resume":
        await act(world, "cancel", job := await submit(world))
        world.queues.lose_all(INPUT_QUEUE)

    def trap(process, operation, subject):
        running = any(row.state == "running" for row in world.audit.jobs.values())
        if process.name.startswith("script") and running:
            process.kill()

    world.trap = trap
    with pytest.raises(CutOffError):
        await (act(world, "resume", job) if verb == "resume" else submit(world))
    world.add_worker()
    assert await state_at_end(world, *world.audit.jobs) == "succeeded"


@simulated
async def test_a_job_that_cannot_be_read_keeps_no_other_from_its_nudge(world):
    world.nudges = True
    damaged = await submit(world, folder=f"{OUTPUT}-2")
    await asyncio.sleep(2)
    job = await submit(world)
    world.store.delete([names.JobPaths(URL, damaged).graph])
    world.queues.lose_all(INPUT_QUEUE)
    world.add_worker()
    assert await state_at_end(world, job) == "succeeded"


@simulated
async def test_a_job_whose_task_is_slow_is_not_nudged(world):
    world.nudges = True
    world.task_seconds = taking(600)
    for _ in range(3):
        world.add_worker(slots=1)
    await submit(world)
    await asyncio.sleep(LEASE_SECONDS)
    sent = len(calls(world, "queue send"))
    await asyncio.sleep(500)
    assert len(calls(world, "queue send")) == sent


@simulated
async def test_many_idle_workers_nudge_a_stuck_job_ever_more_seldom(world):
    world.nudges = True
    world.patch.setattr(world.queues, "send", lambda *_: asyncio.sleep(0))
    for _ in range(10):
        world.add_worker(slots=1)
    await submit(world)
    await asyncio.sleep(20 * LEASE_SECONDS)
    assert 3 <= len(calls(world, "queue send")) <= 6


@simulated
async def test_a_second_job_is_refused_a_folder_that_the_first_is_writing(world):
    await submit(world)
    with pytest.raises(UsageError, match="is still writing to"):
        await submit(world)


@simulated
async def test_a_stale_bid_for_a_folder_loses_to_a_job_that_is_publishing(world):
    first_waits, first_goes = hold_at(world, "ledger swap", "'active'")
    first = world.loop.create_task(write(world, "a"))
    await first_waits.wait()
    second_waits, second_goes = hold_at(world, "ledger swap", "'destinations'")
    second = world.loop.create_task(write(world, "b"))
    await second_waits.wait()
    copying, _ = hold_at(world, "store copy", OUTPUT)
    first_goes.set()
    await first
    world.add_worker()
    await copying.wait()
    second_goes.set()
    with pytest.raises(UsageError, match="is still writing to"):
        await second


@pytest.mark.parametrize("asleep_at", ["part-", "_SUCCESS"])
@simulated
async def test_a_failed_jobs_zombie_cannot_touch_its_successors_output(world, asleep_at):
    caught, released = hold_at(world, "store copy", f"{OUTPUT}/{asleep_at}")
    world.add_worker()
    first = await write(world, "a")
    await caught.wait()
    await fail(world, first)
    world.add_worker()
    assert await state_at_end(world, await write(world, "b")) == "succeeded"
    released.set()
    await world.settle()
    assert records_in(world) == ["b"]
    with pytest.raises(UsageError, match="a later job has taken over"):
        await act(world, "resume", first)


@pytest.mark.parametrize(
    ("operation", "file"),
    [
        ("store delete_version", "_SUCCESS"),
        ("store copy", "part-"),
        ("store delete", "_cmr"),
        ("store copy", "_SUCCESS"),
    ],
)
@simulated
async def test_a_finished_jobs_zombie_cannot_touch_its_successors_output(world, operation, file):
    # With no clean-up, only publishing removes staged files.
    world.patch.setattr("cmr.protocol.cleanup.clean_up", lambda *_: asyncio.sleep(0))
    world.add_worker()
    await state_at_end(world, await write(world, "a"))
    caught, released = hold_at(world, operation, f"{OUTPUT}/{file}")
    second = await write(world, "b")
    await caught.wait()
    world.add_worker()
    await state_at_end(world, second)
    await state_at_end(world, await write(world, "c"))
    released.set()
    await asyncio.sleep(5)
    assert records_in(world) == ["c"]


@simulated
async def test_a_late_seal_deletes_none_of_its_successors_files(world):
    world.add_worker()
    first = await world.run(writing(cmr.from_items(["a"])))
    await world.run(writing(cmr.from_items(["b"])))
    marker = Move("gone", f"{OUTPUT}/{marker_name(first, 1, '.jsonl')}", 0)
    seal, frozen = Destination(OUTPUT, ".jsonl", True).seal, Publication([], marker, [], [], None)
    with pytest.raises(cmr.DataError, match="is gone"):
        await world.script(lambda: seal(session().store, frozen))
    assert records_in(world) == ["b"]


@simulated
async def test_a_finished_jobs_zombies_cannot_replace_its_successors_queue(world):
    async def send(item):
        dataset = cmr.from_items([item])
        return await world.run(lambda: dataset.write_queue("q", overwrite=True, wait=False))

    world.add_worker()
    first, second, zombie = await send("a"), await send("b"), world.process("zombie").workspace
    with pytest.raises(UsageError):
        await jobs.take_destination(zombie, "queue q", first, publishing=True)
    with pytest.raises(UsageError):
        await outputs.announce(zombie, "q", outputs.OutputRow(job=first, stage=0, messages=1))
    assert (await outputs.find(zombie, "q")).job == second
    assert len(world.queues.bodies("out-q")) == 1


@simulated
async def test_a_queue_outlives_gc_and_is_emptied_only_when_its_reader_has_published(world):
    worker = world.add_worker()
    await world.run(lambda: cmr.from_items(["a"]).write_queue("q", wait=False))
    await gc(world)
    caught, _ = hold_at(world, "store copy", "_SUCCESS")
    job = (await world.script(lambda: writing(cmr.read_queue("q"))())).id
    await caught.wait()
    assert len(world.queues.bodies("out-q")) == 1
    worker.kill()
    world.add_worker()
    assert await state_at_end(world, job) == "succeeded"
    assert (records_in(world), world.queues.bodies("out-q")) == (["a"], [])


@simulated
async def test_a_stopped_job_keeps_its_data_until_gc_puts_it_past_resuming(world):
    young, old = await submit(world), await submit(world, folder=f"{OUTPUT}-2")
    await act(world, "cancel", old)
    await asyncio.sleep(100)
    await act(world, "cancel", young)
    await gc(world, older_than_seconds=50)
    with pytest.raises(UsageError):
        await act(world, "resume", old)
    await act(world, "resume", young)
    world.add_worker()
    assert await state_at_end(world, young) == "succeeded"


@pytest.mark.parametrize("first", ["resume", "gc"])
@simulated
async def test_of_gc_and_a_resume_only_one_wins(world, first):
    await act(world, "cancel", job := await submit(world))
    caught, released = hold_at(world, "ledger swap", f"name='{job}'")
    loser = world.loop.create_task(gc(world) if first == "resume" else act(world, "resume", job))
    await caught.wait()
    if first == "resume":
        await act(world, "resume", job)
        released.set()
        await loser
        world.add_worker()
        assert await state_at_end(world, job) == "succeeded"
    else:
        sweeping, _ = hold_at(world, "store walk", "/scratch")
        world.start(gc(world))
        await sweeping.wait()
        released.set()
        with pytest.raises(UsageError, match="cannot be resumed"):
            await loser


@simulated
async def test_gc_spares_a_job_that_is_being_submitted_or_is_running(world):
    caught, released = hold_at(world, "ledger swap", "'jobs'")
    world.task_seconds = taking(10)
    world.add_worker()
    running = world.start(scenarios.shuffle(world))
    await caught.wait()
    await gc(world)
    released.set()
    await asyncio.sleep(5)
    await gc(world)
    (await running)()
    assert not calls(world, "store get", "/spill-")


@simulated
async def test_gc_spares_a_queues_records_while_they_are_being_read(world):
    worker = world.add_worker()
    await world.run(lambda: cmr.from_items(["a"]).write_queue("q", wait=False))
    worker.kill()
    await act(world, "cancel", job := (await world.script(writing(cmr.read_queue("q")))).id)
    world.add_worker()
    await world.run(writing(cmr.read_queue("q"), f"{OUTPUT}-2"))
    await act(world, "resume", job)
    caught, released = hold_at(world, "store get", "/collected/")
    await caught.wait()
    await gc(world)
    released.set()
    assert await state_at_end(world, job) == "succeeded"


@simulated
async def test_gc_sweeps_what_a_zombie_left_of_a_job_that_it_keeps(world):
    world.add_worker()
    await state_at_end(world, job := await submit(world))
    await world.settle()
    world.store.put(names.JobPaths(URL, job).spill("zombie", 0), b"")
    await world.queues.create(names.reduce_queue(job, 0, 0))
    await gc(world, DAY_SECONDS)
    assert not [*world.store.walk(f"{URL}/scratch"), *await world.queues.names("r-")]
    assert not world.audit.jobs[job].expired


async def replace_the_table(world):
    await world.script(lambda: gb.drop_table("t"))
    await new_table(world, [1])


@simulated
async def test_gc_keeps_the_version_that_a_job_has_pinned(world):
    await new_table(world, [0])
    job = (await world.script(lambda: writing(gb.table("t"))())).id
    await replace_the_table(world)
    await gc(world)
    world.add_worker()
    assert await state_at_end(world, job) == "succeeded"
    assert sorted(tuple(record.values()) for record in records_in(world)) == rows_in([0])


@simulated
async def test_a_job_that_pins_a_version_too_late_is_refused(world):
    await new_table(world, [0])
    caught, released = hold_at(world, "ledger swap", "'jobs'")
    reading = world.loop.create_task(world.script(lambda: writing(gb.table("t"))()))
    await caught.wait()
    await replace_the_table(world)
    released.set()
    with pytest.raises(UsageError, match="has been dropped"):
        await reading


@pytest.mark.parametrize("place", range(7))
@simulated
async def test_a_pin_is_seen_wherever_gc_has_got_to(world, place):
    """Between any two of one gc's calls, a job pins an old version and a bolder gc runs."""

    def overwrite(number):
        return world.run(lambda: gb.from_frame(batch(number)).save("t", overwrite=True, wait=False))

    worker = world.add_worker()
    await overwrite(0)
    old = await world.script(lambda: gb.table("t"))
    await overwrite(1)
    await overwrite(2)
    worker.kill()
    stops = [("store get", "/manifests/", skip) for skip in range(5)]
    stops += [("ledger swap", "'tables'", 0), ("store walk", "/tables/t", 0)]
    caught, released = hold_at(world, *stops[place])
    timid = world.start(gc(world, DAY_SECONDS))
    await caught.wait()
    job = (await world.script(writing(old))).id
    await gc(world)
    released.set()
    await timid
    world.add_worker()
    assert await state_at_end(world, job) == "succeeded"


@pytest.mark.parametrize("days", [0, 2])
@simulated
async def test_gc_spares_a_writer_for_a_day_and_then_fences_it(world, days):
    await new_table(world)
    caught, released = hold_at(world, "ledger swap", "'tables'")
    appending = world.loop.create_task(world.script(append(0)))
    await caught.wait()
    world.skip(days * DAY_SECONDS)
    await gc(world)
    released.set()
    with pytest.raises(UsageError, match="gc has swept") if days else nullcontext():
        await appending
    assert rows_of(world, "t") == rows_in([] if days else [0])


@simulated
async def test_gc_spares_the_files_of_a_job_that_can_be_resumed(world):
    caught, _ = hold_at(world, "store put", "/manifests/")
    worker = world.add_worker()
    job = (await world.script(lambda: gb.from_frame(batch(0)).save("t", wait=False))).id
    await caught.wait()
    worker.kill()
    await fail(world, job)
    world.skip(2 * DAY_SECONDS)
    await gc(world, 7 * DAY_SECONDS)
    await act(world, "resume", job)
    world.add_worker()
    assert await state_at_end(world, job) == "succeeded"
    assert rows_of(world, "t") == rows_in([0])


@simulated
async def test_an_append_is_refused_if_its_table_has_changed_shape_meanwhile(world):
    await new_table(world)
    caught, released = hold_at(world, "ledger swap", "'tables'")
    appending = world.loop.create_task(world.script(append(0)))
    await caught.wait()
    await world.script(lambda: gb.drop_table("t"))
    await world.script(lambda: gb.create_table("t", batch(0).schema, "key", 3))
    released.set()
    with pytest.raises(UsageError, match="Nothing was appended"):
        await appending


@simulated
async def test_a_compaction_whose_files_another_has_merged_in_part_changes_nothing(world):
    await new_table(world, [0, 1])
    caught, released = hold_at(world, "ledger swap", "'jobs'")
    narrow = world.start(world.run(lambda: gb.table("t").compact(wait=False)))
    await caught.wait()
    await world.script(append(2))
    committing, go = hold_at(world, "store put", "/manifests/")
    world.add_worker(slots=1)
    wide = world.start(world.run(lambda: gb.table("t").compact(wait=False)))
    await committing.wait()
    world.add_worker()
    released.set()
    await narrow
    go.set()
    await wide
    assert rows_of(world, "t") == rows_in([0, 1, 2])


@simulated
async def test_a_tables_versions_do_not_repeat_after_a_drop(world):
    await new_table(world, [0])
    before = await world.script(lambda: gb.table("t").version)
    await replace_the_table(world)
    assert await world.script(lambda: gb.table("t").version) > before + 1
