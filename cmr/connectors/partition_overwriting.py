"""What a job may replace in a partitioned folder."""

import os
import re
import sys
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from cmr.connectors.globs import is_hidden_in_hadoop, is_marker
from cmr.connectors.overwriting import DATA_FILE, files_of_destination, holds_files, would_mix
from cmr.errors import DataError, UsageError
from cmr.formats.hive_paths import pairs_in
from cmr.formats.output_folders import MARKER, is_our_part
from cmr.formats.partitioned_folders import (
    LOG,
    CommitLog,
    CommitMarker,
    pending_name,
    replaced,
    root_of,
)
from cmr.formats.table_formats import parents
from cmr.protocol import jobs
from cmr.services.interfaces import Entry, is_remote
from cmr.task.request import Access

_FORMATS = re.compile(r"\.(parquet|orc|avro|csv|tsv|json)l?(\.\w+)?$")


class PartitionedFolder(NamedTuple):
    """A partitioned folder as a job finds it. Its files are by their paths within it."""

    folder: str
    files: dict[str, Entry]
    """The files that are part of the output, without the leftovers."""
    leftovers: list[Entry]
    """What a job that was cut off had yet to delete, or had written and not committed."""
    pending: list[str]
    marker: CommitMarker | None

    @classmethod
    def of(
        cls, access: Access, folder: str, job: str, *, look_above: bool = False
    ) -> "PartitionedFolder":
        found = files_of_destination(access.store, folder, look_above=look_above)
        # Some tools mark a folder on S3 with an empty object of the same name.
        folders = parents(found)
        found = {name: e for name, e in found.items() if job not in name and name not in folders}
        log = CommitLog.of(found)
        void, pending = log.void(found), set(map(pending_name, log.pending))
        leftovers = set(filter(_is_deletable, void))
        files = {name: found[name] for name in found.keys() - leftovers - pending}
        return cls(
            folder, files, [found[n] for n in sorted(leftovers)], sorted(log.pending), log.marker
        )

    def require_empty(self, access: Access) -> None:
        visible = [name for name in self.files if not name.startswith(".")]
        # A job that this workspace does not know may still be running.
        visible += [pending_name(job) for job in self.pending if not access.call(jobs.find, job)]
        if visible:
            raise holds_files(self.folder, visible, 'overwrite=True or overwrite="partitions"')

    def require_only_ours(self, keys: Sequence[str]) -> None:
        """Refuse data files that cmr did not write as this folder's output or as its partitions."""

        def is_replaceable(name: str) -> bool:
            own = root_of(f"{self.folder}/{name}") == self.folder or "/" not in name
            return is_our_part(name) and (own or _is_partitioned_by(name, keys))

        if foreign := [name for name in self._data() if not is_replaceable(name)]:
            raise UsageError(
                f"{self.folder} holds {min(foreign)}, which cmr did not write as that folder's "
                'output and so will not delete. Move it, or pass overwrite="partitions" to replace '
                "only the partitions that are written."
            )

    def require_layout(self, keys: Sequence[str], suffix: str) -> None:
        ours = _FORMATS.search(suffix)
        for name in sorted(self._data()):
            theirs = _FORMATS.search(name)
            if not _is_partitioned_by(name, keys):
                problem = f"is not partitioned by {', '.join(keys)}"
            elif ours and theirs and ours[1] != theirs[1]:
                problem = f"does not hold {ours[0]} files"
            else:
                continue
            raise UsageError(
                f'{self.folder} {problem}: it has {name}. overwrite="partitions" needs the layout '
                "that is there. Keep to it, or choose another folder."
            )

    def types_with(self, keys: Sequence[str], types: Sequence[str]) -> tuple[str, ...]:
        """The key types that hold both the new values and the values that stay."""
        olds = self.marker.types if self.marker and any(self._data()) else ()
        if not (olds and types):
            return tuple(types or olds)
        return tuple(self._wider(*each) for each in zip(keys, olds, types, strict=True))

    def _wider(self, key: str, old: str, new: str) -> str:
        if old == new:
            return old
        if "Int" in old and "Int" in new and "UInt64" not in (old, new):
            return "Int64"
        if "UInt" in old and "UInt" in new:
            return "UInt64"
        raise UsageError(
            f"{self.folder} is partitioned by {key!r} as {old}, and this table has it as "
            f"{new}. Cast it, or replace the whole output with overwrite=True."
        )

    def replaced_by(self, marker: CommitMarker, new: Collection[str]) -> list[Entry]:
        self._refuse_folded_names(new, marker)
        names = sorted(replaced(self.files, marker, new))
        self._refuse_links([*new, *names])
        if unknown := [n for n in names if would_mix(n) and not _is_deletable(n)]:
            raise UsageError(
                f"{self.folder} holds {unknown[0]}, which is not known to be a part file, so cmr "
                "will not delete it. It would be mixed with the new rows. Move it."
            )
        return [self.files[name] for name in names if _is_deletable(name)]

    def _data(self) -> Iterable[str]:
        return (n for n in self.files if would_mix(n) or (is_our_part(n) and "/" not in n))

    def _refuse_links(self, names: Iterable[str]) -> None:
        """A symbolic link leads outside the folder, or to another partition."""
        for name in () if is_remote(self.folder) else sorted(parents(names) - {""}):
            if os.path.islink(path := f"{self.folder}/{name}"):
                raise UsageError(
                    f"{path} is a symbolic link, so cmr will not replace the files in it. "
                    "Remove the link, or put a folder in its place."
                )

    def _refuse_folded_names(self, new: Collection[str], marker: CommitMarker) -> None:
        """A Mac's disk takes `k=a` and `k=A` for one folder, which would change a value."""
        if sys.platform != "darwin" or is_remote(self.folder):
            return
        seen: dict[str, str] = {}
        for folder in sorted(parents([*new, *self._data()])):
            other = seen.setdefault(unicodedata.normalize("NFD", folder).casefold(), folder)
            if other != folder:
                raise DataError(f"On this disk, {other} and {folder} would be one folder.")


def _is_partitioned_by(name: str, keys: Sequence[str]) -> bool:
    pairs = pairs_in(name.rpartition("/")[0])
    return [key for key, _ in pairs] == [*keys] and name.count("/") == len(keys)


def _is_deletable(name: str) -> bool:
    """Data files and markers in partitions, and our own beside them. The user's others stay."""
    *folders, file = name.split("/")
    in_a_log = folders[-1:] == [LOG]
    if not all("=" in f and not f.startswith(".") for f in (folders[:-1] if in_a_log else folders)):
        return False
    if in_a_log or not folders:
        return in_a_log or is_our_part(file) or bool(MARKER.fullmatch(file))
    return is_marker(file) or (bool(DATA_FILE.fullmatch(file)) and not is_hidden_in_hadoop(file))
