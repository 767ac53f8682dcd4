"""Python objects taken apart as they arrive, into a list for each of their fields.

This is the hottest loop of most jobs, so it is compiled for the shape that the objects have had so
far. One that does not fit widens the shape, which can happen only a few times.
"""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain, islice
from operator import attrgetter, itemgetter, length_hint
from typing import Any

import polars as pl

from cmr.task.results import IMMUTABLE

_FIRST_BATCH_ROWS = 16
_SHORT_TEXT = 128  # A full batch of these is small, so they need not be measured.
_NONE = object()

Copier = Callable[[Any], tuple[Any, int]]
"""Gives an object as it is now, since its maker may change it next, and about its size in bytes."""


@dataclass(frozen=True)
class Same:
    """Always the one object, as the 1 of a count is."""

    value: object


@dataclass(frozen=True)
class Scalar:
    kind: type | None
    """`None` for several kinds, or long text."""


@dataclass(frozen=True)
class Fields:
    kind: type
    shapes: tuple["Shape", ...]
    names: tuple[Hashable, ...] = ()
    """A dict's keys, or attributes. A sequence is unpacked, whether or not it has them."""


@dataclass(frozen=True)
class Anything:
    snapshot: Copier


Shape = Same | Scalar | Fields | Anything
ShapeOf = Callable[[Any, Shape | None], Shape]
"""Given an object and the shape of those before it, a shape that holds them all."""
ToFrame = Callable[[Shape, Iterator[list[Any]]], pl.DataFrame]
"""Given a shape, and a list for each of its leaves that is not always the same."""


def scalar_shape(value: object, before: Shape | None) -> Scalar | None:
    """`None` unless it is a scalar, as were those before it."""
    kind = type(value)
    if isinstance(before, Same):
        before = scalar_shape(before.value, None)
    if kind not in IMMUTABLE or not isinstance(before, Scalar | None):
        return None
    long = isinstance(value, str | bytes) and len(value) >= _SHORT_TEXT
    return Scalar(None if long or before not in (None, Scalar(kind)) else kind)


def fields_before(own: Fields, before: Shape | None) -> Fields | None:
    """Those of the objects before, with no shapes if there were none. `None` if they differed."""
    if before is None:
        return own
    return before if isinstance(before, Fields) and replace(before, shapes=()) == own else None


class Room:
    """Batches start small, and then are as large as the last suggests will fit."""

    def __init__(self, most_rows: int, most_bytes: int) -> None:
        self._most_rows, self.rows, self.bytes = most_rows, _FIRST_BATCH_ROWS, most_bytes

    def learn(self, rows: int, size: int) -> None:
        fitting = rows * self.bytes // max(size, 1)
        self.rows = max(1, min(8 * self.rows, fitting, self._most_rows))


class Shredder:
    def __init__(self, shape_of: ShapeOf, room: Room) -> None:
        self._shape_of, self._room = shape_of, room
        self._loop: _Loop | None = None
        self._misfit: list[Any] = []
        self._wider: Shape | None = None

    def fill(self, items: Iterator[Any]) -> bool:
        """True if a batch is ready to `take`, False at the end. It can go on after an error."""
        room = self._room
        while not (self._wider and self._count):
            if self._wider:
                self._loop, self._wider = _Loop(self._wider), None
            loop, waiting, self._misfit = self._loop, self._misfit, []
            some = islice(chain(waiting, items) if waiting else items, room.rows - self._count)
            misfit = loop.run(some, room.bytes) if loop else next(some, _NONE)
            if misfit is _NONE:
                return bool(loop and (self._count >= room.rows or loop.size >= room.bytes))
            wider = self._shape_of(misfit, loop.shape if loop else None)
            self._misfit = [misfit]
            if loop and _layout(wider) == _layout(loop.shape):  # Then the batch can go on.
                self._loop = _Loop(wider)
                self._loop.lists, self._loop.size = loop.lists, loop.size
            else:
                self._wider = wider
        return True

    def take(self, to_frame: ToFrame) -> list[pl.DataFrame]:
        """The batch, unless it is empty."""
        if not (self._loop and self._count):
            return []
        lists, self._loop.size = self._loop.lists, 0
        self._loop.lists = [[] for _ in lists]
        frame = to_frame(self._loop.shape, iter(lists))
        self._room.learn(frame.height, int(frame.estimated_size()))
        return [frame]

    @property
    def _count(self) -> int:
        return len(self._loop.lists[0]) if self._loop else 0


def _layout(shape: Shape) -> object:
    """Which of an object's parts each list holds."""
    return tuple(map(_layout, shape.shapes)) if isinstance(shape, Fields) else type(shape) is Same


class _Loop:
    """The generated loop for one shape. User data is passed to it, never put in its source."""

    def __init__(self, shape: Shape) -> None:
        self.shape, self.size = shape, 0
        self._given: list[object] = []
        self._lines: list[str] = []
        self._kept: list[str] = []
        self._take_apart(shape, "x")
        self.lists: list[list[Any]] = [[] for _ in self._kept]
        names = [f"given{n}" for n in range(len(self._given))] + [f"all_{x}" for x in self._kept]
        # Nothing is kept until all of the object is known to fit.
        body = [*self._lines, *(f"all_{x}.append({x})" for x in self._kept)]
        if any(line.startswith("loop.size") for line in body):
            body.append("if loop.size >= room_bytes: break")
        head = f"def run(items, loop, room_bytes, {', '.join(names)}):\n for x in items:"
        self._run = _compiled("\n  ".join([head, *body]) + "\n return none")

    def run(self, items: Iterator[Any], room_bytes: int) -> Any:
        """Returns the first object that does not fit."""
        return self._run(items, self, room_bytes, *self._given, *self.lists)

    def _take_apart(self, shape: Shape, x: str) -> None:
        add = self._lines.append
        match shape:
            case Same(value):
                add(f"if {x} is not {self._name(value)}: return x")
            case Scalar(None):
                add(f"if {x}.__class__ not in {self._name(IMMUTABLE)}: return x")
                add(f"loop.size += {self._name(length_hint)}({x})")
                self._kept.append(x)
            case Scalar(kind):
                long = f" or len({x}) >= {_SHORT_TEXT}" * (kind in (str, bytes))
                add(f"if {x}.__class__ is not {self._name(kind)}{long}: return x")
                self._kept.append(x)
            case Anything(snapshot):
                add(f"{x}_now, size = {self._name(snapshot)}({x})")
                add("loop.size += size")
                self._kept.append(f"{x}_now")
            case Fields(kind, shapes, names):
                fields, whole = [f"{x}_{n}" for n in range(len(shapes))], x
                wider = f" or len({x}) != {len(names)}" * (kind is dict)
                add(f"if {x}.__class__ is not {self._name(kind)}{wider}: return x")
                if not issubclass(kind, tuple | list):
                    getter: Any = itemgetter if kind is dict else attrgetter
                    whole = f"{self._name(getter(*names))}({x})" + "," * (len(names) == 1)
                add(f"try: {', '.join(fields)}, = {whole}")
                add(f"except {'KeyError' if kind is dict else 'ValueError'}: return x")
                for field, inner in zip(fields, shapes, strict=True):
                    self._take_apart(inner, field)

    def _name(self, value: object) -> str:
        self._given.append(value)
        return f"given{len(self._given) - 1}"


@lru_cache(maxsize=64)
def _compiled(source: str) -> Callable[..., Any]:
    scope: dict[str, Any] = {"none": _NONE}
    exec(compile(source, __file__, "exec"), scope)
    run: Callable[..., Any] = scope["run"]
    return run
