"""Writing a table's data files. They go straight to its folder, where only its log shows them."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any
from urllib.parse import quote

import polars as pl

from cmr.formats.hive_paths import value_text
from cmr.formats.table_writing import parquet_bytes
from cmr.lake.fields import Field, from_raw, schema_of
from cmr.lake.partitioning import PartitionField
from cmr.lake.projection import by_position, project
from cmr.lake.statistics import statistics_of
from cmr.lake.tables import NewFile, Partition, WriteSpec, store_url
from cmr.protocol.names import JOB_ID
from cmr.task.context import Task
from cmr.task.files import Piece, put_pieces

OUR_FILE = re.compile(rf"part-\d+-{JOB_ID}-[^/]+\.parquet")
_LONGEST_FOLDER = 100


def put_files(
    contents: Iterable[tuple[Partition, pl.DataFrame]], layout: WriteSpec, task: Task
) -> list[NewFile]:
    pairs = zip(layout.stored, layout.fields, strict=True)
    renaming = [by_position(stored, field) for stored, field in pairs if stored]
    arrow_schema = _arrow_schema([each.field for each in renaming])
    has_maps = any(inner.dtype == pl.Map for field in layout.fields for inner in field.walk())
    stem = f"part-{max(task.id.number, 0):05}-{task.id.job}-{task.request.attempt}"
    files, folder = list[NewFile](), store_url(layout.folder)

    def pieces() -> Iterator[Piece]:
        for partition, frame in contents:
            rows = project(frame, renaming)
            data = parquet_bytes(rows, arrow_schema=arrow_schema)
            data = _without_arrow_schema(data) if has_maps else data
            folders = (
                _folder(*pair, layout) for pair in zip(layout.partitioning, partition, strict=True)
            )
            path = "/".join([*folders, f"{stem}-{len(files):04}.parquet"])
            files.append(NewFile(path, len(data), rows.height, partition, statistics_of(rows)))
            yield Piece(data, rows.height)

    written = put_pieces(pieces(), task, lambda _, number: f"{folder}/{files[number].path}")
    task.store.start_sync([file.url for file in written])
    return files


def _folder(field: PartitionField, value: Any, layout: WriteSpec) -> str:
    """A partition's folder name may be cut short, since readers take the value from the log."""
    dtype = schema_of(layout.fields)[field.source[0]] if field.transform == "identity" else None
    if field.transform == "day" or dtype == pl.Date:
        value = from_raw([value], pl.Date()).cast(pl.String)[0]
    text = value_text(value.hex() if isinstance(value, bytes) else value)
    return quote(f"{field.name}={text}", safe="=%")[:_LONGEST_FOLDER]


def _without_arrow_schema(file: bytes) -> bytes:
    """deltalake cannot read a map of structs whose keys the footer calls large strings.

    Polars writes no smaller ones, and always adds that note, last. Under another name of the same
    length, readers pass it over and go by Parquet's own types.
    """
    before, _, after = file.rpartition(b"ARROW:schema")
    return b"".join([before, b"unused:arrow", after])


def _arrow_schema(fields: Sequence[Field]) -> Any:
    """Through it Polars writes field ids, required fields, and the types that it lacks itself."""
    from arro3.core import DataType, Schema
    from arro3.core import Field as ArrowField

    def converted(field: Field, masked: bool = False) -> ArrowField:
        # Polars takes a field of a null struct for a null, and will not write that as required.
        nullable = masked or not field.required
        children = [converted(c, nullable and field.dtype == pl.Struct) for c in field.children]
        if field.dtype == pl.Struct:
            kind = DataType.struct(children)
        elif field.dtype == pl.Map:
            key, value = map(converted, field.children[0].children)
            kind = DataType.map(key, value, False)
        elif children:
            kind = DataType.large_list(children[0])
        elif field.fixed_bytes:
            kind = DataType.binary(field.fixed_bytes)
        elif field.dtype in (pl.String, pl.Binary):  # Not every reader knows Arrow's views.
            kind = DataType.large_string() if field.dtype == pl.String else DataType.large_binary()
        elif field.dtype == pl.Time:
            kind = DataType.time64("us")
        else:
            kind = Schema.from_arrow(pl.Schema({"": field.dtype})).field(0).type
        metadata = {} if field.id is None else {"PARQUET:field_id": str(field.id)}
        return ArrowField(field.name, kind, nullable, metadata=metadata)

    return Schema(list(map(converted, fields)))
