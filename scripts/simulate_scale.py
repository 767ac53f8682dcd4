"""Simulate a large shuffle on a large fleet with AWS's latencies, and meter it.

    python scripts/simulate_scale.py [--workers N] [--slots N] [--terabytes N] [--mb-per-second N]

The compiler, the workers, the protocol, the planners and the publishing are the real ones, on a
virtual clock. Planners are charged the processor time that they take here. Only the bodies of
map and reduce tasks are stubs, which take a modelled time and report modelled segments.
"""

import argparse
import asyncio
import gc
import math
import pickle
import re
import sys
import time
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from random import Random
from types import SimpleNamespace

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from cmr.dataflow import chunks
from cmr.dataflow.builder import Builder, Stream
from cmr.dataflow.flows import Flow
from cmr.dataflow.publish import publish
from cmr.formats.splits import InputFile, Split, label
from cmr.protocol import jobs
from cmr.protocol.records import PLAN, Environment, File, Graph, JobRow, Page, Result, Segment
from cmr.protocol.segments import Parcel
from cmr.services.aws import calls, s3, sqs
from cmr.services.interfaces import Span
from cmr.services.workspace import Workspace
from cmr.settings import Settings
from cmr.shuffle import rounds, spills
from cmr.task.context import Part
from cmr.task.execute import execute
from cmr.worker.attempt import Host
from cmr.worker.supervisor import Worker
from tests.simulator import loop
from tests.simulator.memory import MemoryLedger, MemoryQueues, MemoryStore

URL, OUTPUT = "s3://bucket/workspace", "s3://bucket/output"
BUDGET_BYTES = int(4 * 2**30 * 0.6)  # A slot is one core with 4 GiB.
CONNECTION_BYTES_PER_SECOND = 85e6
RELAY_BYTES_PER_SECOND = CONNECTION_BYTES_PER_SECOND / 2  # In, and then out.
LIMITS = {
    "ledger read units": 3000,
    "ledger write units": 1000,
    "S3 reads": 5500,
    "S3 writes": 3500,
    "messages in flight": 120_000,
    "queue calls": None,
    "S3 reads, whole bucket": None,
    "S3 writes, whole bucket": None,
}
_MEAN_OVER_MEDIAN = 1.5  # And a little for the slowest of a batch.
dice = Random(0)
load = defaultdict(partial(defaultdict, float))
"""By kind and resource, the units in each second."""


def now():
    return asyncio.get_running_loop().time()


def meter(kind, resource, units=1, later=0):
    load[kind, resource][int(now() + later)] += units


def meter_s3(kind, url, units=1, later=0):
    # A prefix is a folder, except that the attempts' random folders count as only 16.
    attempt = re.match(r".*/scratch/[^/]+/[0-9a-f](?=[0-9a-f]{11}/)", url)
    meter(kind, attempt[0] if attempt else url.rpartition("/")[0], units, later)
    meter(f"{kind}, whole bucket", "", units, later)


def latency(median):
    return median * dice.lognormvariate(0, 0.5)


def in_turns(requests, at_once, median):
    """The seconds that so many requests take."""
    return latency(median) + (math.ceil(requests / at_once) - 1) * median * _MEAN_OVER_MEDIAN


class Sqs(MemoryQueues):
    async def _call(self, queue, requests=1):
        meter("queue calls", queue, requests)
        await asyncio.sleep(latency(0.01))

    async def create(self, queue):
        await asyncio.sleep(64 / sqs._CREATIONS_AT_ONCE * 0.05)  # They are asked for 64 at a time.
        await super().create(queue)

    async def send(self, queue, bodies):
        for wave in calls.in_batches(list(bodies), 10 * calls._BATCHES_AT_ONCE):
            await self._call(queue, math.ceil(len(wave) / 10))
            await super().send(queue, wave)

    async def receive(self, queue, limit, **seconds):
        messages = await super().receive(queue, limit, **seconds)
        hidden = load["messages in flight", queue]
        hidden[0] = max(hidden[0], len(self.queues[queue].timers) if queue in self.queues else 0)
        await self._call(queue)
        return messages

    async def hide(self, queue, message, seconds):
        await self._call(queue)
        await super().hide(queue, message, seconds)

    async def acknowledge(self, queue, messages):
        await self._call(queue)
        await super().acknowledge(queue, messages)


class DynamoDb(MemoryLedger):
    async def get(self, keys):
        parsing = 30e-6 * len(keys)
        await asyncio.sleep(in_turns(len(keys) / 100, calls._BATCHES_AT_ONCE, 0.01) + parsing)
        texts = await super().get(keys)
        for key, text in zip(keys, texts, strict=True):
            meter("ledger read units", key.group, len(text or "") // 4096 + 1)
        return texts

    async def swap(self, key, old, new):
        await asyncio.sleep(latency(0.01))
        meter("ledger write units", key.group, len(new) // 1024 + 1)
        return await super().swap(key, old, new)

    async def add(self, key, member):
        await asyncio.sleep(latency(0.01))
        meter("ledger write units", key.group)
        return await super().add(key, member)

    async def members(self, keys):
        await asyncio.sleep(latency(0.01))
        for key in keys:
            meter("ledger read units", key.group)
        return await super().members(keys)

    async def rows(self, group):
        await asyncio.sleep(latency(0.01))
        rows = await super().rows(group)
        meter("ledger read units", group, sum(map(len, rows.values())) // 4096 + 1)
        return rows


class S3:
    """One process's client. It lets time pass for the processor too, when `timed`."""

    files = MemoryStore()
    piece_bytes = chunks.piece_bytes(SimpleNamespace(budget_bytes=BUDGET_BYTES))

    def __init__(self, timed=False):
        self._resumed = time.process_time() if timed else None

    def wait(self, seconds=0, work=None):
        thought = time.process_time() - self._resumed if self._resumed else 0
        loop.block_on(asyncio.sleep(seconds + thought))
        result = work and loop.block_on(work)
        self._resumed = self._resumed and time.process_time()
        return result

    def _transfer(self, kind, sizes, overlapping=False):
        alone = max(sizes.values(), default=0) / CONNECTION_BYTES_PER_SECOND
        shared = sum(sizes.values()) / (4 * CONNECTION_BYTES_PER_SECOND)
        seconds = in_turns(len(sizes), s3._REQUESTS_AHEAD, 0.03) + max(alone, shared)
        began = now()
        self.wait()
        seconds = max(0, seconds - overlapping * (now() - began))
        for number, url in enumerate(sizes):
            meter_s3(kind, url, later=seconds * number / len(sizes))
        self.wait(seconds)

    def get_all(self, spans):
        """As the real client does, it fetches one batch while its caller parses the one before."""
        for number, batch in enumerate(calls.in_batches(list(spans), s3._REQUESTS_AHEAD)):
            found = {span.url: self.files.get(span) for span in batch}
            sizes = {url: len(data) for url, data in found.items()}
            self._transfer("S3 reads", sizes, overlapping=number > 0)
            yield from found.values()

    def get(self, span):
        return next(self.get_all([span]))

    def put_all(self, files):
        files = dict(files)
        self._transfer("S3 writes", {url: len(data) for url, data in files.items()})
        for url, data in files.items():
            self.files.put(url, data)

    def put(self, url, data):
        self.put_all([(url, data)])

    def copy(self, source, target):
        meter_s3("S3 writes", target)
        self.wait(
            latency(0.03) + ("part-" in target) * self.piece_bytes / CONNECTION_BYTES_PER_SECOND
        )
        self.files.copy(source, target)

    def delete(self, urls):
        for batch in calls.in_batches(list(urls), 1000):
            for url in batch:
                meter_s3("S3 writes", url)
            self.wait(latency(0.03) + 0.0003 * len(batch))
            self.files.delete(batch)

    def delete_folder(self, folder):
        self.wait(latency(0.06))

    def stat(self, url):
        self.wait(latency(0.03))
        return self.files.stat(url)

    def walk(self, folder):
        self.wait(latency(0.03))
        return self.files.walk(folder)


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
        builder.access.store.put(builder.paths.programs, pickle.dumps(builder.programs))
        self.work_seconds, self.segments = {}, Counter()
        self.spans = defaultdict(lambda: [math.inf, 0])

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
        reads["s3://bucket/input"] = input_bytes / (8 << 20)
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


async def simulate(options):
    workspace = Workspace(URL, Sqs(), DynamoDb(), S3(), now=now, random=dice)
    model = await loop.run_blocking(partial(Model, options, workspace))
    running = []
    for number in range(options.workers):  # Hosts come up over half a minute, before the job.
        host = Host(f"worker-{number}", model, options.slots, 30, BUDGET_BYTES)
        running.append(asyncio.create_task(Worker(workspace, host, poll_seconds=2).run()))
        await asyncio.sleep(30 / options.workers)
    row = JobRow(id=model.builder.job, name="scale", created=now())
    environment = Environment(python="", engine="")
    await jobs.create(workspace, row, Graph(stages=model.builder.stages, environment=environment))
    await jobs.start(workspace, row.id)
    while row.state == "running":
        for worker in filter(asyncio.Task.done, running):
            worker.result()
        await asyncio.sleep(2)
        row = await jobs.get(workspace, row.id)
    assert row.state == "succeeded", row.failure
    return report(options, model, row)


def report(options, model, row):
    tasks = Counter(task.stage for task in model.work_seconds if task.number != PLAN)
    print(f"Simulated: {vars(options)}")
    for number, stage in enumerate(model.builder.stages):
        planning, working = (model.spans.get((number, flag), (0, 0)) for flag in (False, True))
        print(
            f"  {stage.name:10} {tasks[number]:7,} tasks, {model.segments[number]:10,} segments:"
            f" {planning[1] - planning[0]:5.1f} s to plan, {working[1] - working[0]:6.1f} s to run"
        )
    seconds = row.ended - row.created
    busy = sum(model.work_seconds.values()) / (options.workers * options.slots * seconds)
    print(f"It took {seconds:.0f} s. Slots were busy with attempts that won for {busy:.1%} of it.")
    within = True
    for kind, limit in LIMITS.items():
        peak, resource = max(
            (max(c.values(), default=0), r) for (k, r), c in load.items() if k == kind
        )
        print(f"  {kind:24} peak {peak:8,.0f} of {limit or 'no limit':>8}  {resource}")
        within &= peak <= (limit or math.inf)
    return within and busy >= 0.8


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Simulate a large shuffle on a large fleet.")
    parser.add_argument("--workers", type=int, default=1000)
    parser.add_argument("--slots", type=int, default=2)
    parser.add_argument("--terabytes", type=float, default=10)
    parser.add_argument("--mb-per-second", type=float, default=20, help="of map and of reduce")
    gc.set_threshold(200_000, 10, 1 << 30)  # No planner should be charged for the whole heap.
    Page.load = lru_cache(maxsize=None)(Page.load)  # They share one copy of each.
    sys.exit(not loop.run(simulate(parser.parse_args())))
