"""What a job may replace in its output folder."""

import re
from collections.abc import Iterable

from cmr.errors import UsageError
from cmr.formats.output_folders import MARKER, OUR_PART, SUCCESS, files_in
from cmr.formats.partitioned_folders import PARTITION_PART, is_in_log
from cmr.formats.table_formats import find_table
from cmr.protocol import jobs
from cmr.protocol.names import JOB_ID
from cmr.services.interfaces import Entry, Store, is_remote
from cmr.task.request import Access

DATA_FILE = re.compile(r"part-.*|\d+_\d+.*|.*\.(parquet|orc|avro|[ct]sv|jsonl|ndjson)(\.\w+)?")


def old_output(
    access: Access, folder: str, job: str, *, overwrite: bool, look_above: bool = False
) -> dict[str, Entry]:
    """The files that others have put in the folder, by name. Raises if the job may not write."""
    found = files_of_destination(access.store, folder, look_above=look_above)
    visible = [name for name in found if not name.startswith(".") and job not in name]
    if any(map(is_in_log, visible)):
        raise UsageError(
            f"{folder} holds a partitioned output. Pass partition_by, or delete it first."
        )
    if not overwrite and visible and not _are_leftovers(access, found, visible):
        raise holds_files(folder, visible)
    if any(map(PARTITION_PART.fullmatch, visible)):
        raise UsageError(
            f"{folder} is a partition of a larger output. Write to that, with partition_by and "
            'overwrite="partitions".'
        )
    if foreign := [name for name in visible if would_mix(name)]:
        raise UsageError(
            f"{folder} holds {min(foreign)}, which cmr did not write as that folder's output and "
            "so will not delete. It would be mixed with the new output. Move it, or choose "
            "another folder."
        )
    return {name: found[name] for name in visible}


def files_of_destination(store: Store, folder: str, *, look_above: bool) -> dict[str, Entry]:
    refuse_a_file(store, folder, "part files")
    found = files_in(store, folder)
    if look_above and (table := find_table(store, folder, [e.url for e in found.values()])):
        raise UsageError(
            f"{folder} is part of {table}, or holds it. Its readers would never see files that "
            "were put there. Choose another folder."
        )
    return found


def holds_files(folder: str, names: Iterable[str], option: str = "overwrite=True") -> UsageError:
    return UsageError(
        f"{folder} already holds files, such as {min(names, key=_marker_last)}. "
        f"Choose another folder, or pass {option}."
    )


def refuse_a_file(store: Store, folder: str, contents: str) -> None:
    if (entry := store.stat(folder)) and (entry.size or not is_remote(folder)):
        raise UsageError(f"{folder} is a file. Output goes to a folder of {contents}.")


def _marker_last(name: str) -> tuple[bool, str]:
    return name.startswith("_"), name


def would_mix(name: str) -> bool:
    """Whether a reader of the folder would take it for data."""
    *folders, file = name.split("/")
    if any(part.startswith((".", "_")) and "=" not in part for part in (*folders, file)):
        return False
    return bool(folders or (DATA_FILE.fullmatch(file) and not OUR_PART.fullmatch(file)))


def _are_leftovers(access: Access, found: Iterable[str], visible: list[str]) -> bool:
    """Whether they are all of this job, or of jobs that were cut off as they published."""
    markers = [name for name in found if MARKER.fullmatch(name)]
    if not all(name in markers or OUR_PART.fullmatch(name) for name in {*visible} - {SUCCESS}):
        return False
    if SUCCESS in visible and not markers:
        return False
    for writer in {id for name in visible for id in re.findall(JOB_ID, name)}:
        row = access.call(jobs.find, writer)
        whole = any(writer in name for name in markers)
        taken_over = row and row.failure and row.failure.kind == "lost"
        if row is None or row.state == "succeeded" or (whole and not taken_over):
            return False
    return True
