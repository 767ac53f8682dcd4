"""The messages between a supervisor and its child, each a length and a pickle.

The child gets its `Surroundings`, and then one `Request` after another until the socket ends.
Whatever it sends is paired with the id of the attempt in hand.
"""

import os
import pickle
import struct
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple

from cmr.protocol.segments import Segment

HEADER = struct.Struct("!Q")


class Surroundings(NamedTuple):
    """Where a job's tasks run, and with which variables."""

    workspace: str
    directory: str
    variables: dict[str, str]

    @classmethod
    def here(cls, workspace: str) -> "Surroundings":
        return cls(workspace, os.getcwd(), dict(os.environ))


class Send(NamedTuple):
    segments: Sequence[Segment]


class RemoteCall(NamedTuple):
    function: Callable[..., Awaitable[Any]]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Reply(NamedTuple):
    value: Any = None
    error: Exception | None = None


def pack(message: object) -> bytes:
    data = pickle.dumps(message, 5)
    return HEADER.pack(len(data)) + data
