"""Which files a folder or a glob takes, and which names it passes over.

Here a folder's name ends with a slash, since some markers are folders and some are files.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property

Skips = Callable[[str], bool]

_NAMES = re.compile(r"[^/]*/|[^/]+")
_MARKER = re.compile(
    r"_SUCCESS|_cmr\.[^/]*/?|\.cmr/|\.cmr-draft-.*|_metadata|_common_metadata"
    r"|_(committed|started)_[^./]*|_temporary/|_spark_metadata/|\..*\.crc|.*_\$folder\$|\.DS_Store"
)


def is_marker(name: str) -> bool:
    """Whether it is known to hold no data: ours, Hadoop's, Spark's, Databricks' or macOS's."""
    return bool(_MARKER.fullmatch(name))


def is_hidden(name: str) -> bool:
    return name.startswith(".") or is_marker(name)


def is_hidden_in_hadoop(name: str) -> bool:
    """The rule by which Spark, Hive and the rest mark what is not part of a table."""
    return is_hidden(name) or (name.startswith("_") and "=" not in name)


@dataclass(frozen=True)
class Search:
    """The files below a folder whose paths, or whose folders' paths, match some globs."""

    folder: str
    globs: tuple[str, ...]
    skips: Skips
    """Which names are left out by a folder, `*` and `**`."""

    def __str__(self) -> str:
        return "/".join((self.folder, *self.globs))

    @cached_property
    def _prefix(self) -> str:
        return f"{self.folder.rstrip('/')}/"

    def matches(self, url: str) -> bool:
        names = _NAMES.findall(url.removeprefix(self._prefix))
        return url.startswith(self._prefix) and self._match(self.globs, names)

    def takes_whole(self, folder: str) -> bool:
        """Whether it takes a file in that folder whatever the file's name."""
        return self.matches(f"{folder}/\0")

    def skipping_only_markers(self) -> "Search":
        return replace(self, skips=is_marker)

    def _match(self, globs: Sequence[str], names: Sequence[str]) -> bool:
        if not globs or not names:
            return not globs and not any(map(self.skips, names))
        wanted, name = globs[0], names[0]
        if wanted == "**":
            return self._match(globs[1:], names) or (
                not self.skips(name) and self._match(globs, names[1:])
            )
        # As in a shell, a glob takes a hidden name only by spelling out its `.` or `_`.
        asked = name[0] in "._" and wanted.startswith(name[0])
        skipped = self.skips(name) if wanted == "*" else is_hidden(name) and not asked
        name = name.removesuffix("/")
        fits = name == wanted or (fnmatchcase(name, wanted) and not skipped)
        return fits and self._match(globs[1:], names[1:])
