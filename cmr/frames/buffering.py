"""Records on their way into frames, in batches that stay small however large each record is."""

import copy
import dataclasses
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from enum import Enum
from functools import partial
from itertools import groupby, zip_longest
from operator import length_hint
from pathlib import PurePath
from typing import Any
from uuid import UUID

import polars as pl
from pydantic import BaseModel

from cmr.errors import DataError, UsageError
from cmr.frames.batches import size_of
from cmr.frames.framing import require_a_column
from cmr.frames.inference import Inference
from cmr.frames.nanoseconds import NanoDatetime, NanoTime, NanoTimedelta
from cmr.frames.provenance import Arguments, Provenance
from cmr.frames.records import Record
from cmr.frames.rows import MAX_NESTING, frame_of, frame_of_columns
from cmr.frames.shapes import (
    Anything,
    Copier,
    Fields,
    Room,
    Shape,
    Shredder,
    fields_before,
    scalar_shape,
)
from cmr.frames.values import MapValue
from cmr.task.failures import show
from cmr.task.results import IMMUTABLE, finished

Named = tuple[str, pl.DataFrame]
"""A frame, and the output that it belongs to."""
Emitted = tuple[str, pl.DataFrame | Inference]
"""The same, or what its maker knows about the output's types."""

ROW_KINDS = "dicts, dataclasses, pydantic models or named tuples"
_MOST_RECORDS = 8192
_MOST_BYTES = 4 << 20
_VALUE_BYTES = 16
_WIDEST_SHAPE = 256
_SCALARS = IMMUTABLE | {NanoDatetime, NanoTime, NanoTimedelta}
_are_scalars = _SCALARS.issuperset


def as_record(value: Any) -> Record | None:
    """The fields of a dict, dataclass, pydantic model or named tuple."""
    if isinstance(value, dict):
        return value
    if isinstance(value, BaseModel):
        return as_record(value.model_dump())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    return None


def snapshot(record: Record) -> tuple[Record, int]:
    """The record as it is now, since its maker may change it next, and about its size in bytes."""
    if not record:
        raise UsageError("A record needs at least one field. Emit None for no record.")
    values = record.values()
    if _are_scalars(map(type, values)):
        return dict(record), _flat_size(values)
    copies, size = _copies(list(values), 0)
    return dict(zip(record, copies, strict=True)), size


def _flat_size(values: Collection[Any]) -> int:
    return sum(map(length_hint, values), _VALUE_BYTES * len(values))


def _copies(values: list[Any], depth: int) -> tuple[list[Any], int]:
    """The list itself is reused."""
    if _are_scalars(map(type, values)):
        return values, _flat_size(values)
    if depth > MAX_NESTING:
        raise DataError(f"A record is nested more than {MAX_NESTING} levels deep.")
    size = _VALUE_BYTES * len(values)
    for place, value in enumerate(values):
        if type(value) in _SCALARS:  # Inline, since a call for each would cost more than this.
            size += length_hint(value)
        else:
            values[place], more = _copy(value, depth + 1)
            size += more
    return values, size


def _copy(value: Any, depth: int) -> tuple[Any, int]:
    if type(value) is not list and (fields := as_record(value)) is not None:
        copies, size = _copies(list(fields.values()), depth)
        kind = MapValue if isinstance(value, MapValue) else dict
        return kind(zip(fields, copies, strict=True)), sum(map(length_hint, fields), size)
    if isinstance(value, list | tuple):
        return _copies(list(value), depth)
    if isinstance(value, BaseModel):  # A root model, of something other than fields.
        return _copy(value.model_dump(), depth)
    if isinstance(value, Enum):
        return _copy(value.value, depth)
    if isinstance(value, UUID | PurePath):  # As in JSON.
        value = str(value)
    return copy.deepcopy(finished(value)), getattr(value, "nbytes", None) or length_hint(value)


def _record_shape(row: Any, before: Shape | None, now: Copier) -> Shape:
    """`now` is for rows that share no shape. It refuses what is no record."""
    kind, record = row.__class__, as_record(row)
    if not (record and len(record) <= _WIDEST_SHAPE and _can_take_apart(row)):
        return Anything(now)
    if not (earlier := fields_before(Fields(kind, (), tuple(record)), before)):
        return Anything(now)
    fields = zip_longest(record.values(), earlier.shapes)
    shapes = (scalar_shape(*field) or Anything(_field_now) for field in fields)
    return dataclasses.replace(earlier, shapes=tuple(shapes))


def _can_take_apart(row: Any) -> bool:
    """Whether the compiled loop would find the fields that `as_record` does."""
    if isinstance(row, tuple):  # The loop looks at its class, and never at its own names.
        named_by_class = isinstance(getattr(type(row), "_fields", None), tuple | list)
        return named_by_class and not dataclasses.is_dataclass(row)
    return type(row) is dict or not isinstance(row, dict | list | BaseModel)


def _field_now(value: Any) -> tuple[Any, int]:
    return (value, length_hint(value)) if type(value) in _SCALARS else _copy(value, 1)


class RecordBuffer:
    """An output that has no stated schema takes the types of the values that were passed on."""

    def __init__(
        self,
        outputs: Iterable[str],
        stated: Mapping[str, pl.Schema],
        refusal: Callable[[Any], UsageError],
    ) -> None:
        """`refusal` is for a row that is no record."""
        self._stated, self._infers = stated, any(output not in stated for output in outputs)
        self._refusal = refusal
        self._room = Room(_MOST_RECORDS, _MOST_BYTES)
        self._shredder = Shredder(partial(_record_shape, now=self.snapshot), self._room)
        self._records: dict[str, list[Record]] = {}
        self._given: dict[str, list[Arguments]] = {}
        self._found: dict[str, Inference] = {}
        self._provenance = Provenance()
        self._nested = self.tracing = False
        """Whether `add` must be given each call's arguments, as they were before it."""
        self._weighed: Arguments = ()
        self._count = self._size = 0
        self.failed = False

    def expect(self, function: object, schemas: Sequence[pl.Schema]) -> list[Emitted]:
        """The calls that follow have arguments of those schemas."""
        if schemas == self._provenance.schemas:
            return []
        frames = self.take()
        self._provenance = Provenance(function, schemas)
        self.tracing = self._infers and self._provenance.needed
        self._nested = any(dtype.is_nested() for schema in schemas for dtype in schema.values())
        return frames

    def snapshot(self, row: Any) -> tuple[Record, int]:
        if (record := as_record(row)) is None:
            raise self._refusal(row)
        return snapshot(record)

    def fill(self, rows: Iterator[Any]) -> bool:
        """Far quicker than `add`, for the only output, when it is not `tracing`.

        Whether it stopped for a `take`, and not at their end.
        """
        return self._shredder.fill(rows)

    def add(self, output: str, record: Record, size: int, arguments: Arguments = ()) -> bool:
        """Whether it is time to `take`."""
        self._records.setdefault(output, []).append(record)
        if self.tracing:
            self._given.setdefault(output, []).append(arguments)
            if arguments is not self._weighed:  # They are held too, and may be the larger.
                self._weighed = arguments
                for argument in filter(None, arguments):
                    size += snapshot(argument)[1] if self._nested else _flat_size(argument.values())
        self._count += 1
        self._size += size
        return self._count >= self._room.rows or self._size >= _MOST_BYTES

    def take(self) -> list[Emitted]:
        """What is known of the types comes first, so that a reader may stop after any frame."""
        self.failed = True  # Until it is done: a clash of types is no one record's fault.
        frames = [("", frame) for frame in self._shredder.take(self._frame_of_shape)]
        if self._count:
            frames += [(output, self._frame(output, own)) for output, own in self._records.items()]
            # Records with different fields are larger as a frame, where each has them all.
            self._room.learn(self._count, sum(size_of(frame) for _, frame in frames))
            self._records, self._given, self._count, self._size = {}, {}, 0, 0
        self.failed = False
        return [*self._found.items(), *frames] if frames else []

    def _frame_of_shape(self, shape: Shape, lists: Iterator[list[Any]]) -> pl.DataFrame:
        if not isinstance(shape, Fields):
            return self._frame("", next(lists))
        columns = dict(zip(shape.names, lists, strict=True))
        return self._traced("", frame_of_columns(columns, self._like("")), [])

    def _frame(self, output: str, records: list[Record]) -> pl.DataFrame:
        return self._traced(output, frame_of(records, self._like(output)), records)

    def _like(self, output: str) -> Mapping[str, pl.DataType]:
        return self._stated.get(output, self._provenance.columns)

    def _traced(self, output: str, frame: pl.DataFrame, records: list[Record]) -> pl.DataFrame:
        if output not in self._stated:
            found = self._found.setdefault(output, Inference())
            self._provenance.trace(records, frame.schema, self._given.get(output, []), found)
        return frame


def gathered(rows: Iterable[Any], step: str, schema: pl.Schema | None = None) -> Iterator[Emitted]:
    """Records as frames. A frame among them stands for its rows."""

    def refusal(row: Any) -> UsageError:
        return UsageError(
            f"{step} needs Polars frames, or records that are {ROW_KINDS}, not {show(row)}."
        )

    buffer = RecordBuffer([""], {"": schema} if schema else {}, refusal)
    for kind, run in groupby(rows, type):
        if issubclass(kind, pl.DataFrame):
            yield from buffer.take()
            for frame in run:
                require_a_column(frame.height, schema or frame.columns, f"A frame for {step}")
                yield "", frame.clone()
        else:
            while buffer.fill(run):
                yield from buffer.take()
    yield from buffer.take()
