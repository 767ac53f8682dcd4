"""Checks of the columns and types that a user names, with errors that say what there is."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import polars as pl

from cmr.errors import DataError, UsageError
from cmr.frames.schemas import conform
from cmr.hidden import is_hidden, shown


def names_of(columns: str | Sequence[str], role: str) -> tuple[str, ...]:
    names = tuple(columns) if isinstance(columns, list | tuple) else (columns,)
    if (
        not names
        or not all(isinstance(name, str) for name in names)
        or len(set(names)) < len(names)
    ):
        raise UsageError(f"{role} takes a column's name or a list of them, not {columns!r}.")
    return names


def require(names: Iterable[str], columns: Collection[str], step: str) -> None:
    for name in names:
        if name not in columns:
            seen = [column for column in columns if not is_hidden(column)]
            raise UsageError(f"{step}: there is no column {name!r}. The columns are {seen}.")


@contextmanager
def polars_errors(step: str) -> Iterator[None]:
    """Polars' own first paragraph says what is wrong. The rest is its plan."""
    try:
        yield
    except pl.exceptions.PolarsError as error:
        kind = UsageError if isinstance(error, pl.exceptions.ColumnNotFoundError) else DataError
        reason = str(error).partition("\n\n")[0]
        raise kind(f"{step}: {shown(reason)}") from None


def schema_from(fields: Any) -> pl.Schema:
    try:
        return pl.DataFrame(schema=dict(fields)).schema
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"A schema maps names to types, such as {{'n': pl.Int64}}: {error}"
        ) from None


def fitted(
    frame: Any, schema: pl.Schema, maker: str, names: Sequence[str] | None = None
) -> pl.DataFrame:
    """What a user's code has made, in the schema that it stated, or in some of those columns."""
    if extra := [name for name in frame.columns if name not in schema]:
        raise DataError(f"{maker} emitted a field {extra[0]!r} that its schema lacks.")
    return conform(frame, schema if names is None else {name: schema[name] for name in names})
