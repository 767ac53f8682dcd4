"""A user's own source or sink, wrapped in checks that the built-in ones do not need."""

import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from cmr.connectors.interfaces import Reader, Sink, Source, Writer, pick
from cmr.connectors.submission import Submission
from cmr.errors import UsageError
from cmr.shipping.capture import Captured, freeze
from cmr.task import failures, forks
from cmr.task.context import USER_ERRORS, Part, this_task
from cmr.task.results import finished, from_pieces, to_pieces

if TYPE_CHECKING:
    import polars as pl

_BATCH_BYTES = 1 << 20


def capture(connector: Any, kind: type[Source | Sink], role: str) -> Captured[Any]:
    if not isinstance(connector, kind):
        given = "its class" if isinstance(connector, type) else f"a {type(connector).__name__}"
        raise UsageError(f"{role} takes a cmr.{kind.__name__}, not {given}.")
    for name in ("schema", "version", "size_bytes") if kind is Source else ():
        if not callable(getattr(connector, name)):
            raise UsageError(f"{type(connector).__name__}.{name} must be a method.")
    return Captured(connector)


class CustomRecords(Reader):
    """Its records, with any frames turned into dicts."""

    repeatable = False

    def __init__(self, job: Submission, source: Captured[Source]) -> None:
        self._source, own = source, source.copy()
        if not hasattr(size_bytes := own.size_bytes(), "__int__"):
            raise UsageError(f"{self}.size_bytes gave {size_bytes!r}, which is not a number.")
        self._size_bytes, self._version = int(size_bytes), freeze(own.version())

    def __str__(self) -> str:
        return self._source.name

    def size_bytes(self) -> int:
        return self._size_bytes

    def version(self) -> object:
        return pickle.loads(self._version)

    def splits(self, columns: list[str] | None, predicate: Any, limit: int | None) -> list[Part]:
        with _calling(f"{self}.splits"):
            splits = _several(self._source.load().splits(columns, predicate, limit), "splits")
            return [Part(freeze(split), f"{self}, {failures.show(split)}") for split in splits]

    def read(self, split: bytes) -> Iterator[Any]:
        for item in self.items(split):
            if _is_frame(item):
                from cmr.frames.records import records_of  # It imports Polars.

                yield from records_of(item)
            else:
                yield item

    def items(self, split: bytes | None) -> Iterator[Any]:
        task = this_task()
        task.file, task.place = None, lambda: task.request.label
        with _calling(f"{self}.read", labelled=True):
            items: Any = self._source.load().read(pickle.loads(split)) if split else ()
            for item in [items] if _is_frame(items) else _several(items, "read"):
                task.metrics["input_records"] += item.height if _is_frame(item) else 1
                yield item


class CustomItems(CustomRecords):
    """Records and frames as they come, for a table whose types are left to the data."""

    def read(self, split: bytes) -> Iterator[Any]:
        return self.items(split)


class CustomTable(CustomRecords):
    skips_rows = True

    def __init__(self, job: Submission, source: Captured[Source]) -> None:
        from cmr.frames.checks import schema_from

        super().__init__(job, source)
        self._schema = schema_from(source.copy().schema())

    def schema(self) -> "pl.Schema":
        return self._schema

    def splits(self, columns: list[str] | None, predicate: Any, limit: int | None) -> list[Part]:
        names = pick(self._schema, columns)
        parts = super().splits(None if columns is None else names, predicate, limit)
        return [p._replace(detail=(p.detail, names)) for p in parts or [Part(None, str(self))]]

    def read(self, split: Any) -> Iterator[Any]:
        from cmr.frames.buffering import gathered
        from cmr.frames.checks import fitted

        own, names = split
        yield self._schema.to_frame()[:, names]
        for _, frame in gathered(self.items(own), f"{self}.read", self._schema):
            yield fitted(frame, self._schema, f"{self}.read", names)


class CustomWriter(Writer):
    def __init__(self, sink: Captured[Sink], *, tabular: bool) -> None:
        self._sink, self._tabular = sink, tabular

    def __str__(self) -> str:
        return f"write to {self._sink.name}"

    def write(self, batches: Iterator[Any], attempt: str) -> list[bytes]:
        task, ours = this_task(), list[BaseException]()

        def given() -> Iterator[Any]:
            try:
                yield from (f.clone() for f in batches if f.width) if self._tabular else lists()
            except USER_ERRORS as error:
                ours.append(error)
                raise

        def lists() -> Iterator[list[Any]]:
            for piece in to_pieces(next(batches), task, _BATCH_BYTES):
                yield list(from_pieces([piece.data]))

        def counted(batch: Any) -> Any:
            task.metrics["output_records"] += len(batch)
            return batch

        unread = map(counted, given())
        with _calling(f"{self._sink.name}.write", ours):
            files = self._sink.load().write(unread, attempt)
            frozen = list(map(freeze, _several(files, "write")))
        if any(map(len, unread)):
            raise UsageError(f"{self._sink.name}.write returned before it had taken every batch.")
        return frozen

    def commit(self, files: Sequence[bytes], job: str) -> None:
        with _calling(f"{self._sink.name}.commit"):
            commit: Callable[..., object] = self._sink.load().commit
            finished(commit(list(map(pickle.loads, files)), job))


@contextmanager
def _calling(
    method: str, upstream: Sequence[BaseException] = (), *, labelled: bool = False
) -> Iterator[None]:
    """An error of an earlier step is raised as it is, even if the method has swallowed it."""
    try:
        yield
    except USER_ERRORS as error:
        if not upstream:
            forks.exit_if_copy(error)
            if isinstance(error, ModuleNotFoundError) and this_task().lacks(error):
                raise
            place = failures.clip(
                f"{method}, for {this_task().request.label}" if labelled else method
            )
            raise failures.RecordError(
                failures.describe(error, in_user_code=True).changed(place=place)
            ) from error
    if upstream:
        raise upstream[0]


def _several(result: Any, method: str) -> Iterable[Any]:
    if isinstance(finished(result), str | bytes | dict) or not isinstance(result, Iterable):
        raise UsageError(f"{method} returned {failures.show(result)}. Use yield, or return a list.")
    return result


def _is_frame(item: object) -> bool:
    return type(item).__name__ == "DataFrame" and type(item).__module__.startswith("polars.")
