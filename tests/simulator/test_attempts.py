"""Leases, retry budgets, backups and locality, on the virtual clock."""

import asyncio
from collections import OrderedDict

import polars as pl
import pytest

import cmr
import gridbatch_ops as gb
from cmr.errors import AccessError, UnavailableError
from cmr.protocol import attempts, segments
from cmr.protocol.records import PLAN, TaskMessage
from cmr.services.interfaces import INPUT_QUEUE
from cmr.task.request import Declined
from cmr.worker.handler import TaskHandler
from cmr.worker.supervisor import OUTAGE_SECONDS
from tests.simulator import scenarios, table_scenarios
from tests.simulator.audit import OUTPUT
from tests.simulator.process import URL, Runner
from tests.simulator.stories import (
    act,
    calls,
    hold_at,
    outcomes,
    runs_of,
    simulated,
    state_at_end,
    submit,
    taking,
    until,
)
from tests.simulator.world import LEASE_SECONDS


def broken(number):
    raise ValueError("broken")


def refusing(number):
    raise cmr.UsageError("refused")


def cut_off(number):
    raise UnavailableError("no route")


def without_backups(world):
    world.patch.setattr("cmr.protocol.stragglers._SECONDS_WITHOUT_PEERS", 1e9)


@simulated
async def test_a_long_task_keeps_its_lease_against_copies_of_its_message(world):
    without_backups(world)
    world.task_seconds = taking(10 * LEASE_SECONDS)
    world.add_worker(slots=1)
    job = await submit(world)
    await until(lambda: runs_of(world))
    world.add_worker()
    await world.queues.send(INPUT_QUEUE, [TaskMessage(job=job, stage=0, number=0).dump()])
    assert await state_at_end(world, job) == "succeeded"
    assert await outcomes(world, job) == ["committed"]
    assert len(calls(world, "queue hide")) < 60


@simulated
async def test_a_long_task_keeps_its_message_hidden(world):
    without_backups(world)
    world.task_seconds = taking(10 * LEASE_SECONDS)
    world.add_worker(slots=1)
    await submit(world)
    await until(lambda: runs_of(world))
    other = world.add_worker()
    await asyncio.sleep(9 * LEASE_SECONDS)
    assert not [call for call in calls(world, "ledger get", "task/") if call[1] == other.name]


@simulated
async def test_a_task_survives_when_its_message_cannot_be_hidden(world):
    async def refuse(queue, message, seconds):
        raise UnavailableError("past 12 hours")

    without_backups(world)
    world.patch.setattr(world.queues, "hide", refuse)
    world.task_seconds = taking(3 * LEASE_SECONDS)
    world.add_worker()
    job = await submit(world)
    assert await state_at_end(world, job) == "succeeded"
    assert await outcomes(world, job) == ["committed"]


@simulated
async def test_a_copy_of_a_message_stands_in_for_one_that_is_gone(world):
    without_backups(world)
    world.task_seconds = taking(10)
    first = world.add_worker(slots=1)
    job = await submit(world)
    await until(lambda: runs_of(world))
    await asyncio.sleep(1)
    first.kill()
    world.queues.lose_all(INPUT_QUEUE)
    await world.queues.send(INPUT_QUEUE, [TaskMessage(job=job, stage=0, number=0).dump()])
    world.add_worker()
    assert await state_at_end(world, job) == "succeeded"
    assert await outcomes(world, job) == ["lost", "committed"]


@simulated
async def test_copies_of_a_planners_message_do_not_breed(world):
    world.task_seconds = taking(5)
    world.add_worker(slots=8)
    job = await submit(world, tasks=3)
    await until(lambda: len(world.runs) == 4)
    await asyncio.sleep(1)
    sent = len(calls(world, "queue send"))
    await world.queues.send(INPUT_QUEUE, [TaskMessage(job=job, stage=0).dump()] * 3)
    await asyncio.sleep(2)
    assert len(calls(world, "queue send")) == sent


@simulated
async def test_only_the_winning_planner_sends_a_long_list_of_task_messages(world):
    world.patch.setattr("cmr.protocol.advance._MESSAGES_AT_ONCE", 1)
    world.patch.setattr("cmr.protocol.advance._MESSAGES_PER_SECOND", 1)
    world.task_seconds = taking(15)
    world.add_worker(slots=12)
    job = await submit(world, tasks=6)
    await until(lambda: runs_of(world))
    await world.queues.send(INPUT_QUEUE, [TaskMessage(job=job, stage=0).dump()] * 3)
    await asyncio.sleep(14)
    assert len(world.queues.bodies(INPUT_QUEUE)) == 6


@pytest.mark.parametrize(
    ("function", "spent"),
    [(broken, ["failed"] * 3), (refusing, ["failed"]), (cut_off, ["lost"] * 20)],
)
@simulated
async def test_each_kind_of_failure_has_its_budget_in_each_epoch(world, function, spent):
    world.task_seconds = taking(15)
    world.add_worker()
    job = await submit(world, function=function)
    assert await state_at_end(world, job) == "failed"
    assert await outcomes(world, job) == spent
    await act(world, "resume", job)
    assert await state_at_end(world, job) == "failed"
    assert await outcomes(world, job) == spent * 2


@simulated
async def test_a_task_outlasts_two_minutes_without_its_store(world):
    def put(url, data, put=world.store.put):
        if "/staged-" in url and world.loop.time() < 120:
            raise UnavailableError("no route")
        put(url, data)

    world.patch.setattr(world.store, "put", put)
    world.add_worker()
    assert await state_at_end(world, await submit(world)) == "succeeded"


@simulated
async def test_a_task_that_kills_every_worker_fails_its_job_in_the_end(world):
    world.task_seconds = taking(5)
    job = await submit(world)
    for runs in range(attempts.MAX_LOST_LEASES):
        worker = world.add_worker()
        await until(lambda runs=runs: len(runs_of(world)) > runs)
        worker.kill()
    world.add_worker()
    assert "cut off 20 times" in (await world.audit.until_ended(job)).failure.message


@simulated
async def test_handing_back_is_free_and_immediate_and_the_row_stays_small(world):
    world.task_seconds = taking(5)
    job = await submit(world)
    for runs in range(80):
        worker = world.add_worker()
        await until(lambda runs=runs: len(runs_of(world)) > runs)
        world.workers[worker].stop()
        await worker.death
    world.add_worker()
    assert await state_at_end(world, job) == "succeeded"
    assert world.loop.time() < 2 * LEASE_SECONDS
    assert await outcomes(world, job) == ["released"] * 63 + ["committed"]


@simulated
async def test_a_worker_with_no_free_slot_hands_a_message_on_at_once(world):
    world.task_seconds = taking(15)
    world.add_worker(slots=1)
    job = await submit(world)
    await until(lambda: runs_of(world))
    await world.queues.send("reduce", [TaskMessage(job=job, stage=0, number=0).dump()])
    await asyncio.sleep(1)
    assert await world.queues.receive("reduce", 1, wait_seconds=0, hide_seconds=1)


@simulated
async def test_an_unfit_worker_leaves_the_job_whole(world):
    async def decline(runner, workspace, environment):
        return Declined("it needs another Python")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Runner, "prepare", decline)
        unfit = world.add_worker()
        job = await submit(world)
        await asyncio.sleep(20)
    assert len(calls(world, "queue hide")) < 300
    assert (world.runs, world.workers[unfit].declined) == ([], {job: "it needs another Python"})
    world.add_worker()
    assert await state_at_end(world, job) == "succeeded"


@simulated
async def test_a_declined_job_does_not_hold_up_the_next(world):
    async def decline_the_first(handler, job):
        if job.id == first:
            handler.declined[first] = "it needs another Python"
        return job.id == first

    def oldest_first(queue, *args, receive=world.queues.receive, **options):
        found = world.queues.queues[queue]
        found.visible = OrderedDict.fromkeys(sorted(found.visible))
        return receive(queue, *args, **options)

    first = await submit(world, folder=f"{OUTPUT}-other")
    second = await submit(world)
    world.patch.setattr(TaskHandler, "_declines", decline_the_first)
    world.patch.setattr(world.queues, "receive", oldest_first)
    world.add_worker(slots=1)
    async with asyncio.timeout(20):
        assert await state_at_end(world, second) == "succeeded"


@pytest.mark.parametrize(
    ("error", "seconds"), [(UnavailableError, OUTAGE_SECONDS), (AccessError, 10)]
)
@simulated
async def test_a_worker_whose_services_only_fail_exits_with_their_error(world, error, seconds):
    async def refuse(*args, **kwargs):
        raise error("refused")

    world.patch.setattr(world.queues, "receive", refuse)
    worker = world.add_worker()
    await worker.death
    assert isinstance(world.exits[worker], error)
    assert seconds < world.loop.time() < seconds + 5


@simulated
async def test_two_short_outages_far_apart_are_not_one_long_one(world):
    async def get(keys, get=world.ledger.get):
        if keys[0].name == "unlucky":
            raise UnavailableError("refused")
        return await get(keys)

    world.patch.setattr(world.ledger, "get", get)
    worker = world.add_worker()
    for _ in range(2):
        await world.queues.send(INPUT_QUEUE, [TaskMessage(job="unlucky").dump()])
        await asyncio.sleep(1.5)
        world.queues.lose_all(INPUT_QUEUE)
        await asyncio.sleep(2 * OUTAGE_SECONDS)
    assert not worker.death.done()


@pytest.mark.parametrize("tasks", [12, 16, 17, 18])
@simulated
async def test_a_worker_ten_times_slower_does_not_hold_a_job_up(world, tasks):
    world.task_seconds = taking(10)
    for slowness in (10, 1, 1, 1):
        world.add_worker(slots=1, slowness=slowness)
    job = await submit(world, tasks)
    assert await state_at_end(world, job) == "succeeded"
    assert world.loop.time() < 1.3 * 10 * -(-tasks // 3)
    assert sum(task.stage == 0 for task, _ in world.runs) == 1 + tasks + 1
    await asyncio.sleep(10)
    assert not any(worker._handler.attempts_running for worker in world.workers.values())


@simulated
async def test_no_backup_is_asked_for_while_tasks_wait_for_a_worker(world):
    world.task_seconds = taking(10)
    for slowness in (3, 1):
        world.add_worker(slots=1, slowness=slowness)
    await submit(world, 20)
    await asyncio.sleep(29)
    assert not any(TaskMessage.load(body).backup for body in world.queues.bodies(INPUT_QUEUE))


@simulated
async def test_a_backup_never_runs_beside_its_straggler(world):
    world.task_seconds = taking(25)
    world.add_worker(slots=2)
    job = await submit(world)
    assert await state_at_end(world, job) == "succeeded"
    assert await outcomes(world, job) == ["committed"]


@simulated
async def test_a_zombie_that_has_lost_leaves_no_files(world):
    caught, released = hold_at(world, "store put", "/staged-")
    world.add_worker()
    job = await submit(world)
    await caught.wait()
    world.add_worker()
    assert await state_at_end(world, job) == "succeeded"
    await asyncio.sleep(5)
    released.set()
    await world.settle()
    assert not list(world.store.walk(f"{URL}/scratch"))


@simulated
async def test_a_reducer_takes_from_the_spills_what_its_queue_has_lost(world):
    async def send(queue, bodies, *options, send=world.queues.send):
        await send(queue, [] if queue.startswith("r-") else bodies, *options)

    world.patch.setattr(world.queues, "send", send)
    world.add_worker()
    (await scenarios.shuffle(world))()
    assert calls(world, "store get", "/spill-")


@simulated
async def test_values_keep_their_order_when_only_the_first_segment_is_lost(world):
    async def send(queue, bodies, *options, send=world.queues.send):
        if queue.startswith("r-") and not lost:
            lost.append(bodies)
        else:
            await send(queue, bodies, *options)

    lost = []
    world.patch.setattr(world.queues, "send", send)
    world.add_worker(slots=1)
    in_one_key = cmr.from_items(range(3)).map_reduce(
        lambda n: [(0, n)], scenarios.flattened, partitions=1
    )
    await world.run(scenarios.writing(in_one_key))
    assert scenarios.records_in(world) == [0, 1, 2]


@pytest.mark.parametrize("pad", [1, 400])
@simulated
async def test_a_join_is_right_by_either_method(world, pad):
    world.patch.setattr(scenarios.dice, "choice", lambda _: pad)
    world.add_worker()
    (await table_scenarios.measured_join(world))()


@pytest.mark.parametrize("lost", range(3))
@simulated
async def test_a_reducer_of_several_partitions_gets_the_one_whose_messages_are_lost(world, lost):
    async def send_the_others(job, stage, some):
        await send(job, stage, [segment for segment in some if segment.partition != lost])

    send = segments.send
    world.patch.setattr(segments, "send", send_the_others)
    world.add_worker()
    (await scenarios.coalesced(world))()


@simulated
async def test_every_segment_comes_through_its_queue_when_all_is_calm(world):
    world.add_worker()
    pairs = cmr.from_items(["a", "b c", "a"]).map_reduce(
        scenarios.words, combiner=max, partitions=4
    )
    job = await world.run(scenarios.writing(pairs))
    metrics = await world.insist(lambda: cmr.attach(job).metrics)
    assert metrics["segments_from_queue"] == metrics["segments_sent"] > 2
    assert not metrics["segments_from_store"]


@simulated
async def test_a_second_attempt_does_not_wait_for_messages_that_the_first_has_hidden(world):
    caught, _ = hold_at(world, "store put", "/staged-")
    world.add_worker()
    one = cmr.from_items(["a"]).map_reduce(scenarios.words, combiner=max, partitions=1)
    running = world.start(world.run(scenarios.writing(one)))
    await caught.wait()
    world.add_worker()
    await running
    assert len(calls(world, "queue receive", "r-2")) == 1


@simulated
async def test_a_reducer_passes_over_a_losers_segment(world):
    caught, _ = hold_at(world, "store put", "/spill-")
    world.add_worker()
    running = world.start(scenarios.random_rounds(world))
    await caught.wait()

    async def send(queue, bodies, *options, send=world.queues.send):
        await send(queue, [] if queue.startswith("r-") else bodies, *options)

    world.patch.setattr(world.queues, "send", send)  # So the queues hold only the loser's.
    world.add_worker()
    (await running)()


@simulated
async def test_a_shuffle_goes_on_when_its_queues_are_gone(world):
    world.patch.setattr(world.queues, "create", lambda queue: asyncio.sleep(0))
    world.add_worker()
    (await scenarios.shuffle(world))()


@simulated
async def test_a_very_wide_shuffle_makes_no_queues(world):
    world.patch.setattr(segments, "MAX_REDUCE_QUEUES", 1)
    world.add_worker()
    (await scenarios.shuffle(world))()
    assert not [event for event in world.trace if str(event[3]).startswith("r-")]


@simulated
async def test_a_chunk_goes_to_the_same_worker_in_each_job(world):
    frame = pl.DataFrame({"key": range(64)})
    await world.script(lambda: gb.create_table("t", frame.schema, "key", 16).append(frame))
    world.task_seconds = taking(1)
    for _ in range(4):
        world.add_worker(slots=1)
    await asyncio.sleep(1)
    places = []
    for _ in range(2):
        job = await world.run(lambda: scenarios.writing(gb.table("t"))())
        places.append({(t.number, w) for t, w in world.runs if t[:2] == (job, 0) and t.number >= 0})
        await asyncio.sleep(LEASE_SECONDS)
    assert len(places[0] & places[1]) >= 14


@simulated
async def test_a_lost_reply_to_a_claim_or_a_commit_repeats_nothing(world):
    async def swap(key, old, new, swap=world.ledger.swap):
        return await swap(key, old, new) and not key.group.startswith("task/")

    world.patch.setattr(world.ledger, "swap", swap)
    job = await submit(world)
    world.queues.lose_all(INPUT_QUEUE)
    await world.queues.send(INPUT_QUEUE, [TaskMessage(job=job, stage=0, backup=True).dump()])
    world.add_worker()
    assert await state_at_end(world, job) == "succeeded"
    assert await outcomes(world, job, PLAN) == await outcomes(world, job) == ["committed"]


@simulated
async def test_a_short_outage_wastes_no_finished_work(world):
    caught, released = hold_at(world, "ledger swap", "/0/0'", skip=1)
    worker = world.add_worker()
    job = await submit(world)
    await caught.wait()
    worker.reconnects = world.loop.time() + 5
    released.set()
    assert await state_at_end(world, job) == "succeeded"
    assert await outcomes(world, job) == ["committed"]


@simulated
async def test_a_worker_that_leaves_leaves_no_message_hidden(world):
    worker = world.add_worker()
    await asyncio.sleep(1)
    await world.queues.send(INPUT_QUEUE, [TaskMessage(job="next").dump()])
    world.workers[worker].stop()
    await worker.death
    assert TaskMessage(job="next").dump() in world.queues.bodies(INPUT_QUEUE)
    assert not world.queues.queues[INPUT_QUEUE].timers
