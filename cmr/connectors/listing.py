"""From the paths that a user gave to the files that they mean."""

import glob
import os
import re
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice, takewhile
from typing import Any, NamedTuple, TypeVar

from cmr.connectors.globs import Search, Skips, is_hidden_in_hadoop
from cmr.connectors.partition_listing import committed
from cmr.connectors.submission import Submission
from cmr.errors import DataError, MissingError, UsageError
from cmr.formats.output_folders import MARKER, OUR_PART, SUCCESS, files_in, finished_output
from cmr.formats.table_formats import find_table, parents
from cmr.protocol.bookmarks import check_name
from cmr.services.interfaces import Entry, Store, is_remote
from cmr.services.routing import absolute
from cmr.terminal import echo

T = TypeVar("T")
Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_WILDCARD = re.compile(r"[*?[]")
_PROGRESS_SECONDS = 2
_MANY_NEIGHBOURS = 20
_MOST_SIBLINGS = 20_000
_LISTED_IN_THE_TIME_OF_A_REQUEST = 100


class Inputs(NamedTuple):
    """The files of a source, as they were declared."""

    patterns: tuple[str, ...]
    bookmark: str | None = None

    @classmethod
    def of(cls, paths: Paths, bookmark: str | None = None) -> "Inputs":
        several = isinstance(paths, Iterable) and not isinstance(paths, str | bytes)
        given: list[Any] = list(paths) if several else [paths]  # type: ignore[arg-type]
        if not given:
            raise UsageError("The list of input paths is empty.")
        for path in given:
            if not isinstance(path, str | os.PathLike):
                raise UsageError(f"An input is a file, a folder or a glob, not {path!r}.")
        return cls(tuple(map(absolute, given)), None if bookmark is None else check_name(bookmark))

    def __str__(self) -> str:
        more = len(self.patterns) - 1
        return self.patterns[0] + (f" and {more:,} more" if more else "")


@dataclass(frozen=True)
class Listing:
    entries: list[Entry]
    """In path order, each once."""
    root: str
    """The deepest folder that holds everything that the user named."""
    siblings: Sequence[str] = ()
    """Other files in `key=value` folders below it, which have a say in the types of those keys."""
    key_types: Collection[tuple[str, str]] = ()
    """The keys that we wrote, each with the name of its type."""


def list_files(job: Submission, inputs: Inputs, skips: Skips = is_hidden_in_hadoop) -> Listing:
    store, wanted = job.access.store, inputs.patterns
    found: dict[str, Entry] = {}
    folders, passed_over, probed = [], set[str](), set[str]()
    listed, key_types = _list_neighbours(store, wanted), set[tuple[str, str]]()
    for pattern in with_progress(wanted, "paths looked up"):
        entry = listed.get(pattern) or store.stat(pattern)
        if entry and not _stands_for_a_folder(store, entry):
            found[entry.url] = entry
            folders.append(pattern.rpartition("/")[0])
            continue
        search, entries = _search(store, pattern, skips)
        job.input_patterns[pattern] = search.matches
        current = committed(store, search, entries, partial(_entries, store, pattern, skips))
        files, others = _data_files(store, search, _without_folder_markers(current.entries))
        others |= set(filter(search.skipping_only_markers().matches, current.strays))
        key_types |= current.key_types
        if files is None:
            advice = _passing_over(others) if others else "Check the path."
            if not inputs.bookmark:
                raise MissingError(f"No files match {search}. {advice}")
            job.notices.append(f"No files match {search}.")  # They may have been cleared away.
            files = []
        _refuse_tables(store, search, entries, files, probed)
        found |= {entry.url: entry for entry in files}
        passed_over |= others
        folders.append(search.folder)
    if passed_over := passed_over.difference(found):
        job.before_start.append(partial(_say_once, f"cmr: {_passing_over(passed_over)}"))
    levels = zip(*(folder.split("/") for folder in set(folders)), strict=False)
    shared = takewhile(lambda names: len(set(names)) == 1, levels)
    root, siblings = "/".join(names[0] for names in shared), list[str]()
    if root not in wanted and any(
        "=" in url.removeprefix(root).rpartition("/")[0] for url in found
    ):
        siblings = _in_partitions(store, root)
    return Listing([found[url] for url in sorted(found)], root, siblings, sorted(key_types))


def _in_partitions(store: Store, root: str) -> list[str]:
    """One file of each folder. A local root may be a whole home, so it is not all walked."""
    if is_remote(root):
        urls = [entry.url for entry in store.peek(root, _MOST_SIBLINGS)]
    else:
        tops = sorted(glob.iglob("*=*/", root_dir=root or "/"))
        urls = [
            e.url
            for e in islice(
                store.peek_all((f"{root}/{t[:-1]}" for t in tops), _MOST_SIBLINGS), _MOST_SIBLINGS
            )
        ]
    by_folder = {url.rpartition("/")[0]: url for url in urls}
    below = {url: folder.removeprefix(root).split("/")[1:] for folder, url in by_folder.items()}
    return [url for url, names in below.items() if names and all("=" in name for name in names)]


def _stands_for_a_folder(store: Store, entry: Entry) -> bool:
    """Some tools mark a folder on S3 with an empty object of the same name."""
    return is_remote(entry.url) and not entry.size and bool(store.peek(entry.url, 1))


def _without_folder_markers(entries: list[Entry]) -> list[Entry]:
    folders = parents(entry.url for entry in entries)
    return [entry for entry in entries if entry.size or entry.url not in folders]


def _passing_over(urls: set[str]) -> str:
    files = "1 file," if len(urls) == 1 else f"{len(urls):,} files, such as"
    return (
        f"Passed over {files} {min(urls)}. A file with a hidden name, or one that its folder's "
        "marker does not list, is read only if you name it."
    )


@cache
def _say_once(message: str) -> None:
    """As with Python's warnings: `schema`, or a loop, may run many jobs on the same input."""
    echo(message, err=True)


def _list_neighbours(store: Store, wanted: Sequence[str]) -> dict[str, Entry]:
    """Where many objects of one folder are named, a listing is quicker than a request for each."""
    listed: dict[str, Entry] = {}
    counts = Counter(path.rpartition("/")[0] for path in wanted if is_remote(path))
    for folder, count in counts.items():
        if count >= _MANY_NEIGHBOURS:
            some = store.peek(folder, count * _LISTED_IN_THE_TIME_OF_A_REQUEST)
            listed |= {entry.url: entry for entry in some}
    return listed


def with_progress(items: Iterable[T], what: str) -> Iterator[T]:
    """Says how far it has got, but only once that has been slow."""
    due = time.monotonic() + _PROGRESS_SECONDS
    for count, item in enumerate(items, 1):
        if time.monotonic() >= due:
            echo(f"cmr: {count:,} {what}", err=True)
            due = time.monotonic() + _PROGRESS_SECONDS
        yield item


def _search(store: Store, pattern: str, skips: Skips) -> tuple[Search, list[Entry]]:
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
        return Search(pattern, (), skips), entries
    search = Search("/".join(names[: wild[0]]) or "/", tuple(names[wild[0] :]), skips)
    candidates = store.walk(search.folder) if is_remote(pattern) else _glob(store, search)
    return search, list(with_progress(candidates, what))


def _entries(store: Store, pattern: str, skips: Skips) -> list[Entry]:
    return _search(store, pattern, skips)[1]


def _glob(store: Store, search: Search) -> Iterator[Entry]:
    """Walking the whole folder would do, but `~/*.txt` should not visit all of a home."""
    globs = list(search.globs)
    if "**" in globs:
        del globs[globs.index("**") :]
    for name in glob.iglob("/".join(globs), root_dir=search.folder) if globs else [""]:
        path = os.path.join(search.folder, name)
        entry = store.stat(path)
        yield from [entry] if entry else store.walk(path)


def _data_files(
    store: Store, search: Search, entries: list[Entry]
) -> tuple[list[Entry] | None, set[str]]:
    """The files to read, if any match, and the URLs of those passed over that may hold data."""
    folders: dict[str, dict[str, Entry]] = defaultdict(dict)
    markers: dict[str, dict[str, Entry]] = defaultdict(dict)
    for entry in entries:
        folder, _, name = entry.url.rpartition("/")
        if _is_commit_marker(name):
            markers[folder][name] = entry
        if search.takes_whole(folder) if _is_commit_marker(name) else search.matches(entry.url):
            folders[folder][name] = entry
    taken = [
        entry
        for folder, files in folders.items()
        for entry in _committed_files(store, search, folder, files, markers[folder])
    ]
    others = (entry.url for entry in set(entries).difference(taken))
    passed_over = set(filter(search.skipping_only_markers().matches, others))
    return taken if folders else None, passed_over


def _refuse_tables(
    store: Store, search: Search, listed: list[Entry], files: list[Entry], probed: set[str]
) -> None:
    wanted = [entry.url for entry in files]
    urls = [entry.url for entry in listed]
    if not (table := find_table(store, search.folder, urls, wanted=wanted, probed=probed)):
        return
    if table.log in str(search).split("/") and all(u.split("/")[-2] == table.log for u in wanted):
        probed.clear()  # The log itself may be read, but a later path may lead to the rows.
        return
    advice = {
        "Delta": f"Use gb.read_delta({table.folder!r}).",
        "Iceberg": "Use gb.read_iceberg, with its PyIceberg table or its current metadata file.",
    }.get(table.format, "Export the table, or pass the list of its current files.")
    raise DataError(
        f"{search} takes files of {table}, which include rows that were deleted or replaced. "
        + advice
    )


def _is_commit_marker(name: str) -> bool:
    return name == SUCCESS or bool(MARKER.fullmatch(name))


def _committed_files(
    store: Store, search: Search, folder: str, files: dict[str, Entry], markers: dict[str, Entry]
) -> list[Entry]:
    """In a folder that we wrote, the marker says which files are the output."""
    files = {name: entry for name, entry in files.items() if name not in markers}
    has_parts = any(map(OUR_PART.fullmatch, files))
    if has_parts and not markers:  # A local glob lists only what it matches.
        markers = {n: e for n, e in files_in(store, folder).items() if _is_commit_marker(n)}
    output = finished_output(store, markers)
    # On S3 a replacement takes a while, and meanwhile the old marker still holds.
    if has_parts and not (output and (SUCCESS in markers or is_remote(folder))):
        raise DataError(
            f"{folder} is an unfinished output: it lacks {SUCCESS} or the marker beside it. Wait "
            "for its job or resume it. To read the part files as they are, pass a list of them."
        )
    if output is None:
        return list(files.values())
    names = [name for name in output.files if search.matches(f"{folder}/{name}")]
    if missing := [name for name in names if name not in files]:
        raise MissingError(f"{folder}/{missing[0]} is gone, though the folder's marker lists it.")
    if not search.takes_whole(folder):
        names += [name for name in files if not OUR_PART.fullmatch(name)]
    return [files[name] for name in names]
