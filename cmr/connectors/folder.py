"""Putting a job's files in the user's folder, so that whoever lists it sees each row once.

A late zombie can do no harm here. It copies only from staged files, which are gone by the time
the job succeeds or another takes its folder, and deletes only what a committed plan froze.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from cmr.connectors.interfaces import PublishingWriter
from cmr.connectors.moves import (
    Move,
    copy_all,
    copy_whole,
    fetch,
    in_shares,
    must_be_fetched,
    refuse_overlap,
    stage,
)
from cmr.connectors.overwriting import old_output
from cmr.connectors.submission import Change, Submission
from cmr.errors import UsageError
from cmr.formats import output_folders
from cmr.formats.output_folders import MARKER, OUR_PART, SUCCESS
from cmr.formats.writing import Format
from cmr.protocol import jobs
from cmr.protocol.records import File
from cmr.services.embedded.folder import remove_drafts
from cmr.services.interfaces import Entry, Store, is_remote
from cmr.services.routing import absolute
from cmr.task.context import Part, this_task
from cmr.task.request import Access

COPIES_PER_TASK = 8


class Publication(NamedTuple):
    moves: list[Move]
    marker: Move
    """Its staged file is there for as long as the job may still publish."""
    old_markers: list[str]
    old_parts: list[str]
    old_success: Entry | None


@dataclass(frozen=True)
class Destination:
    folder: str
    suffix: str
    overwrite: bool

    def prepare(self, access: Access, job: str, files: Sequence[File], staged: str) -> Publication:
        if not is_remote(self.folder):
            remove_drafts(self.folder)  # Or a zombie could give them names after we have looked.
        old = old_output(access, self.folder, job, overwrite=self.overwrite)
        markers, parts = (
            [old[name].url for name in filter(kind.fullmatch, old)] for kind in (MARKER, OUR_PART)
        )
        access.store.put(staged, b"")
        names = output_folders.part_names(job, len(files), self.suffix)
        moves = [
            Move(file.url, f"{self.folder}/{name}", file.size)
            for file, name in zip(files, names, strict=True)
        ]
        marker = f"{self.folder}/{output_folders.marker_name(job, len(files), self.suffix)}"
        return Publication(moves, Move(staged, marker, 0), markers, parts, old.get(SUCCESS))

    def copy(self, store: Store, publication: Publication) -> None:
        withdraw = partial(_withdraw_success, store, publication)
        copy_all(store, self.folder, publication.moves, withdraw)

    def seal(self, store: Store, publication: Publication) -> None:
        marker, success = publication.marker, f"{self.folder}/{SUCCESS}"
        if copy_whole(store, marker, marker.final) and not is_remote(self.folder):
            remove_drafts(self.folder)
        if publication.old_parts:
            store.sync([marker.final])
        store.delete(publication.old_markers)  # First, or one would vouch for files that are gone.
        store.delete(publication.old_parts)
        copy_whole(store, marker._replace(final=success), success)
        store.sync([marker.final, success])
        store.delete([marker.staged])


def _withdraw_success(store: Store, publication: Publication) -> None:
    """Before any new file is seen, so that it never vouches for a mix of old and new."""
    # On S3 all empty files have one version, so a zombie must also see that it is one.
    if publication.old_success and store.stat(publication.marker.staged):
        store.delete_version(publication.old_success)


@dataclass(frozen=True)
class FolderWriter(PublishingWriter):
    destination: Destination
    format: Format
    fetched: bool = False

    @classmethod
    def of(cls, folder: Any, format: Format, *, overwrite: bool) -> "FolderWriter":
        return cls(Destination(absolute(folder), format.suffix, overwrite), format)

    def __cmr_digest__(self) -> object:
        return self.destination.folder, self.format

    def __str__(self) -> str:
        return f"write {self.format.suffix.lstrip('.')} files"

    @property
    def publish_line(self) -> str:
        return f"copy the files to {self.destination.folder}"

    @property
    def commit_line(self) -> str:
        return f"write {SUCCESS}"

    def opened(self, job: Submission) -> "FolderWriter":
        access, folder, overwrite = job.access, self.destination.folder, self.destination.overwrite
        refuse_overlap(job, folder)
        _refuse_feedback(job, self.destination)
        job.checks.append(
            lambda: old_output(access, folder, job.id, overwrite=overwrite, look_above=True)
        )
        if must_be_fetched(job, folder):
            job.after_success.append(partial(_download, job, len(job.fetched), self.destination))
            return replace(self, fetched=True)
        job.destinations.append(folder)
        job.outputs[folder] = Change(partial(output_folders.writer_of, access.store, folder))
        return self

    def write(self, batches: Iterator[Any], attempt: str) -> list[File]:
        task = this_task()
        if self.format.suffix == ".parquet":
            from cmr.connectors.empty_tables import with_columns  # It imports Polars.

            batches = with_columns(self.destination.folder, batches, task)
        return stage(self.format.step(batches, task), fetched=self.fetched)

    def plan_publishing(self, files: Iterable[File]) -> tuple[list[Publication], list[Part]]:
        task, folder = this_task(), self.destination.folder
        task.link.call(jobs.take_destination, folder, task.id.job, publishing=True)
        staged = f"{task.folder}/{SUCCESS}"
        frozen = self.destination.prepare(task.link, task.id.job, list(files), staged)
        return [frozen._replace(moves=[])], [
            Part(frozen._replace(moves=share, old_parts=[]), folder)
            for share in in_shares(frozen.moves, folder, COPIES_PER_TASK)
        ]

    def publish(self, detail: Publication) -> None:
        store = this_task().store
        self.destination.copy(store, detail)
        store.delete([move.staged for move in detail.moves])

    def commit(self, files: Sequence[Publication], job: str) -> None:
        self.destination.seal(this_task().store, files[0])


def _download(job: Submission, place: int, destination: Destination) -> None:
    access, store, paths = job.access, job.access.store, job.paths

    def publish(files: list[File]) -> None:
        publication = destination.prepare(access, job.id, files, f"{paths.collected}/{SUCCESS}")
        destination.copy(store, publication)
        destination.seal(store, publication)

    if output_folders.writer_of(store, destination.folder) != job.id:  # Or an earlier run did.
        fetch(job, place, publish)


def _refuse_feedback(job: Submission, destination: Destination) -> None:
    part = f"{destination.folder}/part-00000-{job.id}{destination.suffix}"
    for pattern, matches in job.input_patterns.items():
        if matches(part):
            raise UsageError(
                f"The output {destination.folder} is inside the input {pattern}, so the next run "
                "would read it. Choose another folder."
            )
