"""The options of a step whose calls are expensive."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from math import isfinite
from typing import Any, TypedDict

from pydantic import ByteSize, TypeAdapter, ValidationError

from cmr.errors import UsageError
from cmr.protocol.records import Resources
from cmr.shipping.capture import is_async

MAX_CONCURRENCY = 10_000


class Options(TypedDict, total=False):
    """For an expensive function. With any of them, its step ends its stage."""

    concurrency: int | None
    calls_per_second: float | None
    retries: int | None
    timeout_seconds: float | None
    cpus: float | None
    gpus: float | None
    memory_bytes: int | str | None


@dataclass(frozen=True)
class CallOptions:
    concurrency: int = 1
    calls_per_second: float | None = None
    retries: int | None = None
    timeout_seconds: float | None = None
    needs: Resources | None = None
    step: str = field(default_factory=lambda: os.urandom(6).hex())
    """What all of its tasks know its rate limit by."""

    def __str__(self) -> str:
        rate = f", {self.calls_per_second:g} a second" if self.calls_per_second else ""
        return f", {self.concurrency:,} at a time" * (self.concurrency > 1) + rate

    def __cmr_digest__(self) -> object:
        return ()  # They change no result.


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and isfinite(value) and value > 0


_POSITIVE = _is_positive, "a number above 0"
_VALID: dict[str, tuple[Callable[[Any], bool], str]] = {
    "concurrency": (
        lambda n: type(n) is int and 0 < n <= MAX_CONCURRENCY,
        f"a whole number from 1 to {MAX_CONCURRENCY:,}",
    ),
    "calls_per_second": _POSITIVE,
    "retries": (lambda n: type(n) is int and n >= 0, "a whole number from 0"),
    "timeout_seconds": _POSITIVE,
    "cpus": _POSITIVE,
    "gpus": (
        lambda n: n == 0 or (_is_positive(n) and (n < 1 or n == int(n))),
        "a whole number, or a share of one such as 0.5",
    ),
    "memory_bytes": (lambda size: _bytes(size) > 0, "a size such as 8_000_000_000 or '8GB'"),
}


def call_options(verb: str, function: object, options: Mapping[str, Any]) -> CallOptions | None:
    """`None` for a plain function that is simply called."""
    if unknown := options.keys() - _VALID.keys():
        raise UsageError(f"{verb} has no {min(unknown)}=. It has {', '.join(_VALID)}.")
    given = {name: value for name, value in options.items() if value is not None}
    for name, value in given.items():
        is_valid, wanted = _VALID[name]
        if not is_valid(value):
            raise UsageError(f"{name} is {wanted}, not {value!r}.")
    if not given and not is_async(function):
        return None
    cpus, gpus, size = (given.pop(name, 0) for name in ("cpus", "gpus", "memory_bytes"))
    needs = Resources(cpus=cpus, gpus=gpus, memory_bytes=_bytes(size))
    return CallOptions(**given, needs=needs if cpus or gpus or size else None)


def _bytes(size: Any) -> int:
    try:
        return int(TypeAdapter(ByteSize).validate_python(int(size) if _is_positive(size) else size))
    except ValidationError:
        return 0
