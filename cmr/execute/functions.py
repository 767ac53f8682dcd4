"""Calling a user's function on rows that an operator has lined up, and gathering what it emits.

An operator only lines rows up. Record functions, batch functions, several outputs and stated
schemas are all handled here, once.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, repeat
from types import GeneratorType
from typing import Any

import polars as pl

from cmr.errors import UsageError
from cmr.execute.narrowing import Batch, Narrowing
from cmr.execute.records import rejecting
from cmr.frames.batches import Frames, batch_bytes, slices_or_empty
from cmr.frames.buffering import ROW_KINDS, Emitted, Named, RecordBuffer, snapshot
from cmr.frames.checks import fitted
from cmr.frames.foreign import from_format, in_format
from cmr.frames.records import Record, records_of
from cmr.plan.tables import UserFunction
from cmr.task.context import USER_ERRORS, Task
from cmr.task.failures import show
from cmr.task.options import CallOptions
from cmr.task.overlapping import Outcome, Overlapping
from cmr.task.retries import retrying

_JOINED_RESULTS = 1024
_FRAME_KINDS = {
    "polars": "Polars frames",
    "numpy": "dicts of arrays",
    "pandas": "pandas frames",
    "arrow": "Arrow tables",
}
Called = Iterator[tuple[tuple[Any, ...], Any]]
"""Calls' arguments and results."""
Results = Callable[..., Iterator[Named]]


@dataclass
class LinedUp:
    """Frames of one height. Row i of each is one call's arguments."""

    frames: Sequence[pl.DataFrame]
    present: Sequence[pl.Series] = ()
    """In an outer join, for each frame, which of its rows are really there."""

    @property
    def flat(self) -> bool:
        """Whether every argument is a record of scalars, so that a shallow copy is a whole one."""
        return not self.present and not any(t.is_nested() for f in self.frames for t in f.dtypes)

    def batches(self) -> Iterable[Sequence[pl.DataFrame]]:
        return [self.frames] if any(frame.height for frame in self.frames) else []

    def calls(self) -> Iterable[tuple[Record | None, ...]]:
        if not self.present:
            return zip(*map(records_of, self.frames), strict=True)
        return zip(*map(_records_or_none, self.frames, self.present), strict=True)

    def results(self, function: Callable[..., Any], task: Task, *, protected: bool) -> Called:
        """The calls that gave something. No call can change records that are `protected`."""
        if protected and not self.flat:
            function, protected = partial(_on_copies, function), False
        return called(function, self.calls(), len(self.frames), protected, task)


@dataclass
class WholeGroup(LinedUp):
    """One call's frame, which must never be cut."""

    name: Callable[[], str] = str


def _records_or_none(frame: pl.DataFrame, present: pl.Series) -> Iterator[Record | None]:
    found = records_of(frame.filter(present) if frame.width else frame)
    return (next(found) if there else None for there in present.to_list())


def only_frames(emitted: Iterator[Emitted], task: Task) -> Frames:
    return (frame for _, frame in emitted if isinstance(frame, pl.DataFrame))


@dataclass(frozen=True)
class Caller:
    function: UserFunction

    def __call__(self, rows: Iterator[LinedUp], task: Task) -> Iterator[Emitted]:
        yield from ((output, schema.to_frame()) for output, schema in self.function.schemas.items())
        call = self._on_batches if self.function.batch else self._on_records
        for output, frame in call(self.function.captured.load(), rows, task):
            yield output, self.fitted(output, frame) if isinstance(frame, pl.DataFrame) else frame

    def fitted(self, output: str, frame: pl.DataFrame) -> pl.DataFrame:
        schema = self.function.schemas.get(output)
        return frame if schema is None else fitted(frame, schema, str(self.function))

    def _on_batches(
        self, function: Callable[..., Any], rows: Iterator[LinedUp], task: Task
    ) -> Iterator[Named]:
        format, options = self.function.batch_format, self.function.options

        def results(*frames: pl.DataFrame) -> Iterator[Named]:
            return self._frames_in(function(*(in_format(frame, format) for frame in frames)))

        batches = (tuple(frames) for lined_up in rows for frames in lined_up.batches())
        if self.function.whole_groups:
            emitted = _of_groups(results, rows, task)
        elif options:
            emitted = self._overlapped(function, options, batches, task)
        else:
            call = Narrowing(results, _first_row, task, narrows=not self.function.merges)
            emitted = chain.from_iterable(map(call, batches))
        for output, frame in emitted:
            for piece in slices_or_empty(frame, batch_bytes(task)):
                yield output, piece

    def _frames_in(self, result: Any) -> Iterator[Named]:
        for output, item in map(self._split, self._items(result)):
            format, stated = self.function.batch_format, self.function.schemas.get(output)
            if (frame := from_format(item, format, stated)) is None:
                raise self._wrong_kind(item, _FRAME_KINDS[format])
            yield output, frame

    def _overlapped(
        self,
        function: Callable[..., Any],
        options: CallOptions,
        batches: Iterator[Batch],
        task: Task,
    ) -> Iterator[Named]:
        def copies(frames: Batch) -> Iterator[tuple[Any, ...]]:
            yield tuple(frames)
            while True:
                yield tuple(in_format(frame, self.function.batch_format) for frame in frames)

        calls = Overlapping(function, options, task, lambda r: list(self._frames_in(r)), copies)
        for batch, results, error, _ in calls.each(map(tuple, batches)):
            yield from Narrowing(calls, _first_row, task).after(error, batch) if error else results

    def _on_records(
        self, function: Callable[..., Any], rows: Iterator[LinedUp], task: Task
    ) -> Iterator[Emitted]:
        gathered = RecordBuffer(self.function.outputs, self.function.schemas, self._no_record)
        call, named, options = function, self.function.named, self.function.options
        snapshots = partial(self._snapshots, gathered)
        overlapping = options and Overlapping(function, options, task, snapshots, _copies)
        if whole := task.may_skip or bool(options):
            call = retrying(lambda *given: snapshots(function(*given)), task, _copies)
        for lined_up in rows:
            yield from gathered.expect(function, [frame.schema for frame in lined_up.frames])
            if overlapping:
                results = _succeeded(overlapping.each(lined_up.calls()), task)
            elif whole:  # Each try makes its own copies.
                results = called(call, lined_up.calls(), len(lined_up.frames), False, task)
            else:
                results = lined_up.results(function, task, protected=gathered.tracing)
            if not (whole or named or gathered.tracing):
                yield from self._in_bulk(results, gathered, task)
                continue
            for arguments, result in results:
                try:
                    if type(result) is dict and not named:  # In fewer steps.
                        if gathered.add("", *snapshot(result), arguments):
                            yield from gathered.take()
                        continue
                    emitted = result if whole else self._each_snapshot(gathered, result)
                    for output, record, size in emitted:
                        if gathered.add(output, record, size, arguments):
                            yield from gathered.take()
                except USER_ERRORS as error:
                    if gathered.failed:
                        raise
                    task.reject(_shown(arguments), error)
        yield from gathered.take()

    def _in_bulk(self, results: Called, gathered: RecordBuffer, task: Task) -> Iterator[Emitted]:
        """The usual case: one output, and no record may be skipped."""
        in_hand: tuple[Any, ...] = ()

        def rows() -> Iterator[Any]:
            nonlocal in_hand
            for in_hand, result in results:
                try:
                    if type(result) is dict:
                        yield result
                    else:
                        yield from self._items(result)
                except USER_ERRORS as error:
                    task.reject(_shown(in_hand), error)

        emitted, due = rows(), True
        while due:
            with rejecting(task, emitted, lambda: _shown(in_hand)):
                due = gathered.fill(emitted)
            yield from gathered.take() if due else ()

    def _snapshots(self, gathered: RecordBuffer, result: Any) -> object:
        """Where it may be skipped or tried again, a call that fails halfway must leave nothing."""
        return list(self._each_snapshot(gathered, result)) or None

    def _each_snapshot(
        self, gathered: RecordBuffer, result: Any
    ) -> Iterator[tuple[str, Record, int]]:
        for output, row in map(self._split, self._items(result)):
            yield output, *gathered.snapshot(row)

    def _items(self, result: Any) -> Iterable[Any]:
        if result is None:
            return ()
        return result if isinstance(result, GeneratorType | list | Iterator) else (result,)

    def _no_record(self, row: Any) -> UsageError:
        return self._wrong_kind(row, ROW_KINDS)

    def _split(self, item: Any) -> tuple[str, Any]:
        output = ""
        if self.function.named:
            if not (
                isinstance(item, tuple) and len(item) == 2 and item[0] in self.function.outputs
            ):
                raise UsageError(
                    f"{self.function} emitted {show(item)}. With outputs= it must emit pairs "
                    f"whose first item is one of {self.function.outputs}."
                )
            output, item = item
        return output, item

    def _wrong_kind(self, item: Any, wanted: str) -> UsageError:
        return UsageError(f"{self.function} emitted {show(item)}. It must emit {wanted}.")


def _of_groups(results: Results, groups: Iterator[Any], task: Task) -> Iterator[Named]:
    """Each counts as one record. Small results are joined, since every later step pays by frame."""
    call = retrying(lambda rows: [frame for _, frame in results(rows)], task, repeat)
    held: list[pl.DataFrame] = []
    size = 0.0
    for group in groups:
        try:
            held += (frames := call(*group.frames))
            size += sum(frame.estimated_size() for frame in frames)
        except USER_ERRORS as error:
            task.reject(group.name(), error)
        if len(held) >= _JOINED_RESULTS or size >= batch_bytes(task):
            yield from _joined(held)
            held, size = [], 0
    yield from _joined(held)


def _joined(frames: list[pl.DataFrame]) -> Iterator[Named]:
    with suppress(pl.exceptions.PolarsError):  # They may differ in their columns.
        frames = frames and [pl.concat(frames, rechunk=True)]
    return (("", frame) for frame in frames)


def _first_row(frames: Batch) -> object:
    return _shown(tuple(next(records_of(frame.head(1)), None) for frame in frames))


def _succeeded(outcomes: Iterator[Outcome], task: Task) -> Called:
    for arguments, result, error, place in outcomes:
        if error:
            task.reject(_shown(arguments), error, place)
        elif result is not None:
            yield arguments, result


def _copies(arguments: tuple[Any, ...]) -> Iterator[tuple[Any, ...]]:
    """They share their scalars with the originals, which is how passed-on values are known."""
    while True:
        yield tuple(record and snapshot(record)[0] for record in arguments)


def called(
    function: Callable[..., Any], calls: Iterable[Any], arity: int, on_copies: bool, task: Task
) -> Called:
    if arity == 2:  # Python runs `f(x, y)` far faster than `f(*pair)`.
        for x, y in calls:
            try:
                result = function(x.copy(), y.copy()) if on_copies else function(x, y)
                if result is not None:
                    yield (x, y), result
            except USER_ERRORS as error:
                task.reject((x, y), error)
        return
    for arguments in calls:
        try:
            given = map(dict.copy, arguments) if on_copies else arguments
            if (result := function(*given)) is not None:
                yield arguments, result
        except USER_ERRORS as error:
            task.reject(_shown(arguments), error)


def _on_copies(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*next(_copies(arguments)))


def _shown(arguments: tuple[Any, ...]) -> object:
    return arguments[0] if len(arguments) == 1 else arguments
