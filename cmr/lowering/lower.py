"""Lowering, and how it treats the nodes that datasets and tables share.

What only tables need is imported where it is used, since that loads Polars.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, singledispatch

from cmr.connectors.interfaces import InferringReader, PublishingWriter, Pushdown, Writer
from cmr.connectors.submission import Submission
from cmr.execute import writing
from cmr.execute.chunks import Chunks, ChunkWriter
from cmr.execute.limit import WAVES, RowRanges, Wave, first_records, first_rows, last_rows
from cmr.execute.operators import Concatenated
from cmr.execute.scan import InferSchema, Scanner
from cmr.execute.writing import FinalStage, PublishStage, WriteStage
from cmr.formats.blocks import request_bytes
from cmr.lowering.bookmarks import add_claims
from cmr.lowering.calls import gated
from cmr.lowering.checks import check_for_damage
from cmr.lowering.stages import Flow, Load, Pipeline, Stages, branches
from cmr.plan.nodes import Apply, Limit, Materialize, Node, Scan, Slice, Union, Write
from cmr.plan.rewriting import Plan, count_readers, inputs_first
from cmr.protocol.resources import most_of
from cmr.task.files import piece_bytes_within

_MOST_FUSED_STEPS = 60  # Each is a frame on Python's stack.
_LONGEST_TAIL = 10_000  # Up to this many rows are held in memory.
_FLOWS = {"map": Flow.ONE_FOR_ONE, "filter": Flow.AT_MOST_ONE}


def lower_plan(plan: Plan, job: Submission) -> Stages:
    stages, pipelines, order = Stages(job), dict[Node, Pipeline](), inputs_first(plan)
    readers = count_readers(order)
    # Sinks come last, so that each can see all that the job reads.
    for node in sorted(order, key=lambda node: isinstance(node, Write)):
        inputs = [pipelines[input] for input in node.inputs]
        if not (any(rows.displaced for rows in inputs) and node.takes_displaced):
            inputs = [in_order(rows, stages) for rows in inputs]
        inputs = [stored(rows, stages) if _must_end_before(node, rows) else rows for rows in inputs]
        pipeline = lower(node, inputs, stages)
        if (readers[node] > 1 and not pipeline.rereadable) or pipeline.depth > _MOST_FUSED_STEPS:
            pipeline = stored(in_order(pipeline, stages), stages)
        pipelines[node] = pipeline
    add_claims(stages)
    for add_stages in [*stages.commits, *stages.finishes.values()]:
        add_stages()
    return stages


def _must_end_before(node: Node, rows: Pipeline) -> bool:
    if rows.single and rows.gates and node.reads_all:  # Or its one task could not split.
        return True
    # Before a `head` a step does not end its stage, and most steps would lose sight of its needs.
    keeps_needs = node.row_by_row or isinstance(node, Apply | Limit | Union | Write)
    return bool(rows.needs) and not keeps_needs


def in_order(rows: Pipeline, stages: Stages) -> Pipeline:
    if not rows.displaced:
        return rows
    from cmr.lowering.positions import restored

    return restored(rows, stages)


@singledispatch
def lower(node: Node, inputs: list[Pipeline], stages: Stages) -> Pipeline:
    """The node's pipeline. It adds whatever stages must run before that can."""
    raise NotImplementedError(type(node))


@lower.register
def _scan(scan: Scan, builds: list[Pipeline], stages: Stages) -> Pipeline:
    whole, at_run_time = None, None
    if scan.hints or scan.key_hints:
        from cmr.lowering.joins import scan_predicates

        whole, at_run_time = scan_predicates(scan, builds)
    reader = scan.reader.prepared(stages.job, Pushdown(scan.wanted, scan.required, whole))
    stages.scans[id(reader)] = scan
    size_bytes, sizing = reader.size_bytes(), stages.job.sizing
    tasks = reader.split_count
    load = Load(
        -(-size_bytes // sizing.split_bytes(size_bytes)) if tasks is None else tasks, size_bytes
    )
    stored_load = load._replace(size_bytes=min(size_bytes, reader.file_bytes or size_bytes))
    reads = max(stored_load.pieces(request_bytes(sizing.budget_bytes)), reader.file_count)
    columns = None if scan.wanted is None else list(scan.schema or sorted(scan.wanted))
    scanner = Scanner(reader, size_bytes, columns, at_run_time, scan.limit)
    checked = check_for_damage(scan.declared, reader, stored_load._replace(reads=reads), stages)
    after = {stage for build in builds for stage in build.after} | checked
    if isinstance(reader, InferringReader) and reader.infers_schema:
        line = f"find the column types of {reader}"
        expected = reader.inference_load(stored_load.tasks, stored_load.size_bytes, reads)
        scanner.inference = stages.add(
            "infer", InferSchema(reader), None, line, after=checked, load=Load(*expected)
        )
        after.add(scanner.inference)
    if reader.finish_line and scan.whole:
        last = FinalStage(partial(writing.finish, reader))
        stages.finishes[scan.declared] = partial(stages.add_last, last, reader.finish_line)
    return Pipeline(
        scanner,
        scan.tabular,
        load._replace(reads=reads),
        (scan.described(reader),),
        frozenset(after),
        rereadable=reader.rereadable,
        repeatable=reader.repeatable,
        bounded=tasks is not None,
        single=tasks == 1,
        index=reader.index if scan.indexed_by else None,
    )


@lower.register
def _apply(node: Apply, inputs: list[Pipeline], stages: Stages) -> Pipeline:
    step = partial(node.step, node.function) if node.function else node.step
    (rows,), flow = inputs, _FLOWS.get(node.verb, Flow.ANY)
    if node.function:
        rows = gated(rows, stages, node.options, node.batch_size)
    if node.runs_a_program:  # What it prints may depend on which lines it is given together.
        rows = rows.then(str(node), step, tabular=False).unplaced()
    else:
        repeatable = rows.repeatable and not node.function
        rows = rows.row_by_row(
            str(node), step, flow, tabular=False, repeatable=repeatable
        ).unplaced()
    return stored(rows, stages) if node.ends_stage else rows


@lower.register
def _union(node: Union, inputs: list[Pipeline], stages: Stages) -> Pipeline:
    if node.schema:
        from cmr.execute.native import conformed

        step = partial(conformed, node.schema)
        inputs = [input.row_by_row("", step, repeatable=input.repeatable) for input in inputs]
    union = Pipeline(
        Concatenated([input.operator for input in inputs]),
        node.tabular,
        Load.of_all([input.load for input in inputs], sum(input.load.tasks for input in inputs)),
        ("union of", *branches(inputs)),
        frozenset[int]().union(*(input.after for input in inputs)),
        depth=1 + max(input.depth for input in inputs),
        bounded=all(input.bounded for input in inputs),
        repeatable=all(input.repeatable for input in inputs),
        gates=tuple(gate for input in inputs for gate in input.gates),
        since_gate=max((input.since_gate for input in inputs if input.gates), default=Flow.ANY),
        expensive=any(input.expensive for input in inputs),
        needs=most_of(input.needs for input in inputs),
    )
    # Only chunks can give a table one schema where its parts have several.
    return stored(union, stages) if node.tabular and not node.schema else union


@lower.register
def _limit(node: Limit, inputs: list[Pipeline], stages: Stages) -> Pipeline:
    (rows,) = inputs
    take = partial(first_rows if rows.tabular else first_records, node.n)
    if not rows.single:
        rows = in_waves(rows.then(str(node), take), node.n, stages).coalesced()
    size_bytes = min(rows.load.size_bytes, node.n << 10)
    load = rows.load._replace(size_bytes=size_bytes)
    return rows.then(str(node), take, load=load, index=None, bounded=True)


@lower.register
def _slice(node: Slice, inputs: list[Pipeline], stages: Stages) -> Pipeline:
    (rows,) = inputs
    if -_LONGEST_TAIL <= node.offset < 0:
        rows = rows.then(f"take the last {-node.offset:,}", partial(last_rows, -node.offset))
    if not isinstance(rows.operator, Chunks):
        rows = stored(rows, stages)
    assert isinstance(rows.operator, Chunks)
    ranges = RowRanges(rows.operator, rows.tabular, node.offset, node.length, node.parts)
    load = rows.load._replace(tasks=node.parts or rows.load.tasks)
    return rows.through(
        ranges,
        str(node),
        load=load,
        index=None,
        grouped_by=None,
        single=node.parts == 1,
        rereadable=True,
        repeatable=True,
    )


@lower.register
def _materialize(node: Materialize, inputs: list[Pipeline], stages: Stages) -> Pipeline:
    return rereadable(inputs[0], stages)


@lower.register
def _write(node: Write, inputs: list[Pipeline], stages: Stages) -> Pipeline:
    if node.input.schema:
        node.writer.check(node.input.schema)
    return write(inputs[0], node.writer, stages)


def write(rows: Pipeline, writer: Writer, stages: Stages) -> Pipeline:
    writer, chunks = writer.opened(stages.job), rows.operator
    if isinstance(writer, ChunkWriter) and isinstance(chunks, Chunks) and len(chunks.stages) == 1:
        stage, stages.collected_output = chunks.stages[0], chunks.output  # They are written anyway.
        program = stages.all[stage].program
        assert isinstance(program, WriteStage)
        program.writer = writer
    else:
        program = WriteStage(rows.operator, writer, rows.tabular)
        stage = stages.add("map", program, rows, str(writer), may_split=True)
    stages.index = rows.index
    if writer.fetched:
        stages.job.fetched.append(stage)
    else:
        stages.commits.append(partial(add_commit, writer, [stage], stages))
    return rows


def add_commit(writer: Writer, written: Sequence[int], stages: Stages) -> None:
    verb = "commit"
    if isinstance(writer, PublishingWriter):
        publishing = PublishStage(writer, written[0])
        written = [stages.add("publish", publishing, None, writer.publish_line, publishes=True)]
        verb = "seal"
    commit = FinalStage(partial(writing.commit, writer, written))
    stages.add(verb, commit, None, writer.commit_line, after=written, publishes=True)


def chunk_writer(
    tabular: bool, *, fetched: bool = False, sorts_itself: bool = False
) -> ChunkWriter:
    if not tabular:
        return ChunkWriter(fetched)
    from cmr.execute.frame_chunks import FrameWriter

    return FrameWriter(fetched, sorts_itself)


def keep(rows: Pipeline, stages: Stages) -> int:
    """End a stage here, with its rows as chunks."""
    writer = chunk_writer(rows.tabular)
    program = WriteStage(rows.operator, writer, rows.tabular)
    return stages.add("map", program, rows, str(writer), may_split=True)


def stored(rows: Pipeline, stages: Stages) -> Pipeline:
    aligned = rows.single or bool(rows.index or rows.grouped_by)
    return chunks_of([keep(rows, stages)], rows, stages, aligned=aligned)


def rereadable(rows: Pipeline, stages: Stages) -> Pipeline:
    """A step runs once, however many tasks read its result."""
    return rows if rows.rereadable else stored(rows, stages)


def chunks_of(
    written: Sequence[int], rows: Pipeline, stages: Stages, *, aligned: bool = False
) -> Pipeline:
    """What those stages have kept of those rows."""
    kind = Chunks
    if rows.tabular:
        from cmr.execute.frame_chunks import FrameChunks as kind
    load = rows.load._replace(shuffles=())
    return Pipeline(
        kind(written, aligned=aligned),
        rows.tabular,
        load._replace(reads=load.pieces(piece_bytes_within(stages.job.sizing.budget_bytes))),
        tuple(f"read the chunks of stage {stage + 1}" for stage in written),
        frozenset(written),
        rereadable=True,
        repeatable=True,
        bounded=rows.bounded,
        single=rows.single and aligned,
        index=rows.index if aligned else None,
        grouped_by=rows.grouped_by if aligned else None,
    )


def in_waves(rows: Pipeline, n: int, stages: Stages, metric: str = "output_records") -> Pipeline:
    """Chunks of its first parts, and of more only while fewer than `n` rows have been found."""
    written: list[int] = []
    alike = replace(rows, lines=(), load=Load(), after=frozenset())
    for _ in WAVES:
        wave = Wave(
            rows.operator, chunk_writer(rows.tabular), rows.tabular, metric, n, tuple(written)
        )
        if written:
            line = f"more parts of stage {written[0] + 1}'s input, if rows are still wanted"
            written.append(stages.add("map", wave, alike, line, after=written))
        else:
            one = Load(1, rows.load.size_bytes // max(rows.load.tasks, 1), 1, rows.load.shuffles)
            rows = replace(rows, load=one)
            written.append(stages.add("map", wave, rows, "in the first part only"))
    return chunks_of(written, rows, stages)
