"""Every worker's runner: real planners and publishing, and stubs for map and reduce tasks."""

import asyncio
import math
import pickle
from collections import Counter, defaultdict
from functools import cache, partial

from cmr.formats.blocks import request_bytes
from cmr.protocol import segments
from cmr.protocol.records import PLAN, Result
from cmr.services.aws import s3
from cmr.services.interfaces import Span
from cmr.task.execute import execute
from scripts.simulate_scale.job import BUDGET_BYTES, INPUT, PATHS, ROW_BYTES, URL, work_of
from scripts.simulate_scale.services import (
    CONNECTION_BYTES_PER_SECOND,
    S3,
    dice,
    latency,
    meter_s3,
    meter_s3_reads,
    now,
)
from tests.simulator import loop

RELAY_BYTES_PER_SECOND = CONNECTION_BYTES_PER_SECOND / 2  # In, and then out.


class Link:
    url = URL

    def __init__(self, workspace, store):
        self._workspace, self.store = workspace, store

    def call(self, function, /, *args, **kwargs):
        return self.store.wait(work=function(self._workspace, *args, **kwargs))


class Runner:
    jobs = ()

    def __init__(self, options, graph):
        self._options, self._stages = options, graph.stages
        self.work_seconds, self.segments = {}, Counter()
        self.spans = defaultdict(lambda: [math.inf, 0])
        """By stage, from the start of its first task to the end of its last, planner apart."""
        self._partitions = {}

    async def release(self, job):
        pass

    async def prepare(self, workspace, environment):
        return None

    async def run(self, request, listener):
        task, began = request.task, now()
        if task.number == PLAN or self._stages[task.stage].publishes:
            store = S3(timed=task.number == PLAN)
            answer = await loop.run_blocking(partial(self._execute, request, listener, store))
        else:
            answer = await self._stub(request, listener)
        if task not in self.work_seconds:
            self.work_seconds[task] = now() - began
            self.segments[task.stage] += answer.metrics.get("segments_sent", 0)
            if task.number == PLAN:
                self._partitions[task.stage] = answer.plan.partitions
            else:
                span = self.spans[task.stage]
                span[:] = min(span[0], began), now()
        return answer

    def _execute(self, request, listener, store):
        answer = execute(request, Link(listener.workspace, store))
        assert isinstance(answer, Result), answer
        store.wait()
        return answer

    async def _stub(self, request, listener):
        work = work_of(request, self._options)
        relays = work.input and work.target
        speed = RELAY_BYTES_PER_SECOND if relays else self._options.mb_per_second * 1e6
        seconds = work.size_bytes / speed * dice.lognormvariate(0, 0.1)
        meter_s3("S3 reads", PATHS.programs)  # At most: a process keeps them.
        if work.input:
            await self._read_shuffle(work, seconds, request, listener)
        else:
            meter_s3_reads({INPUT: work.size_bytes / request_bytes(BUDGET_BYTES)}, seconds)
        result = work.result(request.attempt)
        if work.target:
            for number, size in enumerate(work.spill_sizes):
                await asyncio.sleep(seconds * size / work.size_bytes)
                meter_s3("S3 writes", PATHS.spill(request.attempt, number))
                if segments.queue_count(self._partitions[request.task.stage]):
                    await listener.on_segments(_cut((request.attempt, number), size, work.target))
        else:
            await asyncio.sleep(seconds)
            for file in result.files:
                meter_s3("S3 writes", file.url)
                S3.files.put(file.url, b"")
        return result

    async def _read_shuffle(self, work, seconds, request, listener):
        """The requests of `read_slice`: lists of winners, the queue or the indexes, segments."""
        stage, slice, winners, _ = work.input
        ((target, shared),) = winners
        for url in filter(None, (work.schemas.url, shared.url)):  # At most, as above.
            meter_s3("S3 reads", url)
            await asyncio.sleep(latency(0.03))
        spills, reads = _spills_of(shared)
        lacking = reads
        if slice.alone and request.is_first:
            wanted = {slice.start // target.fan: spills}
            queued = await segments.drain(listener.workspace, request.task.job, stage, wanted)
            lacking = reads - _by_prefix(segment.spill for segment in queued)
        requests = reads + lacking  # An index is read shortly before its segment.
        opening_seconds = sum(latency(0.03) for some in (lacking, reads) if some)
        if self._options.bunched:
            ahead = min(s3._REQUESTS_AHEAD, s3._BYTES_AHEAD * len(spills) / work.size_bytes)
            early = 2 * ahead + s3._REQUESTS_AHEAD if lacking else ahead
            share = min(early / requests.total(), 1)
            meter_s3_reads(requests, opening_seconds, share)
            meter_s3_reads(requests, seconds / 2 if work.target else seconds, 1 - share)
        else:
            meter_s3_reads(requests, seconds)
        await asyncio.sleep(opening_seconds)


@cache
def _spills_of(shared):
    winners = pickle.loads(shared.data or S3.files.get(Span(shared.url)))
    spills = {(attempt, number) for attempt, made in winners for number in range(len(made))}
    return spills, _by_prefix(spills)


def _by_prefix(spills):
    return Counter(PATHS.attempt_folder(attempt[0]) for attempt, _ in spills)


def _cut(spill, size, target):
    each = size // target.partitions
    return [
        segments.Segment(target.first + n, spill, n * each, (n + 1) * each, each // ROW_BYTES)
        for n in range(target.partitions)
    ]
