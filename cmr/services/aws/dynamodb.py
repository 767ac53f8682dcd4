"""The ledger on one DynamoDB table.

An item's key is `group` and `name`. It holds either `text` or `members`. Expressions reach every
attribute through a placeholder, since DynamoDB reserves these words.
"""

from collections.abc import Sequence
from typing import Any

from cmr.services import meter
from cmr.services.aws.calls import call, in_batches, submit_all
from cmr.services.interfaces import LedgerKey

Item = dict[str, Any]

_READ_BATCH_ITEMS = 100
_WRITE_BATCH_ITEMS = 25


class DynamoLedger:
    def __init__(self, client: Any, table: str) -> None:
        self._client = client
        self._table = table

    async def get(self, keys: Sequence[LedgerKey]) -> list[str | None]:
        return [item["text"]["S"] if "text" in item else None for item in await self._items(keys)]

    async def swap(self, key: LedgerKey, old: str | None, new: str) -> bool:
        condition: dict[str, Any] = {"ConditionExpression": "attribute_not_exists(#text)"}
        if old is not None:
            condition["ConditionExpression"] = "#text = :old"
            condition["ExpressionAttributeValues"] = {":old": {"S": old}}
        meter.count(ledger_write_units=meter.write_units(max(len(old or ""), len(new))))
        reply = await self._call(
            "PutItem",
            ignore=("ConditionalCheckFailedException",),
            TableName=self._table,
            Item=_address(key) | {"text": {"S": new}},
            ExpressionAttributeNames={"#text": "text"},
            **condition,
        )
        return reply is not None

    async def add(self, key: LedgerKey, member: int) -> set[int]:
        meter.count(ledger_write_units=1)
        reply = await self._call(
            "UpdateItem",
            TableName=self._table,
            Key=_address(key),
            UpdateExpression="ADD #members :member",
            ExpressionAttributeNames={"#members": "members"},
            ExpressionAttributeValues={":member": {"NS": [str(member)]}},
            ReturnValues="ALL_NEW",
        )
        return _members(reply["Attributes"])

    async def members(self, keys: Sequence[LedgerKey]) -> list[set[int]]:
        return [_members(item) for item in await self._items(keys)]

    async def rows(self, group: str) -> dict[str, str]:
        request: dict[str, Any] = {
            "TableName": self._table,
            "KeyConditionExpression": "#group = :group",
            "ExpressionAttributeNames": {"#group": "group"},
            "ExpressionAttributeValues": {":group": {"S": group}},
            "ConsistentRead": True,
        }
        items = []
        while True:
            page = await self._call("Query", **request)
            items += page["Items"]
            meter.count(ledger_read_units=meter.read_units(sum(map(_size, page["Items"]))))
            if not page.get("LastEvaluatedKey"):
                return {item["name"]["S"]: item["text"]["S"] for item in items if "text" in item}
            request["ExclusiveStartKey"] = page["LastEvaluatedKey"]

    async def delete(self, keys: Sequence[LedgerKey]) -> None:
        async def submit(batch: list[LedgerKey]) -> list[LedgerKey]:
            deletions = [{"DeleteRequest": {"Key": _address(key)}} for key in batch]
            reply = await self._call("BatchWriteItem", RequestItems={self._table: deletions})
            left = reply.get("UnprocessedItems", {}).get(self._table, [])
            return [_key(deletion["DeleteRequest"]["Key"]) for deletion in left]

        meter.count(ledger_write_units=len(keys))
        await submit_all(_batches(keys, _WRITE_BATCH_ITEMS), submit, f"The table {self._table}")

    async def _items(self, keys: Sequence[LedgerKey]) -> list[Item]:
        """Each key's item, which is empty if there is none."""
        if len(keys) == 1:
            reply = await self._call(
                "GetItem", TableName=self._table, Key=_address(keys[0]), ConsistentRead=True
            )
            return _charged([reply.get("Item", {})])
        found: dict[LedgerKey, Item] = {}

        async def submit(batch: list[LedgerKey]) -> list[LedgerKey]:
            wanted = {"Keys": [_address(key) for key in batch], "ConsistentRead": True}
            reply = await self._call("BatchGetItem", RequestItems={self._table: wanted})
            found.update({_key(item): item for item in reply["Responses"].get(self._table, [])})
            left = reply.get("UnprocessedKeys", {}).get(self._table, {})
            return [_key(address) for address in left.get("Keys", [])]

        await submit_all(_batches(keys, _READ_BATCH_ITEMS), submit, f"The table {self._table}")
        return _charged([found.get(key, {}) for key in keys])

    async def _call(self, operation: str, **request: Any) -> Any:
        return await call(self._client, f"dynamodb:{operation}", self._table, **request)


def _batches(keys: Sequence[LedgerKey], size: int) -> list[list[LedgerKey]]:
    """DynamoDB refuses a batch that names a key twice."""
    return in_batches(list(dict.fromkeys(keys)), size)


def _charged(items: list[Item]) -> list[Item]:
    meter.count(ledger_read_units=sum(meter.read_units(_size(item)) for item in items))
    return items


def _size(item: Item) -> int:
    """A set counts as nothing, since a tally's shard is well within one unit."""
    return len(item["text"]["S"]) if "text" in item else 0


def _address(key: LedgerKey) -> Item:
    return {"group": {"S": key.group}, "name": {"S": key.name}}


def _key(item: Item) -> LedgerKey:
    return LedgerKey(item["group"]["S"], item["name"]["S"])


def _members(item: Item) -> set[int]:
    return {int(member) for member in item.get("members", {}).get("NS", [])}
