"""Folders named `key=value`, as columns."""

import datetime as dt
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import compress

import polars as pl

from cmr.connectors.listing import Listing
from cmr.errors import DataError
from cmr.expressions.expression import Expression
from cmr.expressions.predicates import implied
from cmr.formats.hive_paths import pairs_in
from cmr.formats.partition_keys import KEY_TYPES
from cmr.formats.partitioned_folders import root_of
from cmr.formats.stated_types import from_text, has_text_form
from cmr.frames.schemas import side_by_side
from cmr.task.context import Part

_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}")


@dataclass(frozen=True)
class Hive:
    root: str
    schema: pl.Schema
    in_files: frozenset[str] = frozenset()
    """Keys that some files hold as columns. Those that we partitioned never do."""

    @classmethod
    def of(cls, listing: Listing, stated: Mapping[str, pl.DataType] | None = None) -> "Hive":
        seen: dict[str, set[str]] = {}
        for entry in listing.entries:
            for key, value in _pairs(listing.root, entry.url).items():
                seen.setdefault(key, set()).update([] if value is None else [value])
        for url in listing.siblings:
            for key, value in _pairs(listing.root, url).items():
                seen.get(key, set()).update([] if value is None else [value])
        types = {
            key: (stated or {}).get(key) or _as_written(listing, key, values) or _type_of(values)
            for key, values in seen.items()
        }
        return cls(listing.root, pl.Schema(types))

    def passes(self, paths: Sequence[str], predicate: pl.Expr | None) -> set[str]:
        """The files, less those whose folders fail it."""
        if predicate is None or not self.schema:
            return set(paths)
        for conjunct in Expression.of(predicate).conjuncts():
            if condition := implied(conjunct, self.schema):
                with suppress(pl.exceptions.PolarsError):  # The filter itself will report it.
                    passed = self._values(paths).with_columns(condition.polars.alias("\0"))["\0"]
                    paths = list(compress(paths, passed))
        return set(paths)

    def pruned(self, parts: Sequence[Part], predicate: pl.Expr | None) -> list[Part]:
        """Parts that are lists of splits, each with only those that may pass."""
        passed = self.passes([s.file.name for part in parts for s in part.detail], predicate)
        return [p._replace(detail=[s for s in p.detail if s.file.name in passed]) for p in parts]

    def complete(self, frame: pl.DataFrame, path: str, names: Sequence[str]) -> pl.DataFrame:
        """Exactly those columns, from the frame or from its file's folders."""
        if any(name in self.schema for name in names):
            values = self._values([path])
            frame = frame.with_columns(column.new_from_index(0, frame.height) for column in values)
        if self.in_files and root_of(path):
            keys = [
                _column(key, [text], frame[key].dtype).new_from_index(0, frame.height)
                for key, text in _pairs(self.root, path).items()
                if key in self.in_files and key in frame and frame[key].null_count() == frame.height
            ]
            frame = frame.with_columns(keys)
        return frame if frame.columns == names else side_by_side(frame[n] for n in names)

    def without(self, columns: Iterable[str]) -> "Hive":
        """Without the keys that files hold as columns: the files' values win over the folders'."""
        taken = self.in_files | (self.schema.keys() & set(columns))
        schema = pl.Schema({k: v for k, v in self.schema.items() if k not in taken})
        return Hive(self.root, schema, taken)

    def _values(self, paths: Sequence[str]) -> pl.DataFrame:
        pairs = [_pairs(self.root, path) for path in paths]
        return pl.DataFrame(
            [_column(key, [p.get(key) for p in pairs], dtype) for key, dtype in self.schema.items()]
        )


def _pairs(root: str, path: str) -> dict[str, str | None]:
    return dict(pairs_in(path.removeprefix(root).rpartition("/")[0]))


def _as_written(listing: Listing, key: str, values: set[str]) -> pl.DataType | None:
    """The type that the key was written from, unless a folder added since does not fit it."""
    names = [name for written, name in listing.key_types if written == key]
    dtype = KEY_TYPES.get(names[0]) if len(names) == 1 else None
    fits = dtype and not from_text(pl.Series(list(values), dtype=pl.String), dtype)[1].any()
    return dtype if fits else None


def _type_of(values: set[str]) -> pl.DataType:
    if values and all(map(_INTEGER.fullmatch, values)):
        return pl.Int64()
    return pl.Date() if values and all(map(_is_date, values)) else pl.String()


def _is_date(value: str) -> bool:
    with suppress(ValueError):
        return bool(_DATE.fullmatch(value) and dt.date.fromisoformat(value))
    return False


def _column(key: str, values: list[str | None], dtype: pl.DataType) -> pl.Series:
    text = pl.Series(key, values, pl.String)
    typed, unfit = from_text(text, dtype) if has_text_form(dtype) else (text, text.is_not_null())
    if unfit.any():
        raise DataError(f"The folder {key}={text.filter(unfit)[0]} does not hold a {dtype}.")
    return typed
