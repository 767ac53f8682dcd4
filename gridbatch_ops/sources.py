"""Where tables begin. Nothing is listed or read until a job runs."""

import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from types import EllipsisType
from typing import Any

from cmr.connectors.csv import CsvReader
from cmr.connectors.custom import CustomItems, CustomTable, capture
from cmr.connectors.interfaces import Reader, Source
from cmr.connectors.jsonl import JsonlReader
from cmr.connectors.listing import Inputs, Paths
from cmr.connectors.parquet import ParquetReader
from cmr.errors import UsageError
from cmr.formats.csv.options import CsvOptions
from cmr.formats.encodings import Encoding
from cmr.formats.json.parser import JsonParser
from cmr.formats.stated_types import checked_schema
from cmr.mapreduce.dataset import Dataset
from cmr.plan.nodes import Read
from cmr.plan.tables import FromRecords, from_records
from gridbatch_ops.lazy_table import Table
from gridbatch_ops.operators.frames import frame_node


def read_csv(
    paths: Paths,
    *,
    schema: Mapping[str, Any] | None = None,
    null_values: str | Sequence[str] | None = None,
    separator: str | None = None,
    quote_char: str | EllipsisType | None = ...,
    escape_char: str | None = None,
    comment_prefix: str | None = None,
    has_header: bool = True,
    skip_rows: int = 0,
    encoding: str = "utf-8",
    compression: str | None = None,
    decimal_comma: bool | None = None,
    date_format: str | None = None,
    keep_blank_rows: bool = False,
    skip_damaged_files: bool = False,
    bookmark: str | None = None,
) -> Table:
    """The rows of CSV or TSV files, by path and then by position.

    A column that `schema` does not name gets a type that holds all of its values unchanged. Where
    a file can be read in two ways, the error names the option that chooses.
    """
    options = CsvOptions.checked(
        schema=schema,
        null_values=null_values,
        separator=separator,
        quote_char=quote_char,
        escape_char=escape_char,
        comment_prefix=comment_prefix,
        has_header=has_header,
        skip_rows=skip_rows,
        encoding=encoding,
        compression=compression,
        decimal_comma=decimal_comma,
        date_format=date_format,
        keep_blank_rows=keep_blank_rows,
    )
    return _table(CsvReader, Inputs.of(paths, bookmark), options, bool(skip_damaged_files))


def read_jsonl(
    paths: Paths,
    *,
    schema: Mapping[str, Any] | None = None,
    encoding: str = "utf-8",
    compression: str | None = None,
    skip_damaged_files: bool = False,
    bookmark: str | None = None,
) -> Table:
    """One row for each JSON object. `schema` may name only some of the columns."""
    parser = JsonParser(checked_schema(schema), Encoding.checked(encoding, compression=compression))
    return _table(JsonlReader, Inputs.of(paths, bookmark), parser, bool(skip_damaged_files))


def read_parquet(
    paths: Paths, *, skip_damaged_files: bool = False, bookmark: str | None = None
) -> Table:
    """The rows of Parquet files, by path and then by position."""
    return _table(ParquetReader, Inputs.of(paths, bookmark), bool(skip_damaged_files))


def read_delta(uri: str | os.PathLike[str], version: int | None = None) -> Table:
    """The rows of a Delta table: of that version, or of the latest when a job begins."""
    from cmr.lake.delta.location import DeltaLocation
    from cmr.lake.reading import read_node

    return Table(read_node(DeltaLocation.of(uri), version, "version"))


def read_iceberg(table: Any, snapshot_id: int | None = None) -> Table:
    """The rows of a PyIceberg table or a metadata file: of that snapshot, or else of the latest."""
    from cmr.lake.iceberg.location import iceberg_location
    from cmr.lake.reading import read_node

    return Table(read_node(iceberg_location(table), snapshot_id, "snapshot_id"))


def from_frame(frame: Any) -> Table:
    """The rows of a frame of Polars, pandas or Arrow, as they are now."""
    return Table(frame_node(frame, "from_frame"))


def from_dataset(dataset: Dataset[Any], schema: Mapping[str, Any] | None = None) -> Table:
    """The records of a `cmr` dataset, such as dicts or dataclasses, within the same job."""
    if not isinstance(dataset, Dataset):
        raise UsageError(f"from_dataset takes a cmr dataset, not a {type(dataset).__name__}.")
    return Table(from_records(dataset.node, schema))


def read(source: Source) -> Table:
    """The rows of a `cmr.Source` of your own. If it has no schema, the types come from them all."""
    captured = capture(source, Source, "read")
    if source.schema():
        return _table(CustomTable, captured)
    return Table(FromRecords((Read((), CustomItems, (captured,)),)))


def _table(reader: Callable[..., Reader], *arguments: Hashable) -> Table:
    return Table(Read((), reader, arguments, gives_frames=True))
