"""Stored tables that outlive their workspace.

Their files are in the store, but which version is current is in the ledger, which goes. So those
rows are set down in a file, and put back when a workspace is made in the same place.
"""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from cmr.services.interfaces import TABLES, LedgerKey, Span
from cmr.services.records import VersionedModel
from cmr.services.routing import RoutingStore
from cmr.services.workspace import open_workspace

"""GridBatch's group of rows, and its folder."""


class KeptTables(VersionedModel):
    rows: dict[str, str]


def kept_url(workspace: str) -> str:
    return f"{workspace}/kept-tables.json"


def restore_in(url: str) -> None:
    store = RoutingStore()

    async def restore() -> None:
        async with open_workspace(url) as workspace:
            for name, text in KeptTables.load(store.get(Span(kept_url(url)))).rows.items():
                await workspace.ledger.swap(LedgerKey(TABLES, name), None, text)

    if store.stat(kept_url(url)):
        with ThreadPoolExecutor(1) as thread:  # The caller may be in a notebook's event loop.
            thread.submit(asyncio.run, restore()).result()
        store.delete([kept_url(url)])
