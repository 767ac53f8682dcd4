"""A gate: the place before a user's function where a task may stop, and leave the rest to children.

A child reads past the records before its own. Where a second reading might give other records,
the task spools all that it leaves, and its children read that.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, groupby, islice
from typing import Any

from cmr.errors import ChangedError, UsageError
from cmr.execute.operators import Unary
from cmr.protocol.records import File, Remainder, StoredSpool
from cmr.shipping.capture import freeze
from cmr.task import deaths
from cmr.task.context import Task
from cmr.task.files import Piece, put_pieces, read_files
from cmr.task.request import Share
from cmr.task.results import from_pieces, to_pieces
from cmr.task.splitting import Splitter


@dataclass
class Gate(Unary):
    """The gate for a dataset's records. `FrameGate` is the one for tables."""

    number: int
    repeatable: bool
    in_step: bool
    """Its records are those of the gate before it, if there is one, which then serves for both."""
    batch_size: int = 1
    calls_in_flight: int = 1

    def __cmr_digest__(self) -> object:
        return self.input

    def read(self, detail: Any, task: Task) -> Iterator[Any]:
        items, request = self.input.read(detail, task), task.request
        # By its place among the stage's, which is the same in a job that adopts the stage.
        gate = request.gates.index(self.number) if self.number in request.gates else -1
        if gate < (request.share.gate if request.share else 0):
            return self.passed(items, task)
        if self.in_step and task.splitters:
            task.splitters[-1].allow_for(self.batch_size, self.calls_in_flight)
            return self.passed(items, task)
        splitter = Splitter(
            gate,
            request,
            task.link,
            task.splitters,
            repeatable=self.repeatable,
            can_leave=self.can_leave,
        )
        splitter.allow_for(self.batch_size, self.calls_in_flight)
        if splitter is task.splitters[0]:
            task.progress = lambda: splitter.progress(task.expected_records)
        if splitter.share:
            items = self._of_a_child(items, splitter.share, task)
        unread: list[Any] = []
        task.remainders.append(lambda: self._remainder(chain(unread, items), splitter, task))
        return self.paced(items, unread, splitter, task)

    def can_leave(self, sample: object) -> bool:
        """Between two steps, a record need not pickle."""
        try:
            return self.repeatable or bool(freeze(sample))
        except UsageError:
            return False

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
        """Each record keeps its place in its file, for the message if it turns out to be bad."""
        return to_pieces(((task.file and str(task.place()), item) for item in items), task)

    def from_piece(self, data: bytes, task: Task) -> Iterator[Any]:
        for place, record in from_pieces([data]):
            task.place = (place or task.request.label).__str__
            yield record

    def _of_a_child(self, items: Iterator[Any], share: Share, task: Task) -> Iterator[Any]:
        """A child task's records. An ancestor has already counted them, and reported bad ones."""
        start, stop = share.start, share.stop
        if share.spool:
            first, files = share.spool.start, list(share.spool.files)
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
            yield from self.from_piece(next(read_files(task.store, [file])), task)

    def _remainder(self, rest: Iterator[Any], splitter: Splitter, task: Task) -> Remainder | None:
        if not splitter.stopped:
            return None
        start, began, spool = splitter.position, task.link.clock(), None
        if splitter.share:
            end, spool = splitter.share.stop, splitter.share.spool
        elif self.repeatable:
            end = start + self.count(rest)
        else:
            spool = StoredSpool(start, self._spool(rest, task))
            end = start + sum(file.rows for file in spool.files)
        splitter.pace.note_reading(task.link.clock() - began)
        cuts, pace = splitter.cuts(end), splitter.pace.record_seconds
        return Remainder(gate=splitter.gate, cuts=cuts, spool=spool, record_seconds=pace)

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
