import json

import pytest

import cmr
from cmr.client.session import session
from cmr.protocol import outputs
from cmr.protocol.cleanup import collect_garbage

RECORDS = [{"n": n, "text": "é\uffff" * 300} for n in range(100)]


def test_an_output_queue_feeds_the_next_job_once():
    cmr.from_items(RECORDS).write_queue("q")
    with pytest.raises(cmr.UsageError, match="overwrite=True"):
        cmr.from_items([1]).write_queue("q")
    session().call(collect_garbage, 0)
    assert cmr.read_queue("q").head(1).collect() == RECORDS[:1]
    with pytest.raises(cmr.JobFailedError):
        cmr.read_queue("q").map(lambda record: 1 / 0).collect()

    records = cmr.read_queue("q")
    assert records.collect() == RECORDS
    assert records.count() == len(RECORDS)
    assert cmr.read_queue("q").collect() == []

    cmr.from_items([1]).write_queue("q")
    cmr.from_items([2]).write_queue("q", overwrite=True)
    cmr.read_queue("q").map(lambda n: n + 1).write_queue("next")
    assert cmr.read_queue("next").collect() == [3]


def test_any_sqs_client_can_read_it(on_aws, aws):
    cmr.from_items(RECORDS).write_queue("q")
    url, sqs = session().call(outputs.address, "q"), aws("sqs")
    received = sqs.receive_message(QueueUrl=url, MaxNumberOfMessages=10, VisibilityTimeout=0)
    bodies = [json.loads(message["Body"]) for message in received["Messages"]]
    assert len({body["id"] for body in bodies}) == len(bodies)
    assert sorted((r for body in bodies for r in body["records"]), key=lambda r: r["n"]) == RECORDS

    sqs.send_message(QueueUrl=url, MessageBody=received["Messages"][0]["Body"])
    assert cmr.read_queue("q").collect() == RECORDS
    left = sqs.receive_message(QueueUrl=url, MaxNumberOfMessages=10).get("Messages", [])
    assert len(left) <= 1


def test_mistakes_are_named():
    with pytest.raises(cmr.UsageError, match="No finished job"):
        cmr.read_queue("never").collect()
    with pytest.raises(cmr.UsageError, match="letters"):
        cmr.read_queue("a/b")
    with pytest.raises(cmr.JobFailedError, match="1 MiB"):
        cmr.from_items(["x" * 2**20]).write_queue("q")
