"""The job, as the real compiler shapes it, and what its map and reduce tasks would commit."""

import math
import pickle
import sys
from array import array
from typing import NamedTuple

import polars as pl

import cmr
from cmr.connectors.folder import FolderWriter
from cmr.connectors.submission import Submission
from cmr.execute.shuffle import Shape
from cmr.formats.writing import text_format
from cmr.lowering.compiler import compile_plan
from cmr.plan.nodes import Write
from cmr.protocol.names import JobPaths
from cmr.protocol.records import Environment, File, Graph, MapOutput, Result, Spill
from cmr.services.interfaces import Entry
from cmr.settings import Settings
from cmr.shuffle.reading import ShuffleInput
from cmr.shuffle.spills import Target
from cmr.task.files import piece_bytes_within
from cmr.task.sizing import spill_bytes

URL, INPUT, OUTPUT = "s3://bucket/workspace", "s3://bucket/input", "s3://bucket/output"
JOB = "000000-000000-0000000000"
PATHS = JobPaths(URL, JOB)
BUDGET_BYTES = int(4 * 2**30 * 0.6)  # A slot is one core with 4 GiB.
FILE_BYTES = 512 << 20
PIECE_BYTES = piece_bytes_within(BUDGET_BYTES)
ROW_BYTES = 100
_SCHEMAS = pickle.dumps([pl.Schema({"k": pl.String, "v": pl.String})])


def file_count(options):
    return math.ceil(options.terabytes * 1e12 / FILE_BYTES)


def input_files(options):
    for number in range(file_count(options)):
        yield Entry(f"{INPUT}/part-{number:06}.txt", FILE_BYTES, f"{number:032x}", 0)


def submit(access, options):
    """List the input, compile the job, and store what its tasks read."""

    def by_prefix(line):
        yield line[:10], line[10:]

    def rejoined(prefix, rests):
        return (prefix + rest for rest in rests)

    settings = Settings(workspace=URL, memory_bytes=BUDGET_BYTES)
    job = Submission(access, settings, JOB, options.workers * options.slots)
    lines = cmr.read_text(INPUT).map_reduce(by_prefix, rejoined)
    writer = FolderWriter.of(OUTPUT, text_format(None), overwrite=False)
    compiled = compile_plan([Write((lines.node,), writer)], job)
    for check in job.checks:
        check()
    graph = Graph(stages=compiled.graph_stages(), environment=Environment(python="", engine=""))
    programs = pickle.dumps((sys.argv, [lowered.program for lowered in compiled.stages.all]))
    job.put_files({PATHS.programs: programs, PATHS.graph: graph.dump().encode()})
    return graph


class Work(NamedTuple):
    """One map or reduce task. No step shrinks the data, and keys are spread evenly."""

    size_bytes: int
    input: ShuffleInput | None = None
    schemas: object = None
    target: Target | None = None
    shares: list[int] | None = None
    """What each partition of the target gets, in proportion."""

    @property
    def spill_sizes(self):
        full, rest = divmod(self.size_bytes, most := spill_bytes(BUDGET_BYTES, remote=True))
        return [most] * full + [rest] * bool(rest)

    def result(self, attempt):
        size, rows = self.size_bytes, self.size_bytes // ROW_BYTES
        if self.target is None:
            files = [
                File("", f"{PATHS.attempt_folder(attempt)}/chunk-{n}", PIECE_BYTES, rows)
                for n in range(math.ceil(size / PIECE_BYTES))
            ]
            return Result(files=files, metrics={"output_bytes": size, "output_records": rows})
        count, each = self.target.partitions, size / sum(self.shares)
        filled = ((1 << count) - 1).to_bytes(-(-count // 8), "little")
        spills = [Spill(filled, cuts=1) for _ in self.spill_sizes]
        output = MapOutput(
            attempt=attempt,
            first=self.target.first,
            packed_sizes=array("f", [each * share for share in self.shares]).tobytes(),
            spills=spills,
        )
        sent = count * len(spills)
        metrics = {"shuffle_bytes": size, "shuffle_records": rows, "segments_sent": sent}
        return Result(shuffled=output, note=_SCHEMAS, metrics=metrics)


def work_of(request, options):
    """From the part that the real planner gave the task."""
    total_bytes, tasks = file_count(options) * FILE_BYTES, request.task_count
    match pickle.loads(request.part):
        case _, _, Shape(count, fan, None):
            return Work(total_bytes // tasks, target=Target(0, count, fan), shares=[1] * count)
        case _, _, Shape(count, _, (width, groups, bands)):
            target = Target(request.task.number * bands // tasks * groups, groups)
            shares = [min(width, count - group * width) for group in range(groups)]
            return Work(total_bytes // tasks, target=target, shares=shares)
        case (input, schemas), Target() as target, count:
            ((source, _),) = input.winners
            size = total_bytes * target.partitions // count // (tasks // source.partitions)
            return Work(size, input, schemas, target, [1] * target.partitions)
        case input, schemas:
            return Work(total_bytes // tasks, input, schemas)
