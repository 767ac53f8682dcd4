"""What a task is doing, judged by its stack: running the user's code, reading, shuffling."""

import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import FrameType

from cmr.task.failures import clip, our_module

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
}
"""The first that matches. A module of ours that is not here works for whichever called it."""
_LIBRARIES = sys.stdlib_module_names | {
    *("cmr", "gridbatch_ops", "backports", "boto3", "botocore", "cloudpickle", "cramjam"),
    *("dateutil", "msgspec", "numpy", "obstore", "pandas", "polars", "polars_hash", "pyarrow"),
    *("pydantic", "pyiceberg", "s3transfer", "urllib3"),
}
"""Those that we call ourselves. Code from anywhere else is the user's."""
_DEEPEST = 40


def activity_of(frame: FrameType) -> str:
    users = None
    for each in _outwards(frame):
        if module := our_module(each.f_code.co_filename):
            if users:
                return f"{FUNCTION} {clip(users.f_code.co_qualname, 60)}"
            if activity := _activity_in(module):
                return activity
        elif _is_users(each):
            users = each
    return "starting"


def users_stack(frame: FrameType) -> str | None:
    """The calls from the user's function inwards, a line each, and then the line in hand."""
    frames = []
    for each in _outwards(frame):
        if _activity_in(our_module(each.f_code.co_filename)):
            break
        frames.append(each)
    while frames and not _is_users(frames[-1]):
        frames.pop()
    if not frames:
        return None
    frames = frames[::-1][:_DEEPEST]
    calls = (f"{f.f_code.co_qualname} ({Path(f.f_code.co_filename).name})" for f in frames)
    return "\n".join(clip(call, 100) for call in (*calls, f"line {frames[-1].f_lineno}"))


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _is_users(frame: FrameType) -> bool:
    package = str(frame.f_globals.get("__name__", "cmr")).partition(".")[0]
    return package not in _LIBRARIES and not package.startswith("namedtuple_")


@cache
def _activity_in(module: str) -> str | None:
    return next((name for name, starts in _BY_MODULE.items() if module.startswith(starts)), None)
