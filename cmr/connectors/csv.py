"""CSV and TSV files as a table."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import polars as pl

from cmr.connectors.hive import Hive
from cmr.connectors.interfaces import Pushdown, check_required, pick
from cmr.connectors.submission import Submission
from cmr.connectors.table_files import TextTable
from cmr.errors import DataError, UsageError
from cmr.formats.blocks import BlockReader, Places, table_block_bytes
from cmr.formats.csv_header import Header, read_header
from cmr.formats.csv_inference import Findings, Stretch, TypeFinder
from cmr.formats.csv_options import CsvOptions
from cmr.formats.csv_rows import Cutter, Rows, parse
from cmr.formats.csv_types import CsvColumn, decide
from cmr.formats.splits import InputFile, Split
from cmr.frames.framing import at_least_one
from cmr.frames.schemas import conform
from cmr.task.context import Part, Task, this_task
from cmr.task.shared import Shared, share

_GROWTH_IN_MEMORY = 2


class _Table(NamedTuple):
    columns: dict[str, CsvColumn]
    hive: Hive
    schema: pl.Schema


class CsvReader(TextTable):
    kind = "CSV"

    def __init__(
        self, job: Submission, patterns: Sequence[str], options: CsvOptions, skip_damaged: bool
    ) -> None:
        self.options, self._unnamed, self._share = options, False, 1.0
        super().__init__(job, patterns, options.schema, options.encoding, skip_damaged)
        self.sampled_columns = (
            all(self.seen.values()) and not self._unnamed and not self.skips_damaged
        )

    def names_in(self, file: InputFile, blocks: BlockReader) -> Iterable[str]:
        header = read_header(file.name, blocks.blocks(Split(file)), self.options)
        self._unnamed |= bool(header and header.unnamed)
        return [name for name in header.names if name not in header.unnamed] if header else ()

    def size_bytes(self) -> int:
        return int(super().size_bytes() * self._share * _GROWTH_IN_MEMORY)

    def narrowed(self, job: Submission, pushdown: Pushdown) -> None:
        super().narrowed(job, pushdown)
        self._share = 1 if pushdown.columns is None else self.share_of(pushdown.columns)
        blocks = BlockReader(job.access.store, self.encoding, 64 << 10)
        for entry in self.entries[:1]:  # Its faults come to light before any job.
            if self.seen.get(entry.url) is None and not self.skips_damaged:
                self.names_in(InputFile.of(entry), blocks)
        if self.sampled_columns and len(self.seen) == len(self.listing.entries):
            check_required(self.required, self.known_columns(), self.paths)

    def infer_from(self, splits: list[Split]) -> Findings | None:
        return TypeFinder(self.options, self.columns)(splits, this_task())

    def splits(self, columns: Collection[str] | None, predicate: Any, limit: Any) -> list[Part]:
        task, parts, whole = this_task(), self.parts(), Findings()
        finder = TypeFinder(self.options, self.columns)
        own = list(finder.confirmed([part.detail for part in parts], self.findings, task))
        names = {name for found in own for header in found.headers for name in header.names}
        for found in [*own, *(sample for _, sample in self.samples)]:
            for header, path in found.headers.items():
                if not names or not names.isdisjoint(header.names):
                    whole.headers[header] = min(path, whole.headers.get(header, path))
            for name, candidates in found.candidates.items():
                whole.add(name, candidates)
        whole.headers = dict(sorted(whole.headers.items(), key=itemgetter(1)))
        table = self._table(whole)
        passed = table.hive.passes([s.split.file.name for f in own for s in f.stretches], predicate)
        wanted = ([s for s in found.stretches if s.split.file.name in passed] for found in own)
        shared = share(table, task)
        return [p._replace(detail=(some, shared)) for p, some in zip(parts, wanted, strict=True)]

    def read(self, split: tuple[list[Stretch], Shared[_Table]]) -> Iterator[pl.DataFrame]:
        table = split[1].load(task := this_task())
        return at_least_one(self._frames(split[0], table, task), table.schema)

    def _table(self, found: Findings) -> _Table:
        options = self.options
        names = _column_names(found) if found.headers else options.schema.names()
        hive = self.hive_beside(names if found.headers else ()).without(names)
        every = [*names, *hive.schema]
        if unknown := [name for name in options.schema if name not in every]:
            if not self.skips_folders:
                raise UsageError(f"schema names {unknown[0]!r}, but the columns are {every}.")
            names, every = names + unknown, [*names, *unknown, *hive.schema]
        check_required(self.required, every, self.paths)
        picked = pick(every, self.columns)
        columns = {n: decide(n, found.candidates.get(n), options) for n in picked if n in names}
        types = hive.schema | {name: column.dtype for name, column in columns.items()}
        return _Table(columns, hive, pl.Schema({name: types[name] for name in picked}))

    def _frames(
        self, stretches: list[Stretch], table: _Table, task: Task
    ) -> Iterator[pl.DataFrame]:
        options = self.options
        reader = BlockReader(task.store, options.encoding, table_block_bytes(task))
        opened = reader.read([stretch.split for stretch in stretches], task)
        for (_, header, all_regular), (split, blocks) in zip(stretches, opened, strict=True):
            task.file, places = split.file.name, Places(split, task)
            cutter = Cutter(task.file, header, options, places.reject, all_regular)
            for rows in cutter.cut(
                blocks, max(split.start, header.rows_offset), lambda _: iter(())
            ):
                task.place = partial(places.from_line, rows.marks[0][1])
                frame = self._typed(rows, header, table.columns, places)
                task.metrics["input_records"] += frame.height
                yield table.hive.complete(frame, split.file.name, table.schema.names())

    def _typed(
        self, rows: Rows, header: Header, columns: dict[str, CsvColumn], places: Places
    ) -> pl.DataFrame:
        types = {name: c.dtype if c.native else pl.String() for name, c in columns.items()}
        frame = parse(rows.data, header, types, self.options.null_values)
        problems: dict[int, DataError] = {}
        for name, column in columns.items():
            if not column.native and name in header.names:
                text = frame[name]
                values, unfit = column.parse(text)
                frame = frame.with_columns(values)
                for row in unfit.arg_true().head(places.task.request.max_bad_records + 1):
                    problems.setdefault(row, _unfit(name, text[row], column.dtype))
        bad = sorted(problems)
        for row, (record, line) in zip(bad, rows.located(bad), strict=True):
            places.reject(record, problems[row], line)
        if bad:
            frame = frame.filter(~pl.int_range(pl.len()).is_in(bad))
        return conform(frame, {n: c.dtype for n, c in columns.items()}) if columns else frame


def _column_names(found: Findings) -> list[str]:
    first, first_path = next(iter(found.headers.items()))
    names: dict[str, None] = {}
    for header, path in found.headers.items():
        if set(header.names).isdisjoint(first.names):
            raise DataError(
                f"{path} has the columns {list(header.names)}, and none of those of {first_path}. "
                "Read them apart, or pass has_header=False if they have no headers."
            )
        for name in header.names:
            candidates = found.candidates.get(name)
            if name not in header.unnamed or (candidates and candidates.example):
                names[name] = None
    return list(names)


def _unfit(name: str, value: str, dtype: pl.DataType) -> DataError:
    option = "date_format=" if dtype.is_temporal() else "decimal_comma="
    return DataError(
        f"Column {name!r} is {dtype}, which cannot hold {value[:100]!r}. "
        f"See null_values= and {option} for other spellings."
    )
