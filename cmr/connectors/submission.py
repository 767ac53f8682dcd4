"""A job that is being submitted. Its sources and sinks note here what it reads and changes."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import NamedTuple

from cmr.connectors.bookmarks import Bookmark
from cmr.connectors.interfaces import Reader
from cmr.errors import ChangedError
from cmr.protocol.fingerprints import Fingerprint
from cmr.protocol.names import JobPaths
from cmr.services.interfaces import Entry, Span, is_remote
from cmr.settings import Settings
from cmr.task.request import Access
from cmr.task.sizing import Sizing


class Change(NamedTuple):
    """A folder, queue or table that a job changes."""

    writer: Callable[[], str | None]
    """Finds who last replaced it. `None` if it is gone."""
    replaced: bool = True
    last_changed_by: Callable[[], str | None] | None = None
    """Finds who last changed it, for an output that can also be appended to."""


@dataclass
class Submission:
    access: Access
    settings: Settings
    id: str
    slots: int
    """How many tasks are expected to run at once."""

    readers: dict[object, Reader] = field(default_factory=dict)
    """Each open reader, by the node that declared it."""
    inputs: dict[Entry, Span] = field(default_factory=dict)
    """Every file that the job reads, and where a worker finds it."""
    input_patterns: dict[str, Callable[[str], bool]] = field(default_factory=dict)
    """Each path or glob that was given, and whether it would match a new file at some URL."""
    sources: set[str] = field(default_factory=set)
    """The tables and queues that the job reads, named as outputs are."""
    imports: set[str] = field(default_factory=set)
    """Modules that its workers need, beyond ours and those that the user's code imports."""
    pins: list[str] = field(default_factory=list)
    resumable: Collection[str] = ()
    """The jobs whose stages it may adopt."""
    checkpoints: dict[str, Fingerprint] = field(default_factory=dict)
    bookmarks: dict[str, Bookmark] = field(default_factory=dict)
    moves_bookmarks: bool = False
    notices: list[str] = field(default_factory=list)
    """What to tell the user as it starts."""

    outputs: dict[str, Change] = field(default_factory=dict)
    destinations: list[str] = field(default_factory=list)
    lake_folders: list[str] = field(default_factory=list)
    """Delta and Iceberg folders. They are not `destinations`, as other jobs may write there too."""
    updates: list[str] = field(default_factory=list)
    """For each stored table that the job changes, how the pins of that table begin."""
    escaping: list[str] = field(default_factory=list)
    """The outputs in which it escapes formulas."""
    fetched: list[int] = field(default_factory=list)
    """The stages whose results the script reads."""

    attachments: dict[str, Callable[[], bytes]] = field(default_factory=dict)
    checks: list[Callable[[], object]] = field(default_factory=list)
    """Reasons to refuse a new job, which do not hold for the one that wrote the output."""
    before_start: list[Callable[[], object]] = field(default_factory=list)
    """Checks to make once the job's row, and so its pins, are in the ledger."""
    after_success: list[Callable[[], None]] = field(default_factory=list)
    """What only the waiting script can do."""

    @property
    def paths(self) -> JobPaths:
        return JobPaths(self.access.url, self.id)

    @cached_property
    def sizing(self) -> Sizing:
        budget_bytes, stated = self.settings.planned_budget_bytes, self.settings.split_bytes
        return Sizing(self.slots, budget_bytes, is_remote(self.access.url), stated and int(stated))

    def bookmark(self, name: str) -> Bookmark:
        if name not in self.bookmarks:
            self.bookmarks[name] = Bookmark.load(self.access, name)
        return self.bookmarks[name]

    def attach(self, make: Callable[[], bytes]) -> str:
        """The URL at which tasks will find these bytes. Only a job that is submitted makes them."""
        url = self.paths.attachment(str(len(self.attachments)))
        self.attachments[url] = make
        return url

    def reachable(self, files: Sequence[Entry]) -> list[Span]:
        """Where any worker can read these inputs. Local ones are uploaded to a workspace on AWS."""
        for file in files:
            if is_remote(file.url) or not is_remote(self.access.url):
                self.inputs[file] = Span(file.url, version=file.version)
            elif file not in self.inputs:
                self.inputs[file] = Span(self.paths.attachment(f"inputs/{len(self.inputs)}"))
        return [self.inputs[file] for file in files]

    def put_files(self, others: Mapping[str, bytes]) -> None:
        """Store the uploads and the attachments, and those other files beside them."""
        if uploads := [file for file, span in self.inputs.items() if span.url != file.url]:
            from concurrent.futures import ThreadPoolExecutor

            with ThreadPoolExecutor(16) as pool:
                list(pool.map(self._upload, uploads))
        attached = ((url, make()) for url, make in self.attachments.items())
        self.access.store.put_all(chain(attached, others.items()))

    def _upload(self, file: Entry) -> None:
        self.access.store.copy(file.url, self.inputs[file].url)
        if self.access.store.stat(file.url) != file:
            raise ChangedError(f"{file.url} changed while it was uploaded. Run the job again.")
