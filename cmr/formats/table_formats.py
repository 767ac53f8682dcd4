"""Recognising Delta, Iceberg and Hudi tables, in which only a log says which files are current."""

import os
import re
from collections.abc import Collection, Iterable, Iterator
from itertools import chain
from typing import NamedTuple

from cmr.services.interfaces import Store, is_remote

_LOGS = {"_delta_log": "Delta", ".hoodie": "Hudi", "metadata": "Iceberg"}
_UUID = r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
# Anyone may have a folder named `metadata`, so there only Iceberg's own file names count.
_ICEBERG_FILE = (
    rf"(v\d+|\d+-{_UUID})(\.\w+)?\.metadata\.json|snap-\d+[^/]*\.avro|{_UUID}-m\d+\.avro"
    r"|version-hint\.text"
)
_IN_A_LOG = re.compile(rf"/(_delta_log|\.hoodie|metadata(?=/\.?(?:{_ICEBERG_FILE})))/")
_FILES_PROBED = 200  # Within one page of a listing.


class LakehouseTable(NamedTuple):
    folder: str
    log: str
    """The name of the sub-folder that holds its log."""

    @property
    def format(self) -> str:
        return _LOGS[self.log]

    def __str__(self) -> str:
        return f"the {self.format} table {self.folder or '/'}"


def find_table(
    store: Store,
    folder: str,
    urls: Collection[str],
    *,
    wanted: Collection[str] | None = None,
    probed: set[str] | None = None,
) -> LakehouseTable | None:
    """A table that the folder is in or holds, given the URLs found below the folder.

    With `wanted`, only a table that holds one of those files counts. On S3, each parent costs
    three listings of one page, except those in `probed`, to which they are added.
    """
    folders = {folder, *(url.rpartition("/")[0] for url in (urls if wanted is None else wanted))}
    if is_remote(folder):
        unlisted = parents([folder])
    else:  # A local glob lists only what it matches, and a link may lead into a table.
        folders |= {os.path.realpath(path) for path in folders if path}
        unlisted = folders | parents(folders)
    if probed is not None:
        unlisted -= probed
        probed |= unlisted
    roots = folders | parents(folders)
    for url in chain(urls, _probe(store, sorted(unlisted))):
        if (found := _IN_A_LOG.search(url)) and url[: found.start()] in roots:
            return LakehouseTable(url[: found.start()], found[1])
    return None


def listings_above(folders: Iterable[str]) -> int:
    """What `find_table` asks of S3 for these."""
    return len(_LOGS) * len(parents(filter(is_remote, folders)))


def parents(urls: Iterable[str]) -> set[str]:
    """Every folder above any of these, up to the bucket. The local root is the empty string."""
    found: set[str] = set()
    for url in urls:
        parent = url
        while parent and (parent := parent.rpartition("/")[0]) not in found and parent != "s3:/":
            found.add(parent)
    return found


def _probe(store: Store, folders: list[str]) -> Iterator[str]:
    """Some files from wherever those folders would keep a log."""
    logs = (f"{folder}/{name}" for folder in folders for name in _LOGS)
    there = [log for log in logs if is_remote(log) or os.path.isdir(log)]
    return (entry.url for entry in store.peek_all(there, _FILES_PROBED))
