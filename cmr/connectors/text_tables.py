"""What CSV and JSON Lines have in common as tables: a first stage finds their types."""

import copy
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Self

import polars as pl

from cmr.connectors.files import FileReader
from cmr.connectors.hive import Hive
from cmr.connectors.interfaces import InferringReader, Pushdown
from cmr.connectors.submission import Submission
from cmr.errors import DataError
from cmr.formats.blocks import BlockReader, line_extent
from cmr.formats.encodings import Encoding
from cmr.formats.splits import Extent, InputFile
from cmr.services.interfaces import Entry
from cmr.task.context import Part


class TextTable(FileReader, InferringReader):
    findings: list[Any]

    def __init__(
        self,
        job: Submission,
        patterns: Sequence[str],
        stated: Mapping[str, pl.DataType],
        encoding: Encoding,
    ) -> None:
        super().__init__(job, patterns)
        self.encoding = encoding
        blocks = BlockReader(job.access.store, encoding, 64 << 10)
        ends = dict.fromkeys(self.entries[:1] + self.entries[-1:])
        self.seen = {entry.url: self._names_in(InputFile.of(entry), blocks) for entry in ends}
        self.sampled = list(dict.fromkeys(n for names in self.seen.values() for n in names or ()))
        self.hive = Hive.of(self.listing, stated).without(self.sampled)
        self._known = dict.fromkeys([*self.sampled, *self.hive.schema, *stated])

    def names_in(self, file: InputFile, blocks: BlockReader) -> Iterable[str]:
        """Columns that the file is sure to have, from its first few bytes."""
        raise NotImplementedError

    def known_columns(self) -> Collection[str]:
        return self._known

    def extent(self, entry: Entry) -> Extent:
        return line_extent(entry, self.encoding)

    def narrowed(self, job: Submission, pushdown: Pushdown) -> None:
        self.columns, self.required = pushdown.columns, pushdown.required
        passed = self.hive.passes([entry.url for entry in self.entries], pushdown.predicate)
        # With no file there would be no types. The filter drops this one's rows.
        kept = [entry for entry in self.entries if entry.url in passed] or self.entries[:1]
        pruned = pushdown.predicate is not None and len(kept) < len(self.entries)
        self.entries, self.pruned_by = kept, list(self.hive.schema) if pruned else []

    def inference_splits(self) -> list[Part]:
        return self.parts()

    def informed(self, findings: list[Any]) -> Self:
        reader = copy.copy(self)
        reader.findings = findings
        return reader

    def hive_beside(self, columns: Collection[str]) -> Hive:
        """Given the columns that schema inference found in the files."""
        if clash := [name for name in self.pruned_by if name in columns]:
            raise DataError(
                f"In {self.paths}, {clash[0]!r} names folders, and is also a column of some files "
                "but not of all. Read those files apart."
            )
        return self.hive.without(columns)

    def _names_in(self, file: InputFile, blocks: BlockReader) -> list[str] | None:
        try:
            return list(self.names_in(file, blocks))
        except DataError:  # A filter may rule this file out. If not, schema inference reports it.
            return None
