"""The columns of a table of CSV files: inferred from all their values, or from a sample."""

from collections.abc import Collection, Iterator
from functools import partial
from typing import NamedTuple

import polars as pl

from cmr.connectors.hive import Hive
from cmr.connectors.interfaces import pick
from cmr.errors import DataError
from cmr.formats.blocks import Block, BlockReader, Places
from cmr.formats.csv.frames import typed
from cmr.formats.csv.header import Header
from cmr.formats.csv.inference import Findings, lines_beyond
from cmr.formats.csv.options import CsvOptions
from cmr.formats.csv.rows import RecordScanner
from cmr.formats.csv.types import Candidates, CsvColumn, decide, decide_from_sample
from cmr.formats.text_formats import INTEGER


class CsvTable(NamedTuple):
    columns: dict[str, CsvColumn]
    hive: Hive
    schema: pl.Schema

    @classmethod
    def inferred(
        cls,
        found: Findings,
        names: list[str],
        hive: Hive,
        wanted: Collection[str] | None,
        options: CsvOptions,
    ) -> "CsvTable":
        picked = pick([*names, *hive.schema], wanted)
        groups = any(header.groups_by_spaces for header in found.headers)
        columns = {
            n: decide(n, found.candidates.get(n), options, groups) for n in picked if n in names
        }
        types = hive.schema | {name: column.dtype for name, column in columns.items()}
        return cls(columns, hive, pl.Schema({name: types[name] for name in picked}))

    def frames(
        self, scanner: RecordScanner, blocks: Iterator[Block], places: Places, reader: BlockReader
    ) -> Iterator[pl.DataFrame]:
        task, split, header = places.task, places.split, scanner.header
        task.file, start = split.file.name, max(split.start, header.rows_offset)
        for rows in scanner.cut(blocks, start, partial(lines_beyond, split, reader)):
            task.place = partial(places.from_line, rows.marks[0][1])
            frame = typed(rows, header, self.columns, scanner.options.null_values, places)
            for name in self.columns.keys() - self.schema.keys():
                if frame[name].str.strip_chars(" ").str.len_bytes().sum():
                    raise _unexpected_column(split.file.name, name)
            task.metrics["input_records"] += frame.height
            yield self.hive.complete(frame, split.file.name, self.schema.names())


class SampledSchema(NamedTuple):
    """What the script saw in the first rows of the first file, all of whose types are stated."""

    path: str
    header: Header
    first: dict[str, Candidates | None]
    options: CsvOptions

    @property
    def schema(self) -> dict[str, pl.DataType]:
        return {name: self.options.schema[name] for name in self.header.names}

    def is_enough(self) -> bool:
        """False if the sample does not show a column's decimal mark, and it could be misread."""
        for name, first in self.first.items():
            column = decide_from_sample(name, first, self.options, self.header)
            unmarked = not first or INTEGER in first.fitting
            if "." in column.unsure_marks and unmarked and not column.dtype.is_integer():
                return False
        return True

    def table(
        self,
        header: Header,
        path: str,
        hive: Hive,
        schema: pl.Schema,
        wanted: Collection[str] | None,
    ) -> CsvTable:
        """How to read a file whose header the script may not have seen."""
        check_headers({self.header: self.path, header: path}, wanted)
        own = self.schema
        more = [name for name in header.names if name not in own]
        for name in more:
            if name in schema or (wanted is None and name not in header.unnamed):
                raise _unexpected_column(path, name)
        columns = {
            n: decide_from_sample(n, self.first.get(n), self.options, header)
            for n in schema
            if n in own
        }
        if wanted is None:  # Those with no heading are read to see that they are empty.
            columns |= dict.fromkeys(more, CsvColumn(pl.String(), native=True))
        return CsvTable(columns, hive, schema)


def check_headers(headers: dict[Header, str], wanted: Collection[str] | None) -> None:
    """Refuse files whose columns would not line up as their writers meant."""
    spelt: dict[str, tuple[str, Header]] = {}
    for header, path in headers.items():
        for name in header.names:
            other, its = spelt.setdefault(name.casefold(), (name, header))
            used = wanted is None or name in wanted or other in wanted
            if other != name and used and other not in header.names and name not in its.names:
                raise DataError(
                    f"{path} has the column {name!r}, and {headers[its]} has {other!r}, which "
                    "differs only in case. Read them apart and rename one, then use gb.concat."
                )
        if set(header.names).isdisjoint((first := next(iter(headers))).names):
            numbered = "column_0" in (*header.names, *first.names)
            advice = (
                ". Without a header, schema= names only files that have as many columns as it has."
                if numbered
                else ", or pass has_header=False if they have no headers."
            )
            raise DataError(
                f"{path} has the columns {list(header.names)}, and none of those of "
                f"{headers[first]}. Read them apart{advice}"
            )


def column_names(found: Findings) -> list[str]:
    names: dict[str, None] = {}
    for header in found.headers:
        for name in header.names:
            candidates = found.candidates.get(name)
            if name not in header.unnamed or (candidates and candidates.example):
                names[name] = None
    return list(names)


def _unexpected_column(path: str, name: str) -> DataError:
    return DataError(
        f"{path} has a column {name!r}, which the first and last files lack. "
        "Add it to schema=, select the others, or read those files apart."
    )
