"""Which relative paths `write_files` may give to its files."""

import os
import re
import stat
from collections.abc import Sequence
from contextlib import suppress

from cmr.errors import DataError, MissingError, UsageError
from cmr.formats.hive_paths import LONGEST_NAME_BYTES
from cmr.formats.output_folders import files_in
from cmr.formats.table_formats import parents
from cmr.services.embedded.folder import is_draft, local_errors
from cmr.services.interfaces import Store, is_remote

LONGEST_PATH_BYTES = 1023  # With the folder. S3 and macOS allow hardly more.
_UNUSABLE = re.compile("[\0-\x1f\x7f\ud800-\udfff\ufffe\uffff]")  # S3's listings are XML.


def check_path(path: str, folder: str, workspace: str) -> None:
    """What can be told of one path by itself. The rules are the same on a disk and on S3."""
    names, final = path.split("/"), f"{folder}/{path}"
    if path.startswith("/") or is_remote(path) or ".." in names:
        fault = f"must be relative to {folder}, with no '..' in it"
    elif "" in names or "." in names:
        fault = "is empty, or has a part that is empty or '.'"
    elif _UNUSABLE.search(path):
        fault = "has a control character, or is not valid Unicode"
    elif max(len(name.encode()) for name in names) > LONGEST_NAME_BYTES:
        fault = f"has a name of over {LONGEST_NAME_BYTES} bytes"
    elif len(os.fsencode(final)) > LONGEST_PATH_BYTES:
        fault = f"has over {LONGEST_PATH_BYTES:,} bytes, together with {folder}"
    elif any(map(is_draft, names)):
        fault = "has a name that cmr keeps for its drafts"
    elif workspace.startswith(f"{folder}/") and f"{final}/".startswith(f"{workspace}/"):
        fault = "leads into the workspace"
    else:
        return
    raise UsageError(f"The path {path!r} {fault}.")


def refuse_clashes(paths: Sequence[str]) -> None:
    seen = set[str]()
    for path in paths:
        if path in seen:
            raise DataError(f"More than one record has the path {path!r}.")
        seen.add(path)
    if both := seen & parents(paths):
        inner = _first_within(min(both), paths)
        raise DataError(f"The path {min(both)!r} is both a file and a folder of {inner!r}.")


def replaced_versions(store: Store, folder: str, paths: Sequence[str]) -> dict[str, str]:
    """Of the files that have those paths now. Raises if anything else is in their way."""
    needed = parents(paths) - {""}
    if is_remote(folder):
        old = files_in(store, folder)
        folders = parents(old)
        # Some tools mark a folder with an empty object of the same name.
        others = {name for name, entry in old.items() if entry.size or name not in folders}
    else:
        folders, others = _on_disk(folder, [*sorted(needed), *paths], paths)
        old = {p: entry for p in paths if p in others and (entry := store.stat(f"{folder}/{p}"))}
    if taken := folders.intersection(paths):
        raise UsageError(f"The path {min(taken)!r} is a folder in {folder}. Move that first.")
    if taken := others & needed:
        raise UsageError(
            f"The path {_first_within(min(taken), paths)!r} needs a folder where "
            f"{folder}/{min(taken)} is a file. Move that first."
        )
    return {path: old[path].version for path in paths if path in old}


def _on_disk(folder: str, names: list[str], paths: Sequence[str]) -> tuple[set[str], set[str]]:
    """Those of the names that are folders there, and those that are anything else."""
    folders, others = set[str](), set[str]()
    for name in names:
        with suppress(MissingError), local_errors(url := f"{folder}/{name}"):
            mode = os.lstat(url).st_mode
            if stat.S_ISLNK(mode):
                raise UsageError(
                    f"The path {_first_within(name, paths)!r} could leave {folder}, since {url} "
                    "is a symbolic link."
                )
            (folders if stat.S_ISDIR(mode) else others).add(name)
    return folders, others


def _first_within(name: str, paths: Sequence[str]) -> str:
    return next((path for path in paths if path.startswith(f"{name}/")), name)
