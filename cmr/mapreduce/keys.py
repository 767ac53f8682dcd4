"""What may be a key, and each key in a canonical form that is made of plain values."""

import dataclasses
import datetime as dt
import sys
from collections.abc import Callable
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from functools import lru_cache, partial
from numbers import Complex, Integral, Real
from pathlib import PurePosixPath
from types import NoneType
from typing import Any
from uuid import UUID

from cmr.errors import UsageError
from cmr.frames.nanoseconds import nanoseconds_of
from cmr.mapreduce.ordering import Tagged, sort_key
from cmr.shipping.capture import token_of
from cmr.shuffle.hashing import ticks

_PLAIN = frozenset({NoneType, bool, int, float, Decimal, Fraction, str, bytes})
_NUMPY_MICROSECONDS = {
    "W": 604_800_000_000,
    "D": 86_400_000_000,
    "h": 3_600_000_000,
    "m": 60_000_000,
    "s": 1_000_000,
    "ms": 1000,
    "us": 1,
    **{unit: Fraction(1, 1000**n) for n, unit in enumerate(("ns", "ps", "fs", "as"), 1)},
}
_NOT_A_TIME = Tagged("not a time")


def canonical(key: Any) -> Any:
    """Equal keys give forms with the same `sort_key` and the same `key_bytes`."""
    kind: type = type(key)
    return key if kind in _PLAIN else _converter(kind)(key)


@lru_cache(maxsize=256)
def _converter(kind: type) -> Callable[[Any], Any]:
    """A key is grouped as the class that gives it its `__eq__` would group it."""
    owner = next(base for base in kind.__mro__ if "__eq__" in vars(base))
    package = owner.__module__.partition(".")[0]
    if owner in _CONVERTERS:
        return _CONVERTERS[owner]
    if package in ("cmr", "pandas") and issubclass(kind, dt.datetime | dt.time | dt.timedelta):
        return _nanosecond_time
    if package == "numpy":
        if kind.__name__ in ("datetime64", "timedelta64"):
            return _numpy_time
        if kind.__name__ in ("bool", "bool_"):
            return bool
        if issubclass(kind, str | bytes):
            return _CONVERTERS[str if issubclass(kind, str) else bytes]
    if issubclass(kind, Complex) and (package == "numpy" or not issubclass(kind, int | float)):
        return _number
    if issubclass(kind, PurePosixPath) and package == "pathlib":
        return _path
    if issubclass(kind, Enum) and owner is object:
        return partial(_member, _class_tag(kind))
    if dataclasses.is_dataclass(owner) and _has_generated_eq(owner):
        if not getattr(kind, "__dataclass_params__").frozen:  # noqa: B009 (mypy does not know it)
            raise _refusal(kind, "Declare it with frozen=True.")
        names = [field.name for field in dataclasses.fields(owner) if field.compare]
        return partial(_instance, _class_tag(kind), names)
    if owner.__module__ == "pydantic.main":
        model: Any = kind
        if not model.model_config.get("frozen"):
            raise _refusal(kind, "Declare it with frozen=True.")
        return partial(_model, _class_tag(model.__pydantic_generic_metadata__["origin"] or kind))
    if owner is not object and kind.__hash__ is not None:
        raise _refusal(kind, "It has an __eq__ of its own. Use a tuple of what that compares.")
    raise _refusal(
        kind,
        "Keys are None, bools, numbers, strings, bytes, dates and times, UUIDs, enums and paths, "
        "and tuples, frozensets, frozen dataclasses and frozen pydantic models of them.",
    )


def _refusal(kind: type, advice: str) -> UsageError:
    return UsageError(f"A key cannot be a {kind.__name__}. {advice}")


def _has_generated_eq(kind: type) -> bool:
    code = getattr(kind.__eq__, "__code__", None)
    return code is not None and code.co_qualname.startswith("__create_fn__.")


def _class_tag(kind: type) -> str:
    """Classes that travel by value may share a name, but never a token."""
    return f"{kind.__module__}:{kind.__qualname__}:{token_of(kind) or ''}"


def _tuple(items: Any) -> tuple[Any, ...]:
    return tuple(map(canonical, items))


def _frozenset(key: frozenset[Any]) -> Tagged:
    # The size comes first, so that a subset sorts before its supersets.
    return Tagged("frozenset", len(key), *sorted(map(canonical, key), key=sort_key))


def _number(key: Any) -> Any:
    if isinstance(key, Integral):
        return int(key)
    if isinstance(key, Real):
        return key.item() if hasattr(key, "item") else key
    return Tagged("complex", key.real, key.imag) if key.imag else key.real


def _time(key: dt.datetime | dt.time | dt.timedelta, nanoseconds: int = 0) -> Tagged:
    microseconds = ticks(key) + (Fraction(nanoseconds, 1000) if nanoseconds else 0)
    if isinstance(key, dt.timedelta):
        return Tagged("timedelta", microseconds)
    tag = "time" if isinstance(key, dt.time) else "datetime"
    return Tagged(tag if key.utcoffset() is None else f"aware {tag}", microseconds)


def _nanosecond_time(key: Any) -> Tagged:
    if key != key:
        return _NOT_A_TIME
    return _time(key, nanoseconds_of(key))


def _numpy_time(key: Any) -> Any:
    if key != key:
        return _NOT_A_TIME
    tag = "datetime" if key.dtype.kind == "M" else "timedelta"
    unit, step = sys.modules["numpy"].datetime_data(key.dtype)
    count = int(key.astype("int64")) * step
    if unit in _NUMPY_MICROSECONDS:
        return Tagged(tag, count * _NUMPY_MICROSECONDS[unit])
    if tag == "datetime":  # Years and months have no fixed length.
        return _numpy_time(key.astype("datetime64[D]"))
    return count if unit == "generic" else Tagged("months", count * (12 if unit == "Y" else 1))


def _path(key: PurePosixPath) -> Tagged:
    return Tagged("path", *(key.parts if sys.version_info < (3, 12) else str(key).split("/")))


def _member(tag: str, key: Enum) -> Tagged:
    # The name tells members apart, since a value may be any object.
    value = key._value_
    return Tagged(tag, value if type(value) in _PLAIN else None, key._name_)


def _instance(tag: str, names: list[str], key: Any) -> Tagged:
    return Tagged(tag, *(canonical(getattr(key, name)) for name in names))


def _model(tag: str, key: Any) -> Tagged:
    others = (key.__pydantic_extra__, key.__pydantic_private__)
    fields = (getattr(key, name) for name in type(key).model_fields)
    return Tagged(tag, *_tuple(fields), *(_tuple(sorted((o or {}).items())) for o in others))


_CONVERTERS: dict[type, Callable[[Any], Any]] = {
    str: str.__str__,
    bytes: bytes.__bytes__,
    int: int.__int__,
    float: float.__float__,
    Decimal: Decimal,
    tuple: _tuple,
    frozenset: _frozenset,
    dt.date: lambda key: Tagged("date", ticks(key)),
    dt.datetime: _time,
    dt.time: _time,
    dt.timedelta: _time,
    UUID: lambda key: Tagged("UUID", key.bytes),
}
