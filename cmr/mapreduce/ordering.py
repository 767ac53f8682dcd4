"""Bytes that sort as keys do, and are equal exactly when the keys are.

No key's bytes begin with another's, so those of a tuple are its fields' one after another.
"""

import math
import struct
from typing import Any, Self

_END, _NONE, _NUMBER, _NAN, _TEXT, _BYTES, _TUPLE, _TAGGED = (bytes([n]) for n in range(8))
_BELOW, _EXACT, _ABOVE = (bytes([n]) for n in range(3))
_REVERSED = bytes(range(255, -1, -1))
_DOUBLE = struct.Struct(">d")


class Tagged(tuple[Any, ...]):
    """Fields that stand for a key of another kind. The tag keeps kinds apart, and is not hashed."""

    tag: str

    def __new__(cls, tag: str, *fields: Any) -> Self:
        self = tuple.__new__(cls, fields)
        self.tag = tag
        return self


def sort_key(key: Any) -> bytes:
    """For a key in canonical form."""
    kind = type(key)
    if kind is str:
        return _TEXT + _terminated(key.encode(errors="surrogatepass"))
    if kind is float or (kind is int and -(2**53) <= key <= 2**53):
        return _double(key) + _EXACT
    if kind is tuple:
        return _TUPLE + b"".join(map(sort_key, key)) + _END
    if kind is Tagged:
        return _TAGGED + _terminated(key.tag.encode()) + b"".join(map(sort_key, key)) + _END
    if kind is bytes:
        return _BYTES + _terminated(key)
    return _NONE if key is None else _number(key)


def _terminated(data: bytes) -> bytes:
    return data.replace(b"\0", b"\0\xff") + b"\0\0"


def _double(number: float) -> bytes:
    if number != number:
        return _NAN
    data = _DOUBLE.pack(-abs(float(number)))  # With the sign bit set, also for zero.
    return _NUMBER + (data.translate(_REVERSED) if number < 0 else data)


def _number(number: Any) -> bytes:
    """The nearest double, the side of it on which the number lies, and then the exact number."""
    try:
        numerator, denominator = number.as_integer_ratio()
    except (OverflowError, ValueError):  # An infinity or a NaN.
        return sort_key(float(number))
    try:
        nearest = numerator / denominator
    except OverflowError:
        nearest = math.inf if numerator > 0 else -math.inf
        above = numerator < 0
    else:
        top, bottom = nearest.as_integer_ratio()
        if (top, bottom) == (numerator, denominator):
            return _double(nearest) + _EXACT
        above = numerator * bottom > top * denominator
    exact = _continued_fraction(abs(numerator), denominator)
    ordered = exact.translate(_REVERSED) if numerator < 0 else exact
    return _double(nearest) + (_ABOVE if above else _BELOW) + ordered


def _continued_fraction(numerator: int, denominator: int) -> bytes:
    """Its terms, ending in an infinite one. Every other term makes the number smaller."""
    terms = []
    while denominator:
        term, numerator, denominator = (
            numerator // denominator,
            denominator,
            numerator % denominator,
        )
        size = (term.bit_length() + 7) // 8
        terms.append(size.to_bytes(4) + term.to_bytes(size))
    terms.append(b"\xff")
    terms[1::2] = [term.translate(_REVERSED) for term in terms[1::2]]
    return b"".join(terms)
