"""Putting a job's files in the user's folder, so that whoever lists it sees each row once.

A late zombie can do no harm here. It copies only from staged files, which are gone by the time
the job succeeds or another takes its folder, and deletes only what a committed plan froze.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from cmr.connectors.interfaces import PublishingWriter
from cmr.connectors.overwriting import old_output
from cmr.connectors.submission import Change, Submission
from cmr.errors import MissingError, ServiceError, UsageError
from cmr.formats import output_folders
from cmr.formats.output_folders import MARKER, OUR_PART, SUCCESS
from cmr.formats.writing import Format
from cmr.protocol import jobs
from cmr.protocol.records import File
from cmr.protocol.view import read_results, stage_commits
from cmr.services.embedded.folder import local_errors, new_draft, remove_drafts
from cmr.services.embedded.privacy import FOLDERS
from cmr.services.interfaces import Entry, Store, is_remote
from cmr.services.routing import absolute
from cmr.task.context import Part, this_task
from cmr.task.files import in_scratch, outliving_the_job, put_pieces, require_whole
from cmr.task.request import Access

COPIES_PER_TASK = 8
_TRIES_OF_A_COPY = 3


class Move(NamedTuple):
    staged: str
    final: str
    size: int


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
        if not is_remote(self.folder):
            return self._copy_to_disk(store, publication)
        _withdraw_success(store, publication)
        for move in publication.moves:
            _copy_whole(store, move, move.final)
        return None

    def _copy_to_disk(self, store: Store, publication: Publication) -> None:
        """All are drafted before any is seen, so that a full disk leaves the folder as it was."""
        drafts = {new_draft(self.folder): move for move in publication.moves}
        try:
            made = [draft for draft, move in drafts.items() if _copy_whole(store, move, draft)]
            store.sync(made)
            _withdraw_success(store, publication)
            for draft in made:
                with local_errors(draft):
                    os.replace(draft, drafts[draft].final)
        finally:
            store.delete(list(drafts))

    def seal(self, store: Store, publication: Publication) -> None:
        marker, success = publication.marker, f"{self.folder}/{SUCCESS}"
        if _copy_whole(store, marker, marker.final) and not is_remote(self.folder):
            remove_drafts(self.folder)
        if publication.old_parts:
            store.sync([marker.final])
        store.delete(publication.old_markers)  # First, or one would vouch for files that are gone.
        store.delete(publication.old_parts)
        _copy_whole(store, marker._replace(final=success), success)
        store.sync([marker.final, success])
        store.delete([marker.staged])


def _withdraw_success(store: Store, publication: Publication) -> None:
    """Before any new file is seen, so that it never vouches for a mix of old and new."""
    # On S3 all empty files have one version, so a zombie must also see that it is one.
    if publication.old_success and store.stat(publication.marker.staged):
        store.delete_version(publication.old_success)


def _copy_whole(store: Store, move: Move, target: str) -> bool:
    """False if another attempt has moved the file already."""
    for _ in range(_TRIES_OF_A_COPY):
        try:
            store.copy(move.staged, target)
        except MissingError:
            if not store.stat(move.final):
                raise MissingError(
                    f"What was staged for {move.final} is gone. Run the job again."
                ) from None
            return False
        if copy := store.stat(target):
            require_whole(move.staged, copy.size, move.size)
            return True
    raise ServiceError(f"The copy of {move.staged} to {move.final} was accepted, but not made.")


@dataclass(frozen=True)
class FolderWriter(PublishingWriter):
    destination: Destination
    format: Format
    fetched: bool = False
    """Workers on AWS cannot reach a local folder, so the waiting script fills it."""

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
        _refuse_overlap(job, self.destination)
        job.checks.append(
            lambda: old_output(access, folder, job.id, overwrite=overwrite, look_above=True)
        )
        if is_remote(access.url) and not is_remote(folder):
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
        pieces = self.format.step(batches, task)
        files = put_pieces(pieces, task, outliving_the_job if self.fetched else in_scratch)
        task.store.start_sync([file.url for file in files])
        return files

    def plan_publishing(self, files: Iterable[File]) -> tuple[list[Publication], list[Part]]:
        task, folder = this_task(), self.destination.folder
        task.link.call(jobs.take_destination, folder, task.id.job, publishing=True)
        staged = f"{task.folder}/{SUCCESS}"
        frozen = self.destination.prepare(task.link, task.id.job, list(files), staged)
        count = max(len(frozen.moves), 1)
        step = COPIES_PER_TASK if is_remote(folder) else count
        return [frozen._replace(moves=[])], [
            Part(frozen._replace(moves=frozen.moves[start : start + step], old_parts=[]), folder)
            for start in range(0, count, step)
        ]

    def publish(self, detail: Publication) -> None:
        store = this_task().store
        self.destination.copy(store, detail)
        store.delete([move.staged for move in detail.moves])

    def commit(self, files: Sequence[Publication], job: str) -> None:
        self.destination.seal(this_task().store, files[0])


def _download(job: Submission, place: int, destination: Destination) -> None:
    access, store, paths = job.access, job.access.store, job.paths
    if output_folders.writer_of(store, destination.folder) == job.id:  # In an earlier run.
        return
    commits = access.call(stage_commits, job.id, job.fetched[place])
    files = [file for result in read_results(store, paths, commits) for file in result.files]
    publication = destination.prepare(access, job.id, files, f"{paths.collected}/{SUCCESS}")
    destination.copy(store, publication)
    destination.seal(store, publication)
    if not job.settings.name:  # A rerun of a named one may want them.
        store.delete([file.url for file in files])


def _refuse_overlap(job: Submission, destination: Destination) -> None:
    folder, workspace = f"{destination.folder}/", job.access.url
    reserved = tuple(f"{workspace}/{name}/" for name in FOLDERS)
    if folder.startswith(reserved) or destination.folder == workspace:
        raise UsageError(f"{destination.folder} belongs to the workspace. Choose another folder.")
    for other in job.destinations:
        if folder.startswith(f"{other}/") or other.startswith(folder):
            raise UsageError(f"The outputs {other} and {destination.folder} overlap.")
    part = f"{folder}part-00000-{job.id}{destination.suffix}"
    for pattern, matches in job.input_patterns.items():
        if matches(part):
            raise UsageError(
                f"The output {destination.folder} is inside the input {pattern}, so the next run "
                "would read it. Choose another folder."
            )
