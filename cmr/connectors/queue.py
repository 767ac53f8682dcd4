"""A job's records on an output queue, and the next job reading them."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

from cmr.connectors.interfaces import PublishingWriter, Reader
from cmr.connectors.submission import Change, Submission
from cmr.errors import UsageError
from cmr.formats.writing import json_line
from cmr.protocol import jobs, outputs
from cmr.protocol.names import JobPaths
from cmr.protocol.records import File
from cmr.protocol.view import read_results, stage_commits
from cmr.services.interfaces import MAX_MESSAGE_BYTES
from cmr.task.context import Part, Task, this_task
from cmr.task.failures import show
from cmr.task.files import Piece, outliving_the_job, piece_bytes, put_pieces, read_files
from cmr.task.request import Access

_MESSAGE_BYTES = 60_000  # SQS charges by the 64 KB.
_ENVELOPE_BYTES = 200


def check_name(name: str) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z0-9_-]{1,50}", name):
        raise UsageError(f"A queue's name is up to 50 letters, digits, - and _, not {name!r}.")
    return name


@dataclass
class _Sent:
    stage: int
    messages: int = 0


@dataclass(frozen=True)
class QueueWriter(PublishingWriter):
    adoption = "never"  # Each message names its job.
    name: str
    overwrite: bool

    def __cmr_digest__(self) -> object:
        return self.name

    def __str__(self) -> str:
        return "write messages"

    @property
    def publish_line(self) -> str:
        return f"send the messages to the output queue {self.name}"

    def opened(self, job: Submission) -> "QueueWriter":
        job.checks.append(partial(_previous_output, job.access, self.name, self.overwrite))
        job.outputs[f"the queue {self.name}"] = Change(partial(_writer_of, job.access, self.name))
        job.destinations.append(f"queue {self.name}")
        return self

    def write(self, batches: Iterator[Any], attempt: str) -> list[File | _Sent]:
        sent = _Sent((task := this_task()).id.stage)
        pieces = _to_messages(chain.from_iterable(batches), task, sent)
        return [*put_pieces(pieces, task, outliving_the_job), sent]

    def plan_publishing(self, files: Iterable[File | _Sent]) -> tuple[list[_Sent], list[Part]]:
        task, written = this_task(), list(files)
        task.link.call(jobs.take_destination, f"queue {self.name}", task.id.job, publishing=True)
        task.link.call(outputs.create_queue, self.name)
        _previous_output(task.link, self.name, self.overwrite)
        chunks = [file for file in written if isinstance(file, File)]
        task.store.sync([file.url for file in chunks])  # They are what `read_queue` reads.
        counts = [sent for sent in written if isinstance(sent, _Sent)]
        # With no tasks there are no messages, and this stage has no files either.
        total = _Sent(counts[0].stage if counts else task.id.stage, sum(s.messages for s in counts))
        return [total], [Part(file, f"the queue {self.name}") for file in chunks]

    def publish(self, detail: File) -> None:
        task = this_task()
        task.link.call(outputs.send, self.name, _messages(detail, task))

    def commit(self, files: Sequence[_Sent], job: str) -> None:
        output = outputs.OutputRow(job=job, stage=files[0].stage, messages=files[0].messages)
        this_task().link.call(outputs.announce, self.name, output)


@dataclass(eq=False)
class QueueInput:
    name: str
    output: outputs.OutputRow | None = None
    """As first read, so that a dataset keeps its records after the queue has been emptied."""

    def __cmr_digest__(self) -> object:
        return self.name


class QueueReader(Reader):
    """Reads the writer's chunks. They hold each message once, which no drain of a queue can."""

    rereadable = True

    def __init__(self, job: Submission, input: QueueInput) -> None:
        access, name = job.access, input.name
        job.input_patterns[f"queue {name}"] = lambda url: url.startswith(f"queue {name}/")
        job.sources.add(f"the queue {name}")
        output = input.output or access.call(outputs.find, name)
        if output is None:
            raise UsageError(f"No finished job has written the queue {name} in {access.url}.")
        self._name, self._output, self._files = name, output, list[File]()
        if not output.read:
            input.output, self.finish_line = output, f"empty the queue {name}"
            commits = access.call(stage_commits, output.job, output.stage)
            results = read_results(access.store, JobPaths(access.url, output.job), commits)
            self._files = [file for result in results for file in result.files]
            job.pins.append(output.job)

    def __str__(self) -> str:
        return f"the output queue {self._name}"

    def size_bytes(self) -> int:
        return sum(file.size for file in self._files)

    def version(self) -> object:
        return self._output.job, self._output.read

    def splits(self, columns: Any, predicate: Any, limit: Any) -> list[Part]:
        return [Part(file, f"the queue {self._name}") for file in self._files]

    def read(self, split: File) -> Iterator[Any]:
        for line in _messages(split, this_task()):
            yield from json.loads(line)["records"]

    def finish(self) -> None:
        this_task().link.call(outputs.empty, self._name, self._output)


def _messages(file: File, task: Task) -> list[str]:
    (data,) = read_files(task.store, [file])
    return data.decode().split("\n")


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


def _to_messages(records: Iterable[Any], task: Task, sent: _Sent) -> Iterator[Piece]:
    """A piece is a line for each message."""
    lines: list[bytes] = []
    rows = size = 0
    for number, batch in enumerate(_batches(records)):
        tag = outputs.Tag(job=task.id.job, id=f"{task.id.job}/{task.id}/{number}")
        lines.append(b'%s,"records":[%s]}' % (tag.dump()[:-1].encode(), b",".join(batch)))
        rows, size, sent.messages = rows + len(batch), size + len(lines[-1]), number + 1
        if size >= piece_bytes(task) // 8:
            yield Piece(b"\n".join(lines), rows)
            lines, rows, size = [], 0, 0
    if lines:
        yield Piece(b"\n".join(lines), rows)


def _batches(records: Iterable[Any]) -> Iterator[list[bytes]]:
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
