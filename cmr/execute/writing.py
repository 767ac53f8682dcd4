"""The stages of a sink: its tasks write, and then one commit shows what the winners wrote."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from cmr.connectors.interfaces import PublishingWriter, Reader, Writer
from cmr.execute.operators import Operator
from cmr.protocol.records import File
from cmr.task.context import Part, Task, note_of


@dataclass
class WriteStage:
    input: Operator
    writer: Writer
    tabular: bool

    def plan(self, task: Task) -> Sequence[Part]:
        return self.input.plan(task)

    def run(self, detail: Any, task: Task) -> None:
        rows = self.input.read(detail, task)
        written = list(
            self.writer.write(rows if self.tabular else iter([rows]), task.request.attempt)
        )
        task.files = [item for item in written if isinstance(item, File)]
        task.note = [item for item in written if not isinstance(item, File)] or None


def written(stage: int, task: Task) -> Iterator[Any]:
    for result in task.results(stage):
        yield from (*result.files, *(note_of(result) or ()))


@dataclass
class PublishStage:
    writer: PublishingWriter
    stage: int

    def plan(self, task: Task) -> Sequence[Part]:
        task.note, parts = self.writer.plan_publishing(written(self.stage, task))
        return parts

    def run(self, detail: Any, task: Task) -> None:
        self.writer.publish(detail)


@dataclass
class FinalStage:
    """Only one task, so it needs no more than its planner."""

    perform: Callable[[Task], None]

    def plan(self, task: Task) -> Sequence[Part]:
        self.perform(task)
        return ()

    def run(self, detail: Any, task: Task) -> None:
        raise NotImplementedError


def commit(writer: Writer, stages: Sequence[int], task: Task) -> None:
    if isinstance(writer, PublishingWriter):
        files = task.plan_note(stages[0])
    else:
        files = [item for stage in stages for item in written(stage, task)]
    writer.commit(files, task.id.job)


def finish(reader: Reader, task: Task) -> None:
    reader.finish()
