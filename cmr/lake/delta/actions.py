"""The `add` actions of a Delta log: from them to a snapshot, and from new files to them."""

import datetime as dt
import json
import math
import uuid
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any
from urllib.parse import unquote

import polars as pl
from deltalake.transaction import AddAction

from cmr.lake.fields import Field, from_raw, raw
from cmr.lake.snapshots import DataFile, DeletionVector, Snapshot
from cmr.lake.statistics import Statistics
from cmr.lake.tables import NewFile, Partition, WriteSpec, store_url

_Z85 = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#"
_UUID_CHARACTERS = 20
_FRAME_BYTES = 8
_EPOCH = dt.datetime(1970, 1, 1)
_LAST_CHARACTER = "\U0010ffff"
_DAYS_WITH_FOUR_DIGITS = range(-719162, 2932896)
_DAY_MICROSECONDS = 86_400 * 10**6


def snapshot_of(
    folder: str,
    actions: pl.DataFrame,
    fields: Sequence[Field],
    partition_by: Sequence[str],
    widened: Collection[str],
) -> Snapshot:
    files = [
        DataFile(
            _url(folder, path),
            size,
            rows,
            dict(zip(partition_by, partition, strict=True)),
            (_vector(folder, vector),) if vector else (),
        )
        for (path, size, rows), partition, vector in zip(
            actions.select("path", "size_bytes", "num_records").iter_rows(),
            partitions_in(actions, partition_by),
            vectors_in(actions),
            strict=True,
        )
    ]
    # A partition's values are the log's, even where a file has such a column too.
    own = [Field(f.name, f.dtype) if f.name in partition_by else f for f in fields]
    # The statistics of a widened column may be in its old type.
    bounded = {field.name: field for field in fields if field.name not in widened}
    return Snapshot(own, files, partial(_bounds, actions, bounded))


def partitions_in(actions: pl.DataFrame, partition_by: Sequence[str]) -> list[Partition]:
    if not partition_by:
        return [()] * actions.height
    values = actions["partition"].struct.unnest()
    return list(
        zip(*(raw(values.get_column(name).alias("")) for name in partition_by), strict=True)
    )


def vectors_in(actions: pl.DataFrame) -> list[Mapping[str, Any] | None]:
    if "deletion_vector" not in actions.columns:
        return [None] * actions.height
    return [each if each and each["storageType"] else None for each in actions["deletion_vector"]]


def _url(folder: str, uri: str) -> str:
    path = unquote(uri)
    is_absolute = uri.startswith(("/", "file:")) or "://" in uri
    return store_url(path) if is_absolute else f"{folder}/{path}"


def _vector(folder: str, descriptor: Mapping[str, Any]) -> DeletionVector:
    kind, text = descriptor["storageType"], descriptor["pathOrInlineDv"]
    start, size, count = (descriptor[key] for key in ("offset", "sizeInBytes", "cardinality"))
    if kind == "i":
        return DeletionVector("", 0, 0, count, _from_z85(text)[:size])
    if kind == "u":
        prefix, name = (
            text[:-_UUID_CHARACTERS],
            uuid.UUID(bytes=_from_z85(text[-_UUID_CHARACTERS:])),
        )
        url = "/".join(filter(None, [folder, prefix, f"deletion_vector_{name}.bin"]))
    else:
        url = _url(folder, text)
    return DeletionVector(url, start or 0, (start or 0) + size + _FRAME_BYTES, count)


def _from_z85(text: str) -> bytes:
    groups = (text[at : at + 5] for at in range(0, len(text), 5))
    numbers = (sum(_Z85.index(c) * 85 ** (4 - n) for n, c in enumerate(each)) for each in groups)
    return b"".join(number.to_bytes(4, "big") for number in numbers)


def _bounds(actions: pl.DataFrame, fields: Mapping[str, Field], name: str) -> list[pl.Series]:
    # Some writers round a decimal's bounds to floats.
    if not (field := fields.get(name)) or field.dtype.is_nested() or field.dtype.is_decimal():
        return []
    sides = [actions[side] for side in ("min", "max") if actions.schema.get(side) == pl.Struct]
    stored = field.stored_names[0]
    found = [side.struct.unnest().get_column(stored, default=None) for side in sides]
    known = [side.alias("") for side in found if side is not None and side.dtype == field.dtype]
    if len(known) < 2:
        return []
    least, most = known
    if field.dtype.is_float():  # They may leave out NaN, which Polars puts above every number.
        return [least.fill_nan(None), most.clear(len(most))]
    if field.dtype == pl.String:  # Any may have been cut short, and given a last character.
        most = most.str.strip_chars_end("\ufffd\x7f") + _LAST_CHARACTER * 2
    elif field.dtype == pl.Datetime:  # They are cut to milliseconds.
        least, most = ((raw(s) + by).cast(s.dtype) for s, by in ((least, -999), (most, 999)))
    return [least, most]


def add_actions(layout: WriteSpec, files: Sequence[NewFile], now: int) -> list[AddAction]:
    stored = {field.name: field.dtype for field in layout.stored if field}
    partitions = partition_values(layout, [file.partition for file in files])
    return [
        AddAction(file.path, file.size, values, now, True, _statistics_text(file, stored))
        for file, values in zip(files, partitions, strict=True)
    ]


def partition_values(
    layout: WriteSpec, partitions: Sequence[Partition]
) -> list[dict[str, str | None]]:
    """As an action spells them."""
    by_name = {field.name: field for field in layout.fields}
    texts = {
        key.stored_names[0]: _partition_texts(from_raw([each[n] for each in partitions], key.dtype))
        for n, key in enumerate(by_name[field.name] for field in layout.partitioning)
    }
    return [{name: each[n] for name, each in texts.items()} for n in range(len(partitions))]


def _partition_texts(values: pl.Series) -> list[str | None]:
    if isinstance(values.dtype, pl.Datetime):
        form = "%Y-%m-%dT%H:%M:%S%.6fZ" if values.dtype.time_zone else "%Y-%m-%d %H:%M:%S%.6f"
        return values.dt.to_string(form).to_list()
    return values.cast(pl.String).to_list()


def _statistics_text(file: NewFile, stored: Mapping[str, pl.DataType]) -> str:
    bounds = {name: _json_bounds(each, stored[name]) for name, each in file.statistics.items()}
    return json.dumps(
        {
            "numRecords": file.rows,
            "minValues": {name: pair[0] for name, pair in bounds.items() if pair},
            "maxValues": {name: pair[1] for name, pair in bounds.items() if pair},
            "nullCount": {name: each.nulls for name, each in file.statistics.items()},
        },
        separators=(",", ":"),
    )


def _json_bounds(statistics: Statistics, dtype: pl.DataType) -> tuple[Any, Any] | None:
    """None where readers would differ over them."""
    _, nans, least, most = statistics
    if least is None or most is None or nans or dtype == pl.Boolean:
        return None
    if isinstance(dtype, pl.Decimal):  # A float has 15 digits that are exact.
        exact = max(abs(least), abs(most)) < 10**15
        return (least / 10**dtype.scale, most / 10**dtype.scale) if exact else None
    if dtype.is_temporal():
        per_day = 1 if dtype == pl.Date else _DAY_MICROSECONDS
        if any(ticks // per_day not in _DAYS_WITH_FOUR_DIGITS for ticks in (least, most)):
            return None
        if dtype == pl.Date:
            return _day(least), _day(most)
        zone = "Z" if getattr(dtype, "time_zone", None) else ""
        return _moment(least // 1000) + zone, _moment(-(-most // 1000)) + zone
    return None if dtype.is_float() and not math.isfinite(most - least) else (least, most)


def _day(days: int) -> str:
    return (_EPOCH + dt.timedelta(days)).date().isoformat()


def _moment(milliseconds: int) -> str:
    return (_EPOCH + dt.timedelta(milliseconds=milliseconds)).isoformat(timespec="milliseconds")
