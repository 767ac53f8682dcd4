"""The shapes that a mapper's pairs may have, and a frame of the pairs of one shape."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from operator import itemgetter, length_hint
from typing import Any

import polars as pl

from cmr.errors import UsageError
from cmr.frames.shapes import (
    Anything,
    Fields,
    Same,
    Scalar,
    Shape,
    fields_before,
    scalar_shape,
)
from cmr.mapreduce.columns import KEY, VALUE, Frozen, FrozenKey, class_column, to_columns
from cmr.shipping.capture import freeze
from cmr.task.failures import show
from cmr.task.results import IMMUTABLE

_MOST_COLUMNS = 32
_DEEPEST = 4
_TUPLE_METHODS = {"__eq__", "__iter__", "__len__", "__reduce__", "__reduce_ex__"}


def pair_shape(pair: Any, before: Shape | None) -> Shape:
    key, value = _checked(pair)
    if not (earlier := fields_before(Fields(pair.__class__, ()), before)):
        return Anything(_pair_now)
    keys, values = earlier.shapes or (None, None)
    if values is None and type(value) in IMMUTABLE and not length_hint(value):
        values = Same(value)
    elif not (isinstance(values, Same) and values.value is value):
        # A value's parts may share objects, so it is taken apart only if none can change.
        values = _shape(value, values, None) or Anything(partial(_now, VALUE))
    any_key = Anything(partial(_now, KEY))
    return replace(earlier, shapes=(_shape(key, keys, any_key) or any_key, values))


def _shape(item: Any, before: Shape | None, other: Shape | None, depth: int = 0) -> Shape | None:
    """Of a scalar, or a small tuple. A field that is neither has the shape `other`, if any."""
    if not _is_plain_tuple(item):
        return scalar_shape(item, before)
    earlier = fields_before(Fields(item.__class__, ()), before)
    if not earlier or len(earlier.shapes or item) != len(item) or depth == _DEEPEST:
        return None
    each = [_shape(*own, other, depth + 1) or other for own in zip_longest(item, earlier.shapes)]
    shape = replace(earlier, shapes=tuple(filter(None, each)))
    return shape if all(each) and _width(shape) <= _MOST_COLUMNS else None


def _is_plain_tuple(item: Any) -> bool:
    """One that its class and its fields are enough to make again, and that compares by them."""
    kind = item.__class__
    if kind is not tuple:
        named = kind.__bases__ == (tuple,) and hasattr(kind, "_make")
        if not named or hasattr(item, "__dict__") or not _TUPLE_METHODS.isdisjoint(vars(kind)):
            return False
        freeze(kind)  # If that fails, let it be while the record is in hand.
    return 0 < len(item) <= _MOST_COLUMNS


def _width(shape: Shape) -> int:
    return sum(map(_width, shape.shapes)) if isinstance(shape, Fields) else 1


def _checked(pair: Any) -> Any:
    if not (isinstance(pair, tuple | list) and len(pair) == 2):
        raise UsageError(f"The mapper yielded {show(pair)}. It must yield (key, value) pairs.")
    return pair


def _now(role: str, item: Any) -> tuple[Any, int]:
    if type(item) in IMMUTABLE:
        return item, length_hint(item)
    if role == KEY:
        return (key := FrozenKey.of(item)), 2 * len(key.pickled)
    return (value := Frozen(freeze(item))), len(value)


def _pair_now(pair: Any) -> tuple[Any, int]:
    key, value = _checked(pair)
    (key, key_bytes), (value, value_bytes) = _now(KEY, key), _now(VALUE, value)
    return (key, value), key_bytes + value_bytes


def to_frame(shape: Shape, lists: Iterator[list[Any]]) -> pl.DataFrame:
    if not isinstance(shape, Fields):
        whole = next(lists)
        shape, lists = (
            Fields(tuple, (shape, shape)),
            (list(map(itemgetter(n), whole)) for n in (0, 1)),
        )
    keys, values = shape.shapes
    columns = _columns(KEY, keys, lists)
    if not isinstance(values, Same):
        return pl.DataFrame([*columns, *_columns(VALUE, values, lists)])
    (one,) = to_columns(VALUE, [values.value])
    return pl.DataFrame([*columns, one.new_from_index(0, len(columns[0]))])


def _columns(name: str, shape: Shape, lists: Iterator[list[Any]]) -> list[pl.Series]:
    if not isinstance(shape, Fields):
        return to_columns(name, next(lists), shape.kind if isinstance(shape, Scalar) else None)
    inner = [c for n, own in enumerate(shape.shapes) for c in _columns(f"{name}.{n}", own, lists)]
    return inner if shape.kind is tuple else [*inner, class_column(name, shape.kind, len(inner[0]))]
