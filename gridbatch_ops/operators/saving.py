"""Writing to stored tables. Files go straight to the table's folder, and one commit shows them."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NoReturn

import polars as pl

from cmr.dataflow.builder import Builder, Demand, Node, Output, Stream, inputs_first
from cmr.dataflow.chunks import Piece, piece_bytes, write
from cmr.dataflow.flows import Flow
from cmr.dataflow.publish import Ceremony
from cmr.errors import UsageError
from cmr.formats.table_writing import parquet_bytes
from cmr.frames.batches import regrouped, slices
from cmr.frames.schemas import conform, unify
from cmr.protocol import jobs
from cmr.task.context import Task
from cmr.task.request import Access
from gridbatch_ops.operators.base import Frames, Operator
from gridbatch_ops.operators.distribute import (
    Distribute,
    cut,
    distributed,
    is_laid_out,
    require_placeable,
)
from gridbatch_ops.operators.stored import Stored, files_by_chunk, read_files, runs_of
from gridbatch_ops.storage import catalog
from gridbatch_ops.storage.catalog import Snapshot
from gridbatch_ops.storage.changes import Append, Compact, Save, conflict
from gridbatch_ops.storage.manifest import DataFile, Index, Manifest, TablePaths, output_name

_FILE_BYTES = 128 << 20
_WORTH_A_FILE_BYTES = 2 << 20
_MOST_FILES = 2000
_COMPACTED_BYTES = 32 << 20


def save(builder: Builder, tables: Mapping[str, Node], overwrite: bool) -> None:
    """A table that is distributed only to be saved may need no shuffle. `_files` decides."""
    nodes = list(tables.values())
    read = inputs_first([source for node in nodes for source in node.inputs])
    last_steps = [n if isinstance(n, Distribute) and n not in read else None for n in nodes]
    roots = [step.inputs[0] if step else node for step, node in zip(last_steps, nodes, strict=True)]
    streams = builder.compile([(root, Demand()) for root in roots])
    builder.declared.append(last_steps)
    for name, step, stream in zip(tables, last_steps, streams, strict=True):
        if step:
            step.resolve(builder)
        index = step.index_for(builder, stream) if step else stream.layout
        _save(builder, stream, index, name, overwrite)


def _save(
    builder: Builder, stream: Stream, index: Index | None, name: str, overwrite: bool
) -> None:
    existing = catalog.find(builder.access, name)
    change = Save(name, index, overwrite, existing and _version_read(builder, existing))
    builder.checks.append(partial(change.check, existing.manifest if existing else None))
    _write_and_commit(builder, _files(builder, stream, index), name, change)


def _version_read(builder: Builder, table: Snapshot) -> Manifest | None:
    """The latest of that table that the job reads, as a table or as `table.files`."""
    stored = (node.snapshot for node in builder.schemas if isinstance(node, Stored))
    versions = [read.manifest for read in stored if read.paths.name == table.paths.name]
    folder = table.paths.data("")
    if names := {e.url.removeprefix(folder) for e in builder.inputs if e.url.startswith(folder)}:
        places = {file.name: place for place, file in enumerate(table.manifest.files, 1)}
        if not names <= places.keys():
            raise conflict(table.paths.name, "replaced or compacted since those files were listed")
        return table.manifest.changed(
            files=table.manifest.files[: max(map(places.__getitem__, names))]
        )
    return max(versions, key=lambda manifest: manifest.version, default=None)


def append(builder: Builder, rows: Node, snapshot: Snapshot, token: str | None) -> None:
    name, index = snapshot.paths.name, snapshot.manifest.index
    builder.declared.append(token)
    (stream,) = builder.compile([(Fit((rows,), name, snapshot.manifest.polars_schema), Demand())])
    _write_and_commit(builder, _files(builder, stream, index), name, Append(name, index, token))


def _files(builder: Builder, stream: Stream, index: Index | None) -> Flow[Piece]:
    """A chunk may have many files. While they are few and large, they take a shuffle's place."""
    if index and not is_laid_out(stream, index):
        batch_bytes = min(builder.settings.planned_budget_bytes // 16, _FILE_BYTES)
        batches = max(stream.parts or _MOST_FILES, -(-stream.size_bytes // batch_bytes))
        if batches * index.chunks <= min(_MOST_FILES, stream.size_bytes // _WORTH_A_FILE_BYTES):
            require_placeable(index)
            line = f"cut by {index}, straight into their files"
            return stream.flow.then(line, partial(_to_parquet, index))
    stream = distributed(builder, stream, index) if index else stream
    return stream.flow.then("", partial(_to_parquet, None))


def append_frame(
    access: Access, frame: pl.DataFrame, snapshot: Snapshot, token: str | None
) -> None:
    paths, _, manifest = snapshot
    schema, index, writer = manifest.polars_schema, manifest.index, access.call(jobs.new_id)
    frame = _fitted(paths.name, schema, frame)
    if index:
        require_placeable(index)
    files: list[DataFile] = []

    def encoded() -> Iterator[tuple[str, bytes]]:
        for chunk, rows in cut(index, frame, _raise) if index else [(0, frame)]:
            for piece in slices(rows, _FILE_BYTES):
                data = parquet_bytes(piece)
                files.append(
                    DataFile(f"{writer}.{len(files)}.parquet", chunk, piece.height, len(data))
                )
                yield paths.data(files[-1].name), data

    access.store.put_all(encoded())
    change = partial(Append(paths.name, index, token).apply, schema, files)
    if not catalog.commit(access, paths.name, writer, change):  # The token was used meanwhile.
        access.store.delete([paths.data(file.name) for file in files])


def compact(builder: Builder, snapshot: Snapshot) -> bool:
    """False if there is nothing to merge."""
    runs = (
        run
        for files in files_by_chunk(snapshot.manifest)
        for run in runs_of(files, _COMPACTED_BYTES)
    )
    groups = [run for run in runs if len(run) > 1]
    if groups:
        flow = read_files(builder, snapshot, groups, Demand())
        files = flow.then("", partial(_to_parquet, None))
        _write_and_commit(builder, files, snapshot.paths.name, Compact(groups))
    return bool(groups)


@dataclass(eq=False)
class Fit(Operator):
    """Rows with exactly the schema of the table that they are appended to."""

    inputs: tuple[Node] = field()
    name: str
    target: pl.Schema

    def schema(self, builder: Builder, *inputs: pl.Schema) -> pl.Schema:
        return _fitted(self.name, self.target, inputs[0].to_frame()).schema

    def compile(self, builder: Builder, inputs: list[Stream], demand: Demand) -> Stream:
        stream = inputs[0].then("", partial(_all_fitted, self.name, self.target))
        # A user's partitioner may tell 1 from 1.0.
        converted = builder.schemas[self.inputs[0]] != self.target
        return replace(stream, layout=None) if converted else stream


def _all_fitted(name: str, schema: pl.Schema, frames: Frames, task: Task) -> Frames:
    return (_fitted(name, schema, frame) for frame in frames)


def _fitted(name: str, schema: pl.Schema, frame: pl.DataFrame) -> pl.DataFrame:
    if frame.width and set(frame.columns) != set(schema):
        raise UsageError(
            f"The table {name} has the columns {schema.names()}, and these rows have "
            f"{frame.columns}. Nothing was appended."
        )
    return conform(frame, schema)


def _raise(key: object, error: BaseException) -> NoReturn:
    raise error


def _write_and_commit(
    builder: Builder, files: Flow[Piece], name: str, change: Save | Append | Compact
) -> None:
    paths = TablePaths(builder.access.url, name)
    builder.updates.append(paths.pin(""))
    replaced = isinstance(change, Save) and not change.read
    origin = partial(catalog.origin, builder.access, name)
    builder.outputs[output_name(name)] = Output(origin, replaced)
    line = f"write files for table {name}"
    stage = write(builder, files, line, partial(_file_url, paths), lasting=True)
    commit, line = Commit(stage, name, change), f"commit them to table {name}"
    builder.last_stages.append(
        lambda: builder.add_stage("commit", commit, None, line, publishes=True)
    )


def _file_url(paths: TablePaths, task: Task, number: int) -> str:
    return paths.data(f"{task.id.job}.{task.request.attempt}.{number}.parquet")


def _to_parquet(cut_by: Index | None, frames: Frames, task: Task) -> Iterator[Piece]:
    """A piece's output is its chunk, if that is not simply the task's number."""
    for frame in regrouped(frames, piece_bytes(task)):
        task.note = frame.schema
        if cut_by:
            for chunk, rows in cut(cut_by, frame, task.fail):
                yield Piece(parquet_bytes(rows), rows.height, str(chunk))
        elif frame.height:
            yield Piece(parquet_bytes(frame), frame.height)


@dataclass
class Commit(Ceremony):
    stage: int
    name: str
    change: Save | Append | Compact

    def perform(self, task: Task) -> None:
        catalog.commit(task.link, self.name, task.id.job, self._change(task))

    def _change(self, task: Task) -> Callable[[Manifest | None], Manifest | None]:
        change, results = self.change, task.results(self.stage)
        if isinstance(change, Compact):
            chunks = [group[0].chunk for group in change.groups]
        else:
            chunks = [number if change.index else 0 for number in range(len(results))]
        written = [
            [
                DataFile(f.url.rpartition("/")[2], int(f.output or chunk), f.rows, f.size)
                for f in result.files
            ]
            for chunk, result in zip(chunks, results, strict=True)
        ]
        if isinstance(change, Compact):
            return partial(change.apply, written)
        schema = unify(filter(None, task.notes(self.stage)))
        return partial(change.apply, schema, [file for files in written for file in files])
