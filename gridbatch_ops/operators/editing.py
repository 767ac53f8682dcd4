"""Merges and deletes: find where the old rows are, and write just those files again.

The rows are found by an ordinary plan, so statistics, the index and a join's keys all narrow it.
"""

from functools import partial

import polars as pl

from cmr.errors import DataError
from cmr.execute.writing import WriteStage
from cmr.expressions.expression import column
from cmr.frames.batches import Frames
from cmr.hidden import HIDDEN
from cmr.lowering.lower import add_commit, lower
from cmr.lowering.shuffles import distributed
from cmr.lowering.stages import Pipeline, Stages
from cmr.plan.nodes import Node, Read, SameRows, Write, node
from cmr.plan.projections import Select
from cmr.shuffle.index import Index
from cmr.task.context import Task
from cmr.task.failures import show
from gridbatch_ops.operators.saving import laid_out
from gridbatch_ops.storage.catalog import Snapshot
from gridbatch_ops.storage.changes import Edit
from gridbatch_ops.storage.reading import FILE, ROW, PlacedRowsReader, TableVersion
from gridbatch_ops.storage.writing import Rewriter, TableWriter

COUNT = f"{HIDDEN}count"


@node
class UniqueKeys(SameRows):
    """Keys with their counts. It fails on one that is repeated or null."""

    table: str

    def __str__(self) -> str:
        return "check that each key comes once"

    @property
    def can_raise(self) -> bool:
        return True


@node
class EditTable(Write):
    """Its inputs are the places of the rows to remove, and then any rows to add."""

    writer: Rewriter


def placed_rows(snapshot: Snapshot) -> Node:
    return Read((), PlacedRowsReader, (TableVersion(snapshot),), gives_frames=True)


def edit(snapshot: Snapshot, change: Edit, removed: Node, *added: Node) -> Write:
    places = Select((removed,), (column(FILE), column(ROW)))
    return EditTable((places, *added), Rewriter(change, snapshot=snapshot))


@lower.register
def _unique_keys(node: UniqueKeys, inputs: list[Pipeline], stages: Stages) -> Pipeline:
    return inputs[0].row_by_row(str(node), partial(_checked, node.table))


def _checked(table: str, frames: Frames, task: Task) -> Frames:
    for frame in frames:
        keys = frame.drop(COUNT)
        for wrong, problem in (
            (keys.select(pl.any_horizontal(pl.all().is_null())).to_series(), "has a null"),
            (frame[COUNT] > 1, "comes more than once. Keep one row of each, as with unique"),
        ):
            if wrong.any():
                key = show(keys.filter(wrong).row(0, named=True))
                raise DataError(f"Nothing was merged into {table}, since the key {key} {problem}.")
        yield frame


@lower.register
def _edit_table(node: EditTable, inputs: list[Pipeline], stages: Stages) -> Pipeline:
    rewriter, manifest = node.writer.opened(stages.job), node.writer.snapshot.manifest
    assert isinstance(rewriter.change, Edit)
    by_size = -(-manifest.size // stages.job.sizing.split_bytes(manifest.size))
    by_file = Index(columns=(FILE,), chunks=max(min(by_size, manifest.file_count), 1))
    adder, index = TableWriter(rewriter.change), rewriter.change.index
    work = [
        (distributed(inputs[0], by_file, stages), rewriter),
        *(laid_out(rows, adder, index, stages) for rows in inputs[1:]),
    ]
    written = [
        stages.add("map", WriteStage(rows.operator, writer, tabular=True), rows, str(writer))
        for rows, writer in work
    ]
    stages.commits.append(partial(add_commit, rewriter, written, stages))
    return inputs[0]
