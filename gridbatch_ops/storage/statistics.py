"""The least and greatest values in a table's files, and the files that a filter can do without."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import compress
from typing import Any

import polars as pl

from cmr.expressions.bounds import may_pass, short_bounds
from cmr.expressions.expression import Expression, column
from cmr.shuffle.index import Index, chunks_sought
from gridbatch_ops.storage.manifest import Bounds, DataFile

_MOST_COLUMNS = 32
_MOST_CHARACTERS = 48


def bounds_of(frame: pl.DataFrame) -> Bounds:
    types = {name: t for name, t in frame.schema.items() if _stored_as(t) is not None}
    names = list(types)[:_MOST_COLUMNS]
    if not names:
        return {}
    ends = (
        end.cast(_stored_as(types[name])).alias(f"{number} {side}")
        for number, name in enumerate(names)
        for values in [column(name).polars]
        for side, end in enumerate(
            (values.min(), values.nan_max() if types[name].is_float() else values.max())
        )
    )
    row = frame.select(ends).row(0)
    found = zip(names, row[::2], row[1::2], strict=True)
    return {name: _for_json(least, most) for name, least, most in found if least is not None}


def _stored_as(dtype: pl.DataType) -> Any:
    if dtype.is_temporal():
        return pl.Int64
    if dtype.is_decimal():
        return pl.String
    return dtype if dtype.is_numeric() or dtype in (pl.String, pl.Boolean) else None


def _for_json(least: Any, most: Any) -> tuple[Any, Any]:
    if isinstance(least, float):
        return (least if math.isfinite(least) else None), (most if math.isfinite(most) else None)
    return short_bounds(least, most, _MOST_CHARACTERS) if isinstance(least, str) else (least, most)


def files_to_read(
    files: Sequence[DataFile],
    schema: Mapping[str, pl.DataType],
    index: Index | None,
    predicate: pl.Expr | None,
) -> list[DataFile]:
    if predicate is None:
        return list(files)
    conditions = Expression.of(predicate).conjuncts()
    if index and (chunks := chunks_sought(index, schema, conditions)) is not None:
        files = [file for file in files if file.chunk in chunks]
    return list(compress(files, may_pass(conditions, len(files), partial(_ends, files, schema))))


def _ends(
    files: Sequence[DataFile], schema: Mapping[str, pl.DataType], name: str
) -> list[pl.Series]:
    if name not in schema or (stored := _stored_as(schema[name])) is None:
        return []
    pairs = [(file.bounds or {}).get(name, (None, None)) for file in files]
    return [
        pl.Series(values=ends, dtype=stored).cast(schema[name]) for ends in zip(*pairs, strict=True)
    ]
