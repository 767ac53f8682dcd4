"""Putting a job's files in the user's folder, so that whoever lists it sees each row once.

A late zombie can do no harm here. It copies only from staged files, which are gone by the time
the job succeeds or another takes its folder, and deletes only what a committed plan froze.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from cmr.dataflow import chunks
from cmr.dataflow.builder import Builder
from cmr.dataflow.flows import Flow
from cmr.errors import MissingError, UsageError
from cmr.protocol import jobs
from cmr.protocol.records import File
from cmr.protocol.view import read_results, stage_commits
from cmr.services.interfaces import Entry, Span, Store, is_remote
from cmr.services.records import Record
from cmr.services.routing import absolute
from cmr.task.context import Part, Task

MARKER = "_SUCCESS"
OUR_PART = re.compile(r"part-\d+-\d{6}-\d{6}-[0-9a-f]+(\.\w+)+")
COPIES_PER_TASK = 8
_WORKSPACE_FOLDERS = ("code", "fleet", "jobs", "scratch", "tables")


class Success(Record):
    """The contents of `_SUCCESS`."""

    job: str
    files: list[str]


class Publication(NamedTuple):
    copies: list[tuple[str, str]]
    old_parts: list[str]
    old_marker: Entry | None
    staged_marker: str


@dataclass(frozen=True)
class Destination:
    folder: str
    suffix: str
    overwrite: bool

    def old_output(self, store: Store) -> tuple[list[str], Entry | None]:
        """What would be replaced. Raises if it may not be."""
        if store.stat(self.folder):
            raise UsageError(f"{self.folder} is a file. Output goes to a folder of part files.")
        found = {e.url.removeprefix(f"{self.folder}/"): e for e in store.walk(self.folder)}
        visible = [name for name in found if not name.startswith(".")]
        if visible and not self.overwrite:
            raise UsageError(
                f"{self.folder} already holds files, such as {min(visible)}. "
                "Choose another folder, or pass overwrite=True."
            )
        foreign = [
            name for name in found if name.startswith("part-") and not OUR_PART.fullmatch(name)
        ]
        if foreign:
            raise UsageError(
                f"{self.folder} holds {min(foreign)}, which cmr did not write and so will not "
                "delete. It would be mixed with the new output. Move it, or choose another folder."
            )
        return [e.url for name, e in found.items() if OUR_PART.fullmatch(name)], found.get(MARKER)

    def prepare(self, store: Store, job: str, files: Sequence[File], staged: str) -> Publication:
        digits = max(5, len(str(len(files))))
        names = [f"part-{number:0{digits}}-{job}{self.suffix}" for number in range(len(files))]
        old_parts, old_marker = self.old_output(store)
        store.put(staged, Success(job=job, files=names).dump().encode())
        copies = [
            (file.url, f"{self.folder}/{name}") for file, name in zip(files, names, strict=True)
        ]
        return Publication(copies, [url for url in old_parts if job not in url], old_marker, staged)

    def copy(self, store: Store, copies: Sequence[tuple[str, str]], marker: Entry | None) -> None:
        if marker:  # First, so that it never vouches for a mix of old and new.
            store.delete_version(marker)
        for staged, final in copies:
            try:
                store.copy(staged, final)
            except MissingError:  # Another attempt may have moved it.
                if not store.stat(final):
                    raise

    def seal(self, store: Store, job: str, publication: Publication) -> None:
        marker = f"{self.folder}/{MARKER}"
        store.delete(publication.old_parts)
        try:
            store.copy(publication.staged_marker, marker)
        except MissingError:  # Another attempt may have got to the end, and not yet committed.
            if not store.stat(marker) or Success.load(store.get(Span(marker))).job != job:
                raise MissingError(
                    f"The staged output of job {job} is gone. Run it again."
                ) from None
        store.delete([publication.staged_marker])


@dataclass
class Copy:
    stage: int
    destination: Destination

    def plan(self, task: Task) -> Sequence[Part]:
        folder, job = self.destination.folder, task.id.job
        task.link.call(jobs.take_destination, folder, job, publishing=True)
        files = [file for result in task.results(self.stage) for file in result.files]
        frozen = self.destination.prepare(task.store, job, files, f"{task.folder}/{MARKER}")
        task.note = frozen._replace(copies=[])  # Every worker loads it, and only the seal needs it.
        return [
            Part((frozen.copies[start : start + COPIES_PER_TASK], frozen.old_marker), folder)
            for start in range(0, max(len(files), 1), COPIES_PER_TASK)
        ]

    def run(self, detail: Any, task: Task) -> None:
        copies, old_marker = detail
        self.destination.copy(task.store, copies, old_marker)
        task.store.delete([staged for staged, _ in copies])


class Ceremony:
    """A stage that is only one task, and so needs no more than its planner."""

    def perform(self, task: Task) -> None:
        raise NotImplementedError

    def plan(self, task: Task) -> Sequence[Part]:
        self.perform(task)
        return ()

    def run(self, detail: Any, task: Task) -> None:
        raise NotImplementedError


@dataclass
class Seal(Ceremony):
    stage: int
    destination: Destination

    def perform(self, task: Task) -> None:
        self.destination.seal(task.store, task.id.job, task.plan_note(self.stage))


def publish(
    builder: Builder, pieces: Flow[chunks.Piece], folder: Any, suffix: str, *, overwrite: bool
) -> None:
    destination = Destination(absolute(folder), suffix, overwrite)
    _refuse_overlap(builder, destination)
    if not builder.attached:
        destination.old_output(builder.access.store)
    line = f"write {suffix.lstrip('.')} files"
    if is_remote(builder.access.url) and not is_remote(destination.folder):
        stage = chunks.write(builder, pieces, line, chunks.outliving_the_job)
        builder.after_success.append(lambda: _download(builder, stage, destination))
        return
    stage = chunks.write(builder, pieces, line)
    builder.destinations.append(destination.folder)

    def add_stages() -> None:
        line = f"copy the files of stage {stage + 1} to {destination.folder}"
        copy = builder.add_stage("publish", Copy(stage, destination), None, line, publishes=True)
        seal = Seal(copy, destination)
        builder.add_stage("seal", seal, None, f"write {MARKER}", after=[copy], publishes=True)

    builder.last_stages.append(add_stages)


def _download(builder: Builder, stage: int, destination: Destination) -> None:
    store, paths = builder.access.store, builder.paths
    if builder.attached:  # An earlier run may have fetched all of it, or a part.
        marker = store.stat(f"{destination.folder}/{MARKER}")
        if marker and builder.job.encode() in store.get(Span(marker.url)):
            return
        fetched = (e.url for e in store.walk(destination.folder))
        store.delete([url for url in fetched if builder.job in url.rpartition("/")[2]])
    commits = builder.access.call(stage_commits, builder.job, stage)
    files = [file for result in read_results(store, paths, commits) for file in result.files]
    publication = destination.prepare(store, builder.job, files, f"{paths.collected}/{MARKER}")
    destination.copy(store, publication.copies, publication.old_marker)
    destination.seal(store, builder.job, publication)
    if not builder.settings.name:  # A rerun of a named one may want them.
        store.delete([file.url for file in files])


def _refuse_overlap(builder: Builder, destination: Destination) -> None:
    folder, workspace = f"{destination.folder}/", builder.access.url
    reserved = tuple(f"{workspace}/{name}/" for name in _WORKSPACE_FOLDERS)
    if folder.startswith(reserved) or destination.folder == workspace:
        raise UsageError(f"{destination.folder} belongs to the workspace. Choose another folder.")
    for other in builder.destinations:
        if folder.startswith(f"{other}/") or other.startswith(folder):
            raise UsageError(f"The outputs {other} and {destination.folder} overlap.")
    part = f"{folder}part-00000-{builder.job}{destination.suffix}"
    for pattern, matches in builder.input_patterns.items():
        if matches(part):
            raise UsageError(
                f"The output {destination.folder} is inside the input {pattern}, so the next run "
                "would read it. Choose another folder."
            )
