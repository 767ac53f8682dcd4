"""A gate: the place before a user's function where a task may stop, and leave the rest to children.

A child reads past the records before its own. Where a second reading might give other records,
the task that was planned spools all that it leaves, and its children read that.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, groupby, islice
from typing import Any

from cmr.errors import ChangedError
from cmr.execute.operators import Unary
from cmr.protocol.records import File, Remainder
from cmr.task import deaths
from cmr.task.context import Task
from cmr.task.files import Piece, put_pieces, read_files
from cmr.task.request import Share
from cmr.task.results import from_pieces, to_pieces
from cmr.task.splitting import Splitter


@dataclass
class Gate(Unary):
    """For records. Of a task's open gates, the first alone does anything."""

    number: int
    repeatable: bool
    batch_size: int = 1
    calls_in_flight: int = 1

    def __cmr_digest__(self) -> object:
        return self.input

    def read(self, detail: Any, task: Task) -> Iterator[Any]:
        items = self.input.read(detail, task)
        is_first = task.splitter is None and self.number in task.request.gates
        if is_first:
            task.splitter = Splitter(task.request, task.link, repeatable=self.repeatable)
        if task.splitter:
            task.splitter.allow_for(self.batch_size, self.calls_in_flight)
        if not (is_first and task.splitter):
            return self.passed(items, task)
        if share := task.request.share:
            items = self._of_a_child(items, share, task)
        unread: list[Any] = []
        task.remainder = lambda: self._remainder(chain(unread, items), task)
        return self.paced(items, unread, task.splitter, task)

    def passed(self, items: Iterator[Any], task: Task) -> Iterator[Any]:
        return items

    def paced(
        self, items: Iterator[Any], unread: list[Any], splitter: Splitter, task: Task
    ) -> Iterator[Any]:
        return splitter.paced(items, unread)

    def between(self, items: Iterator[Any], start: int, stop: int) -> Iterator[Any]:
        return islice(items, start, stop)

    def count(self, items: Iterable[Any]) -> int:
        return sum(1 for _ in items)

    def shown(self, item: Any) -> object:
        return item

    def to_pieces(self, items: Iterator[Any], task: Task) -> Iterator[Piece]:
        return to_pieces(items, task)

    def from_piece(self, data: bytes) -> Iterator[Any]:
        return from_pieces([data])

    def _of_a_child(self, items: Iterator[Any], share: Share, task: Task) -> Iterator[Any]:
        """The task that was planned has read the whole part, and has reported on all of it."""
        start, stop = share.start, share.stop
        if share.spooled is not None:
            files, first = list(share.spooled), share.first_spooled
            while first + files[0].rows <= start:
                first += files.pop(0).rows
            items, start, stop = self._spooled(files, task), start - first, stop - first
        own, left = self.between(items, start, stop), stop - start
        while left:
            skipped = len(task.skipped)
            if not (found := list(islice(own, 1))):
                raise ChangedError(f"A second reading of {task.request.label} gave fewer records.")
            del task.skipped[skipped:]
            task.metrics["input_records"] = 0
            left -= (count := self.count(found))
            if not (count and deaths.passes_over(lambda: self.shown(found[0]), task)):
                yield from found

    def _spooled(self, files: list[File], task: Task) -> Iterator[Any]:
        for file in files:
            task.file = file.output or None
            task.place = (task.file or task.request.label).__str__
            yield from self.from_piece(*read_files(task.store, [file]))

    def _remainder(self, rest: Iterator[Any], task: Task) -> Remainder | None:
        splitter, began, spooled = task.splitter, task.link.clock(), None
        if not (splitter and splitter.stopped):
            return None
        if not (self.repeatable or splitter.stop):
            spooled = self._spool(rest, task)
            left = sum(file.rows for file in spooled)
        else:
            left = splitter.stop - splitter.position if splitter.stop else self.count(rest)
        cuts = splitter.cuts(splitter.position + left, task.link.clock() - began)
        return Remainder(cuts=cuts, spooled=spooled, record_seconds=splitter.record_seconds)

    def _spool(self, rest: Iterator[Any], task: Task) -> list[File]:
        """A piece's output is the file that its records came from."""
        pieces = (
            piece._replace(output=file)
            for file, items in groupby(rest, lambda _: task.file or "")
            for piece in self.to_pieces(items, task)
        )
        output = {name: task.metrics[name] for name in ("output_records", "output_bytes")}
        files = put_pieces(pieces, task, lambda _, number: f"{task.folder}/remainder-{number}")
        dict.update(task.metrics, output)  # The spool is no output.
        return files
