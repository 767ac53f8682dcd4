"""From the paths that a user gave to the files that they mean."""

import glob
import os
import re
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import islice, takewhile
from typing import TypeVar

from cmr.dataflow.builder import Builder
from cmr.dataflow.publish import MARKER, OUR_PART, Success
from cmr.errors import AccessError, DataError, MissingError, UsageError
from cmr.services.interfaces import Entry, Span, Store, is_remote
from cmr.services.routing import absolute

T = TypeVar("T")
Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_WILDCARD = re.compile(r"[*?[]")
_PROGRESS_SECONDS = 2
_MANY_NEIGHBOURS = 20
_LISTED_IN_THE_TIME_OF_A_REQUEST = 100


def patterns(paths: Paths) -> tuple[str, ...]:
    several = isinstance(paths, Iterable) and not isinstance(paths, str | bytes)
    given = list(paths) if several else [paths]  # type: ignore[arg-type]
    if not given:
        raise UsageError("The list of input paths is empty.")
    for path in given:
        if not isinstance(path, str | os.PathLike):
            raise UsageError(f"An input is a file, a folder or a glob, not {path!r}.")
    return tuple(map(absolute, given))  # type: ignore[arg-type]


@dataclass(frozen=True)
class Listing:
    entries: list[Entry]
    """In path order, each once."""
    root: str
    """The deepest folder that holds everything that the user named."""


def list_files(builder: Builder, wanted: Sequence[str]) -> Listing:
    store = builder.access.store
    found: dict[str, Entry] = {}
    folders = []
    listed = _list_neighbours(store, wanted)
    for pattern in with_progress(wanted, "paths looked up"):
        if entry := listed.get(pattern) or store.stat(pattern):
            found[entry.url] = entry
            folders.append(pattern.rpartition("/")[0])
            continue
        search, entries = _search(store, pattern)
        builder.input_patterns[pattern] = search.matches
        found |= {entry.url: entry for entry in _data_files(store, search, entries)}
        folders.append(search.folder)
    levels = zip(*(folder.split("/") for folder in set(folders)), strict=False)
    shared = takewhile(lambda names: len(set(names)) == 1, levels)
    return Listing([found[url] for url in sorted(found)], "/".join(names[0] for names in shared))


def _list_neighbours(store: Store, wanted: Sequence[str]) -> dict[str, Entry]:
    """Where many objects of one folder are named, a listing is quicker than a request for each."""
    listed: dict[str, Entry] = {}
    counts = Counter(path.rpartition("/")[0] for path in wanted if is_remote(path))
    for folder, count in counts.items():
        if count >= _MANY_NEIGHBOURS:
            with suppress(AccessError):  # Reading may be allowed where listing is not.
                some = islice(store.walk(folder), count * _LISTED_IN_THE_TIME_OF_A_REQUEST)
                listed |= {entry.url: entry for entry in some}
    return listed


def with_progress(items: Iterable[T], what: str) -> Iterator[T]:
    """Says how far it has got, but only once that has been slow."""
    due = time.monotonic() + _PROGRESS_SECONDS
    for count, item in enumerate(items, 1):
        if time.monotonic() >= due:
            print(f"cmr: {count:,} {what}", file=sys.stderr)
            due = time.monotonic() + _PROGRESS_SECONDS
        yield item


@dataclass(frozen=True)
class _Search:
    """The files below a folder whose paths, or whose folders' paths, match some globs."""

    folder: str
    globs: tuple[str, ...] = ()

    def __str__(self) -> str:
        return "/".join((self.folder, *self.globs))

    @cached_property
    def _prefix(self) -> str:
        return f"{self.folder.rstrip('/')}/"

    def matches(self, url: str) -> bool:
        names = url.removeprefix(self._prefix).split("/")
        return url.startswith(self._prefix) and _match(self.globs, names)

    def takes_whole(self, folder: str) -> bool:
        """Whether it takes a file in that folder whatever the file's name."""
        return self.matches(f"{folder}/\0")


def _match(globs: Sequence[str], names: Sequence[str]) -> bool:
    if not globs or not names:
        return not globs and not any(map(_is_hidden, names))
    wanted, name = globs[0], names[0]
    if wanted == "**":
        return _match(globs[1:], names) or (not _is_hidden(name) and _match(globs, names[1:]))
    shy = _is_hidden(name) if wanted == "*" else name.startswith(".") and wanted[:1] != "."
    fits = name == wanted or (fnmatchcase(name, wanted) and not shy)
    return fits and _match(globs[1:], names[1:])


def _is_hidden(name: str) -> bool:
    """Hadoop's rule, by which Spark, Hive and the rest mark what is not data."""
    bookkeeping = name.startswith("_") and "=" not in name
    return bookkeeping or name.startswith(".") or name.endswith("_$folder$")


def _search(store: Store, pattern: str) -> tuple[_Search, list[Entry]]:
    """A name with wildcards in it is a glob only if no folder has that very name."""
    what = f"files listed for {pattern}"
    entries = list(with_progress(store.walk(pattern), what))
    names = pattern.split("/")
    wild = [
        number
        for number, name in enumerate(names)
        if _WILDCARD.search(name) and not os.path.isdir("/".join(names[: number + 1]))
    ]
    if entries or not wild:
        return _Search(pattern), entries
    search = _Search("/".join(names[: wild[0]]) or "/", tuple(names[wild[0] :]))
    candidates = store.walk(search.folder) if is_remote(pattern) else _glob(store, search)
    return search, list(with_progress(candidates, what))


def _glob(store: Store, search: _Search) -> Iterator[Entry]:
    """Walking the whole folder would do, but `~/*.txt` should not visit all of a home."""
    globs = list(search.globs)
    if "**" in globs:
        del globs[globs.index("**") :]
    for name in glob.iglob("/".join(globs), root_dir=search.folder) if globs else [""]:
        path = os.path.join(search.folder, name)
        entry = store.stat(path)
        yield from [entry] if entry else store.walk(path)


def _data_files(store: Store, search: _Search, entries: list[Entry]) -> list[Entry]:
    folders: dict[str, dict[str, Entry]] = defaultdict(dict)
    for entry in entries:
        folder, _, name = entry.url.rpartition("/")
        if search.matches(entry.url) or (name == MARKER and search.takes_whole(folder)):
            folders[folder][name] = entry
        elif folder.endswith("/_delta_log") and search.takes_whole(folder.rpartition("/")[0]):
            raise DataError(
                f"{search} holds a Delta table, whose files include rows that were deleted. "
                "Export the table, or pass the list of its current files."
            )
    if not folders:
        raise MissingError(f"No files match {search}. Check the path.")
    return [
        entry
        for folder, files in folders.items()
        for entry in _vouched_for(store, search, folder, files)
    ]


def _vouched_for(
    store: Store, search: _Search, folder: str, files: dict[str, Entry]
) -> list[Entry]:
    """In a folder that we wrote, the marker says which files are the output."""
    marker = files.pop(MARKER, None)
    has_parts = any(map(OUR_PART.fullmatch, files))
    if not has_parts and not (marker and marker.size):
        return list(files.values())
    try:
        listed = Success.load(store.get(Span(f"{folder}/{MARKER}"))).files
    except DataError as error:
        if not has_parts:  # Another engine's marker.
            return list(files.values())
        raise DataError(
            f"{folder} is an unfinished output: {error} Wait for its job or resume it. "
            "To read the part files as they are, pass a list of them."
        ) from None
    names = [name for name in listed if search.matches(f"{folder}/{name}")]
    if missing := [name for name in names if name not in files]:
        raise MissingError(f"{folder}/{missing[0]} is gone, though {MARKER} lists it.")
    if not search.takes_whole(folder):
        names += [name for name in files if not OUR_PART.fullmatch(name)]
    return [files[name] for name in names]
