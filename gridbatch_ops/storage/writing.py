"""Writing to stored tables. Files go straight to the table's folder, and one commit shows them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, NoReturn, Self

import polars as pl

from cmr.connectors.interfaces import Writer
from cmr.connectors.submission import Change, Submission
from cmr.errors import UsageError
from cmr.formats.table_writing import parquet_bytes
from cmr.frames.batches import Frames, partitioned, rebatch, slices
from cmr.frames.schemas import conform, unify
from cmr.protocol import jobs
from cmr.protocol.records import File
from cmr.shuffle.index import Index, cut, require_placeable
from cmr.task.context import this_task
from cmr.task.files import Piece, piece_bytes, put_pieces
from cmr.task.request import Access
from gridbatch_ops.storage import catalog
from gridbatch_ops.storage.catalog import Snapshot
from gridbatch_ops.storage.changes import Append, Compact, Edit, ReadSet, Save, Written, conflict
from gridbatch_ops.storage.manifest import Bounds, DataFile, TablePaths, output_name
from gridbatch_ops.storage.pages import Pages
from gridbatch_ops.storage.reading import FILE, ROW, TableReader, read_files
from gridbatch_ops.storage.statistics import bounds_of

FILE_BYTES = 128 << 20


class _FileMetadata(NamedTuple):
    """The schema, chunks and bounds of the files that come before it in a task's output."""

    schema: pl.Schema
    chunks: list[int]
    bounds: list[Bounds]
    replaces: str | None


@dataclass(frozen=True, eq=False)
class TableWriter(Writer):
    change: Save | Append | Edit | Compact
    cut_by: Index | None = None
    """Set if its tasks are not the index's chunks, so that each must cut its rows into those."""
    moves_bookmark: bool = False

    def __cmr_digest__(self) -> object:
        change = self.change
        options = [getattr(change, name, None) for name in ("token", "on", "add_columns")]
        return change.name, type(change), options, self.cut_by

    def __str__(self) -> str:
        cutting = f", cut by {self.cut_by}, straight into their files" if self.cut_by else ""
        return f"write files for table {self.change.name}{cutting}"

    @property
    def commit_line(self) -> str:
        return f"commit them to table {self.change.name}"

    def opened(self, job: Submission) -> Self:
        change, name = self.change, self.change.name
        paths = TablePaths(job.access.url, name)
        if isinstance(change, Save):
            existing = catalog.find(job.access, name)
            change = replace(change, read=existing and _version_read(job, existing))
            old = existing.manifest if existing else None
            job.checks.append(partial(change.check, old, Pages(job.access.store, paths)))
        job.updates.append(paths.pin(""))
        replaced = isinstance(change, Save) and not change.read
        origin, last = (partial(f, job.access, name) for f in (catalog.origin, catalog.last_writer))
        job.outputs[output_name(name)] = Change(origin, replaced, last)
        moves = any(bookmark.unmarked for bookmark in job.bookmarks.values())
        return replace(self, change=change, moves_bookmark=moves)

    def write(self, batches: Frames, attempt: str) -> list[Any]:
        number = this_task().id.number
        if isinstance(self.change, Compact):
            first = self.change.groups[number][0]
            return self._stored(batches, attempt, first.chunk, first.name)
        return self._stored(batches, attempt, number if self.change.index else 0)

    def commit(self, files: Sequence[File | _FileMetadata], job: str) -> None:
        own, added, replacements = list[File](), list[DataFile](), dict[str, list[DataFile]]()
        schemas = []
        for item in files:
            if isinstance(item, File):
                own.append(item)
                continue
            described = zip(own[: len(item.chunks)], item.chunks, item.bounds, strict=True)
            some = [
                DataFile(f.url.rpartition("/")[2], c, f.rows, f.size, b) for f, c, b in described
            ]
            del own[: len(some)]
            (replacements.setdefault(item.replaces, []) if item.replaces else added).extend(some)
            schemas.append(item.schema)
        written = Written(unify(schemas), added, replacements)
        change = partial(self.change.apply, written)
        changed = catalog.commit(this_task().link, self.change.name, job, change, written.files)
        if self.moves_bookmark and not changed and (token := getattr(self.change, "token", None)):
            # Or the bookmark would move past rows that were never added.
            raise conflict(self.change.name, f"given other rows under the token {token!r}")

    def _stored(
        self, frames: Frames, stem: str, chunk: int, replaces: str | None = None
    ) -> list[Any]:
        task, batch = this_task(), _FileMetadata(pl.Schema(), [], [], replaces)
        paths = TablePaths(task.request.workspace, self.change.name)

        def pieces() -> Iterator[Piece]:
            for frame in rebatch(frames, piece_bytes(task)):
                batch.schema.update(frame.schema)
                cuts = cut(self.cut_by, frame, task.fail) if self.cut_by else [(chunk, frame)]
                for number, rows in cuts if frame.height else ():
                    batch.chunks.append(number)
                    batch.bounds.append(bounds_of(rows))
                    yield Piece(parquet_bytes(rows), rows.height)

        files = put_pieces(
            pieces(), task, lambda _, n: paths.data(f"{task.id.job}.{stem}.{n}.parquet")
        )
        task.store.start_sync([file.url for file in files])
        return [*files, batch]


@dataclass(frozen=True, eq=False, kw_only=True)
class Rewriter(TableWriter):
    """Given the places of rows, all of a file's together, it writes the files without them."""

    snapshot: Snapshot

    def __str__(self) -> str:
        return f"write the files of table {self.change.name} that hold those rows, without them"

    def write(self, batches: Frames, attempt: str) -> list[Any]:
        files, kept = list[DataFile](), dict[int, pl.Series]()
        for frame in batches:
            for number, places in partitioned(frame, frame[FILE]):
                files = files or catalog.files(this_task().link, self.snapshot)
                if number not in kept:
                    kept[number] = pl.repeat(True, files[number].rows, eager=True)
                kept[number] = kept[number].scatter(places[ROW], False)
        return [
            item
            for number, flags in sorted(kept.items())
            for file in [files[number]]
            for item in self._stored(
                self._only(file, flags), f"{attempt}.{number}", file.chunk, file.name
            )
        ]

    def _only(self, file: DataFile, flags: pl.Series) -> Frames:
        paths, _, manifest = self.snapshot
        for _, row, frame in read_files(paths, [file] * flags.any(), manifest.polars_schema):
            yield frame.filter(flags.slice(row, frame.height))


def _version_read(job: Submission, table: Snapshot) -> ReadSet | None:
    """The latest of that table that the job reads, as a table or as `table.files`."""
    stored = (r for r in job.readers.values() if isinstance(r, TableReader))
    readers = [read for read in stored if read.snapshot.paths.name == table.paths.name]
    folder = table.paths.data("")
    if names := {e.url.removeprefix(folder) for e in job.inputs if e.url.startswith(folder)}:
        listed = [file.name for file in catalog.files(job.access, table)]
        if not names.issubset(listed):
            raise conflict(table.paths.name, "replaced or compacted since those files were listed")
        count = max(place for place, name in enumerate(listed, 1) if name in names)
        return ReadSet(table.manifest, listed[:count])
    if not readers:
        return None
    reader = max(readers, key=lambda reader: reader.snapshot.manifest.version)
    read, undone = reader.snapshot, frozenset[str]()
    if reader.is_past:  # It takes the place of all that has come since.
        tokens = Pages(job.access.store, table.paths).tokens
        read, undone = table, frozenset(tokens(table.manifest)).difference(tokens(read.manifest))
    return ReadSet(read.manifest, [file.name for file in catalog.files(job.access, read)], undone)


def append_frame(access: Access, frame: pl.DataFrame, change: Append) -> None:
    paths, index = TablePaths(access.url, change.name), change.index
    frame, writer = fitted(change, frame), access.call(jobs.new_id)
    if index:
        require_placeable(index)
    files: list[DataFile] = []

    def encoded() -> Iterator[tuple[str, bytes]]:
        for chunk, rows in cut(index, frame, _raise) if index else [(0, frame)]:
            for piece in slices(rows, FILE_BYTES):
                name, data = f"{writer}.{len(files)}.parquet", parquet_bytes(piece)
                files.append(DataFile(name, chunk, piece.height, len(data), bounds_of(piece)))
                yield paths.data(name), data

    access.store.put_all(encoded())
    apply = partial(change.apply, Written(frame.schema, files))
    if not catalog.commit(
        access, paths.name, writer, apply, files
    ):  # The token was used meanwhile.
        access.store.delete([paths.data(file.name) for file in files])


def fitted(change: Append | Edit, frame: pl.DataFrame) -> pl.DataFrame:
    """Rows with exactly the table's schema, and then any columns that they may add to it."""
    schema = dict(change.base.fields)
    if isinstance(change, Append) and change.add_columns:
        # A column of nothing but nulls has no type yet.
        schema |= {n: t for n, t in frame.schema.items() if n not in schema and t != pl.Null}
    elif frame.width and set(frame.columns) != set(schema):
        advice = " To add columns, or to leave some null, append with add_columns=True."
        raise UsageError(
            f"The table {change.name} has the columns {list(schema)}, and these rows have "
            f"{frame.columns}. Nothing was changed.{advice}"
        )
    return conform(frame, schema)


def _raise(key: object, error: BaseException) -> NoReturn:
    raise error
