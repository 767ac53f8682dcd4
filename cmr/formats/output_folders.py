"""The stored format of an output folder. docs/output.md describes it, and every release reads it.

Polars takes any file that is not empty for data, so all that we note there is in a file's name.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

from cmr.errors import DataError
from cmr.formats.partitioned_folders import PARTITION_PART, CommitLog
from cmr.protocol.names import JOB_ID
from cmr.services.interfaces import Entry, Span, Store
from cmr.services.records import VersionedModel

SUCCESS = "_SUCCESS"
OUR_PART = re.compile(rf"part-\d+-(?P<job>{JOB_ID})(\.\w+)+")
MARKER = re.compile(r"_cmr\.(?P<format>\d+)_(?P<rest>.*)")
_FORMAT = 2


class Contents(NamedTuple):
    """The output of one job."""

    job: str
    files: list[str]


class _Version1(VersionedModel):
    """What `_SUCCESS` held, when there was no other marker."""

    job: str
    files: list[str]


def is_our_part(path: str) -> bool:
    name = path.rpartition("/")[2]
    return bool(OUR_PART.fullmatch(name) or PARTITION_PART.fullmatch(name))


def part_names(job: str, count: int, suffix: str) -> list[str]:
    digits = max(5, len(str(count)))
    return [f"part-{number:0{digits}}-{job}{suffix}" for number in range(count)]


def marker_name(job: str, count: int, suffix: str) -> str:
    """With no dot in the suffix, or a glob for the part files would match it."""
    return f"_cmr.{_FORMAT}_{job}_{count}{suffix.replace('.', '_')}"


def finished_output(store: Store, files: Mapping[str, Entry]) -> Contents | None:
    """The output that a folder's marker names. If there are two markers, both outputs are whole."""
    if marker := max(filter(MARKER.fullmatch, files), default=None):
        ours = re.fullmatch(rf"_cmr\.{_FORMAT}_({JOB_ID})_(\d{{1,8}})(_\w+)", marker)
        if not ours:
            raise DataError(f"A newer cmr wrote {files[marker].url}. Upgrade this one.")
        return Contents(ours[1], part_names(ours[1], int(ours[2]), ours[3].replace("_", ".")))
    if SUCCESS in files and files[SUCCESS].size:
        try:
            old = _Version1.load(store.get(Span(files[SUCCESS].url)))
        except DataError:  # Another engine's.
            return None
        return Contents(old.job, old.files)
    return None


def files_in(store: Store, folder: str) -> dict[str, Entry]:
    """By their paths within it."""
    return {entry.url.removeprefix(f"{folder}/"): entry for entry in store.walk(folder)}


def writer_of(store: Store, folder: str) -> str | None:
    """The job whose whole output is there."""
    files = files_in(store, folder)
    if (log := CommitLog.of(files)).marker:
        whole = not log.pending and any(log.marker.job in name for name in files if "=" in name)
        return log.marker.job if whole else None
    output = finished_output(store, files)
    return output.job if output and files.keys() >= {*output.files, SUCCESS} else None
