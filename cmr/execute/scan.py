"""Reading a source, and the stages that it may need before and after."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from cmr.connectors.interfaces import InferringReader, Reader
from cmr.execute.operators import Operator
from cmr.task.context import Part, Task

if TYPE_CHECKING:
    import polars as pl


@dataclass
class Scanner(Operator):
    reader: Reader
    estimated_bytes: int
    columns: list[str] | None = None
    predicate: Callable[[Task], "pl.Expr | None"] | None = None
    limit: int | None = None
    inference: int | None = None
    """The stage that has looked at its files."""

    def plan(self, task: Task) -> list[Part]:
        reader = self.reader
        if isinstance(reader, InferringReader) and self.inference is not None:
            reader = reader.informed(task.notes(self.inference))
        predicate = self.predicate(task) if self.predicate else None
        return list(reader.splits(self.columns, predicate, self.limit))

    def read(self, detail: Any, task: Task) -> Iterator[Any]:
        return iter(self.reader.read(detail))

    def size_bytes(self, task: Task) -> int:
        return self.estimated_bytes


@dataclass
class InferSchema:
    reader: InferringReader

    def plan(self, task: Task) -> Sequence[Part]:
        return self.reader.inference_splits()

    def run(self, detail: Any, task: Task) -> None:
        task.note = self.reader.infer(detail)
