"""From the entries of a snapshot's manifests to its files, each with the deletes that apply."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import polars as pl
from pyiceberg.avro.file import AvroFile
from pyiceberg.io import FileIO
from pyiceberg.manifest import (
    MANIFEST_ENTRY_SCHEMAS,
    DataFileContent,
    FileFormat,
    ManifestEntry,
    ManifestEntryStatus,
    ManifestFile,
)
from pyiceberg.manifest import DataFile as LoggedFile

from cmr.lake.failures import unsupported
from cmr.lake.fields import Field, from_raw
from cmr.lake.iceberg.schema import bound_value, raw_value
from cmr.lake.partitioning import PartitionField
from cmr.lake.snapshots import DataFile, DeleteFile, DeletionVector, Snapshot
from cmr.lake.tables import Partition, store_url
from cmr.shuffle.index import Index

_PATH_ID = 2147483546
_OF_A_VECTOR = ("referenced_data_file", "content_offset", "content_size_in_bytes")

Specs = Mapping[int, Sequence[PartitionField]]


class LiveEntries(NamedTuple):
    """A manifest, with its entries that are live."""

    manifest: ManifestFile
    entries: list[ManifestEntry]


def partition_of(file: LoggedFile) -> Partition:
    return tuple(raw_value(file.partition[n]) for n in range(len(file.partition)))


def snapshot_of(
    listed: Sequence[LiveEntries], fields: Sequence[Field], specs: Specs, deletes: "Deletes"
) -> Snapshot:
    entries = [e for each in listed for e in each.entries if _is_data(e.data_file)]
    entries.sort(key=lambda entry: entry.sequence_number or 0)
    logged = [entry.data_file for entry in entries]
    partitions, by_name = list(map(partition_of, logged)), {field.name: field for field in fields}
    chunks: dict[Index, list[int | None]] = defaultdict(lambda: [None] * len(logged))
    constants: list[dict[int | str, Any]] = [{} for _ in logged]
    for spec_id, spec in specs.items():
        numbers = [n for n, file in enumerate(logged) if file.spec_id == spec_id]
        for place, each in enumerate(spec):
            source = by_name[each.source[0]] if len(each.source) == 1 else None
            if source and each.transform == "identity":
                for number in numbers:
                    constants[number][source.key] = partitions[number][place]
            elif source and (index := each.as_index(source.dtype)):
                own = chunks[index]
                for number in numbers:
                    own[number] = partitions[number][place] or 0
    files = [
        DataFile(
            *(store_url(file.file_path), file.file_size_in_bytes, file.record_count, values),
            *(deletes.for_file(entry, partition), file.file_path),
        )
        for entry, file, partition, values in zip(
            entries, logged, partitions, constants, strict=True
        )
    ]
    return Snapshot(fields, files, partial(_bounds, logged, by_name), dict(chunks))


def _is_data(file: LoggedFile) -> bool:
    return file.content == DataFileContent.DATA


def _bounds(files: Sequence[LoggedFile], fields: Mapping[str, Field], name: str) -> list[pl.Series]:
    field = fields.get(name)
    if (
        not field
        or field.id is None
        or field.dtype.is_nested()
        or field.dtype in (pl.Binary, pl.Null)
    ):
        return []
    least = [bound_value((f.lower_bounds or {}).get(field.id), field.dtype) for f in files]
    most = [
        None  # Bounds leave out NaN, which Polars puts above every number.
        if field.dtype.is_float() and (f.nan_value_counts or {}).get(field.id) != 0
        else bound_value((f.upper_bounds or {}).get(field.id), field.dtype)
        for f in files
    ]
    return [from_raw(least, field.dtype), from_raw(most, field.dtype)]


class Deletes:
    """The rules are those of "Scan Planning" in Iceberg's specification."""

    def __init__(
        self,
        listed: Sequence[LiveEntries],
        specs: Specs,
        io: FileIO,
        find_field: Callable[[int], Field],
        table: object,
    ) -> None:
        self._by_scope: dict[object, list[tuple[int, DeleteFile | DeletionVector]]] = defaultdict(
            list
        )
        """Each with the last sequence number of the data files that it applies to."""
        for manifest, entries in listed:
            for entry in entries:
                _require_readable(entry.data_file, table)
            if any(entry.data_file.file_format == FileFormat.PUFFIN for entry in entries):
                for path, sequence, vector in _vectors(manifest, io):
                    self._by_scope[path].append((sequence, vector))
            for entry in entries:
                if not _is_data(file := entry.data_file) and file.file_format == FileFormat.PARQUET:
                    self._add(file, entry.sequence_number or 0, specs[file.spec_id], find_field)

    def _add(
        self,
        file: LoggedFile,
        sequence: int,
        spec: Sequence[PartitionField],
        find_field: Callable[[int], Field],
    ) -> None:
        deletes = DeleteFile(store_url(file.file_path), file.file_size_in_bytes)
        scope: object = file.spec_id, partition_of(file)
        if file.content == DataFileContent.EQUALITY_DELETES:
            deletes = deletes._replace(keys=tuple(map(find_field, file.equality_ids or [-1])))
            is_global = all(each.transform == "void" for each in spec)
            scope, sequence = None if is_global else scope, sequence - 1
        elif (path := (file.lower_bounds or {}).get(_PATH_ID)) is not None:
            scope = path.decode() if path == (file.upper_bounds or {}).get(_PATH_ID) else scope
        self._by_scope[scope].append((sequence, deletes))

    def for_file(
        self, entry: ManifestEntry, partition: Partition
    ) -> tuple[DeleteFile | DeletionVector, ...]:
        file, sequence = entry.data_file, entry.sequence_number or 0
        scopes = None, (file.spec_id, partition), file.file_path
        found = (pair for scope in scopes for pair in self._by_scope.get(scope, ()))
        return tuple(deletes for last, deletes in found if sequence <= last)


def _require_readable(file: LoggedFile, table: object) -> None:
    if file.file_format not in (FileFormat.PARQUET, FileFormat.PUFFIN):
        raise unsupported(table, f"a file in {file.file_format.name} ({file.file_path})")
    if file.key_metadata:
        raise unsupported(table, f"an encrypted file ({file.file_path})")


def _vectors(manifest: ManifestFile, io: FileIO) -> Iterator[tuple[str, int, DeletionVector]]:
    """PyIceberg reads every manifest as format 2, which leaves out where a vector lies."""
    schema = MANIFEST_ENTRY_SCHEMAS[3]
    names = [field.name for field in schema.find_type("data_file").fields]  # type: ignore[attr-defined]
    with AvroFile[Any](io.new_input(manifest.manifest_path), schema) as records:
        for record in records:
            status, _, sequence, _, found = (record[n] for n in range(5))
            file = {name: found[n] for n, name in enumerate(names)}
            if status != ManifestEntryStatus.DELETED and file["file_format"].upper() == "PUFFIN":
                path, start, size = map(file.__getitem__, _OF_A_VECTOR)
                url, count = store_url(file["file_path"]), file["record_count"]
                sequence = manifest.sequence_number if sequence is None else sequence
                yield path, sequence, DeletionVector(url, start, start + size, count)
