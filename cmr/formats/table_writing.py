"""Frames into the bytes of output files."""

import io
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import polars as pl

from cmr.errors import DataError, UsageError
from cmr.formats.compression import compressed, suffix_of
from cmr.formats.csv.options import check_separator
from cmr.formats.parquet.types import padded
from cmr.formats.writing import Format
from cmr.frames.batches import rebatch, size_of
from cmr.frames.nesting import item_type, leaves, retyped
from cmr.frames.schemas import side_by_side
from cmr.task.context import Task
from cmr.task.files import Piece, piece_bytes

_ROW_GROUP_BYTES = 16 << 20
_PAGE_BYTES = 128 << 10  # It is compressed while still in the processor's cache.
_PARQUET_CODECS = ("zstd", "snappy", "gzip", "lz4", "brotli", "uncompressed")


def parquet_format(compression: str | None = "zstd") -> Format:
    codec = "uncompressed" if compression is None else compression
    if codec not in _PARQUET_CODECS:
        names = ", ".join(map(repr, _PARQUET_CODECS))
        raise UsageError(f"Parquet's compression is one of {names}, not {compression!r}.")
    return Format(".parquet", partial(_pieces, partial(parquet_bytes, compression=codec), ""))


def csv_format(compression: str | None = None, separator: str = ",") -> Format:
    check_separator(separator)
    suffix = (".tsv" if separator == "\t" else ".csv") + suffix_of(compression)
    return Format(suffix, partial(_pieces, partial(_csv_bytes, separator=separator), suffix))


def table_jsonl_format(compression: str | None = None) -> Format:
    suffix = f".jsonl{suffix_of(compression)}"
    return Format(suffix, partial(_pieces, _jsonl_bytes, suffix))


def _pieces(
    encode: Callable[[pl.DataFrame], bytes], suffix: str, frames: Iterator[pl.DataFrame], task: Task
) -> Iterator[Piece]:
    empty, wrote = pl.DataFrame(), False
    for frame in rebatch(frames, piece_bytes(task)):
        empty = frame.clear()
        if frame.height:
            wrote = True
            yield Piece(compressed(encode(frame), suffix), frame.height)
    if not wrote and task.leads_its_stage and empty.width:  # So that it still shows its columns.
        yield Piece(compressed(encode(empty), suffix), 0)


def parquet_bytes(frame: pl.DataFrame, compression: Any = "zstd") -> bytes:
    if any(padded(dtype) != dtype for dtype in frame.dtypes):
        frame = side_by_side(c.cast(padded(c.dtype), strict=False) for c in frame)
    rows = max(frame.height * _ROW_GROUP_BYTES // max(size_of(frame), 1), 1)
    level = 1 if compression == "zstd" else None
    write = partial(frame.write_parquet, compression=compression, compression_level=level)
    return _written(partial(write, row_group_size=rows, data_page_size=_PAGE_BYTES), "Parquet")


def _csv_bytes(frame: pl.DataFrame, separator: str) -> bytes:
    if not frame.width:
        return b""
    for name, dtype in frame.schema.items():
        if dtype.is_nested() or dtype in (pl.Binary, pl.Duration, pl.Object):
            raise _unwritable("CSV", name, f"is {dtype}")
    return _written(partial(_in_utc(frame).write_csv, separator=separator), "CSV")


def _jsonl_bytes(frame: pl.DataFrame) -> bytes:
    for column in frame:
        for _, leaf in leaves(column):
            if leaf.dtype in (pl.Binary, pl.Duration, pl.Object):
                raise _unwritable("JSON", column.name, f"holds {leaf.dtype} values")
            if leaf.dtype.is_float() and not leaf.is_finite().all():  # Polars would write null.
                raise _unwritable("JSON", column.name, "holds NaN or infinity")
    return _written(lambda file: _in_utc(_with_text_keys(frame)).write_ndjson(file), "JSON")


def _in_utc(frame: pl.DataFrame) -> pl.DataFrame:
    """An offset is written in whole minutes, and those of the past were not."""
    return frame.with_columns(pl.selectors.datetime(time_zone="*").dt.convert_time_zone("UTC"))


def _with_text_keys(frame: pl.DataFrame) -> pl.DataFrame:
    """The keys of a JSON object are text."""

    def entries(path: object, dtype: pl.DataType) -> pl.DataType:
        return pl.List(item_type(dtype)) if isinstance(dtype, pl.Map) else dtype

    def text_keys(path: object, dtype: pl.DataType) -> pl.DataType:
        return pl.Map(pl.String, dtype.value) if isinstance(dtype, pl.Map) else dtype

    def converted(column: pl.Series) -> pl.Series:
        wanted = retyped(column.dtype, text_keys)
        if wanted != column.dtype:  # Polars casts keys only while they are a struct's field.
            for dtype in (retyped(column.dtype, entries), retyped(wanted, entries), wanted):
                column = column.cast(dtype)
        return column

    return side_by_side(map(converted, frame))


def _unwritable(kind: str, name: str, problem: str) -> DataError:
    return DataError(
        f"Column {name!r} {problem}, which {kind} cannot hold. Convert it, or use write_parquet."
    )


def _written(write: Callable[[io.BytesIO], object], kind: str) -> bytes:
    buffer = io.BytesIO()
    try:
        write(buffer)
    except pl.exceptions.PolarsError as error:
        raise DataError(f"This table cannot be written as {kind}: {error}") from None
    return buffer.getvalue()
