"""Python's `hash` for partitioners, which must give one answer in every process.

A fixed seed is not enough: the hash of a NaN is its address, as is that of None before 3.12.
"""

import builtins
import dataclasses
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_HASH = hash
_HASH_OF_NONE = 0xFCA86420  # As from Python 3.12.
_METHODS = ("__hash__", "hash_func")  # The second is pydantic's.


@contextmanager
def hash_by_value() -> Iterator[None]:
    builtins.hash = _hash
    try:
        yield
    finally:
        builtins.hash = _HASH


def _hash(value: Any, /) -> int:
    hashed = _HASH(value)
    # An object's own hash must not change, or the dicts that hold it would not find it.
    if type(value) in (str, int) or sys._getframe(1).f_code.co_name in _METHODS:
        return hashed
    return _HASH(_without_addresses(value))


def _without_addresses(value: Any) -> Any:
    kind = type(value)
    if kind is str or kind is int:
        return value
    if value is None:
        return _HASH_OF_NONE
    if isinstance(value, tuple):
        return tuple(map(_without_addresses, value))
    if isinstance(value, frozenset):
        return frozenset(map(_without_addresses, value))
    if dataclasses.is_dataclass(kind):
        names = [f.name for f in dataclasses.fields(kind) if f.compare and f.hash is not False]
    elif hasattr(kind, "model_fields"):
        names = kind.model_fields
    else:
        return 0 if value != value else value
    return tuple(_without_addresses(getattr(value, name)) for name in names)
