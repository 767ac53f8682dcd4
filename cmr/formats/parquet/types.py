"""The types of a Parquet file's columns, and the footer that makes Polars read them so."""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import polars as pl

from cmr.formats.parquet import thrift
from cmr.formats.parquet.arrow import rewritten_arrow
from cmr.formats.parquet.int96 import in_microseconds
from cmr.formats.parquet.schema import TYPE, day_length, rewritten, tree_of, without_durations
from cmr.formats.parquet.thrift import BINARY, I32, I64, LIST, STRUCT, binary, integer, sequence
from cmr.frames.nesting import retyped

MAGIC = b"PAR1"
ARROW_KEY = b"ARROW:schema"
POLARS_ERRORS = (pl.exceptions.PolarsError, pl.exceptions.PanicException)
PLACEHOLDER = "__cmr_no_columns"
"""Parquet has no empty group, so this is the only field of a table or a struct that had none."""


class FeatureError(Exception):
    """Parquet allows it, but we cannot read it. The message names it."""


class Leaf(NamedTuple):
    """What a row group has a chunk for."""

    name: str
    """Of the top-level column that it is, or is part of."""
    physical_type: int
    day_length: int | None


class Types:
    def __init__(self, schema: bytes, arrow: bytes | None, from_fastparquet: bool) -> None:
        self.root = root = tree_of(schema)
        durations = without_durations(root) if from_fastparquet else []
        self.time_units = {column.name: column.time_unit for column in root.children}
        """The units of the statistics, which may differ from those of the decoded columns."""
        self.leaves = [
            Leaf(column.name, leaf[TYPE], day_length(leaf))
            for column in root.children
            for leaf in column.leaves()
        ]
        for name, count in Counter(column.name for column in root.children).items():
            if count > 1:
                raise FeatureError(f"{count} columns named {name!r}")
        self._arrow = arrow and rewritten_arrow(arrow, root)
        self._schema = b""
        self.in_nanoseconds = self._read_as(rewritten(root, int96_as_bytes=False, to_decode=False))
        as_bytes = not self._arrow  # Arrow records an INT96's unit, so Polars reads it exactly.
        raw = self._read_as(rewritten(root, int96_as_bytes=as_bytes, to_decode=False))
        decoded = self._read_as(rewritten(root, int96_as_bytes=as_bytes, to_decode=True))
        self.int96 = {
            name: in_microseconds(dtype, raw[name])
            for name, dtype in self.in_nanoseconds.items()
            if dtype != raw[name]
        }
        """The columns that hold INT96 at any depth, which an excerpt gives as bytes."""
        self.casts = {n: to for n, t in raw.items() if (to := retyped(t, _unpadded)) != decoded[n]}
        """For the columns that hold a placeholder, or that are decoded as another type."""
        self.casts |= dict.fromkeys(durations, pl.Duration("us"))
        columns = self.in_nanoseconds | self.casts | self.int96
        self.columns = pl.Schema({} if list(columns) == [PLACEHOLDER] else columns)
        """With INT96 in microseconds, which reach every year."""

    def footer(self, rows: int, groups: Sequence[bytes]) -> bytes:
        fields = [
            (1, I32, integer(1)),
            (2, LIST, self._schema),
            (3, I64, integer(rows)),
            (4, LIST, sequence(STRUCT, list(groups))),
        ]
        if self._arrow:
            pair = thrift.struct([(1, BINARY, binary(ARROW_KEY)), (2, BINARY, binary(self._arrow))])
            fields.append((5, LIST, sequence(STRUCT, [pair])))
        footer = thrift.struct(fields)
        return footer + len(footer).to_bytes(4, "little") + MAGIC

    def _read_as(self, schema: bytes) -> dict[str, pl.DataType]:
        """The types that Polars reads from that schema, which `footer` uses from then on."""
        self._schema = schema
        try:
            return dict(pl.read_parquet_schema(MAGIC + self.footer(0, [])))
        except POLARS_ERRORS as error:
            reason = str(error).partition("\n")[0]
            raise FeatureError(f"a schema that Polars refuses ({reason})") from None


types_of = lru_cache(maxsize=16)(Types)  # The files of a table mostly have one schema.


def padded(dtype: pl.DataType) -> pl.DataType:
    """With a placeholder in each struct that has no fields."""
    filler = pl.Struct({PLACEHOLDER: pl.Boolean})
    return retyped(dtype, lambda _, inner: filler if _fields(inner) == [] else inner)


def _unpadded(path: object, dtype: pl.DataType) -> pl.DataType:
    return pl.Struct({}) if _fields(dtype) == [PLACEHOLDER] else dtype


def _fields(dtype: pl.DataType) -> list[str] | None:
    return [field.name for field in dtype.fields] if isinstance(dtype, pl.Struct) else None
