"""Stored tables and bookmarks, which outlive their workspace.

Their files are in the store, but which version is current is in the ledger, which goes. So those
rows are set down in a file, and put back when a workspace is made in the same place.
"""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from pydantic import Field

from cmr.services.interfaces import BOOKMARKS, TABLES, LedgerKey, Span
from cmr.services.records import VersionedModel
from cmr.services.routing import RoutingStore
from cmr.services.workspace import open_workspace


class KeptTables(VersionedModel):
    rows: dict[str, str]
    bookmarks: dict[str, str] = Field(default_factory=dict)


def kept_url(workspace: str) -> str:
    return f"{workspace}/kept-tables.json"


def restore_in(url: str) -> None:
    store = RoutingStore()

    async def restore() -> None:
        async with open_workspace(url) as workspace:
            kept = KeptTables.load(store.get(Span(kept_url(url))))
            for group, rows in ((TABLES, kept.rows), (BOOKMARKS, kept.bookmarks)):
                for name, text in rows.items():
                    await workspace.ledger.swap(LedgerKey(group, name), None, text)

    if store.stat(kept_url(url)):
        with ThreadPoolExecutor(1) as thread:  # The caller may be in a notebook's event loop.
            thread.submit(asyncio.run, restore()).result()
        store.delete([kept_url(url)])
