"""Tables one after another, or side by side."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

import polars as pl

from cmr.errors import DataError, UsageError
from cmr.expressions.expression import column
from cmr.hidden import HIDDEN
from cmr.plan.joins import JoinType
from cmr.plan.nodes import Node, Schema, Union
from cmr.plan.transforms import Reshape
from gridbatch_ops.verbs.arguments import exactly, one_of
from gridbatch_ops.verbs.columns import select, with_columns
from gridbatch_ops.verbs.joins import join
from gridbatch_ops.verbs.rows import by_positions, sort

_STACKED = ("vertical", "vertical_relaxed", "diagonal", "diagonal_relaxed")
_ALIGNED = {"align": "full", **{f"align_{how}": how for how in ("full", "inner", "left", "right")}}
_ROW = f"{HIDDEN}row_number"


def concat(tables: Sequence[Node], how: str, schema_of: Callable[[Node], Schema]) -> Node:
    one_of(how, "how", (*_STACKED, "horizontal", "horizontal_extend", *_ALIGNED))
    if not tables:
        raise UsageError("concat needs at least one table.")
    if how in _STACKED or len(tables) == 1:
        return Union(tuple(tables), how) if tables[1:] else tables[0]
    if how in _ALIGNED:
        return _aligned(tables, _ALIGNED[how], list(map(schema_of, tables)))
    place = pl.int_range(pl.len())
    numbered = [with_columns(rows, [place.alias(_ROW)]) for rows in tables]
    if how == "horizontal":
        marks = [f"{HIDDEN}from{number}" for number in range(len(tables))]
        pairs = zip(numbered, marks, strict=True)
        joined = _joined(
            [with_columns(t, [pl.lit(True).alias(m)]) for t, m in pairs], [_ROW], "full"
        )
        check = Reshape((joined,), _OneHeight(tuple(marks)), frozenset(marks), fallible=True)
        return by_positions(check, _ROW)
    return by_positions(_joined(numbered, [_ROW], "full"), _ROW)


@dataclass(frozen=True)
class _OneHeight:
    marks: tuple[str, ...]

    def __str__(self) -> str:
        return "concat"

    def __call__(self, frame: pl.DataFrame) -> pl.DataFrame:
        if short := [n for n, mark in enumerate(self.marks, 1) if frame[mark].has_nulls()]:
            raise DataError(
                f'concat: table {short[0]} is shorter than another. Use how="horizontal_extend".'
            )
        return frame.drop(self.marks)


def _aligned(tables: Sequence[Node], how: str, schemas: Sequence[Schema]) -> Node:
    names = list(dict.fromkeys(name for schema in schemas for name in schema))
    if not (common := [name for name in names if all(name in schema for schema in schemas)]):
        raise UsageError("concat: to be aligned, the tables need a column in common.")
    ordered = sort(_joined(tables, common, how), list(map(column, common)), False, False)
    return select(ordered, map(exactly, names))


def _joined(tables: Sequence[Node], keys: Sequence[str], how: str) -> Node:
    """With no suffix, a name in two tables is an error."""
    on, type = [tuple(map(column, keys))] * 2, JoinType(how, suffix="")
    return reduce(lambda a, b: join((a, b), on, type, None, together=False, coalesce=True), tables)
