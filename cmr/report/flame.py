"""A profile's stacks as the tree that a flame graph draws."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

_LEAST_SHARE = 0.002


def flame(stacks: Mapping[str, int]) -> dict[str, Any]:
    return _node("Your code", stacks, _LEAST_SHARE * sum(stacks.values()))


def _node(name: str, below: Mapping[str, int], least: float) -> dict[str, Any]:
    inner = defaultdict[str, Counter[str]](Counter)
    for stack, milliseconds in below.items():
        if stack:
            call, _, rest = stack.partition("\n")
            inner[call][rest] += milliseconds
    wide = (_node(call, its, least) for call, its in sorted(inner.items()) if its.total() >= least)
    return {"name": name, "seconds": sum(below.values()) / 1000, "calls": list(wide)}
