"""Checkpoints: reading one that still holds, or else adding the stage that writes it."""

from dataclasses import replace
from functools import partial

from cmr.connectors.submission import Submission
from cmr.errors import UsageError
from cmr.execute.checkpoints import CheckpointReader, CheckpointWriter
from cmr.execute.chunks import Chunks
from cmr.execute.writing import WriteStage
from cmr.lowering.lower import chunk_writer, chunks_of, lower
from cmr.lowering.stages import Load, Pipeline, Stages
from cmr.plan.checkpoints import Checkpoint, Restored
from cmr.plan.fingerprints import walk_plan
from cmr.plan.nodes import Node
from cmr.protocol import checkpoints
from cmr.protocol.checkpoints import CheckpointRow
from cmr.protocol.records import StageId
from cmr.shipping.reach import Code
from cmr.words import listed_in_words


def restored_if_unchanged(job: Submission, node: Node) -> Node:
    if not isinstance(node, Checkpoint):
        return node
    (walk, steps), name = walk_plan([node.declared], job), node.name
    fingerprint = walk.fingerprint(steps, Code.now(walk.sources, job.settings))
    if job.checkpoints.setdefault(name, fingerprint) != fingerprint:
        raise UsageError(f"Two checkpoints of one job are called {name}. Give each its own name.")
    old = job.access.call(checkpoints.finished, name)
    # A job that is resumed adopts the stage, or else the stages after it would not match theirs.
    if old is None or old.job in job.resumable:
        return node
    if changes := fingerprint.changes_since(old.fingerprint):
        job.notices.append(
            f"Making the checkpoint {name} anew. Changed: {listed_in_words(changes)}."
        )
        return node
    job.notices.append(f"Using the checkpoint {name}, of job {old.job}.")
    job.pins.append(old.job)
    job.before_start.append(partial(_require_whole, job, name, old))
    carriers = tuple(function for function in walk.functions if function.tokens)
    return Restored((), node, StageId(old.job, old.stage), carriers)


def _require_whole(job: Submission, name: str, row: CheckpointRow) -> None:
    if not job.access.call(checkpoints.is_whole, row):
        raise UsageError(f"The checkpoint {name} has just been removed by gc. Run the job again.")


@lower.register
def _checkpoint(node: Checkpoint, inputs: list[Pipeline], stages: Stages) -> Pipeline:
    (rows,), job = inputs, stages.job
    program = WriteStage(rows.operator, CheckpointWriter(chunk_writer(rows.tabular)), rows.tabular)
    stage = stages.add("map", program, rows, str(node), may_split=True)
    row = CheckpointRow(job=job.id, stage=stage, fingerprint=job.checkpoints[node.name])
    job.before_start.append(lambda: job.access.call(checkpoints.put, node.name, row))
    kept = chunks_of([stage], rows, stages)
    return replace(kept, operator=CheckpointReader(kept.operator))


@lower.register
def _restored(node: Restored, inputs: list[Pipeline], stages: Stages) -> Pipeline:
    size_bytes = int(node.size.bytes)
    load = Load(size_bytes // stages.job.sizing.split_bytes(size_bytes) + 1, size_bytes)
    kept = chunks_of([node.stage.stage], Pipeline(Chunks(()), node.tabular, load, ()), stages)
    assert isinstance(kept.operator, Chunks)
    reader = CheckpointReader(replace(kept.operator, job=node.stage.job), node.carriers)
    return replace(kept, operator=reader, lines=(str(node),), after=frozenset())
