"""The steps that write rows to a table: fitting them, arranging them, and their files."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, Self, get_args

import polars as pl

from cmr.connectors.interfaces import Writer
from cmr.connectors.submission import Change, Submission
from cmr.errors import DataError, UsageError
from cmr.formats.partition_files import partition_files
from cmr.frames.batches import Frames, decode, encode, rebatch, size_of
from cmr.hidden import HIDDEN
from cmr.lake.committing import Transaction
from cmr.lake.data_files import put_files
from cmr.lake.failures import reading_the_log
from cmr.lake.fields import schema_of
from cmr.lake.fitting import fitted
from cmr.lake.partitioning import PartitionField
from cmr.lake.reading import LakeReader
from cmr.lake.tables import Mode, NewFile, TableLocation, Version, WriteSpec, store_url
from cmr.lowering.lower import in_order, lower, write
from cmr.lowering.shuffles import is_laid_out
from cmr.lowering.stages import Pipeline, Stages
from cmr.plan.nodes import Node, Read, Schema, Write, node
from cmr.plan.partitions import by_partition
from cmr.protocol.records import File
from cmr.services.interfaces import is_remote
from cmr.services.routing import RoutingStore
from cmr.task.context import Task, this_task
from cmr.task.files import Piece, piece_bytes, put_pieces, read_files

_WORTH_A_FILE_BYTES = 8 << 20
_MOST_MERGED_BYTES = 256 << 20


class _Written(NamedTuple):
    files: list[NewFile]
    layout: WriteSpec | None
    """Set if only the rows could tell."""


@dataclass(frozen=True, eq=False)
class LakeWriter(Writer):
    transaction: Transaction
    layout: WriteSpec
    sorts: bool = False
    """Its rows do not come in order of partition."""
    only_first: bool = False
    """No mode was given, so the table must have no version yet."""

    adoption = "never"  # Since an earlier job, the table may have been changed or vacuumed.

    def __cmr_digest__(self) -> object:
        change = self.transaction
        return change.location.name, change.mode, self.layout.partitioning, self.sorts

    def __str__(self) -> str:
        return f"write files for {self.transaction.location}"

    @property
    def commit_line(self) -> str:
        return f"commit them to {self.transaction.location}"

    @property
    def keys(self) -> list[str]:
        return [f"{HIDDEN}partition_{n}" for n in range(len(self.layout.partitioning))]

    def begun(self, job: Submission, schema: Schema | None) -> Self:
        """With the table as this job finds it. What can be refused before it runs, is."""
        location, mode = self.transaction.location, self.transaction.mode
        with reading_the_log(location):
            latest = location.load(job.access.store)
            layout = latest.layout(mode)
            location = location.for_workers(job)
        if self.only_first and latest.number is not None:
            job.checks.append(partial(_refuse_to_guess, location))
        stated, partitioning = self.layout.partitioning, layout.partitioning
        if not latest.table_id:
            layout = layout._replace(partitioning=stated)
        elif stated and stated != partitioning:
            raise UsageError(
                f"partition_by is {[f.name for f in stated]}, but {location} is partitioned by "
                f"{[f.name for f in partitioning]}. Leave partition_by out, or write another table."
            )
        if mode == "partitions" and all(f.transform == "void" for f in layout.partitioning):
            raise UsageError(f'mode="partitions" needs partitions, and {location} has none.')
        if is_remote(job.access.url) and not is_remote(store_url(layout.folder)):
            raise UsageError(f"Workers on AWS cannot reach {location}. Write to a table on S3.")
        # Rows that were made from the table must not replace any that came after those were read.
        seen = _reader_of(job, self.transaction.location, latest) or latest
        transaction = Transaction(location, mode, seen.table_id, seen.number)
        writer = replace(self, transaction=transaction, layout=layout)
        if schema:
            writer = replace(writer, layout=writer.layout_for(schema))
            next(writer.fit(iter([pl.DataFrame(schema=schema)])))
        # No job is its last writer, so a named run takes its own commit to be there still.
        job.outputs[location.name] = Change(str, replaced=False)
        job.lake_folders.append(store_url(layout.folder))
        return writer

    def layout_for(self, schema: Schema) -> WriteSpec:
        if self.layout.fields:
            return self.layout
        own = pl.Schema({name: dtype for name, dtype in schema.items() if name not in self.keys})
        return self.transaction.location.new_layout(own, self.layout.partitioning)

    def fit(self, frames: Frames, task: Task | None = None) -> Frames:
        """Rows in the table's types, each with the values of its partition."""
        for frame in frames:
            if frame.width or self.layout.fields:
                layout = self.layout_for(frame.schema)
                rows = fitted(frame, layout.fields, self.transaction.location)
                values = [each.values(rows) for each in layout.partitioning]
                self.transaction.location.check_partitions(layout, values)
                frame = rows.hstack(list(map(pl.Series.alias, values, self.keys)))
            yield frame

    def write(self, batches: Frames, attempt: str) -> list[Any]:
        task = this_task()
        frames: Frames = (frame for frame in batches if frame.width)
        if (first := next(frames, None)) is None:
            return []
        layout, frames = self.layout_for(first.schema), chain([first], frames)
        if self.sorts:
            batched = rebatch(frames, piece_bytes(task))
            frames = (frame.sort(self.keys, maintain_order=True) for frame in batched)
        scraps = list[File]()

        def worth_files() -> Iterator[tuple[tuple[Any, ...], pl.DataFrame]]:
            tasks = task.request.task_count
            least_bytes = min(_WORTH_A_FILE_BYTES, _MOST_MERGED_BYTES // tasks)
            cut = partition_files(frames, self.keys, task)
            for number, (partition, rows) in enumerate(cut):
                if self.keys or number or tasks == 1 or size_of(rows) >= least_bytes:
                    yield partition, rows
                else:  # The commit puts these together.
                    piece = Piece(encode(rows, task), rows.height)
                    scraps.extend(put_pieces([piece], task))

        files = put_files(worth_files(), layout, task)
        return [*scraps, _Written(files, None if self.layout.fields else layout)]

    def commit(self, files: Sequence[File | _Written], job: str) -> None:
        task, written = this_task(), [each for each in files if isinstance(each, _Written)]
        layout = self._one_layout(written)

        def all_files() -> list[NewFile]:
            scraps = read_files(task.store, [each for each in files if isinstance(each, File)])
            counted = task.metrics.copy()
            merged = put_files(partition_files(map(decode, scraps), (), task), layout, task)
            task.metrics = counted  # Their own tasks have counted them.
            return [*(file for each in written for file in each.files), *merged]

        self.transaction.commit(task.store, job, layout, all_files)

    def _one_layout(self, written: Sequence[_Written]) -> WriteSpec:
        found = [each.layout for each in written if each.layout]
        layouts = [self.layout] if self.layout.fields else found
        if not layouts or any(layout != layouts[0] for layout in layouts):
            fault = "differ in their columns or types" if layouts else "have no columns"
            raise DataError(f"Cannot create {self.transaction.location}: the rows {fault}.")
        return layouts[0]


@node
class WriteLake(Write):
    writer: LakeWriter


@node
class _Fitted(Node):
    """It stands for the rows once they have their partitions' values."""


def schema_now(location: TableLocation) -> pl.Schema:
    """Empty if the table is yet to be created."""
    with reading_the_log(location):
        return schema_of(location.load(RoutingStore()).layout("append").fields)


def write_node(
    rows: Node, location: TableLocation, mode: Any, partition_by: Sequence[str] = ()
) -> Write:
    if mode not in (None, *get_args(Mode)):
        raise UsageError(f'mode is "append", "overwrite" or "partitions", not {mode!r}.')
    partitioning = tuple(PartitionField(name, (name,)) for name in partition_by)
    layout = WriteSpec("", (), partitioning, ())
    transaction = Transaction(location, mode or "overwrite", None, None)
    return WriteLake((rows,), LakeWriter(transaction, layout, only_first=mode is None))


def _reader_of(job: Submission, location: TableLocation, latest: Version) -> LakeReader | None:
    """The job's reader of the table's latest version. A name may be shared by two catalogs."""
    for read, reader in job.readers.items():
        if isinstance(read, Read) and isinstance(reader, LakeReader) and reader.is_latest:
            same = read.arguments[0] == location or reader.table_id == latest.table_id
            if same and reader.name == location.name:
                return reader
    return None


def _refuse_to_guess(location: TableLocation) -> None:
    raise UsageError(
        f'Found a version of {location}. Pass mode="append", "overwrite" or "partitions".'
    )


@lower.register
def _write_lake(node: WriteLake, inputs: list[Pipeline], stages: Stages) -> Pipeline:
    (rows,), writer = inputs, node.writer.begun(stages.job, node.input.schema)
    line = f"give them the types of {writer.transaction.location}"
    rows = rows.row_by_row(line, writer.fit, repeatable=rows.repeatable, rereadable=rows.rereadable)
    schema = schema_of(writer.layout.fields)
    bucketed = (f for f in writer.layout.partitioning if f.transform == "bucket")
    indexes = (f.as_index(schema[f.source[0]]) for f in bucketed)
    if any(index and is_laid_out(rows, index) for index in indexes):
        writer = replace(writer, sorts=True)
    elif writer.keys:
        arranged = by_partition(_Fitted(node.inputs), writer.keys)
        rows = in_order(lower(arranged, [rows], stages), stages)
    return write(rows, writer, stages)
