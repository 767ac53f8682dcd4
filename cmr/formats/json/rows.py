"""JSON objects into rows, one at a time. This is the exact path, for what fits no known schema."""

import decimal
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import polars as pl

from cmr.errors import DataError
from cmr.formats.json.framing import values_in
from cmr.formats.json.values import parse
from cmr.formats.stated_types import cannot_hold, from_text
from cmr.frames.framing import blank_rows
from cmr.frames.nesting import inner_types, item_type, items_of, lists_of
from cmr.frames.rows import frame_of
from cmr.frames.schemas import convert, side_by_side

MAX_FIELDS = 5000


class Row(NamedTuple):
    record: dict[str, Any]
    text: str
    line: int


Reject = Callable[[object, DataError, int], None]


def _finite(text: str) -> float:
    if math.isinf(number := float(text)):
        raise DataError(f"{text} is too large for a float.")
    return number


def _as_spelt(text: str) -> msgspec.Raw:
    _finite(text)
    return msgspec.Raw(text)


_DECODER = json.JSONDecoder(parse_float=_finite)
_EXACT_DECODER = json.JSONDecoder(parse_float=_as_spelt, parse_constant=msgspec.Raw)
_ODD_FLOATS = ("NaN", "Infinity", "-Infinity")  # Spark quotes them, since JSON has no such words.


def rows_in(line: str, number: int, written: Mapping[str, pl.DataType]) -> list[Row]:
    """A line holds one object, or several that are run together or in an array."""
    try:
        return [Row(_record_of(line, written), line, number)]
    except DataError:
        if not (texts := values_in(line, unwrap=True)) and "".join(line.split()) != "[]":
            raise
    return [Row(_record_of(text, written), text, number) for text in texts]


def _record_of(line: str, written: Mapping[str, pl.DataType]) -> dict[str, Any]:
    """In the fields wanted as text, any other value becomes its JSON."""
    record = parse(line, _DECODER)
    if not isinstance(record, dict):
        raise DataError("A row of a table is a JSON object.")
    names = written.keys() & record.keys()
    if any(isinstance(record[name], float | dict | list) for name in names):
        exact = parse(line, _EXACT_DECODER)
    else:
        exact = record
    record.update({name: _held_as(exact[name], written[name]) for name in names})
    return record


def _held_as(value: Any, dtype: pl.DataType | None) -> Any:
    """At every depth. A number keeps its digits unless it is to be a float."""
    if value in _ODD_FLOATS and isinstance(dtype, pl.Float64):
        return float(value)
    if isinstance(value, str | None):
        return value
    if isinstance(dtype, pl.String):
        try:
            return msgspec.json.encode(value).decode()
        except UnicodeEncodeError as error:
            raise DataError(f"A string is not valid Unicode: {error}.") from None
    if isinstance(value, dict):
        inner = inner_types(dtype)
        return {name: _held_as(each, inner.get(name)) for name, each in value.items()}
    if isinstance(value, list):
        item = inner_types(dtype).get(None)
        return [_held_as(each, item) for each in value]
    return _number(bytes(value).decode(), dtype) if isinstance(value, msgspec.Raw) else value


def _number(text: str, dtype: pl.DataType | None) -> float:
    """An integer that is spelt with a point or an exponent may have more digits than a float."""
    if not ((number := float(text)).is_integer() and isinstance(dtype, pl.Int64)):
        return number
    exact = decimal.Decimal(text, decimal.Context(traps=[]))
    if exact != exact.to_integral_value():
        raise DataError(f"{text} is not a whole number, and its column holds integers.")
    return int(exact)


def frames_of(
    rows: Sequence[Row], finish: Callable[[pl.DataFrame], pl.DataFrame], reject: Reject
) -> Iterator[tuple[Row, pl.DataFrame]]:
    """Frames, each with its first row. Rows that fail together are halved to find the culprits."""
    if not rows:
        return
    try:
        frame = frame_of([row.record for row in rows])
        if not frame.width:
            frame = blank_rows(len(rows))
        frame = finish(frame)
    except DataError as error:
        if len(rows) == 1:
            reject(rows[0].text, error, rows[0].line)
        else:
            yield from frames_of(rows[: len(rows) // 2], finish, reject)
            yield from frames_of(rows[len(rows) // 2 :], finish, reject)
    else:
        yield rows[0], frame


def field_names(value: Any, names: set[str]) -> None:
    """Gather them at every depth."""
    if isinstance(value, dict):
        names.update(value)
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            if isinstance(item, dict | list):
                field_names(item, names)


def as_written(dtype: Any) -> pl.DataType:
    """The type in which JSON holds values of a stated type."""
    if isinstance(dtype, pl.Struct):
        return pl.Struct({field.name: as_written(field.dtype) for field in dtype.fields})
    if isinstance(dtype, pl.List | pl.Array):
        return pl.List(as_written(dtype.inner))
    if dtype.is_integer():
        return pl.Int64()
    if dtype.is_float():
        return pl.Float64()
    return pl.Boolean() if dtype == pl.Boolean else pl.String()


def _as_map(texts: pl.Series, dtype: Any) -> pl.Series:
    """Its objects were kept as text, since their keys are data."""
    quoted, written = as_written(dtype.key) == pl.String, as_written(dtype.value)

    def key(text: str) -> Any:
        try:
            return text if quoted else parse(text)
        except DataError:
            raise cannot_hold(texts.name, dtype, text) from None

    def entries(text: str) -> list[dict[str, Any]]:
        if not (text.startswith("{") and isinstance(found := parse(text, _EXACT_DECODER), dict)):
            raise DataError(f"Column {texts.name!r} is {dtype}, which cannot hold {text[:100]}.")
        return [{"key": key(k), "value": _held_as(v, written)} for k, v in found.items()]

    lists = frame_of([{texts.name: None if text is None else entries(text)} for text in texts])
    return as_stated(lists.to_series(), pl.List(item_type(dtype))).cast(dtype)


def as_stated(column: pl.Series, dtype: Any) -> pl.Series:
    """Dates and decimals are parsed from their text. Anything else must already fit."""
    if column.dtype == pl.String and isinstance(dtype, pl.Map):
        return _as_map(column, dtype)
    if column.dtype == pl.String and dtype != pl.String and as_written(dtype) == pl.String:
        values, unfit = from_text(column, dtype)
        if unfit.any():
            raise cannot_hold(column.name, dtype, column.filter(unfit)[0])
        return values
    if isinstance(column.dtype, pl.Struct) and isinstance(dtype, pl.Struct) and column.dtype.fields:
        types = dtype.to_schema()
        fields = side_by_side(
            as_stated(f, types.get(f.name, f.dtype)) for f in column.struct.unnest()
        )
        kept = pl.when(column.is_not_null()).then(fields.to_struct())
        column = pl.select(kept.alias(column.name)).to_series()
    elif isinstance(column.dtype, pl.List) and isinstance(dtype, pl.List | pl.Array):
        items, lengths = items_of(column)
        column = lists_of(as_stated(items, dtype.inner), lengths)
    return convert(column, dtype)
