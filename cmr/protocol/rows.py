"""The ledger and the clock for blocking code, which reaches them through `Access.call`."""

import asyncio

from cmr.services.interfaces import LedgerKey
from cmr.services.workspace import Workspace


async def get(workspace: Workspace, key: LedgerKey) -> str | None:
    return (await workspace.ledger.get([key]))[0]


async def swap(workspace: Workspace, key: LedgerKey, old: str | None, new: str) -> bool:
    return await workspace.ledger.swap(key, old, new)


async def group(workspace: Workspace, name: str) -> dict[str, str]:
    return await workspace.ledger.rows(name)


async def delete_group(workspace: Workspace, name: str) -> None:
    await workspace.ledger.delete([LedgerKey(name, row) for row in await group(workspace, name)])


async def now(workspace: Workspace) -> float:
    return workspace.now()


async def back_off(workspace: Workspace, failures: int) -> None:
    await asyncio.sleep(workspace.random.uniform(0, min(0.002 * 2**failures, 1)))
