"""Frames into the bytes of output files."""

import io
import math
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, groupby
from typing import Any

import polars as pl

from cmr.errors import DataError, UsageError
from cmr.formats.compression import compressed, suffix_of
from cmr.formats.csv import formulas
from cmr.formats.csv.options import check_separator
from cmr.formats.hive_paths import partition_path
from cmr.formats.parquet.concatenation import concatenated, plain_bytes
from cmr.formats.parquet.types import PLACEHOLDER, padded
from cmr.formats.partition_files import partition_files
from cmr.formats.partition_keys import keys_as_text
from cmr.formats.writing import Format, Layout, joined_lines
from cmr.frames.batches import Frames, rebatch, size_of
from cmr.frames.nesting import item_type, leaves, retyped
from cmr.frames.schemas import side_by_side
from cmr.task.context import Task
from cmr.task.files import Piece

Encode = Callable[[pl.DataFrame], bytes]

_ROW_GROUP_BYTES = 16 << 20
_PAGE_BYTES = 128 << 10  # It is compressed while still in the processor's cache.
_SMALL_FILE_BYTES = 256 << 10
_HEADROOM = 1.1  # Smaller files compress less well.
_HEADER = re.compile(rb'(?:"[^"]*+"|[^"\n])*+\n')
_PARQUET_CODECS = ("zstd", "snappy", "gzip", "lz4", "brotli", "uncompressed")


def parquet_format(compression: str | None = "zstd") -> Format:
    codec = "uncompressed" if compression is None else compression
    if codec not in _PARQUET_CODECS:
        names = ", ".join(map(repr, _PARQUET_CODECS))
        raise UsageError(f"Parquet's compression is one of {names}, not {compression!r}.")
    encode = partial(parquet_bytes, compression=codec)
    return Format(".parquet", partial(_pieces, encode), partial(_joined_parquet, encode))


def csv_format(
    compression: str | None = None, separator: str = ",", *, escape_formulas: bool = False
) -> Format:
    check_separator(separator)
    suffix = (".tsv" if separator == "\t" else ".csv") + suffix_of(compression)
    encode = partial(_csv_bytes, separator=separator, escape_formulas=escape_formulas)
    pieces = partial(_escaped_pieces if escape_formulas else _pieces, encode)
    return Format(suffix, pieces, _joined_csv, escapes_formulas=escape_formulas)


def table_jsonl_format(compression: str | None = None) -> Format:
    return Format(f".jsonl{suffix_of(compression)}", partial(_pieces, _jsonl_bytes), joined_lines)


def _pieces(
    encode: Encode, suffix: str, layout: Layout, frames: Frames, task: Task
) -> Iterator[Piece]:
    """With keys, a piece's `output` is its folder."""
    keys, first, wrote = layout.keys, next(frames, pl.DataFrame()), False
    frames = chain([first], frames)
    if keys and first.width:
        frames = (keys_as_text(frame, keys) for frame in frames)
    for values, frame in partition_files(frames, keys, task, layout.max_rows):
        wrote, folder = True, partition_path(keys, values)
        for data, rows in _within(encode, suffix, _without(frame, keys), layout.max_bytes):
            yield Piece(data, rows.height, folder, 0 if keys else size_of(rows))
    if not wrote and task.leads_its_stage and first.width:  # So that it still shows its columns.
        data = compressed(encode(_without(first.clear(), keys)), suffix)
        yield Piece(data, 0, partition_path(keys, [None] * len(keys)))


def _without(frame: pl.DataFrame, keys: Sequence[str]) -> pl.DataFrame:
    """PyArrow cannot read a column that is both in the files and in their folders' names."""
    if keys:
        frame = frame.clone()
        for key in keys:
            frame.drop_in_place(key)
    return frame


def _within(
    encode: Encode, suffix: str, frame: pl.DataFrame, max_bytes: int | None
) -> Iterator[tuple[bytes, pl.DataFrame]]:
    """Only encoding tells a file's size. A single row may be too large."""
    data = compressed(encode(frame), suffix)
    if max_bytes is None or len(data) <= max_bytes or frame.height < 2:
        yield data, frame
        return
    files = math.ceil(len(data) * _HEADROOM / max_bytes)
    for some in frame.iter_slices(-(-frame.height // files)):
        yield from _within(encode, suffix, some, max_bytes)


def _escaped_pieces(
    encode: Encode, suffix: str, layout: Layout, frames: Frames, task: Task
) -> Iterator[Piece]:
    return _pieces(encode, suffix, layout, formulas.escaped(frames, layout.keys, task), task)


def _joined_csv(files: Iterator[bytes]) -> Iterator[bytes]:
    for number, data in enumerate(files):
        header = _HEADER.match(data) if number else None
        yield data[header.end() :] if header else data


def _joined_parquet(encode: Encode, files: Iterator[bytes]) -> Iterator[bytes]:
    """Small neighbours are encoded again as one, or each would be a tiny row group."""

    def as_one(small: Iterator[bytes]) -> Iterator[bytes]:
        return map(encode, rebatch(map(pl.read_parquet, small), _ROW_GROUP_BYTES))

    def enlarged() -> Iterator[bytes]:
        for small, run in groupby(files, lambda data: plain_bytes(data) < _SMALL_FILE_BYTES):
            yield from as_one(run) if small else run  # noqa: B031 (only one branch reads it)

    large = enlarged()
    first = next(large, None) or encode(pl.DataFrame(schema={PLACEHOLDER: pl.Boolean}))
    return concatenated(chain([first], large))


def parquet_bytes(frame: pl.DataFrame, compression: Any = "zstd", **options: Any) -> bytes:
    if any(padded(dtype) != dtype for dtype in frame.dtypes):
        frame = side_by_side(c.cast(padded(c.dtype), strict=False) for c in frame)
    rows = max(frame.height * _ROW_GROUP_BYTES // max(size_of(frame), 1), 1)
    level = 1 if compression == "zstd" else None
    write = partial(
        frame.write_parquet, compression=compression, compression_level=level, **options
    )
    return _written(partial(write, row_group_size=rows, data_page_size=_PAGE_BYTES), "Parquet")


def _csv_bytes(frame: pl.DataFrame, separator: str, escape_formulas: bool) -> bytes:
    if not frame.width:
        return b""
    for name, dtype in frame.schema.items():
        if dtype.is_nested() or dtype in (pl.Binary, pl.Duration, pl.Object):
            raise _unwritable("CSV", name, f"is {dtype}")
    write = partial(_in_utc(frame).write_csv, separator=separator)
    if escape_formulas and (headings := formulas.headings(frame)) != frame.columns:
        header = pl.DataFrame([headings], orient="row")  # As names, two might now be the same.
        first = header.write_csv(separator=separator, include_header=False).encode()
        return first + _written(partial(write, include_header=False), "CSV")
    return _written(write, "CSV")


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
