"""What every implementation of `Queues` must do."""

import asyncio

import pytest

from cmr.errors import MissingError
from cmr.services.interfaces import MAX_MESSAGE_BYTES, TASK_QUEUES, Message


@pytest.fixture
def queues(workspace, run, monkeypatch):
    monkeypatch.setattr("cmr.services.aws.sqs._NOT_READY_PAUSES_SECONDS", (0,))
    run(workspace.queues.create("q"))
    return workspace.queues


async def drain(queues, queue="q", limit=10):
    messages = []
    while got := await queues.receive(queue, limit, wait_seconds=0, hide_seconds=60):
        assert len(got) <= limit
        messages += got
    return messages


def bodies(messages):
    return sorted(message.body for message in messages)


def test_messages_arrive_unchanged_in_their_own_queue(queues, run):
    sent = [f"{n}" for n in range(35)] + ["twin", "twin", ' é😀 <&>"\\\t\n ']
    run(queues.send("q", sent))
    run(queues.send("q", []))
    for queue in TASK_QUEUES:
        assert run(drain(queues, queue)) == []
    (first,) = run(queues.receive("q", 1, wait_seconds=1, hide_seconds=60))
    assert bodies([first, *run(drain(queues, limit=25))]) == sorted(sent)


def test_messages_may_be_as_large_as_the_limit(queues, run):
    sent = ["a" * MAX_MESSAGE_BYTES, "é" * 300_000, "è" * 300_000, "small"]
    run(queues.send("q", sent))
    assert bodies(run(drain(queues))) == sorted(sent)


def test_only_what_was_not_acknowledged_comes_back(queues, run):
    run(queues.send("q", [f"{n}" for n in range(13)]))
    kept, *done = run(drain(queues))
    run(queues.acknowledge("q", done))
    run(queues.acknowledge("q", []))
    for message in (kept, *done):
        run(queues.hide("q", message, 0))
    assert bodies(run(queues.receive("q", 10, wait_seconds=2, hide_seconds=60))) == [kept.body]
    assert run(drain(queues)) == []


def test_a_message_returns_by_itself_unless_hidden_for_longer(queues, run):
    run(queues.send("q", ["a", "b"]))
    held, left = run(queues.receive("q", 2, wait_seconds=1, hide_seconds=0.6))
    run(queues.hide("q", held, 60))
    assert bodies(run(queues.receive("q", 2, wait_seconds=10, hide_seconds=60))) == [left.body]
    assert run(drain(queues)) == []


def test_a_waiting_receiver_gets_what_is_sent_meanwhile(queues, run):
    async def scenario():
        waiting = asyncio.create_task(queues.receive("q", 1, wait_seconds=10, hide_seconds=60))
        await asyncio.sleep(0.1)
        await queues.send("q", ["late"])
        return await waiting

    assert bodies(run(scenario())) == ["late"]


def test_stale_and_wrong_receipts_are_no_error(queues, run):
    run(queues.send("q", ["a"]))
    (spent,) = run(drain(queues))
    run(queues.acknowledge("q", [spent]))
    run(queues.send("q", ["b"]))
    for message in (spent, Message("a", "nonsense")):
        run(queues.hide("q", message, 60))
        run(queues.acknowledge("q", [message]))
    assert bodies(run(drain(queues))) == ["b"]


def test_creating_again_keeps_the_messages(queues, run):
    for queue in ("q", TASK_QUEUES[0]):
        run(queues.send(queue, ["a"]))
        run(queues.create(queue))
        assert bodies(run(drain(queues, queue))) == ["a"]


def test_a_dropped_queue_is_missing(queues, run):
    run(queues.send("q", ["a"]))
    (message,) = run(drain(queues))
    run(queues.drop("q"))
    run(queues.drop("q"))
    run(queues.hide("q", message, 0))
    run(queues.acknowledge("q", [message]))
    with pytest.raises(MissingError):
        run(queues.send("q", ["a"] * 25))
    with pytest.raises(MissingError):
        run(drain(queues))


def test_queues_are_listed_by_prefix(queues, run):
    longest = "s_" + "X" * 58
    for queue in ("s_1", "s_2", "s-3", longest):
        run(queues.create(queue))
    run(queues.drop("s_2"))
    assert sorted(run(queues.names("s_"))) == ["s_1", longest]
    assert set(run(queues.names(""))) == {*TASK_QUEUES, "q", "s_1", "s-3", longest}
    assert run(queues.names("none")) == []
    assert run(queues.address("s_1")).endswith("s_1")
