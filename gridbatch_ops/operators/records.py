"""Frames as the dicts that a record function takes."""

import dis
import types
from collections.abc import Callable, Iterator
from functools import cache
from itertools import chain
from typing import Any

import polars as pl

from cmr.frames.batches import python_slices
from cmr.frames.values import values_of
from cmr.task.context import Task

Record = dict[str, Any]
_WIDEST_LITERAL = 16
_INTROSPECTION = {"locals", "vars", "eval", "exec", "_getframe", "currentframe"}


def all_records(frames: Iterator[pl.DataFrame], task: Task) -> Iterator[Record]:
    return chain.from_iterable(map(records_of, frames))


def records_of(frame: pl.DataFrame) -> Iterator[Record]:
    return chain.from_iterable(map(to_records, python_slices(frame)))


def to_records(frame: pl.DataFrame) -> list[Record]:
    if not 0 < frame.width <= _WIDEST_LITERAL:
        return values_of(frame.to_struct()) if frame.width else []
    return _builder(frame.width)(*frame.columns, zip(*map(values_of, frame), strict=True))


@cache
def _builder(width: int) -> Callable[..., list[Record]]:
    """A dict literal is four times as fast as `to_dicts`. Only numbers go into its source."""
    keys, values = (", ".join(f"{letter}{n}" for n in range(width)) for letter in "kv")
    fields = ", ".join(f"k{n}: v{n}" for n in range(width))
    build: Callable[..., list[Record]] = eval(
        f"lambda {keys}, rows: [{{{fields}}} for {values}, in rows]"
    )
    return build


def only_looks_up_fields(function: object) -> bool:
    """Whether a function does nothing with its arguments but `record["name"]`.

    Such a function cannot tell a shared record from a copy. Anything in doubt gives False.
    """
    if type(function) is not types.FunctionType:
        return False
    code = function.__code__
    arguments = set(code.co_varnames[: code.co_argcount])
    starred = code.co_flags & 0x04
    if starred or arguments & set(code.co_cellvars) or _INTROSPECTION & set(code.co_names):
        return False
    steps = list(dis.get_instructions(code))
    for step, constant, lookup in zip(
        steps, [*steps[1:], None], [*steps[2:], None, None], strict=False
    ):
        if step.opcode in dis.haslocal or step.opcode in dis.hasfree:
            # Newer Pythons fuse two such steps into one, which names both variables.
            *earlier, last = step.argval if isinstance(step.argval, tuple) else (step.argval,)
            looked_up = (
                "LOAD_FAST" in step.opname
                and (constant and constant.opname) == "LOAD_CONST"
                and lookup is not None
                and (lookup.opname == "BINARY_SUBSCR" or lookup.argrepr == "[]")
            )
            if arguments.intersection(earlier) or (last in arguments and not looked_up):
                return False
    return True
