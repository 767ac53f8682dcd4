"""A dry run: a compiled job's shape, supposing that no step shrinks or swells the data."""

import math
from dataclasses import dataclass, replace
from typing import Any

from cmr.dataflow.builder import Builder, Stream
from cmr.dataflow.chunks import Chunks, Write, piece_bytes_within
from cmr.dataflow.flows import Chained, Flow, Gathered
from cmr.dataflow.publish import COPIES_PER_TASK, Copy
from cmr.dataflow.table_formats import listings_above
from cmr.formats.blocks import request_bytes
from cmr.formats.splits import Survey
from cmr.frames.chunks import FrameChunks
from cmr.report import model, prices
from cmr.report.model import Crew, Shuffle, StageShape
from cmr.report.words import columns, dollars, duration, several, size
from cmr.services.interfaces import is_remote
from cmr.services.meter import Usage
from cmr.shuffle.spills import Partitions, Scatter, spill_bytes
from cmr.terminal import harmless

BYTES_PER_SECOND = 20e6
"""What a slot is supposed to get through. The user's functions decide what it really does."""
_SHORTEST_TASK_SECONDS = 0.1
_SLOTS_PER_WORKER = 4
_PUBLISHING_REQUESTS = 5  # Two listings, a staged marker and its two copies.
_ANY_WORKSPACE_ON_AWS = "s3://bucket"


@dataclass(frozen=True)
class _Load:
    """What the tasks of a stage read."""

    tasks: int
    size_bytes: int
    reads: int = 0
    drains: tuple[Shuffle, ...] = ()


class _Shaper:
    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._budget_bytes = builder.settings.planned_budget_bytes
        self._streams = {id(stream.flow): stream for stream in builder.streams}
        self._input_bytes = sum(entry.size for entry in builder.inputs)
        self.shapes: list[StageShape] = []
        for stage in range(len(builder.stages)):
            self.shapes.append(self._shape(stage, self._stage_load(stage)))
        if self.shapes:
            self.shapes[0] = replace(self.shapes[0], upkeep=listings_above(builder.input_patterns))

    def _stage_load(self, stage: int) -> _Load:
        flow, program = self._builder.flows[stage], self._builder.programs[stage]
        if isinstance(program, Survey):
            return self._source(program.shares.count, self._input_bytes)
        if isinstance(program, Copy):
            return _Load(math.ceil(self.shapes[program.stage].writes / COPIES_PER_TASK), 0)
        return self._load(flow, None) if flow else _Load(0, 0)

    def _shape(self, stage: int, load: _Load) -> StageShape:
        program, tasks = self._builder.programs[stage], load.tasks
        each_bytes = load.size_bytes / max(tasks, 1)
        seconds = max(each_bytes / BYTES_PER_SECOND, _SHORTEST_TASK_SECONDS)
        shape = StageShape(tasks, seconds, load.size_bytes, load.reads, drains=load.drains)
        if isinstance(program, Scatter):
            spills = _pieces(load, spill_bytes(self._budget_bytes, _ANY_WORKSPACE_ON_AWS))
            partitions = self._builder.stages[stage].partitions
            segments = spills * (program.reach or partitions)
            return replace(shape, feeds=Shuffle(partitions, spills, segments, load.size_bytes))
        if isinstance(program, Write):
            return replace(shape, writes=_pieces(load, piece_bytes_within(self._budget_bytes)))
        if isinstance(program, Copy):
            files, folder = self.shapes[program.stage].writes, program.destination.folder
            upkeep = _PUBLISHING_REQUESTS + listings_above([folder])
            return replace(shape, reads=files + 4, writes=files, upkeep=upkeep)
        return shape

    def _load(self, flow: Flow[Any], stream: Stream | None) -> _Load:
        """`stream` is the nearest compiled node at or after the flow."""
        stream = self._streams.get(id(flow), stream)
        if isinstance(flow, Partitions):
            shuffle = self.shapes[flow.stage].feeds
            assert shuffle
            return _Load(flow.count, shuffle.size_bytes, drains=(shuffle,))
        if isinstance(flow, Chunks | FrameChunks):
            earlier = [self.shapes[stage] for stage in flow.stages()]
            return _together(
                [_Load(s.tasks, s.size_bytes, s.writes) for s in earlier], in_turn=True
            )
        if not flow.inputs():
            return self._source(stream.parts or 1, stream.size_bytes) if stream else _Load(1, 0)
        loads = [self._load(source, stream) for source in flow.inputs()]
        load = _together(loads, in_turn=isinstance(flow, Chained))
        if isinstance(flow, Gathered):
            return replace(load, tasks=math.ceil(load.tasks / (flow.at_a_time or load.tasks or 1)))
        return load

    def _source(self, tasks: int, size_bytes: int) -> _Load:
        stored = _Load(tasks, min(size_bytes, self._input_bytes or size_bytes))
        reads = max(_pieces(stored, request_bytes(self._budget_bytes)), len(self._builder.inputs))
        return _Load(tasks, size_bytes, reads)


def _together(loads: list[_Load], *, in_turn: bool) -> _Load:
    tasks = [load.tasks for load in loads]
    return _Load(
        sum(tasks) if in_turn else max(tasks),
        sum(load.size_bytes for load in loads),
        sum(load.reads for load in loads),
        tuple(shuffle for load in loads for shuffle in load.drains),
    )


def _pieces(load: _Load, piece_bytes: int) -> int:
    return load.tasks * max(math.ceil(load.size_bytes / max(load.tasks, 1) / piece_bytes), 1)


def shapes(builder: Builder) -> list[StageShape]:
    builder.finish()
    return _Shaper(builder).shapes


def crew_of(builder: Builder) -> Crew:
    workers = math.ceil(builder.slots / _SLOTS_PER_WORKER)
    return Crew(workers, builder.slots, builder.settings.lease_seconds)


def dry_run(builder: Builder) -> str:
    stages, crew = shapes(builder), crew_of(builder)
    slot_seconds = sum(shape.tasks * shape.task_seconds for shape in stages)
    seconds = sum(shape.seconds(crew.slots) for shape in stages)
    files = f"{several(len(builder.inputs), 'file')}, {size(sum(e.size for e in builder.inputs))}"
    return "\n".join(
        [
            *([f"Input: {files}"] if builder.inputs else []),
            harmless(builder.explain()),
            "",
            *_table([stage.name for stage in builder.stages], stages, crew),
            "",
            f"Prices are those of {prices.DATED}, if no step shrinks or swells the data.",
            f"At {size(BYTES_PER_SECOND)} a second on each of {several(crew.slots, 'slot')}, it "
            f"would take {duration(seconds)}, and {dollars(prices.of_slot_time(slot_seconds))} "
            "of EC2 time.",
            *([] if is_remote(builder.access.url) else ["In this workspace it costs nothing."]),
            "This was a dry run: the script stops here, and the job was not started.",
        ]
    )


def _table(names: list[str], stages: list[StageShape], crew: Crew) -> list[str]:
    whole = model.job_usage(stages, crew)

    def row(name: str, tasks: int, usage: Usage, size_bytes: int = 0) -> list[str]:
        price = dollars(prices.of_requests(usage), prices.of_requests(whole))
        data = size(size_bytes) if size_bytes else ""
        return [name, f"{tasks:,}" if tasks else "", data, f"{usage.requests:,}", price]

    named = zip(names, stages, strict=True)
    return columns(
        [
            ["Stage", "Tasks", "Data", "Requests", "Cost"],
            *(row(name, s.tasks, model.stage_usage(s, crew), s.size_bytes) for name, s in named),
            row("Between tasks", 0, model.between_tasks(stages, crew)),
            row("Total", sum(shape.tasks for shape in stages), whole),
        ]
    )
