"""Schema inference: the types of a table that is seen a frame at a time, in any number of tasks.

Each task gathers facts, and the types are chosen once from all of them. So they do not depend on
how the rows were cut.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import polars as pl

from cmr.frames.nesting import Path, item_type, leaves, nested_types, retyped, with_items
from cmr.frames.schemas import unify

INTEGER_RANGES: dict[pl.DataType, range] = {
    pl.Int64(): range(-(2**63), 2**63),
    pl.UInt64(): range(2**64),
    pl.Int128(): range(-(2**127), 2**127),
    pl.UInt128(): range(2**128),
}
_WIDE = (pl.Int128(), pl.UInt128())
_STANDARD = (pl.UInt64(), pl.Int64())


class Origin(NamedTuple):
    """Where in a function's input some values came from."""

    dtype: pl.DataType
    path: Path | None
    """`None` for anywhere that has that type."""


@dataclass
class Inference:
    common: pl.Schema = field(default_factory=pl.Schema)
    """A schema that holds all the types that were seen, whatever their values."""
    ruled_out: set[tuple[Path, pl.DataType]] = field(default_factory=set)
    """The integer types that some value did not fit."""
    passed_on: dict[Path, list[Origin]] = field(default_factory=dict)
    """The origins that every value came from, the likeliest first."""
    constants: dict[Path, object] = field(default_factory=dict)
    """The only value seen, where that says nothing of its origin, like a 1. Otherwise `None`."""
    literals: frozenset[object] = frozenset()
    """The texts and integers in the function's code."""
    inputs: dict[Path, pl.DataType] = field(default_factory=dict)
    """The types in a function's input, for fields of the same name that hold only nulls."""

    @classmethod
    def merged(cls, parts: Iterable["Inference"]) -> Self:
        whole = cls()
        for part in parts:
            whole.merge(part)
        return whole

    def merge(self, other: "Inference") -> None:
        self._widen(other.common)
        self.ruled_out |= other.ruled_out
        self.literals |= other.literals
        self.inputs = other.inputs | self.inputs
        for path, origins in other.passed_on.items():
            self.passed_on[path] = [o for o in self.passed_on.get(path, origins) if o in origins]
        for path, value in other.constants.items():
            self.constants[path] = value if self.constants.get(path, value) == value else None

    def add(self, frame: pl.DataFrame) -> None:
        self._widen(frame.schema)
        for column in frame:
            if any(dtype.is_integer() for _, dtype in nested_types(column.dtype)):
                for path, leaf in leaves(column, (column.name,)):
                    self.ruled_out.update((path, dtype) for dtype in _unfit_types(leaf))

    def schema(self) -> pl.Schema:
        return pl.Schema({n: retyped(t, self._chosen, (n,)) for n, t in self.common.items()})

    def _widen(self, schema: pl.Schema) -> None:
        if schema != self.common:
            self.common = unify([self.common, schema])

    def _chosen(self, path: Path, dtype: pl.DataType) -> pl.DataType:
        if dtype == pl.Null:
            return self.inputs.get(path, dtype)
        if dtype == pl.Struct({}) and isinstance(self.inputs.get(path), pl.Map):
            return self.inputs[path]
        for origin in self.passed_on.get(path, ()):
            if isinstance(dtype, pl.List):
                return with_items(origin.dtype, item_type(dtype))
            if self._is_credible(origin, path):
                return origin.dtype
        if dtype == pl.Int128:  # Few other programs can read one.
            return next((t for t in _STANDARD + _WIDE if (path, t) not in self.ruled_out), dtype)
        return dtype

    def _is_credible(self, origin: Origin, path: Path) -> bool:
        """A field that is always 1 need not be a copy of a column that is always 1."""
        if origin.path in (None, path) or (constant := self.constants.get(path)) is None:
            return True
        return constant not in self.literals and not self.literals.isdisjoint(origin.path or ())


def integer_types(*numbers: int) -> list[pl.DataType]:
    """Those that hold all the numbers, the most usual first."""
    return [t for t, span in INTEGER_RANGES.items() if all(number in span for number in numbers)]


def _unfit_types(column: pl.Series) -> set[pl.DataType]:
    if not column.dtype.is_integer():
        return set()
    extremes: Any = (column.min() or 0, column.max() or 0)
    unfit = INTEGER_RANGES.keys() - integer_types(*extremes)
    return unfit.union(_STANDARD) if column.dtype in _WIDE else unfit  # Keep a 128-bit type.
