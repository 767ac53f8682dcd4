"""A job's records on an output queue, and the next job reading them."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from cmr.dataflow import chunks
from cmr.dataflow.builder import Builder, Demand, Output, Stream
from cmr.dataflow.chunks import Piece
from cmr.dataflow.flows import Flow
from cmr.dataflow.publish import Ceremony
from cmr.errors import UsageError
from cmr.formats.writing import json_line
from cmr.mapreduce.nodes import RecordNode
from cmr.protocol import jobs, outputs
from cmr.protocol.names import JobPaths
from cmr.protocol.records import File
from cmr.protocol.view import read_results, stage_commits
from cmr.services.interfaces import MAX_MESSAGE_BYTES
from cmr.task.context import Part, Task
from cmr.task.failures import show
from cmr.task.request import Access

_MESSAGE_BYTES = 60_000  # SQS charges by the 64 KB.
_ENVELOPE_BYTES = 200


def check_name(name: str) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z0-9_-]{1,50}", name):
        raise UsageError(f"A queue's name is up to 50 letters, digits, - and _, not {name!r}.")
    return name


def write_queue(builder: Builder, records: Flow[Any], name: str, *, overwrite: bool) -> None:
    builder.checks.append(partial(_previous_output, builder.access, name, overwrite))
    builder.outputs[f"the queue {name}"] = Output(partial(_writer_of, builder.access, name))
    pieces = records.then("", _to_messages)
    stage = chunks.write(builder, pieces, "write messages", chunks.outliving_the_job)
    builder.destinations.append(f"queue {name}")

    def add_stages() -> None:
        line = f"send the messages of stage {stage + 1} to the output queue {name}"
        send = builder.add_stage(
            "publish", Send(stage, name, overwrite), None, line, publishes=True
        )
        announce = Announce(stage, name)
        builder.add_stage("seal", announce, None, "list them", after=[send], publishes=True)

    builder.last_stages.append(add_stages)


def _writer_of(access: Access, name: str) -> str | None:
    output = access.call(outputs.find, name)
    return output.job if output else None


def _previous_output(access: Access, name: str, overwrite: bool) -> outputs.OutputRow | None:
    previous = access.call(outputs.find, name)
    if previous and not previous.read and not overwrite:
        raise UsageError(
            f"The queue {name} still holds the output of job {previous.job}. "
            "Read it with cmr.read_queue, or pass overwrite=True."
        )
    return previous


def _to_messages(records: Iterator[Any], task: Task) -> Iterator[Piece]:
    """A piece is a line for each message. Its note is their number."""
    lines: list[bytes] = []
    rows = size = task.note = 0
    for number, batch in enumerate(_batches(records)):
        tag = outputs.Tag(job=task.id.job, id=f"{task.id.job}/{task.id.number}/{number}")
        lines.append(b'%s,"records":[%s]}' % (tag.dump()[:-1].encode(), b",".join(batch)))
        rows, size, task.note = rows + len(batch), size + len(lines[-1]), number + 1
        if size >= chunks.piece_bytes(task) // 8:
            yield Piece(b"\n".join(lines), rows)
            lines, rows, size = [], 0, 0
    if lines:
        yield Piece(b"\n".join(lines), rows)


def _batches(records: Iterator[Any]) -> Iterator[list[bytes]]:
    batch: list[bytes] = []
    size = 0
    for record in records:
        text = json_line(record)
        for refused in "\ufffe\uffff":  # By SQS, unless escaped.
            text = text.replace(refused.encode(), refused.encode("unicode_escape"))
        if len(text) > MAX_MESSAGE_BYTES - _ENVELOPE_BYTES:
            raise UsageError(
                f"A message holds at most 1 MiB, and this record is more: {show(record)}"
            )
        if batch and size + len(text) > _MESSAGE_BYTES:
            yield batch
            batch, size = [], 0
        batch.append(text)
        size += len(text) + 1
    if batch:
        yield batch


@dataclass
class Send:
    stage: int
    name: str
    overwrite: bool

    def plan(self, task: Task) -> Sequence[Part]:
        task.link.call(jobs.take_destination, f"queue {self.name}", task.id.job, publishing=True)
        task.link.call(outputs.create_queue, self.name)
        _previous_output(task.link, self.name, self.overwrite)
        files = [file for result in task.results(self.stage) for file in result.files]
        task.store.sync([file.url for file in files])  # They are what `read_queue` reads.
        return [Part(file, f"the queue {self.name}") for file in files]

    def run(self, detail: File, task: Task) -> None:
        task.link.call(outputs.send, self.name, _messages(detail, task))


def _messages(file: File, task: Task) -> list[str]:
    (data,) = chunks.read_files(task.store, [file])
    return data.decode().split("\n")


@dataclass
class Announce(Ceremony):
    stage: int
    name: str

    def perform(self, task: Task) -> None:
        messages = sum(task.notes(self.stage))
        output = outputs.OutputRow(job=task.id.job, stage=self.stage, messages=messages)
        task.link.call(outputs.announce, self.name, output)


@dataclass
class Empty(Ceremony):
    name: str
    output: outputs.OutputRow

    def perform(self, task: Task) -> None:
        task.link.call(outputs.empty, self.name, self.output)


class QueueSource(RecordNode):
    """Reads the writer's chunks. They hold each message once, which no drain of a queue can."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._output: outputs.OutputRow | None = None

    def __cmr_digest__(self) -> object:
        return self._name

    def compile(self, builder: Builder, inputs: list[Stream], demand: Demand) -> Stream:
        access, name = builder.access, self._name
        builder.input_patterns[f"queue {name}"] = lambda url: url.startswith(f"queue {name}/")
        builder.sources.add(f"the queue {name}")
        output = self._output or access.call(outputs.find, name)
        if output is None:
            raise UsageError(f"No finished job has written the queue {name} in {access.url}.")
        if output.read:
            return Stream(QueueFlow(name, []), 0)
        self._output = output  # This dataset keeps its records after the queue has been emptied.
        commits = access.call(stage_commits, output.job, output.stage)
        results = read_results(access.store, JobPaths(access.url, output.job), commits)
        files = [file for result in results for file in result.files]
        builder.pins.append(output.job)

        def empty_last() -> None:
            line, after = f"empty the queue {name}", range(len(builder.stages))
            builder.add_stage("seal", Empty(name, output), None, line, after=after, publishes=True)

        if demand.whole:
            builder.last_stages.append(lambda: builder.last_stages.append(empty_last))
        return Stream(QueueFlow(name, files), sum(f.size for f in files))


@dataclass
class QueueFlow(Flow[Any]):
    name: str
    files: list[File]
    rereadable = True

    def plan(self, task: Task) -> list[Part]:
        return [Part(file, f"the queue {self.name}") for file in self.files]

    def read(self, detail: File, task: Task) -> Iterator[Any]:
        for line in _messages(detail, task):
            yield from json.loads(line)["records"]

    def explain(self) -> list[str]:
        return [f"read the output queue {self.name}"]
