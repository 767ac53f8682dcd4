"""What all readers of files have in common, and the simplest of them: one record for each file."""

import copy
import pickle
import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any, Self

from cmr.connectors.bookmarks import Bookmark
from cmr.connectors.globs import Skips, is_hidden, is_hidden_in_hadoop
from cmr.connectors.interfaces import InferringReader, Pushdown, Reader
from cmr.connectors.listing import Inputs, Listing, list_files
from cmr.connectors.submission import Submission
from cmr.errors import DataError
from cmr.formats.blocks import SAMPLE_BYTES, BlockReader, Framing
from cmr.formats.compression import TYPICAL_RATIO
from cmr.formats.damage import DamagedError
from cmr.formats.encodings import Encoding
from cmr.formats.splits import Extent, InputFile, Split, label, pack, work_bytes
from cmr.formats.streams import Stream
from cmr.services.interfaces import Entry, Span
from cmr.task.context import Part, Task, this_task
from cmr.words import several

MAX_FILE_BYTES = 2 << 30
_CHECKED_AT_ONCE_BYTES = 1 << 20
_MOST_FILES_SAMPLED = 1000
_STAND_INS_IF_DAMAGED = 4
_PLAIN_TEXT = re.compile(r"\.(txt|[ct]sv|jsonl|ndjson)$", re.IGNORECASE)


class FileReader(Reader):
    """The script lists the files. The list may be long, so only planners load it."""

    kind: str
    encoding = Encoding()
    framing: Framing | None = None
    is_text = False
    check_stage: int | None = None
    """The stage that finds its damaged files, once it is lowered."""

    def __init__(
        self,
        job: Submission,
        inputs: Inputs,
        skips: Skips = is_hidden_in_hadoop,
        *,
        skip_damaged: bool = False,
    ) -> None:
        self.listing, self.paths = list_files(job, inputs, skips), str(inputs)
        self.bookmark = inputs.bookmark
        if inputs.bookmark:
            self.listing = self._new_to(job.bookmark(inputs.bookmark), job, skip_damaged)
        self.entries = self.listing.entries
        self.skips_damaged = skip_damaged and any(
            self.extent_to_check(InputFile.of(entry)) for entry in self.entries
        )

    def _new_to(self, bookmark: Bookmark, job: Submission, skip_damaged: bool) -> Listing:
        """The files that are new to a bookmark. With no new data, an old file gives the columns."""
        every, earlier = self.listing.entries, set(bookmark.rewritten)
        new = [entry for entry in every if bookmark.is_new(job.access.store, entry)]
        count = f"{len(new):,} of the {several(len(every), 'file')}"
        line = f"The bookmark {bookmark.name} leaves {count} in {self.paths} to read."
        if changed := bookmark.rewritten - earlier:
            line += (
                f" {len(changed):,} were loaded before with other bytes, such as {min(changed)}."
            )
        job.notices.append(line)
        if isinstance(self, InferringReader) and not any(entry.size for entry in new):
            old = sorted((entry for entry in every if entry.size), key=lambda entry: entry.modified)
            new = sorted(old[-_STAND_INS_IF_DAMAGED if skip_damaged else -1 :])
            self.gives_no_rows = bool(new)
        siblings = [*self.listing.siblings, *(entry.url for entry in every)]
        return replace(self.listing, entries=new, siblings=siblings)

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k not in ("listing", "entries")}

    def __str__(self) -> str:
        count = len(self.entries)
        return f"{self.kind} from {self.paths} ({count:,} file{'' if count == 1 else 's'})"

    def extent(self, entry: Entry) -> Extent:
        return Extent(1, entry.size)

    def extent_to_check(self, file: InputFile) -> Extent | None:
        """`None` for plain text, which has no compression or footer to be damaged."""
        plain = _PLAIN_TEXT.search(file.name) and not self.encoding.compression
        return None if plain else Extent(1, file.size * TYPICAL_RATIO)

    def damage_in(
        self, splits: list[Split], task: Task
    ) -> Iterator[tuple[InputFile, DamagedError]]:
        return BlockReader(task.store, self.encoding, _CHECKED_AT_ONCE_BYTES).damage_in(
            splits, task
        )

    def version(self) -> object:
        files = [f"{entry.url} {entry.version}" for entry in self.entries]
        return ["only the columns of", files] if self.gives_no_rows else files

    def size_bytes(self) -> int:
        return sum(self.extent(entry).work_bytes for entry in self.entries)

    def narrowed(self, job: Submission, pushdown: Pushdown) -> None:
        """On a copy that is being prepared: leave out what the scan does not need."""

    def prepared(self, job: Submission, pushdown: Pushdown) -> Self:
        reader = copy.copy(self)
        vars(reader).update(vars(self))
        reader.narrowed(job, pushdown)
        files = [
            (InputFile(entry.url, span, entry.size), reader.extent(entry))
            for entry, span in zip(reader.entries, job.reachable(reader.entries), strict=True)
        ]
        reader.split_bytes = job.sizing.split_bytes(work_bytes(extent for _, extent in files))
        if reader.is_text:
            files = reader._uncut_where_needed(files, job)
        reader.split_count, reader.file_count = len(pack(files, reader.split_bytes)), len(files)
        reader.file_bytes = sum(entry.size for entry in reader.entries)
        reader._files_url = job.attach(lambda: pickle.dumps(files))
        return reader

    def _uncut_where_needed(
        self, files: list[tuple[InputFile, Extent]], job: Submission
    ) -> list[tuple[InputFile, Extent]]:
        """A file may be compressed, or not made of lines, without its name saying so."""
        large = [
            number
            for number, (_, extent) in enumerate(files)
            if extent.units > 1 and extent.work_bytes > self.split_bytes
        ][:_MOST_FILES_SAMPLED]
        spans = (InputFile.of(self.entries[number]).span(0, SAMPLE_BYTES) for number in large)
        blocks = BlockReader(job.access.store, self.encoding, SAMPLE_BYTES, self.framing)
        samples = zip(large, job.access.store.get_all(spans), strict=True)
        whole = {number for number, sample in samples if not blocks.can_cut(sample)}
        return [(f, e._replace(units=1) if n in whole else e) for n, (f, e) in enumerate(files)]

    split_bytes: int
    _files_url: str

    def listed(self) -> list[tuple[InputFile, Extent]]:
        data = this_task().store.get(Span(self._files_url))
        files: list[tuple[InputFile, Extent]] = pickle.loads(data)
        return files

    def damaged(self) -> dict[str, str]:
        """The cause for each file that is left out."""
        if (stage := self.check_stage) is None:
            return {}
        task = this_task()
        notes = task.once(("damaged", stage), lambda: task.notes(stage))
        return {path: cause for note in reversed(notes) for path, cause in note.items()}

    def files(self) -> list[tuple[InputFile, Extent]]:
        files = self.listed()
        if not (damaged := self.damaged()):
            return files
        if len(damaged) == len(files):
            raise DataError(f"Every file of {self.paths} is damaged. {damaged[min(damaged)]}")
        return [(file, extent) for file, extent in files if file.name not in damaged]

    def parts(self) -> list[Part]:
        return [Part(splits, label(splits)) for splits in pack(self.files(), self.split_bytes)]

    def splits(self, columns: Collection[str] | None, predicate: Any, limit: Any) -> list[Part]:
        return self.parts()


class WholeFiles(FileReader):
    kind = "whole files"
    rereadable = True

    def __init__(self, job: Submission, inputs: Inputs) -> None:
        super().__init__(job, inputs, is_hidden)
        for entry in self.entries:
            if entry.size > MAX_FILE_BYTES:
                raise DataError(
                    f"{entry.url} has {entry.size:,} bytes, and read_files takes up to "
                    f"{MAX_FILE_BYTES >> 30} GiB. Pass stream=True."
                )

    def read(self, split: list[Split]) -> Iterator[tuple[str, bytes]]:
        task, files = this_task(), [each.file for each in split]
        contents = task.store.get_all(file.span(0, file.size) for file in files)
        task.place = lambda: task.file or task.request.label
        for file, data in zip(files, contents, strict=True):
            task.file = file.name
            task.metrics["input_bytes"] += len(data)
            task.metrics["input_records"] += 1
            yield file.name, data


class Streams(FileReader):
    kind = "streams"
    rereadable = True

    def __init__(self, job: Submission, inputs: Inputs) -> None:
        super().__init__(job, inputs, is_hidden)

    def read(self, split: list[Split]) -> Iterator[tuple[str, Stream]]:
        task = this_task()
        task.place = lambda: task.file or task.request.label
        for file in (each.file for each in split):
            task.file = file.name
            task.metrics["input_records"] += 1
            yield file.name, Stream(file)
