"""Stored tables, as a program opens, creates and changes them."""

from collections.abc import Callable
from html import escape
from itertools import takewhile
from typing import Any

import polars as pl

from cmr.client import actions, naming, submit
from cmr.client.bookmarks import settle_bookmarks
from cmr.client.job import Job
from cmr.client.progress import say
from cmr.client.session import session
from cmr.errors import JobFailedError, UsageError
from cmr.expressions.expression import column
from cmr.frames.batches import encode
from cmr.frames.checks import names_of, require, schema_from
from cmr.frames.foreign import as_polars
from cmr.frames.schemas import conform
from cmr.plan.checkpoints import Checkpoint, checkpoint
from cmr.plan.nodes import Node, Read, Write
from cmr.plan.rewriting import bottom_up
from cmr.protocol import jobs
from cmr.protocol.cleanup import Swept
from cmr.services.interfaces import Span
from cmr.settings import current_settings
from cmr.shuffle.hashing import buckets
from cmr.shuffle.index import may_call_hash
from cmr.task.sizing import check_count, check_partitions
from gridbatch_ops.lazy_table import Columns, Schema, Table
from gridbatch_ops.operators import editing, saving
from gridbatch_ops.operators.distribute import new_index
from gridbatch_ops.sources import from_frame
from gridbatch_ops.storage import catalog, changes
from gridbatch_ops.storage.catalog import Snapshot
from gridbatch_ops.storage.changes import Append, Base, Compact, Edit
from gridbatch_ops.storage.manifest import DataFile, Manifest
from gridbatch_ops.storage.pages import Pages, PageWriter
from gridbatch_ops.storage.reading import SmallFilesReader, TableReader, TableVersion, runs_to_merge
from gridbatch_ops.storage.sweep import sweep_table
from gridbatch_ops.storage.writing import TableWriter, append_frame

_DEFAULT_CHUNKS = 16
_TRIES_OF_AN_EDIT = 10
_HISTORY = pl.Schema(
    {
        "version": pl.Int64(),
        "created": pl.Datetime("us", "UTC"),
        "operation": pl.String(),
        "rows": pl.Int64(),
        "files": pl.Int64(),
        "writer": pl.String(),
    }
)


class StoredTable(Table):
    """One version of a stored table. It moves on only when changed through this object."""

    def __init__(self, snapshot: Snapshot, *, is_past: bool = False) -> None:
        self._open(snapshot, is_past=is_past)
        self.name = snapshot.paths.name

    @property
    def version(self) -> int:
        """Rises with every change, and never repeats."""
        return self.snapshot.manifest.version

    @property
    def files(self) -> list[str]:
        """This version's Parquet files, for DuckDB, Spark or any other reader."""
        files = sorted(self._files(), key=lambda file: file.chunk)
        return [self.snapshot.paths.data(file.name) for file in files]

    def history(self) -> pl.DataFrame:
        """This version and the earlier ones that can still be read, the latest first."""
        versions = catalog.history(session(self.snapshot.paths.workspace), self.snapshot)
        manifests = takewhile(lambda m: not m.dropped, (each.manifest for each in versions))
        rows = [
            (
                m.version,
                int(m.created * 1e6),
                m.operation or None,
                m.rows,
                m.file_count,
                m.writers[-1],
            )
            for m in manifests
        ]
        return pl.DataFrame(rows, _HISTORY, orient="row")

    def append(
        self,
        rows: pl.DataFrame | Table,
        token: str | None = None,
        *,
        add_columns: bool = False,
        wait: bool = True,
    ) -> Job | None:
        """Add rows atomically, keeping the index. A token that was used before adds nothing.

        A frame is written from here, with no job. With `add_columns`, the table gains the columns
        that it lacks, and those that the rows lack are null.
        """
        rows = rows if isinstance(rows, Table) else as_polars(rows, "append")
        token, latest, job = None if token is None else str(token), self._latest(), None
        if isinstance(rows, Table) and settle_bookmarks([rows.node]):
            seen, latest = latest, self._latest()
            rows = _moved_on(rows, seen, latest)
        access, index, run = session(), latest.manifest.index, current_settings().name
        if isinstance(rows, pl.DataFrame) and run and token is None:
            used = Pages(access.store, latest.paths).tokens(latest.manifest)
            token = naming.token_for_append(access, run, self.name, rows, used)
        if isinstance(rows, pl.DataFrame) and index and may_call_hash(index):
            rows = from_frame(rows)  # Only in tasks is `hash` the same every time.
        change = Append(self.name, Base.of(latest.manifest), token, bool(add_columns))
        if catalog.has_token(access, latest, token):
            if isinstance(rows, Table):
                submit.pass_over()
        elif isinstance(rows, Table):
            job = actions.write(saving.append(rows.node, change), wait=wait)
        else:
            append_frame(access, rows, change)
        self._move_on()
        return job

    def merge(
        self,
        rows: pl.DataFrame | Table,
        on: Columns,
        token: str | None = None,
        *,
        wait: bool = True,
    ) -> Job | None:
        """Add rows, and remove those that have the same keys, atomically: an upsert.

        Each key may come once in `rows`, and none may be null. `token` is as for `append`.
        """
        new = rows if isinstance(rows, Table) else from_frame(as_polars(rows, "merge"))
        keys, token = names_of(on, "on"), None if token is None else str(token)
        seen = self._latest()
        settle_bookmarks([new.node])

        def plan(latest: Snapshot) -> Write | None:
            require(keys, latest.manifest.polars_schema, "merge")
            if catalog.has_token(session(), latest, token):
                return None
            change = Edit(self.name, Base.of(latest.manifest), keys, token)
            added = saving.for_table(_moved_on(new, seen, latest).node, change)
            columns = [column(key).polars for key in keys]
            counts = Table(added).group_by(columns).agg(pl.len().alias(editing.COUNT))
            unique = Table(editing.UniqueKeys((counts.node,), self.name))
            placed = Table(editing.placed_rows(latest))
            old = placed.join(unique, on=columns, how="semi", together=False)
            return editing.edit(latest, change, old.node, added)

        return self._edit(plan, wait)

    def delete(self, predicate: Any, *, wait: bool = True) -> Job | None:
        """Remove the rows that `filter(predicate)` would keep, atomically."""

        def plan(latest: Snapshot) -> Write:
            StoredTable(latest).filter(predicate)  # Its errors name only the table's own columns.
            old = Table(editing.placed_rows(latest)).filter(predicate)
            return editing.edit(latest, Edit(self.name, Base.of(latest.manifest)), old.node)

        return self._edit(plan, wait)

    def compact(self, *, wait: bool = True) -> Job | None:
        """Merge small files, if there are any. Appends and reads may go on meanwhile."""
        latest, job = self._latest(), None
        if runs := runs_to_merge(catalog.files(session(), latest), latest.manifest.index):
            small = Read((), SmallFilesReader, (TableVersion(latest),), gives_frames=True)
            bare = [[file._replace(bounds=None) for file in run] for run in runs]
            job = actions.write(Write((small,), TableWriter(Compact(self.name, bare))), wait=wait)
        else:
            submit.pass_over()
        self._move_on()
        return job

    def preview(self, n: int = 5) -> pl.DataFrame:
        """Up to `n` rows of its first file, read here with no job."""
        n, schema = check_count(n, "preview"), self.snapshot.manifest.polars_schema
        if not (files := self.files):
            return schema.to_frame()
        return conform(pl.read_parquet(session().store.get(Span(files[0])), n_rows=n), schema)

    def __repr__(self) -> str:
        manifest = self.snapshot.manifest
        indexed = f", indexed by {manifest.index}" if manifest.index else ""
        return f"<Table {self.name}, version {self.version}: {manifest.rows:,} rows{indexed}>"

    def _repr_html_(self) -> str:
        return f"<b>{escape(repr(self)[1:-1])}</b>{self.preview()._repr_html_()}"

    def _edit(self, plan: Callable[[Snapshot], Write | None], wait: bool) -> Job | None:
        """An edit that loses a race changes nothing, so it is replanned on the new version."""
        job, tries = None, 1 if current_settings().name else _TRIES_OF_AN_EDIT
        for tries_left in reversed(range(tries)):
            if (write := plan(self._latest())) is None:
                submit.pass_over()
                break
            try:
                job = actions.write(write, wait=wait)
                break
            except JobFailedError as error:
                if not (tries_left and error.lost_race):
                    raise
                say(f"Another job changed {self.name} first. Trying again.")
        self._move_on()
        return job

    def _files(self) -> list[DataFile]:
        return catalog.files(session(self.snapshot.paths.workspace), self.snapshot)

    def _latest(self) -> Snapshot:
        access = session()
        self.snapshot.paths.require_in(access.url)
        return catalog.get(access, self.name)

    def _move_on(self) -> None:
        latest = catalog.find(session(), self.name)
        if latest and not latest.manifest.dropped:
            self._open(latest)

    def _open(self, snapshot: Snapshot, *, is_past: bool = False) -> None:
        self.snapshot, version = snapshot, TableVersion(snapshot, is_past=is_past)
        self.node = Read((), TableReader, (version,), gives_frames=True)


def _moved_on(rows: Table, seen: Snapshot, latest: Snapshot) -> Table:
    """Rows that come from a version that has just been replaced would undo what replaced it."""

    def moved(node: Node) -> Node:
        if isinstance(node, Checkpoint):
            return checkpoint(node.input, node.name)
        stored = isinstance(node, Read) and node.reader is TableReader and node.arguments
        return StoredTable(latest).node if stored == (TableVersion(seen),) else node

    same = seen.manifest.version == latest.manifest.version
    return rows if same else Table(bottom_up([rows.node], moved)[0])


def table(name: str, version: int | None = None) -> StoredTable:
    """A stored table, at its present version or at one from its `history`."""
    access = session()
    latest = catalog.get(access, name)
    if version is None or check_count(version, "version", 1) == latest.manifest.version:
        return StoredTable(latest)
    return StoredTable(catalog.earlier(access, latest, version), is_past=True)


def tables() -> list[StoredTable]:
    """The workspace's tables, by name."""
    return [StoredTable(t) for t in catalog.all_tables(session()) if not t.manifest.dropped]


def create_table(
    name: str,
    schema: Schema,
    by: Columns | None = None,
    chunks: int | None = None,
    exist_ok: bool = False,
    *,
    partitioner: Callable[[Any, int], Any] | None = None,
) -> StoredTable:
    """An empty stored table. With `exist_ok`, one that exists must have this schema and index."""
    check_partitions(chunks, "chunks")
    columns, index = schema_from(schema), None
    if not columns or (by is None and (chunks or partitioner)):
        raise UsageError("create_table needs a schema, and by= if it is given chunks=.")
    if by is not None:
        index = new_index(by, chunks or _DEFAULT_CHUNKS, partitioner)
        require(index.columns, columns, "create_table")
        buckets(
            [columns.to_frame()[key] for key in index.columns], 1
        )  # Refuses what cannot be a key.

    def change(old: Manifest | None, pages: PageWriter) -> Manifest | None:
        if old is None:
            return Manifest(
                operation="create", arrow_schema=encode(columns.to_frame()), index=index
            )
        if not exist_ok:
            raise UsageError(f"The table {name} exists. Pass exist_ok=True, or drop it first.")
        wanted = (
            index.changed(chunks=old.index.chunks) if index and old.index and not chunks else index
        )
        if old.polars_schema != columns or old.index != wanted:
            raise UsageError(f"The table {name} exists, with another schema or index.")
        return None

    catalog.commit(session(), name, session().call(jobs.new_id), change)
    return table(name)


def drop_table(name: str) -> None:
    """Remove a table and its files. Those that a job still reads stay until `cmr gc`."""
    access = session()
    catalog.get(access, name)
    catalog.commit(access, name, access.call(jobs.new_id), changes.drop)
    sweep_table(access, name, float("-inf"), Swept())
