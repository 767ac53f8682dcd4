"""The manifests of a snapshot that adds files, and perhaps removes some.

PyIceberg's own transactions are not used. They retry without looking for the job, and after a
refusal they delete manifests that a commit whose reply was lost still needs.
"""

import uuid
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from functools import partial
from itertools import count
from typing import Any

from pyiceberg.io import FileIO
from pyiceberg.manifest import DataFile as LoggedFile
from pyiceberg.manifest import (
    DataFileContent,
    FileFormat,
    ManifestContent,
    ManifestEntry,
    ManifestEntryStatus,
    ManifestFile,
    write_manifest,
    write_manifest_list,
)
from pyiceberg.partitioning import PartitionSpec
from pyiceberg.schema import Schema
from pyiceberg.table import Table
from pyiceberg.table.metadata import TableMetadata
from pyiceberg.table.snapshots import (
    Operation,
    Snapshot,
    SnapshotSummaryCollector,
    Summary,
    update_snapshot_summaries,
)
from pyiceberg.typedef import Record
from pyiceberg.types import NestedField, StructType

from cmr.lake.fields import Field
from cmr.lake.iceberg.manifests import LiveEntries
from cmr.lake.iceberg.schema import bound_bytes
from cmr.lake.tables import NewFile, WriteSpec

JOB_KEY = "cmr.job"


class NewSnapshot:
    def __init__(self, table: Table, io: FileIO) -> None:
        self._metadata, self._io, self._paths = table.metadata, io, table.location_provider()
        self._id = table.metadata.new_snapshot_id()
        self._stem, self._numbers = uuid.uuid4(), count()
        self._schema = table.schema()
        self._specs = {id: _typed(spec, table.metadata) for id, spec in table.specs().items()}
        self._changes, self._manifests = SnapshotSummaryCollector(), list[ManifestFile]()
        self._operation = Operation.APPEND

    def add(self, layout: WriteSpec, files: Sequence[NewFile]) -> None:
        spec = self._specs[self._metadata.default_spec_id]
        logged = list(self._logged(layout, files, spec))
        for file in logged:
            self._changes.add_file(file, self._schema, spec)
        added = partial(ManifestEntry.from_args, status=ManifestEntryStatus.ADDED)
        self._write(spec, [added(snapshot_id=self._id, data_file=file) for file in logged])

    def keep(self, manifests: Iterable[ManifestFile]) -> None:
        self._manifests += (m for m in manifests if m.has_added_files() or m.has_existing_files())

    def remove(self, listed: LiveEntries, doomed: Sequence[bool]) -> None:
        """PyIceberg cannot write a manifest of delete files, so one goes whole or stays whole.

        Those that stay are older than the new files, and do not apply to them.
        """
        manifest, entries = listed
        of_data = manifest.content == ManifestContent.DATA
        if not (any(doomed) if of_data else all(doomed)):
            self.keep([manifest])
            return
        self._operation, spec = Operation.OVERWRITE, self._specs[manifest.partition_spec_id]
        for entry, goes in zip(entries, doomed, strict=True):
            if goes:
                self._changes.remove_file(entry.data_file, self._schema, spec)
        if of_data:
            self._write(spec, list(map(self._carried, entries, doomed)))

    def finished(self, job: str) -> Snapshot:
        metadata, parent = self._metadata, self._metadata.current_snapshot()
        parent_id = parent.snapshot_id if parent else None
        sequence = metadata.next_sequence_number()
        url = self._paths.new_metadata_location(f"snap-{self._id}-0-{self._stem}.avro")
        with write_manifest_list(
            metadata.format_version,
            self._io.new_output(url),
            self._id,
            parent_id,
            sequence,
            "deflate",
        ) as writer:
            writer.add_manifests(self._manifests)
        summary = Summary(self._operation, **self._changes.build(), **{JOB_KEY: job})
        fields: dict[str, Any] = {
            "snapshot-id": self._id,
            "parent-snapshot-id": parent_id,
            "sequence-number": sequence,
            "manifest-list": url,
            "summary": update_snapshot_summaries(summary, parent.summary if parent else None),
            "schema-id": metadata.current_schema_id,
        }
        return Snapshot(**fields)

    def _carried(self, entry: ManifestEntry, goes: bool) -> ManifestEntry:
        return ManifestEntry.from_args(
            status=ManifestEntryStatus.DELETED if goes else ManifestEntryStatus.EXISTING,
            snapshot_id=self._id if goes else entry.snapshot_id,
            sequence_number=entry.sequence_number,
            file_sequence_number=entry.file_sequence_number,
            data_file=entry.data_file,
        )

    def _write(self, spec: PartitionSpec, entries: Sequence[ManifestEntry]) -> None:
        if not entries:
            return
        url = self._paths.new_metadata_location(f"{self._stem}-m{next(self._numbers)}.avro")
        version, output = self._metadata.format_version, self._io.new_output(url)
        with write_manifest(version, spec, self._schema, output, self._id, "deflate") as writer:
            for entry in entries:
                writer.add_entry(entry)
        self._manifests.append(writer.to_manifest_file())

    def _logged(
        self, layout: WriteSpec, files: Sequence[NewFile], spec: PartitionSpec
    ) -> Iterator[LoggedFile]:
        kinds = spec.partition_type(self._schema).fields
        scales = [getattr(each.field_type, "scale", None) for each in kinds]
        counted = [field for field in layout.fields if self._metrics_mode(field) != "none"]
        bounded = [field for field in counted if self._metrics_mode(field) != "counts"]
        for file in files:
            known = {f.id: file.statistics[f.name] for f in counted if f.name in file.statistics}
            lower, upper = (
                {
                    field.id: bound_bytes(value, field.dtype)
                    for field in bounded
                    if field.id in known and (value := getattr(known[field.id], side)) is not None
                }
                for side in ("least", "most")
            )
            yield LoggedFile.from_args(
                content=DataFileContent.DATA,
                file_path=f"{layout.folder}/{file.path}",
                file_format=FileFormat.PARQUET,
                partition=Record(*map(_partition_value, file.partition, scales)),
                record_count=file.rows,
                file_size_in_bytes=file.size,
                value_counts=dict.fromkeys(known, file.rows),
                null_value_counts={id: each.nulls for id, each in known.items()},
                nan_value_counts={
                    id: each.nans for id, each in known.items() if each.nans is not None
                },
                lower_bounds=lower,
                upper_bounds=upper,
            )

    def _metrics_mode(self, field: Field) -> str:
        """A table may keep a column's values out of its metadata."""
        properties, prefix = self._metadata.properties, "write.metadata.metrics"
        usual = properties.get(f"{prefix}.default", "full")
        return str(properties.get(f"{prefix}.column.{field.name}", usual)).strip().lower()


def _typed(spec: PartitionSpec, metadata: TableMetadata) -> PartitionSpec:
    """PyIceberg's own has no type for a dropped source, and no null for a required one."""
    schemas = [metadata.schema(), *reversed(metadata.schemas)]

    def member(place: int, source: int) -> NestedField:
        schema = next((each for each in schemas if source in each.field_ids), schemas[0])
        found = spec.partition_type(schema).fields[place]
        return NestedField(found.field_id, found.name, found.field_type, required=False)

    kind = StructType(*(member(n, each.source_id) for n, each in enumerate(spec.fields)))

    class Typed(PartitionSpec):
        def partition_type(self, schema: Schema) -> StructType:
            return kind

        def partition_to_path(self, data: Record, schema: Schema) -> str:
            """The summary counts partitions by this text. PyIceberg's fails past the year 9999."""
            return repr(data)

    return Typed.model_validate(spec.model_dump())


def _partition_value(raw: Any, scale: int | None) -> Any:
    return raw if raw is None or scale is None else Decimal(f"{raw}e-{scale}")
