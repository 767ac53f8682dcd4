"""Listing partitioned outputs as they were at one moment, even while a job replaces them."""

from collections import defaultdict
from collections.abc import Callable, Collection
from itertools import takewhile
from typing import NamedTuple

from cmr.connectors.globs import Search
from cmr.errors import ChangedError, DataError
from cmr.formats.hive_paths import pairs_in
from cmr.formats.output_folders import SUCCESS
from cmr.formats.partitioned_folders import LOG, CommitLog, is_in_log, root_of
from cmr.services.interfaces import Entry, Store

_MOST_LISTINGS = 10
_MOST_LOG_FILES = 1000


class Committed(NamedTuple):
    entries: list[Entry]
    strays: set[str]
    """Files beside the partitions, which are no part of the output."""
    key_types: set[tuple[str, str]]
    """Each partition column, with the type that it was written from."""


def committed(
    store: Store, search: Search, entries: list[Entry], list_again: Callable[[], list[Entry]]
) -> Committed:
    """What was listed, less the files that the logs of partitioned outputs make void."""
    first = takewhile(lambda entry: "=" not in entry.url.removeprefix(search.folder), entries)
    before = {entry.url for entry in first if entry.url.rpartition("/")[0].endswith(f"/{LOG}")}
    for _ in range(_MOST_LISTINGS):
        roots = {root for entry in entries if (root := root_of(entry.url)) is not None}
        logs = store.peek_all((f"{root}/{LOG}" for root in sorted(roots)), _MOST_LOG_FILES)
        # A listing takes time. It is of one moment only if no log changed while it was made.
        if (after := {entry.url for entry in logs}) == before:
            return _without_void(search, entries, after)
        before, entries = after, list_again()
    raise ChangedError(f"{search} kept changing while it was listed. Try again.")


def _without_void(search: Search, entries: list[Entry], logs: Collection[str]) -> Committed:
    below: dict[str, set[str]] = defaultdict(set)
    for url in logs:
        root, _, name = url.rpartition(f"/{LOG}/")
        below[root].add(f"{LOG}/{name}")
    for entry in entries if below else ():
        root = entry.url
        while root := root.rpartition("/")[0]:
            if root in below:
                below[root].add(entry.url[len(root) + 1 :])
    void, strays, key_types = set[str](), set[str](), set[tuple[str, str]]()
    for root, names in below.items():
        log = CommitLog.of(names)
        hidden = log.void(names)
        void |= {f"{root}/{name}" for name in hidden}
        left = {name for name in names - hidden if not is_in_log(name) and name != SUCCESS}
        if log.marker:
            if search.takes_whole(root):
                strays |= {f"{root}/{name}" for name in left if "/" not in name}
            pairs = pairs_in(max(left, key=lambda n: n.count("="), default="").rpartition("/")[0])
            key_types |= set(zip(dict(pairs), log.marker.types, strict=False))
        elif log.pending and not left:
            raise DataError(f"{root} is an unfinished output. Wait for its job, or resume it.")
    void |= strays
    return Committed([entry for entry in entries if entry.url not in void], strays, key_types)
