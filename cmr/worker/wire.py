"""The messages between a supervisor and its child, each a length and a pickle."""

import pickle
import struct
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple

from cmr.protocol.segments import Parcel
from cmr.task.request import Request

HEADER = struct.Struct("!Q")


class Surroundings(NamedTuple):
    """The child follows its supervisor's, which a script may change between jobs."""

    directory: str
    variables: dict[str, str]


class Start(NamedTuple):
    request: Request
    surroundings: Surroundings | None


class Send(NamedTuple):
    parcels: Sequence[Parcel]


class Call(NamedTuple):
    function: Callable[..., Awaitable[Any]]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Reply(NamedTuple):
    value: Any = None
    error: Exception | None = None


def pack(message: object) -> bytes:
    data = pickle.dumps(message, 5)
    return HEADER.pack(len(data)) + data
