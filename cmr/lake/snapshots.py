"""One version of a table as a scan sees it: its fields, its files, and what rules a file out."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any, NamedTuple

import polars as pl

from cmr.expressions.bounds import may_pass
from cmr.expressions.expression import Expression
from cmr.expressions.predicates import implied
from cmr.lake.fields import Field, from_raw, schema_of
from cmr.shuffle.index import Index, chunks_sought


class DeletionVector(NamedTuple):
    url: str
    """Empty if the log holds it, as `inline`."""
    start: int
    stop: int
    rows: int
    inline: bytes = b""


class DeleteFile(NamedTuple):
    """Parquet that lists deleted rows by their values in `keys`, or else by their positions."""

    url: str
    size: int
    keys: tuple[Field, ...] = ()


class DataFile(NamedTuple):
    url: str
    size: int
    rows: int | None
    constants: Mapping[int | str, Any]
    """Its partition's raw values, by the keys of their fields."""
    deletes: tuple[DeletionVector | DeleteFile, ...] = ()
    logged_as: str = ""
    """The name by which position deletes know it."""

    def urls(self) -> Iterator[str]:
        return filter(None, (self.url, *(each.url for each in self.deletes)))


@dataclass(frozen=True)
class Snapshot:
    fields: Sequence[Field]
    files: Sequence[DataFile]
    bounds_of: Callable[[str], Sequence[pl.Series] | None]
    """A column's least and greatest values in each file, null where one is unknown."""
    chunks: Mapping[Index, Sequence[int | None]] = field(default_factory=dict)
    """For each way that the table is bucketed, the chunk of each file that is bucketed so."""

    @property
    def index(self) -> Index | None:
        whole = (index for index, chunks in self.chunks.items() if None not in chunks)
        return next(whole, None)

    def passing(self, predicate: pl.Expr | None, bounded: Sequence[str] = ()) -> "Snapshot":
        """The files that may hold rows that pass. Only the `bounded` columns keep their bounds."""
        wanted = self._may_pass(predicate)
        flags = pl.Series(wanted, dtype=pl.Boolean)
        bounds = {n: [side.filter(flags) for side in self._bounds(n)] for n in bounded}
        chunks = {index: list(compress(each, wanted)) for index, each in self.chunks.items()}
        files = list(compress(self.files, wanted))
        return replace(self, files=files, bounds_of=bounds.get, chunks=chunks)

    def _may_pass(self, predicate: pl.Expr | None) -> list[bool]:
        if predicate is None or not self.files:
            return [True] * len(self.files)
        conditions = Expression.of(predicate).conjuncts()
        verdicts = [may_pass(conditions, len(self.files), self._bounds)]
        verdicts += filter(None, map(self._by_partition, conditions))
        for index, chunks in self.chunks.items():
            if (sought := chunks_sought(index, schema_of(self.fields), conditions)) is not None:
                verdicts.append([chunk is None or chunk in sought for chunk in chunks])
        return list(map(all, zip(*verdicts, strict=True)))

    def _bounds(self, name: str) -> Sequence[pl.Series]:
        if (values := self._constants(name)) is not None:
            return values, values
        return self.bounds_of(name) or ()

    def _constants(self, name: str) -> pl.Series | None:
        """The value of each file, if the column partitions them all."""
        for each in self.fields:
            if each.name == name and all(each.key in file.constants for file in self.files):
                values = [file.constants[each.key] for file in self.files]
                return from_raw(values, each.dtype).alias(name)
        return None

    def _by_partition(self, condition: Expression) -> list[bool] | None:
        """A partition's values are exact, so any condition on them can be tried."""
        found = (self._constants(name) for name in condition.columns or ())
        known = pl.DataFrame([values for values in found if values is not None])
        if known.width and (own := implied(condition, known.columns)):
            with suppress(pl.exceptions.PolarsError):  # The filter itself will report it.
                passed = known.with_columns(own.polars.alias(known.columns[0])).to_series()
                return passed.fill_null(False).to_list() if passed.dtype == pl.Boolean else None
        return None
