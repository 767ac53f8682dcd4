"""Which of a source's files are new to a bookmark, and what a job must do to move it past them."""

import pickle
import zlib
from dataclasses import dataclass, field

from cmr.protocol import bookmarks
from cmr.protocol.bookmarks import Mark
from cmr.services.interfaces import Entry, Span, Store, is_remote
from cmr.task.context import Task
from cmr.task.request import Access

_CHECKED_AT_ONCE_BYTES = 1 << 20


@dataclass
class Bookmark:
    """A bookmark as one job loaded it, shared by all of that job's sources that name it."""

    name: str
    since: str
    marks: dict[str, Mark]
    unmarked: dict[str, Entry] = field(default_factory=dict)
    """The files that are new, and those that have only been touched."""
    rewritten: set[str] = field(default_factory=set)

    @classmethod
    def load(cls, access: Access, name: str) -> "Bookmark":
        row, marks = access.call(bookmarks.load, name)
        return cls(name, row.job, marks)

    def is_new(self, store: Store, entry: Entry) -> bool:
        """A file that was loaded before counts as new if its contents have changed."""
        mark = self.marks.get(entry.url)
        if mark and mark[:2] == (entry.size, entry.version):
            return False
        self.unmarked[entry.url] = entry
        alike = mark and mark.size == entry.size and mark.checksum is not None
        if mark and alike and mark.checksum == _checksum(store, entry):
            return False
        if mark:
            self.rewritten.add(entry.url)
        return True

    def new_marks(self, store: Store) -> bytes:
        from concurrent.futures import ThreadPoolExecutor

        def mark(entry: Entry) -> tuple[str, Mark]:
            return entry.url, Mark(entry.size, entry.version, _checksum(store, entry))

        with ThreadPoolExecutor(4) as pool:
            return pickle.dumps(dict(pool.map(mark, self.unmarked.values())))


def _checksum(store: Store, entry: Entry) -> int | None:
    if is_remote(entry.url):
        return None
    checksum = 0
    for at in range(0, entry.size, _CHECKED_AT_ONCE_BYTES):
        span = Span(entry.url, at, at + _CHECKED_AT_ONCE_BYTES, entry.version)
        checksum = zlib.crc32(store.get(span), checksum)
    return checksum


@dataclass(frozen=True)
class BookmarkMove:
    name: str
    since: str
    marks_url: str

    def claim(self, task: Task) -> None:
        task.link.call(bookmarks.claim, self.name, self.since, task.id.job)

    def finish(self, task: Task) -> None:
        marks = pickle.loads(task.store.get(Span(self.marks_url)))
        task.link.call(bookmarks.move, self.name, self.since, task.id.job, marks)
