"""What turns a table's nodes into a job, or asks the compiler about them."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import polars as pl

from cmr.client import submit
from cmr.client.job import Job
from cmr.dataflow import chunks
from cmr.dataflow.builder import Builder, Demand, Node, Stream
from cmr.dataflow.publish import publish
from cmr.formats import empty_tables
from cmr.formats.writing import Format
from cmr.frames.batches import decode
from cmr.frames.chunks import FrameChunks, schema_of, to_pieces, unnamed
from cmr.frames.schemas import conform
from cmr.services.routing import absolute
from cmr.task.context import Task
from gridbatch_ops.operators import saving
from gridbatch_ops.operators.sequence import Head
from gridbatch_ops.storage.manifest import Index


def collect(node: Node) -> pl.DataFrame:
    builder = submit.new_builder()
    source = _write_for_collecting(builder, _compiled(builder, node))
    with submit.collected(builder, source.stage, source.output) as (results, pieces):
        schema = schema_of(results, source.output)
        return pl.concat([schema.to_frame(), *(conform(decode(piece), schema) for piece in pieces)])


def count(node: Node) -> int:
    builder = submit.new_builder()
    (stream,) = builder.compile([(node, Demand(frozenset(), ordered=False))])
    return submit.count(builder, stream.flow.then("", _heights))


def explain(node: Node) -> str:
    builder = submit.new_builder(to_run=False)
    _write_for_collecting(builder, _compiled(builder, node))
    builder.finish()
    moves = any(stage.partitions for stage in builder.stages)
    return builder.explain() + ("" if moves else "\nNo shuffle.")


def schema(node: Node) -> pl.Schema:
    builder = submit.new_builder(to_run=False)
    _compiled(builder, node)
    return builder.schemas[node] or collect(Head((node,), 0)).schema


def index(node: Node) -> Index | None:
    layout: Index | None = _compiled(submit.new_builder(to_run=False), node).layout
    return layout


def save(tables: Mapping[str, Node], overwrite: bool, wait: bool) -> Job:
    builder = submit.new_builder()
    saving.save(builder, tables, overwrite)
    return submit.run(builder, wait=wait)


def write(tables: Mapping[Any, Node], format: Format, overwrite: bool, wait: bool) -> Job:
    builder = submit.new_builder()
    streams = builder.compile([(node, Demand()) for node in tables.values()])
    builder.declared.append(format)
    for folder, stream in zip(tables, streams, strict=True):
        flow = stream.flow
        if format.suffix == ".parquet":
            flow = flow.then("", partial(empty_tables.with_columns, absolute(folder)))
        publish(builder, flow.then("", format.step), folder, format.suffix, overwrite=overwrite)
    return submit.run(builder, wait=wait)


def _compiled(builder: Builder, node: Node) -> Stream:
    return builder.compile([(node, Demand())])[0]


def _write_for_collecting(builder: Builder, stream: Stream) -> chunks.Chunks:
    flow = stream.flow
    if isinstance(flow, FrameChunks) and len(flow.sources) == 1:  # They are being written anyway.
        program = builder.programs[flow.sources[0].stage]
        assert isinstance(program, chunks.Write)
        program.url_of = chunks.outliving_the_job
        return flow.sources[0]
    pieces = flow.then("", unnamed).then("", to_pieces)
    return chunks.Chunks(chunks.write(builder, pieces, "collect", chunks.outliving_the_job))


def _heights(frames: Iterator[pl.DataFrame], task: Task) -> Iterator[int]:
    return (frame.height for frame in frames)
