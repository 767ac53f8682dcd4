"""The chunks of a checkpoint, which outlive their job."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from cmr.connectors.interfaces import Writer
from cmr.execute.chunks import ChunkWriter
from cmr.execute.operators import Unary
from cmr.protocol.records import File
from cmr.shipping.capture import Captured
from cmr.task.context import Task, this_task


@dataclass(frozen=True)
class CheckpointWriter(Writer):
    chunks: ChunkWriter

    adoption = "shared"

    def write(self, batches: Iterator[Any], attempt: str) -> list[Any]:
        written = self.chunks.write_at(_url_of, batches)
        this_task().store.sync([item.url for item in written if isinstance(item, File)])
        return written


@dataclass
class CheckpointReader(Unary):
    carriers: Sequence[Captured[Any]] = ()
    """Functions that are shipped only because they define the classes of the stored records."""


def _url_of(task: Task, number: int) -> str:
    return f"{task.paths.checkpoints}/{task.request.attempt}-{number}"
