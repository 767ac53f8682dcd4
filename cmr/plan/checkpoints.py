"""The nodes of a checkpoint. No rule moves anything past one, so it holds the same for any job."""

import re
from collections.abc import Collection
from functools import cached_property
from typing import Any

from cmr.errors import UsageError
from cmr.plan.nodes import Node, SameRows, Schema, Size, node
from cmr.protocol.records import StageId
from cmr.shipping.capture import Captured

_NAME = re.compile(r"[A-Za-z0-9_.:/=-]{1,200}")


@node
class Checkpoint(SameRows):
    name: str
    declared: Node
    """Its input, before any rule."""

    reads_all = True

    def __str__(self) -> str:
        return f"keep as the checkpoint {self.name}"

    @property
    def parameters(self) -> list[object]:
        return []

    @cached_property
    def indexed_by(self) -> None:
        return None

    @property
    def calls_user(self) -> bool:
        return True


@node
class Restored(Node):
    """In the place of a checkpoint that still holds, and of all the steps before it."""

    original: Checkpoint
    stage: StageId
    carriers: tuple[Captured[Any], ...]
    """The functions that the script's own classes travel with, which its records may need."""

    def __str__(self) -> str:
        return f"read the checkpoint {self.original.name}, of job {self.stage.job}"

    @cached_property
    def tabular(self) -> bool:
        return self.original.tabular

    @cached_property
    def schema(self) -> Schema | None:
        return self.original.schema

    @cached_property
    def columns(self) -> Collection[str]:
        return self.original.columns

    @cached_property
    def all_seen(self) -> bool:
        return self.original.all_seen

    @cached_property
    def size(self) -> Size:
        return self.original.size


def checkpoint(input: Node, name: str) -> Checkpoint:
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise UsageError(f"A checkpoint's name is up to 200 of A-Z a-z 0-9 _.:/=-, not {name!r}.")
    return Checkpoint((input,), name, input)
