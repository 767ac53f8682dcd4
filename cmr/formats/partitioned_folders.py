"""The stored format of a partitioned output. docs/output.md describes it.

Empty files in the root's log say which part files count. While a job is pending and has no marker,
its own do not. Once it has both, those that it replaces do not. So the marker is the one commit.
"""

import datetime as dt
import re
from collections.abc import Collection, Hashable, Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from cmr.errors import DataError
from cmr.formats.hive_paths import pairs_in
from cmr.protocol.names import JOB_ID

LOG = "_cmr.3"
PARTITION_PART = re.compile(rf"part-\d+-(?P<job>{JOB_ID})-k(?P<keys>\d+)(\.\w+)+")
_IN_A_LOG = re.compile(r"(?P<root>.*)/(?P<log>_cmr\.\d+)/[^/]*", re.DOTALL)
_PENDING = re.compile(rf"{re.escape(LOG)}/({JOB_ID})_pending")
_MARKER = re.compile(rf"{re.escape(LOG)}/({JOB_ID})_(all|partitions)_([\w-]*)")


class CommitMarker(NamedTuple):
    job: str
    replaces_all: bool
    types: tuple[str, ...]
    """Of the partition columns, whose values the folders hold only as text. Empty if unknown."""

    @property
    def name(self) -> str:
        scope = "all" if self.replaces_all else "partitions"
        return f"{LOG}/{self.job}_{scope}_{'-'.join(self.types)}"


class CommitLog(NamedTuple):
    pending: frozenset[str]
    """The jobs that have begun to publish, and not finished."""
    marker: CommitMarker | None
    """The last commit."""

    @classmethod
    def of(cls, names: Iterable[str]) -> "CommitLog":
        """From the paths of files within the root."""
        names = [name for name in names if is_in_log(name)]
        pending = frozenset(found[1] for found in map(_PENDING.fullmatch, names) if found)
        markers = [
            CommitMarker(found[1], found[2] == "all", tuple(filter(None, found[3].split("-"))))
            for found in map(_MARKER.fullmatch, names)
            if found
        ]
        return cls(pending, max(markers, key=lambda m: (m.job in pending, m.job), default=None))

    def void(self, names: Collection[str]) -> set[str]:
        """Those of the root's files that do not count, but for the notes of pending jobs."""
        marker = self.marker
        uncommitted = self.pending - {marker and marker.job}
        void = {name for name in names if _job_of(name) in uncommitted} if uncommitted else set()
        if marker and marker.job in self.pending:
            own = {name for name in names if _job_of(name) == marker.job}
            void |= replaced(names, marker, own) - own - {marker.name}
        return void


def replaced(names: Iterable[str], marker: CommitMarker, new: Iterable[str]) -> set[str]:
    """The files whose place a job's new ones take."""
    written = {partition_of(name, marker.types) for name in new}

    def is_replaced(name: str) -> bool:
        if is_in_log(name):
            return bool(_MARKER.fullmatch(name))
        if marker.replaces_all:  # The job found no foreign data, so any here is newer and stays.
            return bool(re.search(rf"{JOB_ID}|/[._][^/]*$", name))
        return partition_of(name, marker.types) in written

    return set(filter(is_replaced, names))


def partition_of(name: str, types: Sequence[str]) -> Hashable:
    """Equal for files of one partition, however their folders are spelt."""
    folders = "/".join(name.split("/")[:-1][: len(types)])
    return tuple(
        (key, text and _value(text, kind))
        for (key, text), kind in zip(pairs_in(folders), types, strict=False)
    )


def _value(text: str, kind: str) -> Hashable:
    if text == "NULL" and kind != "String":  # DuckDB has spelt null so. To Spark it is text.
        return None
    with suppress(ValueError):
        if "Int" in kind:
            return int(text)
        if kind == "Date":
            return dt.date(*map(int, text.split("-", 2))) if text.count("-") == 2 else text
        if kind.startswith("Datetime"):
            return dt.datetime.fromisoformat(text)
    return text.lower() if kind == "Boolean" else text


def pending_name(job: str) -> str:
    return f"{LOG}/{job}_pending"


def part_name(job: str, number: int, count: int, keys: int, suffix: str) -> str:
    """The name holds the number of keys, so that a reader of one partition can find the root."""
    return f"part-{number:0{max(5, len(str(count)))}}-{job}-k{keys}{suffix}"


def is_in_log(name: str) -> bool:
    return name.startswith(f"{LOG}/")


def root_of(url: str) -> str | None:
    """The partitioned output that this is a part file of, or in the log of."""
    if part := PARTITION_PART.fullmatch(url.rpartition("/")[2]):
        root, *folders, _ = url.rsplit("/", int(part["keys"]) + 1)
        return root if all("=" in name for name in folders) else None
    if "/_cmr." in url and (found := _IN_A_LOG.fullmatch(url)):
        if found["log"] != LOG:
            raise DataError(f"A newer cmr wrote {url}. Upgrade this one.")
        return found["root"]
    return None


def _job_of(name: str) -> str | None:
    part = PARTITION_PART.fullmatch(name.rpartition("/")[2])
    return part["job"] if part else None
