"""One snapshot of an Iceberg table, and the commit that follows it."""

import re
from collections.abc import Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import polars as pl
from pyiceberg.exceptions import CommitFailedException
from pyiceberg.manifest import ManifestContent, ManifestFile, read_manifest_list
from pyiceberg.schema import Schema
from pyiceberg.table import Table, update
from pyiceberg.table.refs import MAIN_BRANCH

from cmr.errors import UsageError
from cmr.lake.failures import unsupported
from cmr.lake.fields import Field
from cmr.lake.iceberg.manifests import Deletes, LiveEntries, partition_of, snapshot_of
from cmr.lake.iceberg.new_snapshots import JOB_KEY, NewSnapshot
from cmr.lake.iceberg.schema import fields_of, partitioning_of
from cmr.lake.iceberg.store_io import StoreIO
from cmr.lake.partitioning import TRANSFORMS
from cmr.lake.snapshots import Snapshot
from cmr.lake.tables import Mode, NewFile, Partition, TableLocation, Version, WriteSpec, scope_of
from cmr.services.interfaces import Store

_RECENT_JOBS = "cmr.recent-jobs"
"""A property of the table, since a job's snapshot may expire before its commit is tried again."""
_MOST_RECENT_JOBS = 100
_MANIFESTS_AT_ONCE = 8


class IcebergVersion(Version):
    def __init__(
        self, location: TableLocation, table: Table, store: Store, number: int | None
    ) -> None:
        self._location, self._table, self._io = location, table, StoreIO(store=store)
        found = table.current_snapshot() if number is None else table.snapshot_by_id(number)
        if number is not None and found is None:
            raise UsageError(f"There is no snapshot {number} of {location}. It may have expired.")
        self.table_id = str(table.metadata.table_uuid)
        self.number = found.snapshot_id if found else None
        # An earlier snapshot has the columns that it had then.
        then = found.schema_id if found and number is not None else None
        self._schema = table.schema() if then is None else table.schemas()[then]
        self._listed: dict[int | None, list[LiveEntries]] = {}

    def snapshot(self) -> Snapshot:
        fields, listed = self._fields(self._schema), self._entries(self.number)
        # The current spec comes first, so that its buckets are preferred as the index.
        every = {self._table.spec().spec_id: self._table.spec()} | self._table.specs()
        used = {each.manifest.partition_spec_id for each in listed if each.entries}
        specs = {
            id: partitioning_of(spec, fields)
            for id, spec in every.items()
            if id in used or not used
        }
        deletes = Deletes(listed, specs, self._io, self._equality_field, self._location)
        return snapshot_of(listed, fields, specs, deletes)

    def layout(self, mode: Mode) -> WriteSpec:
        table, fields = self._table, self._fields(self._schema, mapped=False)
        partitioning = tuple(partitioning_of(table.spec(), fields))
        types = {inner.id: inner.dtype for field in fields for inner in field.walk()}
        if table.format_version > 2:
            raise self._unwritable(f"format version {table.format_version}")
        if "encryption.key-id" in table.properties:
            raise self._unwritable("encryption")
        for each, logged in zip(partitioning, table.spec().fields, strict=True):
            # Format 1 keeps a removed field as void, and its source may be dropped.
            if each.transform == "void":
                continue
            if each.transform not in TRANSFORMS or not each.source:
                raise self._unwritable(f"the partition field {each.name} by {logged.transform}")
            if types[logged.source_id] in (pl.Float32, pl.Float64):
                raise self._unwritable(f"the partition field {each.name} of floats")
        if mode == "partitions" and any(map(self._has_another_spec, self._manifests(self.number))):
            feature = "files of an earlier partition spec"
            raise unsupported(self._location, feature, "replace partitions of")
        if not re.match(r"/|\w+:", folder := table.location_provider().data_path):
            raise self._unwritable(f"a location that is relative ({folder})")
        return WriteSpec(folder, fields, partitioning, fields)

    def has_job(self, job: str) -> bool:
        summaries = (each.summary for each in self._table.snapshots() if each.summary)
        return job in self._recent_jobs or any(each[JOB_KEY] == job for each in summaries)

    def files_at(self, number: int | None) -> Mapping[Hashable, Partition | None] | None:
        if number is not None and self._table.snapshot_by_id(number) is None:
            return None
        return {
            entry.data_file.file_path: self._partition(entry.data_file)
            for each in self._entries(number)
            for entry in each.entries
        }

    def commit(self, layout: WriteSpec, added: Sequence[NewFile], mode: Mode, job: str) -> bool:
        table, metadata = self._table, self._table.metadata
        new = NewSnapshot(table, self._io)
        new.add(layout, added)
        if scope := scope_of(mode, added):
            for each in self._entries(self.number):
                partitions = [self._partition(entry.data_file) for entry in each.entries]
                # A delete file of another spec may apply to partitions that stay.
                doomed = [mode == "overwrite" or (p is not None and scope(p)) for p in partitions]
                new.remove(each, doomed)
        else:
            new.keep(self._manifests(self.number))
        snapshot = new.finished(job)
        retention = ref.model_dump() if (ref := metadata.refs.get(MAIN_BRANCH)) else {}
        branch = retention | {
            "ref-name": MAIN_BRANCH,
            "type": "branch",
            "snapshot-id": snapshot.snapshot_id,
        }
        recent = ",".join([*self._recent_jobs, job][-_MOST_RECENT_JOBS:])
        updates = (
            update.AddSnapshotUpdate(snapshot=snapshot),
            update.SetSnapshotRefUpdate.model_validate(branch),
            update.SetPropertiesUpdate(updates={_RECENT_JOBS: recent}),
        )
        requirements = (
            update.AssertTableUUID(uuid=metadata.table_uuid),
            update.AssertRefSnapshotId.model_validate(
                {"ref": MAIN_BRANCH, "snapshot-id": self.number}
            ),
            update.AssertCurrentSchemaId.model_validate(
                {"current-schema-id": self._schema.schema_id}
            ),
            update.AssertDefaultSpecId.model_validate(
                {"default-spec-id": metadata.default_spec_id}
            ),
        )
        try:
            table.catalog.commit_table(table, requirements, updates)
        except CommitFailedException:
            return False
        return True

    @property
    def _recent_jobs(self) -> list[str]:
        return list(filter(None, self._table.properties.get(_RECENT_JOBS, "").split(",")))

    def _fields(self, schema: Schema, *, mapped: bool = True) -> tuple[Field, ...]:
        mapping = self._table.name_mapping() if mapped else None
        return fields_of(schema.fields, mapping.root if mapping else (), self._location)

    def _equality_field(self, id: int) -> Field:
        for schema in (self._schema, *reversed(self._table.metadata.schemas)):
            if any(member.field_id == id for member in schema.fields):
                return next(field for field in self._fields(schema) if field.id == id)
        raise unsupported(self._location, f"equality deletes by field {id}, which is no column")

    def _manifests(self, number: int | None) -> list[ManifestFile]:
        found = None if number is None else self._table.snapshot_by_id(number)
        return list(read_manifest_list(self._io.new_input(found.manifest_list))) if found else []

    def _entries(self, number: int | None) -> list[LiveEntries]:
        if number not in self._listed:
            manifests = self._manifests(number)
            with ThreadPoolExecutor(_MANIFESTS_AT_ONCE) as pool:
                entries = pool.map(lambda each: each.fetch_manifest_entry(self._io), manifests)
                self._listed[number] = list(map(LiveEntries, manifests, entries))
        return self._listed[number]

    def _partition(self, file: Any) -> Partition | None:
        return partition_of(file) if file.spec_id == self._table.metadata.default_spec_id else None

    def _has_another_spec(self, manifest: ManifestFile) -> bool:
        live = manifest.has_added_files() or manifest.has_existing_files()
        other = manifest.partition_spec_id != self._table.metadata.default_spec_id
        return live and other and manifest.content == ManifestContent.DATA

    def _unwritable(self, feature: str) -> UsageError:
        return unsupported(self._location, feature, "write to")
