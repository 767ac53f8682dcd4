"""Files as a table: a filter skips their `key=value` folders, and a stage infers their types.

Skipping must not change the schema. So that stage also looks at the files that are skipped: at a
footer, or at the first lines. One that it cannot read is passed over.

Where damaged files are left out, the script cannot tell which files will be read. It then promises
no column and rules out no folder.
"""

import copy
import pickle
from abc import abstractmethod
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from itertools import groupby
from typing import Any, Self

import polars as pl

from cmr.connectors.files import FileReader
from cmr.connectors.hive import Hive
from cmr.connectors.interfaces import InferringReader, Pushdown
from cmr.connectors.listing import Inputs
from cmr.connectors.submission import Submission
from cmr.errors import DataError
from cmr.formats.blocks import BlockReader, line_extent
from cmr.formats.encodings import Encoding
from cmr.formats.splits import Extent, InputFile, Split, label
from cmr.services.interfaces import Entry, Span, is_remote
from cmr.task.context import Part, this_task
from cmr.task.failures import RecordError

FILES_PER_TASK = 256
SAMPLE_BYTES = 64 << 10


class TableFiles(FileReader, InferringReader):
    hive: Hive
    _stated: Mapping[str, pl.DataType] | None = None
    findings: list[Any]
    """The result of inference for each of `own_inference_splits`."""
    samples: list[tuple[str, Any]]
    """The same for skipped files, each with the path of its first."""

    def own_inference_splits(self) -> list[Part]:
        return self.parts()

    @abstractmethod
    def infer_from(self, splits: list[Split]) -> object: ...

    def needs_samples(self) -> bool:
        return self.infers_schema

    def narrowed(self, job: Submission, pushdown: Pushdown) -> None:
        self.columns, self.required = pushdown.columns, pushdown.required
        paths = [entry.url for entry in self.entries]
        # Workers can sample only what they can reach.
        keeps_all = self.skips_damaged or (self.needs_samples() and self.are_uploaded(job))
        passed = self.hive.passes(paths, None if keeps_all else pushdown.predicate)
        runs = groupby(self.entries, lambda entry: entry.url in passed)
        skipped = [list(map(InputFile.of, run)) for kept, run in runs if not kept]
        self.entries = [entry for entry in self.entries if entry.url in passed]
        self.skips_folders, self._skipped_url = bool(skipped), ""
        if skipped and self.needs_samples():
            self._skipped_url = job.attach(lambda: pickle.dumps(skipped))
        if self.skips_damaged and self.hive.schema:
            self._listing_url = job.attach(lambda: pickle.dumps(self.listing))

    def are_uploaded(self, job: Submission) -> bool:
        return is_remote(job.access.url) and not all(is_remote(e.url) for e in self.entries)

    def inference_splits(self) -> list[Part]:
        parts = [part._replace(detail=(False, part.detail)) for part in self.own_inference_splits()]
        if self._skipped_url:
            for run in pickle.loads(this_task().store.get(Span(self._skipped_url))):
                starts = [Split(f, 0, SAMPLE_BYTES if f.size > SAMPLE_BYTES else None) for f in run]
                parts += [Part((True, some), label(some)) for some in in_tasks(starts)]
        return parts

    def infer(self, split: tuple[bool, list[Split]]) -> tuple[bool, object]:
        skipped, splits = split
        return skipped, self._sampled(splits) if skipped else self.infer_from(splits)

    def informed(self, findings: list[Any]) -> Self:
        reader = copy.copy(self)
        reader.findings = [found for skipped, found in findings if not skipped]
        reader.samples = [sample for skipped, some in findings if skipped for sample in some]
        return reader

    def hive_beside(self, columns: Collection[str]) -> Hive:
        """The `key=value` columns, less those that the files hold themselves."""
        if self.skips_folders and (clash := [n for n in self.hive.schema if n in columns]):
            raise DataError(
                f"In {self.paths}, {clash[0]!r} names folders, and is also a column of some files "
                "but not of all. Read those files apart."
            )
        return self._hive_of_sound_files().without(columns)

    def _hive_of_sound_files(self) -> Hive:
        if not (self.hive.schema and (damaged := self.damaged())):
            return self.hive
        listing = pickle.loads(this_task().store.get(Span(self._listing_url)))
        sound = [entry for entry in listing.entries if entry.url not in damaged]
        return Hive.of(replace(listing, entries=sound), self._stated)

    def _sampled(self, splits: list[Split]) -> list[tuple[str, object]]:
        try:
            return [(splits[0].file.name, self.infer_from(splits))]
        except (DataError, RecordError):
            half = len(splits) // 2
            return self._sampled(splits[:half]) + self._sampled(splits[half:]) if half else []


class TextTable(TableFiles):
    is_text = True
    _stated: Mapping[str, pl.DataType]

    def __init__(
        self,
        job: Submission,
        inputs: Inputs,
        stated: Mapping[str, pl.DataType],
        encoding: Encoding,
        skip_damaged: bool,
    ) -> None:
        super().__init__(job, inputs, skip_damaged=skip_damaged)
        self.encoding, self._stated = encoding, stated
        blocks = BlockReader(job.access.store, encoding, SAMPLE_BYTES, self.framing)
        ends = dict.fromkeys([] if self.skips_damaged else self.entries[:1] + self.entries[-1:])
        self.seen = {entry.url: self._names_in(InputFile.of(entry), blocks) for entry in ends}
        names = dict.fromkeys(name for some in self.seen.values() for name in some or ())
        self.hive = Hive.of(self.listing, stated).without(names)
        folders = () if self.skips_damaged else self.hive.schema
        self._known = dict.fromkeys([*names, *folders, *stated])
        self.skips_rows = bool(self.hive.schema)

    @abstractmethod
    def names_in(self, file: InputFile, blocks: BlockReader) -> Iterable[str]:
        """Columns that the file is sure to have, from its first few bytes."""

    def known_columns(self) -> Collection[str]:
        return self._known

    def extent(self, entry: Entry) -> Extent:
        return line_extent(entry, self.encoding)

    def needs_samples(self) -> bool:
        return not self.columns or not self.columns <= {*self._stated, *self.hive.schema}

    def _names_in(self, file: InputFile, blocks: BlockReader) -> list[str] | None:
        try:
            return list(self.names_in(file, blocks))
        except DataError:  # A filter may rule this file out. If not, schema inference reports it.
            return None


def in_tasks(splits: list[Split]) -> list[list[Split]]:
    return [splits[at : at + FILES_PER_TASK] for at in range(0, len(splits), FILES_PER_TASK)]
