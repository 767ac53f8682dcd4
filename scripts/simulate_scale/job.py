"""The job: real planners and publishing, and stubs for the bodies of map and reduce tasks."""

import asyncio
import math
import pickle
import sys
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import partial

from cmr.dataflow.builder import Builder, Stream
from cmr.dataflow.flows import Flow

from cmr.connectors.folder import publish
from cmr.formats.blocks import request_bytes
from cmr.formats.splits import InputFile, Split, label
from cmr.protocol.records import PLAN, File, Result, Segment
from cmr.protocol.segments import Parcel
from cmr.services.interfaces import Span
from cmr.settings import Settings
from cmr.shuffle import rounds, spills
from cmr.task.context import Part
from cmr.task.execute import execute
from scripts.simulate_scale.services import (
    BUDGET_BYTES,
    CONNECTION_BYTES_PER_SECOND,
    S3,
    dice,
    load,
    meter_s3,
    now,
)
from tests.simulator import loop

URL, OUTPUT = "s3://bucket/workspace", "s3://bucket/output"
RELAY_BYTES_PER_SECOND = CONNECTION_BYTES_PER_SECOND / 2  # In, and then out.


class Link:
    url = URL

    def __init__(self, workspace, store):
        self._workspace, self.store = workspace, store

    def call(self, function, /, *args, **kwargs):
        return self.store.wait(work=function(self._workspace, *args, **kwargs))


@dataclass
class Input(Flow):
    splits: int

    def plan(self, task):
        urls = (f"s3://bucket/input/part-{number:06}.txt" for number in range(self.splits))
        shares = ([Split(InputFile(url, Span(url, version="0" * 32), 1 << 29))] for url in urls)
        return [Part(splits, label(splits)) for splits in shares]

    def read(self, detail, task):
        raise NotImplementedError

    def explain(self):
        return ["read the input"]


class Model:
    """The job, as the compiler shapes it, and the runner of every worker."""

    def __init__(self, options, workspace):
        self.total_bytes, self._speed = int(options.terabytes * 1e12), options.mb_per_second * 1e6
        slots = options.workers * options.slots
        settings = Settings(workspace=URL, memory_bytes=BUDGET_BYTES)
        self.builder = builder = Builder(Link(workspace, S3()), settings, "000000-000000-0", slots)
        splits = math.ceil(self.total_bytes / builder.split_bytes(self.total_bytes))
        self._partitions = builder.partitions(self.total_bytes)
        stream = Stream(Input(splits), self.total_bytes, parts=splits)
        shuffled = rounds.shuffle(builder, stream, len, self._partitions, "by key")
        self._relay = getattr(builder.programs[0].route, "relay", None)
        publish(builder, shuffled, OUTPUT, ".jsonl", overwrite=False)
        builder.finish()
        builder.access.store.put(builder.paths.programs, pickle.dumps((sys.argv, builder.programs)))
        self.work_seconds, self.segments = {}, Counter()
        self.spans = defaultdict(lambda: [math.inf, 0])

    jobs = ()

    async def release(self, job):
        pass

    async def prepare(self, workspace, environment):
        return None

    async def run(self, request, listener):
        task, began = request.task, now()
        if task.number == PLAN or self.builder.stages[task.stage].publishes:
            store = S3(timed=task.number == PLAN)
            answer = await loop.run_blocking(partial(self._execute, request, listener, store))
        else:
            answer = await self._stub(request, listener)
        if task not in self.work_seconds:
            self.work_seconds[task] = now() - began
            self.segments[task.stage] += sum(map(len, answer.segments.values()))
            span = self.spans[task.stage, task.number != PLAN]
            span[:] = min(span[0], began), now()
        return answer

    def _execute(self, request, listener, store):
        answer = execute(request, Link(listener.workspace, store))
        assert isinstance(answer, Result), answer
        store.wait()
        return answer

    async def _stub(self, request, listener):
        stage, paths = self.builder.stages[request.task.stage], self.builder.paths
        wanted = [segment for segments in request.wanted.values() for segment in segments]
        size = (
            sum(s.size for s in wanted) if stage.reduces else self.total_bytes // request.task_count
        )
        speed = RELAY_BYTES_PER_SECOND if stage.reduces and stage.partitions else self._speed
        seconds = size / speed * dice.lognormvariate(0, 0.1)
        meter_s3("S3 reads", paths.programs)  # At most: a process keeps them.
        self._meter_reads(wanted, size * (not stage.reduces), seconds)
        if not stage.partitions:
            await asyncio.sleep(seconds)
            return self._write(request, size)
        made, count = defaultdict(list), math.ceil(size / spills.spill_bytes(BUDGET_BYTES, URL))
        for spill in range(count):
            await asyncio.sleep(seconds / count)
            parcels = self._cut(request, spill, size // count)
            meter_s3("S3 writes", paths.spill(request.attempt, spill))
            await listener.on_parcels(parcels)
            for parcel in parcels:
                made[parcel.partition].append(parcel.segment)
        return Result(segments=made, note=pickle.dumps([]))

    def _meter_reads(self, segments, input_bytes, seconds):
        """Spread over the task, since it reads only a little ahead."""
        firsts = Counter(segment.attempt[0] for segment in segments)
        reads = {f"{self.builder.paths.scratch}/{first}": n for first, n in firsts.items()}
        reads["s3://bucket/input"] = input_bytes / request_bytes(BUDGET_BYTES)
        totals = [(load["S3 reads", prefix], count) for prefix, count in reads.items()]
        totals.append((load["S3 reads, whole bucket", ""], sum(reads.values())))
        moments = range(int(now()), int(now()) + math.ceil(seconds))
        for by_second, count in totals:
            for moment in moments:
                by_second[moment] += count / len(moments)

    def _cut(self, request, spill, size):
        relay, number = self._relay, request.task.number
        if relay is None:
            partitions = range(self._partitions)
        elif request.task.stage == 0:
            band = number * relay.bands // request.task_count
            partitions = range(band, relay.groups * relay.bands, relay.bands)
        else:
            first = number // relay.bands * relay.fan
            partitions = range(first, min(first + relay.fan, self._partitions))
        each = size // max(len(partitions), 1)
        return [
            Parcel(p, Segment(number, request.attempt, spill, n * each, each, each // 100), None)
            for n, p in enumerate(partitions)
        ]

    def _write(self, request, size):
        folder = self.builder.paths.attempt_folder(request.attempt)
        urls = [f"{folder}/chunk-{n}" for n in range(math.ceil(size / S3.piece_bytes))]
        for url in urls:
            meter_s3("S3 writes", url)
            S3.files.put(url, b"")
        return Result(files=[File("", url, S3.piece_bytes, size // 100) for url in urls])
