"""The DynamoDB adapter against what emulators hide."""

import pytest

from cmr.errors import AccessError, ServiceError, UnavailableError
from cmr.services.aws.connect import connect
from cmr.services.aws.names import resource_name
from cmr.services.interfaces import LedgerKey
from cmr.services.records import VersionedModel, update
from tests.services.scripted import HANG_UP, json_error

URL = "s3://bucket/workspace"
TABLE = resource_name(URL)
KEYS = [LedgerKey("g", f"{n}") for n in range(130)]
LOST = json_error("ConditionalCheckFailedException")


@pytest.fixture
def ledger(server, enter):
    return enter(connect(URL, "us-east-1"))[1]


def item(name, text):
    return {"group": {"S": "g"}, "name": {"S": name}, "text": {"S": text}}


def test_unprocessed_keys_are_read_again_consistently(ledger, server, run):
    def seven_at_a_time(request):
        keys = request.json["RequestItems"][TABLE]["Keys"]
        found = [item(key["name"]["S"], key["name"]["S"]) for key in reversed(keys[:7])]
        left = {TABLE: {"Keys": keys[7:]}} if keys[7:] else {}
        return {"Responses": {TABLE: found}, "UnprocessedKeys": left}

    server.answer(seven_at_a_time)
    assert run(ledger.get(KEYS + KEYS)) == [key.name for key in KEYS + KEYS]
    asked = [request.json["RequestItems"][TABLE] for request in server.requests]
    assert all(batch["ConsistentRead"] and len(batch["Keys"]) <= 100 for batch in asked)

    server.answer(lambda r: {"Responses": {}, "UnprocessedKeys": r.json["RequestItems"]})
    with pytest.raises(UnavailableError):
        run(ledger.get(KEYS))


def test_unprocessed_deletions_are_sent_again(ledger, server, run):
    deleted = []

    def ten_at_a_time(request):
        writes = request.json["RequestItems"][TABLE]
        deleted.extend(write["DeleteRequest"]["Key"]["name"]["S"] for write in writes[:10])
        return {"UnprocessedItems": {TABLE: writes[10:]} if writes[10:] else {}}

    server.answer(ten_at_a_time)
    run(ledger.delete(KEYS + KEYS))
    assert sorted(deleted) == sorted(key.name for key in KEYS)
    assert max(len(request.json["RequestItems"][TABLE]) for request in server.requests) == 25


def test_an_empty_page_does_not_end_a_listing(ledger, server, run):
    marks = [{"name": {"S": "a"}}, {"name": {"S": "b"}}]
    server.answer(
        {"Items": [item("a", "1")], "LastEvaluatedKey": marks[0]},
        {"Items": [], "LastEvaluatedKey": marks[1]},
        {"Items": [item("c", "2")]},
    )
    assert run(ledger.rows("g")) == {"a": "1", "c": "2"}
    assert [request.json.get("ExclusiveStartKey") for request in server.requests] == [None, *marks]
    assert all(request.json["ConsistentRead"] for request in server.requests)


def test_a_write_whose_reply_was_lost_is_found_by_reading(ledger, server, run):
    written = VersionedModel()
    server.answer({}, HANG_UP, LOST, {"Item": item("0", written.dump())})
    assert run(update(ledger, KEYS[0], VersionedModel, lambda old: written)) == written
    assert [r.operation for r in server.requests] == ["GetItem", "PutItem", "PutItem", "GetItem"]
    assert server.requests[0].json["ConsistentRead"]


def test_failures_become_our_errors(ledger, server, run):
    for code, kind, words, attempts in [
        ("ProvisionedThroughputExceededException", UnavailableError, TABLE, 5),
        ("ExpiredTokenException", AccessError, "aws sso login", 1),
        ("AccessDeniedException", AccessError, "Allow dynamodb:PutItem", 1),
        ("ResourceNotFoundException", ServiceError, "cmr init", 1),
        ("ValidationException", ServiceError, "ValidationException", 1),
    ]:
        server.answer(json_error(code))
        with pytest.raises(kind, match=words) as raised:
            run(ledger.swap(KEYS[0], None, "x"))
        assert (raised.type, len(server.requests)) == (kind, attempts)
