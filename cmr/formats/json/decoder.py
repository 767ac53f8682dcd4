"""The quick path: lines that fit a known schema, decoded by msgspec.

Polars' own reader would turn numbers into text, round integers, and keep the first value of a
repeated key. msgspec refuses whatever is not already of its column's type.
"""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from functools import cache
from itertools import chain, filterfalse
from operator import length_hint
from typing import Annotated, Any

import msgspec
import polars as pl

from cmr.frames.framing import blank_rows
from cmr.frames.nesting import Path, inner_types, lists_of
from cmr.frames.schemas import side_by_side

_REFUSALS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
_SCALARS: dict[pl.DataType, Any] = {
    pl.Boolean(): bool,
    pl.Int64(): Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)],
    pl.Float64(): Annotated[int, msgspec.Meta(ge=-(2**53), le=2**53)] | float,
    pl.String(): str,
}
_NATURAL = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class Decoder:
    """The integers at the `unsigned` paths fit only if they are not negative.

    Unless it is `closed`, a row may have keys that the schema lacks. A nested object never may.
    """

    def __init__(
        self,
        schema: Mapping[str, pl.DataType],
        unsigned: Set[Path] = frozenset(),
        *,
        closed: bool = True,
    ) -> None:
        self.schema, self.unsigned = schema, unsigned
        self._decode = msgspec.json.Decoder(self._object(schema, (), closed)).decode

    def first_misfit(self, lines: Sequence[bytes], start: int) -> int | None:
        rest = iter(lines[start:])
        try:
            deque(self._rows(rest), maxlen=0)
        except _REFUSALS:
            return len(lines) - length_hint(rest) - 1
        return None

    def frame(self, lines: Sequence[bytes] | None, names: Set[str]) -> pl.DataFrame | None:
        """Those of its columns. `None` unless every line fits."""
        if lines is None:
            return None
        try:
            rows = list(self._rows(iter(lines)))
        except _REFUSALS:
            return None
        columns = _fields(rows, self.schema, names)
        return side_by_side(columns) if columns else blank_rows(len(rows))

    def _rows(self, lines: Iterator[bytes]) -> Iterator[Any]:
        return map(self._decode, filterfalse(bytes.isspace, lines))

    def _object(self, fields: Mapping[Any, pl.DataType], path: Path, closed: bool = True) -> Any:
        members = [
            (f"field_{n}", self._value(dtype, (*path, key)), msgspec.field(default=None, name=key))
            for n, (key, dtype) in enumerate(fields.items())
            if _is_plain(key)
        ]
        closed = closed or len(members) < len(fields)
        return msgspec.defstruct("Row", members, gc=False, forbid_unknown_fields=closed)

    def _value(self, dtype: pl.DataType, path: Path) -> Any:
        inner = inner_types(dtype)
        if isinstance(dtype, pl.Struct):
            return self._object(inner, path) | None
        if isinstance(dtype, pl.List):
            return list.__class_getitem__(self._value(inner[None], (*path, None))) | None
        scalar = _NATURAL if path in self.unsigned else _SCALARS.get(dtype)
        return scalar and scalar | None


def _is_plain(key: str) -> bool:
    """msgspec takes no other as the name of a field."""
    return not any(sign in '"\\' or sign < " " for sign in key)


@cache
def _getter(number: int) -> Callable[[list[Any]], list[Any]]:
    """Python specialises a written attribute, which is twice as quick as `attrgetter`."""
    return eval(f"lambda rows: [row.field_{number} for row in rows]")  # type: ignore[no-any-return]


def _fields(rows: list[Any], types: Mapping[Any, pl.DataType], names: Set[Any]) -> list[pl.Series]:
    return [
        _column(key, _getter(number)(rows), dtype)
        if _is_plain(key)
        else pl.Series(key, dtype=dtype).clear(len(rows))
        for number, (key, dtype) in enumerate(types.items())
        if key in names
    ]


def _column(name: str, values: list[Any], dtype: pl.DataType) -> pl.Series:
    inner = inner_types(dtype)
    if isinstance(dtype, pl.List):
        items = _column(name, list(chain.from_iterable(filter(None, values))), inner[None])
        lengths = [None if value is None else len(value) for value in values]
        return lists_of(items, pl.Series(name, lengths, pl.Int64))
    if not isinstance(dtype, pl.Struct):
        return pl.Series(name, values, dtype)
    present = list(filter(None, values))
    fields = _fields(present, inner, inner.keys())
    # It is named last, since Polars would read a name such as `^a$` as a pattern.
    structs = side_by_side(fields).to_struct() if fields else pl.Series([{}], dtype=dtype)
    if fields and len(present) == len(values):
        return structs.alias(name)
    seen = pl.Series(list(map(bool, values)), dtype=pl.Boolean)
    rank = pl.lit(seen.cum_sum()) - 1 if fields else pl.lit(0)
    return structs.gather(pl.select(pl.when(seen).then(rank)).to_series()).alias(name)
