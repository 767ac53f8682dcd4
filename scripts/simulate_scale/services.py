"""SQS, DynamoDB and S3 in memory, with AWS's latencies and a meter on each of their limits."""

import asyncio
import math
import re
import time
from collections import defaultdict
from functools import partial
from random import Random

from cmr.services.aws import calls, s3, sqs
from cmr.services.interfaces import Store
from scripts.simulate_scale.job import PIECE_BYTES
from tests.simulator import loop
from tests.simulator.memory import MemoryLedger, MemoryQueues, MemoryStore

CONNECTION_BYTES_PER_SECOND = 85e6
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


def meter_s3_reads(by_prefix, seconds, share=1):
    """That share of them, spread evenly over the seconds to come."""
    start, stop = now(), now() + seconds
    moments = range(int(start), math.ceil(stop))
    parts = [(at, share * (min(at + 1, stop) - max(at, start)) / seconds) for at in moments]
    counts = [(load["S3 reads", prefix], count) for prefix, count in by_prefix.items()]
    for by_second, count in [
        *counts,
        (load["S3 reads, whole bucket", ""], sum(by_prefix.values())),
    ]:
        for at, part in parts:
            by_second[at] += count * part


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

    async def send(self, queue, bodies, group=""):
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


class S3(Store):
    """One process's client. It lets time pass for the processor too, when `timed`."""

    files = MemoryStore()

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
            found = list(map(self.files.get, batch))
            sizes = {span.url: len(data) for span, data in zip(batch, found, strict=True)}
            self._transfer("S3 reads", sizes, overlapping=number > 0)
            yield from found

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
        self.wait(latency(0.03) + ("part-" in target) * PIECE_BYTES / CONNECTION_BYTES_PER_SECOND)
        self.files.copy(source, target)

    def delete(self, urls):
        for batch in calls.in_batches(list(urls), 1000):
            for url in batch:
                meter_s3("S3 writes", url)
            self.wait(latency(0.03) + 0.0003 * len(batch))
            self.files.delete(batch)

    def delete_version(self, entry):
        self.delete([entry.url])

    def delete_folder(self, folder):
        self.wait(latency(0.06))

    def stat(self, url):
        meter_s3("S3 reads", url)
        self.wait(latency(0.03))
        entry = self.files.stat(url)
        # A part file is held as no bytes.
        return entry._replace(size=PIECE_BYTES) if entry and "/part-" in url else entry

    def walk(self, folder):
        self.wait(latency(0.03))
        return self.files.walk(folder)
