"""Writing to stored tables. Files go straight to the table's folder, and one commit shows them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, NoReturn

import polars as pl

from cmr.connectors.interfaces import Writer
from cmr.connectors.submission import Change, Submission
from cmr.errors import UsageError
from cmr.formats.table_writing import parquet_bytes
from cmr.frames.batches import Frames, rebatch, slices
from cmr.frames.schemas import conform, unify
from cmr.protocol import jobs
from cmr.protocol.records import File
from cmr.shuffle.index import Index, cut, require_placeable
from cmr.task.context import Task, this_task
from cmr.task.files import Piece, piece_bytes, put_pieces
from cmr.task.request import Access
from gridbatch_ops.storage import catalog
from gridbatch_ops.storage.catalog import Snapshot
from gridbatch_ops.storage.changes import Append, Compact, Save, conflict
from gridbatch_ops.storage.manifest import DataFile, Manifest, TablePaths, output_name
from gridbatch_ops.storage.reading import TableReader

FILE_BYTES = 128 << 20


class _Written(NamedTuple):
    """Follows the files of one task."""

    task: int
    schema: pl.Schema


@dataclass(frozen=True, eq=False)
class TableWriter(Writer):
    change: Save | Append | Compact
    cut_by: Index | None = None
    """Set if its tasks are not the index's chunks, so that each must cut its rows into those."""

    def __cmr_digest__(self) -> object:
        change = self.change
        return change.name, type(change), getattr(change, "token", None), self.cut_by

    def __str__(self) -> str:
        cutting = f", cut by {self.cut_by}, straight into their files" if self.cut_by else ""
        return f"write files for table {self.change.name}{cutting}"

    @property
    def commit_line(self) -> str:
        return f"commit them to table {self.change.name}"

    def opened(self, job: Submission) -> "TableWriter":
        change, name = self.change, self.change.name
        if isinstance(change, Save):
            existing = catalog.find(job.access, name)
            change = replace(change, read=existing and _version_read(job, existing))
            job.checks.append(partial(change.check, existing.manifest if existing else None))
        job.updates.append(TablePaths(job.access.url, name).pin(""))
        replaced = isinstance(change, Save) and not change.read
        origin, last = (partial(f, job.access, name) for f in (catalog.origin, catalog.last_writer))
        job.outputs[output_name(name)] = Change(origin, replaced, last)
        return replace(self, change=change)

    def write(self, batches: Frames, attempt: str) -> list[File | _Written]:
        task, schemas = this_task(), list[pl.Schema]()
        paths = TablePaths(task.request.workspace, self.change.name)

        def url_of(task: Task, number: int) -> str:
            return paths.data(f"{task.id.job}.{attempt}.{number}.parquet")

        files = put_pieces(self._pieces(batches, schemas, task), task, url_of)
        task.store.start_sync([file.url for file in files])
        return [*files, _Written(task.id.number, unify(schemas[-1:]))]

    def commit(self, files: Sequence[File | _Written], job: str) -> None:
        change, by_task, own = self.change, list[list[DataFile]](), list[File]()
        for item in files:
            if isinstance(item, File):
                own.append(item)
            else:
                by_task.append([self._data_file(file, item.task) for file in own])
                own = []
        if isinstance(change, Compact):
            apply: Any = partial(change.apply, by_task)
        else:
            schema = unify(item.schema for item in files if isinstance(item, _Written))
            apply = partial(change.apply, schema, [file for some in by_task for file in some])
        catalog.commit(this_task().link, change.name, job, apply)

    def _pieces(self, frames: Frames, schemas: list[pl.Schema], task: Task) -> Iterator[Piece]:
        """A piece's output is its chunk, if that does not follow from the task's number."""
        for frame in rebatch(frames, piece_bytes(task)):
            schemas[:] = [frame.schema]
            if self.cut_by:
                for chunk, rows in cut(self.cut_by, frame, task.fail):
                    yield Piece(parquet_bytes(rows), rows.height, str(chunk))
            elif frame.height:
                yield Piece(parquet_bytes(frame), frame.height)

    def _data_file(self, file: File, task: int) -> DataFile:
        if isinstance(self.change, Compact):
            chunk = self.change.groups[task][0].chunk
        else:
            chunk = int(file.output or task) if self.change.index else 0
        return DataFile(file.url.rpartition("/")[2], chunk, file.rows, file.size)


def _version_read(job: Submission, table: Snapshot) -> Manifest | None:
    """The latest of that table that the job reads, as a table or as `table.files`."""
    stored = (r.snapshot for r in job.readers.values() if isinstance(r, TableReader))
    versions = [read.manifest for read in stored if read.paths.name == table.paths.name]
    folder = table.paths.data("")
    if names := {e.url.removeprefix(folder) for e in job.inputs if e.url.startswith(folder)}:
        places = {file.name: place for place, file in enumerate(table.manifest.files, 1)}
        if not names <= places.keys():
            raise conflict(table.paths.name, "replaced or compacted since those files were listed")
        return table.manifest.changed(
            files=table.manifest.files[: max(map(places.__getitem__, names))]
        )
    return max(versions, key=lambda manifest: manifest.version, default=None)


def append_frame(
    access: Access, frame: pl.DataFrame, snapshot: Snapshot, token: str | None
) -> None:
    paths, _, manifest = snapshot
    schema, index, writer = manifest.polars_schema, manifest.index, access.call(jobs.new_id)
    frame = fitted(paths.name, schema, frame)
    if index:
        require_placeable(index)
    files: list[DataFile] = []

    def encoded() -> Iterator[tuple[str, bytes]]:
        for chunk, rows in cut(index, frame, _raise) if index else [(0, frame)]:
            for piece in slices(rows, FILE_BYTES):
                data = parquet_bytes(piece)
                files.append(
                    DataFile(f"{writer}.{len(files)}.parquet", chunk, piece.height, len(data))
                )
                yield paths.data(files[-1].name), data

    access.store.put_all(encoded())
    change = partial(Append(paths.name, index, token).apply, schema, files)
    if not catalog.commit(access, paths.name, writer, change):  # The token was used meanwhile.
        access.store.delete([paths.data(file.name) for file in files])


def fitted(name: str, schema: pl.Schema, frame: pl.DataFrame) -> pl.DataFrame:
    """Rows with exactly the schema of the table that they are appended to."""
    if frame.width and set(frame.columns) != set(schema):
        raise UsageError(
            f"The table {name} has the columns {schema.names()}, and these rows have "
            f"{frame.columns}. Nothing was appended."
        )
    return conform(frame, schema)


def _raise(key: object, error: BaseException) -> NoReturn:
    raise error
