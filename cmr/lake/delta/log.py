"""One version of a Delta table, and the commit that follows it."""

import json
import time
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import polars as pl
from deltalake import CommitProperties, DeltaTable, Schema, Transaction
from deltalake.exceptions import DeltaError, TableNotFoundError
from deltalake.transaction import RemoveAction, create_table_with_add_actions

from cmr.errors import MissingError, UsageError
from cmr.formats.table_formats import find_table
from cmr.lake.data_files import OUR_FILE
from cmr.lake.delta import features
from cmr.lake.delta.actions import (
    add_actions,
    partition_values,
    partitions_in,
    snapshot_of,
    vectors_in,
)
from cmr.lake.delta.schema import Json, as_json, fields_of, layout_of, notes_in
from cmr.lake.failures import unsupported
from cmr.lake.fields import Field, schema_of
from cmr.lake.snapshots import Snapshot
from cmr.lake.tables import Mode, NewFile, Partition, TableLocation, Version, WriteSpec, scope_of
from cmr.services.aws import routes
from cmr.services.interfaces import Store, is_remote

_UNESCAPED = "/=+,~!$&'();@:"  # By deltalake, in the path of an action.


class DeltaVersion(Version):
    def __init__(self, location: TableLocation, store: Store, number: int | None) -> None:
        self._location, self._store, self._folder = location, store, location.name
        self._log = f"{self._folder}/_delta_log"
        self._uri, self._options = _access(self._folder)
        self.table_id = self.number = None
        # Our own listing says best what is wrong with a bucket or with credentials.
        if next(store.walk(self._log), None) is None:
            return
        try:
            self._table = DeltaTable(self._uri, storage_options=self._options)
        except TableNotFoundError:
            return
        if number is not None:
            if not 0 <= number <= (last := self._table.version()):
                raise UsageError(f"There is no version {number} of {location}. The last is {last}.")
            try:
                self._table.load_as_version(number)
            except TableNotFoundError:
                raise UsageError(
                    f"Version {number} of {location} has expired from its log."
                ) from None
        self.table_id, self.number = str(self._table.metadata().id), self._table.version()

    def snapshot(self) -> Snapshot:
        if not self.table_id:
            raise MissingError(f"{self._folder} is not a Delta table: it has no _delta_log.")
        features.require_readable(self._table, self._location)
        widened = {name for name, notes in notes_in(self._schema) if "delta.typeChanges" in notes}
        fields = self._fields
        if self._mapping == "name":  # Its files may have ids of another table's, or none.
            fields = tuple(map(_without_ids, fields))
        return snapshot_of(self._folder, self._actions, fields, self._partition_by, widened)

    def layout(self, mode: Mode) -> WriteSpec:
        if not self.table_id:
            self._require_no_foreign_files()
            return WriteSpec(self._folder, (), (), ())
        features.require_writable(self._table, self._schema, mode, self._location)
        if mode == "overwrite":
            self._replaced((), mode)
        return layout_of(self._location, self._fields, self._partition_by)

    def has_job(self, job: str) -> bool:
        return bool(self.table_id) and self._table.transaction_version(_app_id(job)) is not None

    def files_at(self, number: int | None) -> Mapping[Hashable, Partition | None] | None:
        if number is None:
            return {}
        if number != self.number:
            try:
                return DeltaVersion(self._location, self._store, number).files_at(number)
            except UsageError:  # It has expired.
                return None
        keys = zip(self._actions["path"], map(str, vectors_in(self._actions)), strict=True)
        return dict(zip(keys, partitions_in(self._actions, self._partition_by), strict=True))

    def commit(self, layout: WriteSpec, added: Sequence[NewFile], mode: Mode, job: str) -> bool:
        now = time.time_ns() // 10**6
        once = CommitProperties({"cmr.job": job}, 0, [Transaction(_app_id(job), 0, now)])
        actions: list[Any] = add_actions(layout, added, now)
        partition_by = [field.name for field in layout.partitioning]
        try:
            if not self.table_id:
                schema = Schema.from_json(json.dumps(as_json(schema_of(layout.fields))))
                create_table_with_add_actions(
                    *(self._uri, schema, actions, "error", partition_by),
                    storage_options=self._options,
                    commit_properties=once,
                )
            else:
                actions += self._removes(layout, added, now) if mode == "partitions" else []
                how = "overwrite" if mode == "overwrite" else "append"
                self._table.create_write_transaction(
                    actions, how, self._table.schema(), partition_by, commit_properties=once
                )
        except DeltaError:
            if self._store.stat(self._next_entry):
                return False
            raise
        self._store.sync([self._next_entry])
        return True

    def _replaced(self, added: Sequence[NewFile], mode: Mode) -> list[tuple[str, int, Partition]]:
        """A remove that differs from its add in path or vector has no effect: old rows stay."""
        if not (scope := scope_of(mode, added)):
            return []
        actions, replaced = self._actions, []
        partitions = partitions_in(actions, self._partition_by)
        files = zip(actions["path"], actions["size_bytes"], partitions, strict=True)
        for (path, size, partition), vector in zip(files, vectors_in(actions), strict=True):
            if not scope(partition):
                continue
            if quote(unquote(path), _UNESCAPED) != path:
                feature = f"a path that deltalake would spell otherwise ({path})"
                raise unsupported(self._location, feature, "replace rows of")
            if vector and mode == "partitions":  # Only its own overwrite passes a vector on.
                feature = f"a deletion vector in one of them (for {path})"
                raise unsupported(self._location, feature, "replace partitions of")
            replaced.append((unquote(path), size, partition))
        return replaced

    def _removes(self, layout: WriteSpec, added: Sequence[NewFile], now: int) -> list[RemoveAction]:
        replaced = self._replaced(added, "partitions")
        texts = partition_values(layout, [partition for _, _, partition in replaced])
        return [
            RemoveAction(path, True, now, size, values)
            for (path, size, _), values in zip(replaced, texts, strict=True)
        ]

    def _require_no_foreign_files(self) -> None:
        if self._store.stat(self._folder):
            raise UsageError(f"{self._folder} is a file, and a Delta table is a folder.")
        if (outer := find_table(self._store, self._folder, ())) and outer.folder != self._folder:
            raise UsageError(f"{self._folder} is inside {outer}. Choose another folder.")
        for entry in self._store.walk(self._folder):
            name = entry.url.rpartition("/")[2]
            if not (
                OUR_FILE.match(name) or name.startswith(".") or entry.url.startswith(self._log)
            ):
                raise UsageError(
                    f"{self._folder} is not a Delta table, and holds other files, such as {name}. "
                    "A vacuum would delete them. Choose another folder."
                )

    @property
    def _next_entry(self) -> str:
        return f"{self._log}/{0 if self.number is None else self.number + 1:020}.json"

    @cached_property
    def _schema(self) -> Json:
        found: Json = json.loads(self._table.schema().to_json())
        return found

    @property
    def _mapping(self) -> str:
        protocol = self._table.protocol()
        enabled = protocol.min_reader_version == 2 or "columnMapping" in (
            protocol.reader_features or ()
        )
        mode = self._table.metadata().configuration.get("delta.columnMapping.mode", "none")
        return mode.lower() if enabled else "none"

    @property
    def _fields(self) -> tuple[Field, ...]:
        return fields_of(self._schema, self._mapping, self._location)

    @property
    def _partition_by(self) -> list[str]:
        return self._table.metadata().partition_columns

    @cached_property
    def _actions(self) -> pl.DataFrame:
        return pl.DataFrame(self._table.get_add_actions()).sort("modification_time", "path")


def _access(folder: str) -> tuple[str, dict[str, str]]:
    """The table's URI and storage options."""
    if not is_remote(folder):
        return Path(folder).as_uri(), {}
    bucket, _, key = folder.removeprefix("s3://").partition("/")
    route = routes.current.route(bucket)
    options = route.for_object_store() | {"aws_allow_http": "true", "conditional_put": "etag"}
    if route.keys:
        names = ("aws_access_key_id", "aws_secret_access_key", "aws_session_token")
        options |= {name: text for name, text in zip(names, route.keys(), strict=True) if text}
    return f"s3://{bucket}/{quote(key)}", options


def _app_id(job: str) -> str:
    return f"cmr-{job}"


def _without_ids(field: Field) -> Field:
    return field._replace(id=None, children=tuple(map(_without_ids, field.children)))
