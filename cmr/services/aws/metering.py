"""Counting each HTTP request of a boto3 or aioboto3 client, its own retries included."""

from typing import Any

from cmr.services import meter

_LEDGER_READS = ("GetItem", "BatchGetItem", "Query")


def metered(client: Any) -> Any:
    client.meta.events.register("before-send", _count_request)
    client.meta.events.register("after-call.sqs.ReceiveMessage", _count_large_reply)
    client.meta.events.register("after-call.s3.GetObject", _count_bytes_read)
    return client


def _count_request(request: Any, event_name: str, **_: Any) -> None:
    service, operation = event_name.split(".")[1:]
    size_bytes = int(request.headers.get("Content-Length", 0))
    if service == "sqs":
        meter.count(queue_requests=1, queue_units=meter.units(size_bytes, meter.QUEUE_UNIT_BYTES))
    elif service == "dynamodb":  # Its units depend on the items, which the ledger counts.
        reads = operation in _LEDGER_READS
        meter.count(ledger_reads=reads, ledger_writes=not reads)
    elif operation.startswith(("Get", "Head")):
        meter.count(store_reads=1)
    elif operation.startswith(("Delete", "Abort")):
        meter.count(store_deletes=1)
    else:
        meter.count(store_writes=1, bytes_written=size_bytes)


def _count_large_reply(parsed: Any, **_: Any) -> None:
    size_bytes = sum(len(message["Body"]) for message in parsed.get("Messages", []))
    meter.count(queue_units=meter.units(size_bytes, meter.QUEUE_UNIT_BYTES) - 1)


def _count_bytes_read(parsed: Any, **_: Any) -> None:
    meter.count(bytes_read=parsed.get("ContentLength", 0))
