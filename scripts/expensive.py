"""Measure how well dear calls are shared out, with real workers. The calls only wait.

    python -m scripts.expensive [busy join rate kill slow] [--emulator moto]

It exits with 1 if a target is missed.
"""

import argparse
import asyncio
import os
import sys
import tempfile
import threading
import time
from bisect import bisect_left
from collections import Counter
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median

import polars as pl

import cmr
import gridbatch_ops as gb
from cmr.client.session import session
from cmr.protocol import jobs, presence
from scripts.soak import Processes, temporary_workspace

LATENCY_SECONDS = 0.2
WINDOW_SECONDS = 5


def add_workers(processes, count, slots=1, **variables):
    for _ in range(count):
        started = processes.start("-m", "cmr", "worker", "--slots", str(slots), **variables)
    while len(session().call(presence.live_workers)) < len(processes.alive()):
        time.sleep(0.05)
    return started


def prompts(folder, count):
    pl.DataFrame({"n": range(count)}).write_parquet(path := f"{folder}/prompts-{count}.parquet")
    return gb.read_parquet(path)


def sleeping(log):
    def call(row):
        began = time.time()
        time.sleep(0.1 * float(os.environ.get("SLOWNESS", "1")))
        with open(log, "a") as calls:
            calls.write(f"{row['n']} {os.environ.get('WORKER', '-')} {began}\n")
        return row

    return call


def seconds_of(table, count):
    assert table.collect()["n"].to_list() == list(range(count))
    row = session().call(jobs.get, cmr.last_job().id)
    return row.ended - row.created


def logged(log):
    return [line.split() for line in Path(log).read_text().splitlines()]


def busy(processes, folder):
    add_workers(processes, 2, slots=2)
    seconds = seconds_of(prompts(folder, 2400).map(sleeping(log := f"{folder}/busy")), 2400)
    share, calls = 2400 * 0.1 / 4 / seconds, len(logged(log))
    print(f"busy: {seconds:.1f} s, {share:.1%} of four slots, {calls:,} calls for 2,400 records")
    return share >= 0.9 and calls == 2400


def join(processes, folder):
    def late():
        started.append(time.time())
        add_workers(processes, 1, WORKER="late")

    add_workers(processes, 2, slots=2)
    started, joining = [], threading.Timer(25, late)
    joining.start()
    seconds_of(prompts(folder, 2000).map(sleeping(log := f"{folder}/join")), 2000)
    waited = min(float(at) for _, worker, at in logged(log) if worker == "late") - started[0]
    print(f"join: its first call came {waited:.1f} s after its command, {len(logged(log)):,} calls")
    return waited <= 5 and len(logged(log)) == 2000


def slow(processes, folder):
    cmr.configure(split_bytes=250)
    items = cmr.from_items({"n": n} for n in range(400)).repartition(4)
    table, times = gb.from_dataset(items.map(sleeping(f"{folder}/slow"))), []
    for count, slowness in ((3, "1"), (1, "10")):
        add_workers(processes, count, SLOWNESS=slowness)
        times.append(median(seconds_of(table, 400) for _ in range(3)))
    cmr.configure(split_bytes=None)
    print(f"slow: {times[0]:.1f} s on three, {times[1]:.1f} s with it, {times[1] / times[0]:.2f}")
    return times[1] <= 1.3 * times[0]


class Api:
    """A mock on the loopback address, which notes when each call arrives."""

    def __init__(self):
        self.arrivals, self._loop = [], asyncio.new_event_loop()
        starting = asyncio.start_server(self._answer, "127.0.0.1", 0, backlog=4096)
        self.port = self._loop.run_until_complete(starting).sockets[0].getsockname()[1]
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    async def _answer(self, reader, writer):
        self.arrivals.append((await reader.readline(), time.monotonic()))
        await asyncio.sleep(LATENCY_SECONDS)
        writer.close()

    def labelled(self, table, per_second):
        port = self.port

        async def label(row):
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            writer.write(b"%d\n" % row["n"])
            await reader.read()
            writer.close()
            return row

        return table.map(label, concurrency=100, calls_per_second=per_second)


def rate(processes, folder, per_second=400):
    add_workers(processes, 3)
    seconds = seconds_of((api := Api()).labelled(prompts(folder, 20_000), per_second), 20_000)
    times = sorted(at for _, at in api.arrivals)
    most = max(bisect_left(times, at + WINDOW_SECONDS) - n for n, at in enumerate(times))
    reached, peak = 20_000 / seconds / per_second, most / WINDOW_SECONDS / per_second
    print(f"rate: {reached:.1%} of {per_second} a second, {peak:.1%} at most, {len(times):,} calls")
    return reached >= 0.9 and peak <= 1.1 and len(times) == 20_000


def kill(processes, folder, per_second=200):
    threading.Timer(33, add_workers(processes, 3).kill).start()
    seconds_of((api := Api()).labelled(prompts(folder, 20_000), per_second), 20_000)
    first_times, again = {}, Counter(line for line, _ in api.arrivals)
    for line, at in api.arrivals:
        first_times.setdefault(line, at)
    repeated = [at for line, at in first_times.items() if again[line] > 1]
    span = max(repeated) - min(repeated) if repeated else 0
    print(f"kill: {len(repeated):,} calls were repeated, first made within {span:.1f} s")
    return span <= 30


def main():
    checks = {check.__name__: check for check in (busy, join, rate, kill, slow)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checks", nargs="*", default=list(checks))
    parser.add_argument("--emulator", choices=["moto", "ministack"])
    options, missed = parser.parse_args(), False
    with ExitStack() as stack:
        temporary_workspace(stack, options.emulator)
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        for name in options.checks:
            with closing(Processes()) as processes:
                missed |= not checks[name](processes, folder)
    return missed


if __name__ == "__main__":
    sys.exit(main())
