"""Stored tables and bookmarks, which outlive their workspace.

Their files are in the store, but which version is current is in the ledger, which goes. So those
rows are saved to a file, and put back when a workspace is made in the same place.
"""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from pydantic import Field

from cmr.services.interfaces import BOOKMARKS, TABLES, LedgerKey, Span, Store
from cmr.services.records import VersionedModel
from cmr.services.routing import RoutingStore
from cmr.services.workspace import open_workspace


class KeptTables(VersionedModel):
    rows: dict[str, str]
    bookmarks: dict[str, str] = Field(default_factory=dict)


def kept_url(workspace: str) -> str:
    return f"{workspace}/kept-tables.json"


def save(store: Store, workspace: str, tables: dict[str, str], bookmarks: dict[str, str]) -> None:
    url = kept_url(workspace)
    if store.stat(url):  # If `restore` was cut short, the file has rows that the ledger lacks.
        earlier = KeptTables.load(store.get(Span(url)))
        tables, bookmarks = earlier.rows | tables, earlier.bookmarks | bookmarks
    if tables or bookmarks:
        store.put(url, KeptTables(rows=tables, bookmarks=bookmarks).dump().encode())


def restore(url: str) -> None:
    store = RoutingStore()

    async def put_back() -> None:
        async with open_workspace(url) as workspace:
            kept = KeptTables.load(store.get(Span(kept_url(url))))
            for group, rows in ((TABLES, kept.rows), (BOOKMARKS, kept.bookmarks)):
                for name, text in rows.items():
                    await workspace.ledger.swap(LedgerKey(group, name), None, text)

    if store.stat(kept_url(url)):
        with ThreadPoolExecutor(1) as thread:  # The caller may be in a notebook's event loop.
            thread.submit(asyncio.run, put_back()).result()
        store.delete([kept_url(url)])
