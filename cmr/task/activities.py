"""What a task is doing, judged by its stack: running the user's code, reading, shuffling."""

import sys
from collections.abc import Sequence
from functools import cache
from itertools import dropwhile, takewhile
from pathlib import Path
from types import CodeType
from typing import Any

from cmr.task.failures import clip, our_module

Call = tuple[CodeType, dict[str, Any], int | None]
"""A frame's code, globals and line. A stack is a list of these, innermost first."""

FUNCTION = "function"
"""The activity of a function whose name is known is this, a space and that name."""
_BY_MODULE = {
    FUNCTION: ("execute.records", "execute.functions", "execute.lending", "execute.narrowing"),
    "calls": ("task.overlapping",),
    "rate limit": ("task.permits",),
    "writing": (
        *("execute.writing", "formats.writing", "formats.table_writing", "formats.text_formats"),
        *("formats.partition_files", "formats.csv.formulas", "formats.parquet.concatenation"),
        *("connectors.folder", "connectors.single_file", "connectors.named_files"),
        *("connectors.moves", "connectors.overwriting", "connectors.partition_overwriting"),
        *("lake.writing", "lake.data_files", "storage.writing"),
    ),
    "reading": ("connectors.", "formats.", "lake.", "storage.", "execute.scan"),
    "shuffling": ("shuffle.", "execute.shuffle", "execute.routes"),
    "storing": ("execute.chunks", "execute.frame_chunks", "execute.checkpoints"),
    "computing": ("execute.", "mapreduce.", "operators.", "plan.", "frames.shapes"),
    "starting": ("task.execute", "worker.fork_server"),
}
"""The first that matches. A module of ours that is not here works for whichever called it."""
_LIBRARIES = sys.stdlib_module_names | {
    *("cmr", "gridbatch_ops", "backports", "boto3", "botocore", "cloudpickle", "cramjam"),
    *("dateutil", "msgspec", "numpy", "obstore", "pandas", "polars", "polars_hash", "pyarrow"),
    *("pydantic", "pyiceberg", "s3transfer", "urllib3"),
}
"""Those that we call ourselves. Code from anywhere else is the user's."""
_IN_LIBRARIES = ("reading", "writing", "shuffling", "storing")
"""For these, whatever a library goes on to call is a dependency of its own."""
_DEEPEST = 40


def activity_of(stack: Sequence[Call]) -> str:
    if not (calls := _users_calls(stack)):
        return next(filter(None, map(_activity_at, stack)), "starting")
    return f"{FUNCTION} {clip(calls[0][0].co_qualname, 60)}"


def users_stack(stack: Sequence[Call]) -> str | None:
    """The calls from the user's function inwards, a line each, and then the line in hand."""
    if not (calls := _users_calls(stack)[:_DEEPEST]):
        return None
    names = (f"{code.co_qualname} ({Path(code.co_filename).name})" for code, _, _ in calls)
    return "\n".join(clip(name, 100) for name in (*names, f"line {calls[-1][2]}"))


def _users_calls(stack: Sequence[Call]) -> list[Call]:
    """From the user's function inwards. Empty if none is running."""
    inside = list(takewhile(lambda call: not _activity_at(call), stack))
    calls = list(dropwhile(lambda call: not _is_users(call), reversed(inside)))
    if calls and len(inside) < len(stack) and _activity_at(stack[len(inside)]) in _IN_LIBRARIES:
        caller = stack[len(calls)][0]
        return calls if our_module(caller.co_filename) else []
    return calls


def _is_users(call: Call) -> bool:
    code, variables, _ = call
    package = str(variables.get("__name__", "cmr")).partition(".")[0]
    known = package in _LIBRARIES or package.startswith("namedtuple_")
    return not (known or our_module(code.co_filename))


def _activity_at(call: Call) -> str | None:
    return _activity_in(our_module(call[0].co_filename))


@cache
def _activity_in(module: str) -> str | None:
    return next((name for name, starts in _BY_MODULE.items() if module.startswith(starts)), None)
