"""Putting a job's files in the user's folder, so that whoever lists it sees each row once.

A late zombie can do no harm here. It copies only from staged files, which are gone by the time
the job succeeds or another takes its folder, and deletes only what a committed plan froze.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from cmr.dataflow import chunks, output_folders
from cmr.dataflow.builder import Builder, Output
from cmr.dataflow.flows import Flow
from cmr.dataflow.output_folders import MARKER, OUR_PART, SUCCESS
from cmr.dataflow.overwriting import old_output
from cmr.errors import MissingError, ServiceError, UsageError
from cmr.protocol import jobs
from cmr.protocol.records import File
from cmr.protocol.view import read_results, stage_commits
from cmr.services.embedded.folder import local_errors, new_draft, remove_drafts
from cmr.services.embedded.privacy import FOLDERS
from cmr.services.interfaces import Entry, Store, is_remote
from cmr.services.routing import absolute
from cmr.task.context import Part, Task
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
            chunks.require_whole(move.staged, copy.size, move.size)
            return True
    raise ServiceError(f"The copy of {move.staged} to {move.final} was accepted, but not made.")


@dataclass
class Copy:
    stage: int
    destination: Destination

    def plan(self, task: Task) -> Sequence[Part]:
        folder, job = self.destination.folder, task.id.job
        task.link.call(jobs.take_destination, folder, job, publishing=True)
        files = [file for result in task.results(self.stage) for file in result.files]
        frozen = self.destination.prepare(task.link, job, files, f"{task.folder}/{SUCCESS}")
        task.note = frozen._replace(moves=[])  # Every worker loads it, and only the seal needs it.
        count = max(len(files), 1)
        step = COPIES_PER_TASK if is_remote(folder) else count
        return [
            Part(frozen._replace(moves=frozen.moves[start : start + step], old_parts=[]), folder)
            for start in range(0, count, step)
        ]

    def run(self, detail: Publication, task: Task) -> None:
        self.destination.copy(task.store, detail)
        task.store.delete([move.staged for move in detail.moves])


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
        self.destination.seal(task.store, task.plan_note(self.stage))


def publish(
    builder: Builder, pieces: Flow[chunks.Piece], folder: Any, suffix: str, *, overwrite: bool
) -> None:
    destination = Destination(absolute(folder), suffix, overwrite)
    _refuse_overlap(builder, destination)
    builder.declared.append(destination.folder)
    builder.checks.append(
        lambda: old_output(
            builder.access, destination.folder, builder.job, overwrite=overwrite, look_above=True
        )
    )
    line = f"write {suffix.lstrip('.')} files"
    if is_remote(builder.access.url) and not is_remote(destination.folder):
        stage = chunks.write(builder, pieces, line, chunks.outliving_the_job)
        builder.after_success.append(partial(_download, builder, len(builder.fetched), destination))
        builder.fetched.append(stage)
        return
    stage = chunks.write(builder, pieces, line, lasting=True)
    builder.destinations.append(destination.folder)
    writer = partial(output_folders.writer_of, builder.access.store, destination.folder)
    builder.outputs[destination.folder] = Output(writer)

    def add_stages() -> None:
        line = f"copy the files of stage {stage + 1} to {destination.folder}"
        copy = builder.add_stage("publish", Copy(stage, destination), None, line, publishes=True)
        seal = Seal(copy, destination)
        builder.add_stage("seal", seal, None, f"write {SUCCESS}", after=[copy], publishes=True)

    builder.last_stages.append(add_stages)


def _download(builder: Builder, place: int, destination: Destination) -> None:
    access, store, paths = builder.access, builder.access.store, builder.paths
    if output_folders.writer_of(store, destination.folder) == builder.job:  # In an earlier run.
        return
    commits = access.call(stage_commits, builder.job, builder.fetched[place])
    files = [file for result in read_results(store, paths, commits) for file in result.files]
    publication = destination.prepare(access, builder.job, files, f"{paths.collected}/{SUCCESS}")
    destination.copy(store, publication)
    destination.seal(store, publication)
    if not builder.settings.name:  # A rerun of a named one may want them.
        store.delete([file.url for file in files])


def _refuse_overlap(builder: Builder, destination: Destination) -> None:
    folder, workspace = f"{destination.folder}/", builder.access.url
    reserved = tuple(f"{workspace}/{name}/" for name in FOLDERS)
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
