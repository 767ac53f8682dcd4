"""Stored tables, as a program opens, creates and changes them."""

from collections.abc import Callable
from html import escape
from typing import Any

import polars as pl

from cmr.client import actions, naming, submit
from cmr.client.job import Job
from cmr.client.session import session
from cmr.errors import UsageError
from cmr.frames.checks import require, schema_from
from cmr.frames.foreign import as_polars
from cmr.plan.nodes import Read, Write
from cmr.protocol import jobs
from cmr.protocol.cleanup import Swept
from cmr.services.interfaces import Span
from cmr.settings import current_settings
from cmr.shuffle.hashing import buckets
from cmr.shuffle.index import may_call_hash
from cmr.task.sizing import check_partitions
from gridbatch_ops.lazy_table import Columns, Schema, Table
from gridbatch_ops.operators import saving
from gridbatch_ops.operators.distribute import new_index
from gridbatch_ops.sources import from_frame
from gridbatch_ops.storage import catalog, changes
from gridbatch_ops.storage.catalog import Snapshot
from gridbatch_ops.storage.manifest import Manifest
from gridbatch_ops.storage.reading import SmallFilesReader, TableReader, TableVersion, runs_to_merge
from gridbatch_ops.storage.sweep import sweep_table
from gridbatch_ops.storage.writing import TableWriter, append_frame

_DEFAULT_CHUNKS = 16


class StoredTable(Table):
    """One version of a stored table. It moves on only when changed through this object."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._open(snapshot)
        self.name = snapshot.paths.name

    @property
    def version(self) -> int:
        """Rises with every change, and never repeats."""
        return self.snapshot.manifest.version

    @property
    def files(self) -> list[str]:
        """This version's Parquet files, for DuckDB, Spark or any other reader."""
        paths, _, manifest = self.snapshot
        return [paths.data(file.name) for file in sorted(manifest.files, key=lambda f: f.chunk)]

    def append(
        self, rows: pl.DataFrame | Table, token: str | None = None, *, wait: bool = True
    ) -> Job | None:
        """Add rows atomically, keeping the index. A token that was used before adds nothing.

        A frame is written from here, with no job.
        """
        rows = rows if isinstance(rows, Table) else as_polars(rows, "append")
        token, latest, job = None if token is None else str(token), self._latest(), None
        index, run = latest.manifest.index, current_settings().name
        if isinstance(rows, pl.DataFrame) and run and token is None:
            token = naming.token_for_append(session(), run, self.name, rows, latest.manifest.tokens)
        if isinstance(rows, pl.DataFrame) and index and may_call_hash(index):
            rows = from_frame(rows)  # Only in tasks is `hash` the same every time.
        if isinstance(rows, Table):
            if token in latest.manifest.tokens:
                submit.pass_over()
            else:
                job = actions.write(saving.append(rows.node, latest, token), wait=wait)
        elif token not in latest.manifest.tokens:
            append_frame(session(), rows, latest, token)
        self._move_on()
        return job

    def compact(self, *, wait: bool = True) -> Job | None:
        """Merge small files, if there are any. Appends and reads may go on meanwhile."""
        latest, job = self._latest(), None
        if runs := runs_to_merge(latest.manifest):
            small = Read((), SmallFilesReader, (TableVersion(latest),), gives_frames=True)
            writer = TableWriter(changes.Compact(self.name, runs))
            job = actions.write(Write((small,), writer), wait=wait)
        else:
            submit.pass_over()
        self._move_on()
        return job

    def preview(self, n: int = 5) -> pl.DataFrame:
        """Up to `n` rows of its first file, read here with no job."""
        if not self.files:
            return self.snapshot.manifest.polars_schema.to_frame()
        return pl.read_parquet(session().store.get(Span(self.files[0])), n_rows=n)

    def __repr__(self) -> str:
        manifest = self.snapshot.manifest
        indexed = f", indexed by {manifest.index}" if manifest.index else ""
        return f"<Table {self.name}, version {self.version}: {manifest.rows:,} rows{indexed}>"

    def _repr_html_(self) -> str:
        return f"<b>{escape(repr(self)[1:-1])}</b>{self.preview()._repr_html_()}"

    def _latest(self) -> Snapshot:
        access = session()
        self.snapshot.paths.require_in(access.url)
        return catalog.get(access, self.name)

    def _move_on(self) -> None:
        latest = catalog.find(session(), self.name)
        if latest and not latest.manifest.dropped:
            self._open(latest)

    def _open(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.node = Read((), TableReader, (TableVersion(snapshot),), gives_frames=True)


def table(name: str) -> StoredTable:
    """A stored table, at its present version."""
    return StoredTable(catalog.get(session(), name))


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

    def change(old: Manifest | None) -> Manifest | None:
        if old is None:
            return changes.Save(name, index, overwrite=False).apply(columns, [], None)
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
