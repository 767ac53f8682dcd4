"""Soak the engine with real processes.

    python -m scripts.soak kills [--jobs 100] [--emulator ministack] [--seed 0]
    python -m scripts.soak straggler [--runs 3]

`kills` runs jobs while workers, task processes and submitters are killed, frozen and added at
random, and checks every record and counter. Several scripts run at once, and their functions fork.
Their records are slow and their tasks few, so that tasks split.
`straggler` times a job on three workers, and again
with a fourth that is ten times slower. Its tasks sleep, so the number of cores does not matter.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from random import Random, SystemRandom
from statistics import median

import psutil

import cmr
from cmr.client.session import close_sessions, in_background, session
from cmr.formats.output_folders import files_in, finished_output, writer_of
from cmr.protocol import jobs, presence
from cmr.protocol.view import JobView
from cmr.services.interfaces import Span
from scripts.emulators import EMULATORS

RECORDS, COPIES = 600, 3
LEASE_SECONDS = 1.5
PATIENCE_SECONDS = 600
WORKER = ("-m", "cmr", "worker", "--slots", "1")


def soak_job(is_random):
    """Two rounds. Each copy of each record must come out once, with the mark that was counted."""
    script = os.environ["SOAK_SCRIPT"]

    def spread(number):
        time.sleep(0.006)
        # Only a shared worker has no such variable.
        assert os.environ.get("SOAK_SCRIPT", script) == script, "It ran in another script's slot."
        if number % 150 == 7 and not os.fork():
            if number % 300 == 7:
                sys.exit()
            return  # This copy goes on with the task, one record short.
        dice = SystemRandom() if is_random else Random(number)
        for copy in range(COPIES):
            mark = dice.randrange(1 << 40)
            cmr.increment("marks", mark)
            yield dice.randrange(50), (number, copy, mark)

    def unpack(key, values):
        for value in values:
            cmr.increment("relayed")
            yield value

    def by_number(value):
        time.sleep(0.002)
        yield value[0], value[1:]

    def gather(number, values):
        cmr.increment("records")
        yield number, sorted(values)

    cmr.configure(split_bytes=2000)
    first = cmr.from_items(range(RECORDS)).map_reduce(spread, unpack, partitions=2)
    return first.map_reduce(by_number, gather, partitions=3)


def check(job, folder, is_random):
    store = session().store
    parts = [entry.url for entry in store.walk(folder) if "/part-" in entry.url]
    listed = finished_output(store, files_in(store, folder))
    assert sorted(parts) == [f"{folder}/{name}" for name in listed.files]
    assert writer_of(store, folder) == job.id
    records = sorted(
        json.loads(line) for url in parts for line in store.get(Span(url)).splitlines()
    )
    copies = [(number, copy) for number, values in records for copy, _ in values]
    assert copies == [(number, copy) for number in range(RECORDS) for copy in range(COPIES)]
    marks = sum(mark for _, values in records for _, mark in values)
    assert job.counters == {"marks": marks, "relayed": RECORDS * COPIES, "records": RECORDS}
    if not is_random:
        for number, values in records:
            dice = Random(number)
            assert [m for _, m in values] == [
                (dice.randrange(1 << 40), dice.randrange(50))[0] for _ in values
            ]


def task_processes(worker):
    return [process for server in worker.children() for process in server.children()]


class Processes:
    """Only ever signals processes that it started, and their children."""

    def __init__(self):
        self.started, self.frozen = [], {}
        self.log = tempfile.TemporaryFile("a+")  # noqa: SIM115

    def start(self, *args, **variables):
        process = psutil.Popen(
            [sys.executable, *args], env=os.environ | variables, stderr=self.log, stdout=self.log
        )
        self.started.append(process)
        return process

    def alive(self):
        self.started = [process for process in self.started if process.poll() is None]
        return self.started

    def freeze(self, process, seconds):
        for member in (process, *process.children(recursive=True)):
            member.suspend()
            self.frozen[member] = time.monotonic() + seconds

    def thaw(self):
        for process in [p for p, until in self.frozen.items() if until < time.monotonic()]:
            del self.frozen[process]
            with suppress(psutil.NoSuchProcess):
                process.resume()

    def close(self):
        for process in self.alive():
            process.kill()
            process.wait()
        self.frozen = dict.fromkeys(self.frozen, 0)  # Or they could not see that they are orphans.
        self.thaw()


class Chaos:
    def __init__(self, processes, seed):
        self._processes, self._random = processes, Random(seed)
        self._joined = set()
        self.done = Counter()

    def strike_until(self, kills):
        """Picks on processes that have joined, since one that is starting has nothing to lose."""
        pids = {int(w.id.split("-")[-2]) for w in session().call(presence.live_workers)}
        self._joined |= {process for process in self._processes.alive() if process.pid in pids}
        while self.kills < kills:
            victims = [p for p in self._processes.alive() if p in self._joined]
            if not victims:
                return
            self._strike(victims)

    def _strike(self, victims):
        victim = self._random.choice(victims)
        kinds = {"kill": 12, "kill all": 1, "kill a task process": 2, "terminate": 2, "freeze": 3}
        kinds["kill a fork server"] = 1
        (kind,) = self._random.choices(list(kinds), list(kinds.values()))
        with suppress(psutil.NoSuchProcess):
            if kind == "freeze":
                self._processes.freeze(victim, self._random.uniform(0.1, 3 * LEASE_SECONDS))
                self.done["freezes"] += 1
            elif kind == "terminate":
                victim.terminate()
                self.done["SIGTERM"] += 1
            elif kind == "kill a task process":
                self._kill(task_processes(victim), "task processes")
            elif kind == "kill a fork server":
                self._kill(victim.children(), "fork servers")
            else:
                for process in victims if kind == "kill all" else [victim]:
                    self._kill([process], "workers" if "worker" in process.args else "submitters")

    def _kill(self, processes, what):
        for process in (p for p in processes if p.status() != psutil.STATUS_ZOMBIE):
            process.send_signal(signal.SIGKILL)
            with suppress(psutil.NoSuchProcess):
                while process.status() != psutil.STATUS_ZOMBIE:  # So that none is counted twice.
                    time.sleep(0.005)
            self.done[f"SIGKILL of {what}"] += 1

    @property
    def kills(self):
        return sum(count for what, count in self.done.items() if what.startswith("SIGKILL"))


def soak(options, processes, output):
    chaos = Chaos(processes, options.seed)
    for first in range(0, options.jobs, options.at_once):
        numbers = range(first, min(first + options.at_once, options.jobs))
        folders = {f"{output}/{number % options.at_once}": number % 2 for number in numbers}
        ended = see_through(folders, processes, chaos, numbers.stop * options.kills_per_job)
        for folder, job in ended.items():
            check(job, folder, folders[folder])
            commits = in_background(session().call(JobView.open, job.id).commits()).result()
            chaos.done["splits"] += sum(bool(commit.children) for commit in commits)
        print(f"{numbers.stop} jobs exact, {chaos.kills} kills: {dict(chaos.done)}", flush=True)


def see_through(folders, processes, chaos, kills_wanted):
    """Run one job for each folder, striking as they make progress. Returns them by folder."""
    earlier = {row.id for row in session().call(jobs.all_jobs)}
    for folder, is_random in folders.items():
        processes.start(
            "-m",
            "scripts.soak",
            "submit",
            folder,
            str(is_random),
            CMR_SLOTS="1",
            SOAK_SCRIPT=folder,
        )
    deadline, kills_before = time.monotonic() + PATIENCE_SECONDS, chaos.kills
    while time.monotonic() < deadline:
        time.sleep(0.1)
        processes.thaw()
        while sum("worker" in process.args for process in processes.alive()) < 2:
            processes.start(*WORKER)
        rows = [row for row in session().call(jobs.all_jobs) if row.id not in earlier]
        if sum(row.state == "succeeded" for row in rows) == len(folders):
            return {row.destinations[0]: cmr.attach(row.id) for row in rows}
        for row in (row for row in rows if row.state in ("failed", "cancelled")):
            # SIGTERM cancels a submitter's job, and three kills of one task's process fail it.
            assert not row.failure or row.failure.kind in ("memory", "lost"), row.failure
            session().call(jobs.resume, row.id)
            chaos.done["resumes"] += 1
        # Spread over the jobs' progress, so that every stage has its share.
        phases = [phase for row in rows for phase in cmr.attach(row.id).status().phases]
        progress = sum(p.tasks_done / p.tasks_total for p in phases if p.tasks_total)
        due = kills_before + (kills_wanted - kills_before) * progress / (3.5 * len(folders))
        chaos.strike_until(min(due, kills_wanted))
    processes.log.seek(0)
    raise AssertionError(f"The jobs did not finish: {rows}\n{processes.log.read()[-4000:]}")


def sleeping_job(tasks, seconds):
    def work():
        time.sleep(seconds * float(os.environ["SLOWNESS"]))

    def mapper(number):
        work()
        yield from ((key, 1) for key in range(tasks // 2))

    def reducer(key, values):
        work()
        yield sum(values)

    items = cmr.from_items(range(tasks))
    return items.map_reduce(mapper, reducer, partitions=tasks // 2, partitioner=lambda key, _: key)


def straggler(options, processes):
    cmr.configure(split_bytes=1, lease_seconds=30)
    medians = []
    for slownesses in (["1", "1", "1"], ["10"]):
        for slowness in slownesses:
            processes.start(*WORKER, SLOWNESS=slowness, CMR_LEASE_SECONDS="30")
        while len(session().call(presence.live_workers)) < len(processes.alive()):
            time.sleep(0.1)
        times = []
        for _ in range(1 + options.runs):  # The first warms the task processes.
            assert set(sleeping_job(options.tasks, options.seconds).collect()) == {options.tasks}
            row = session().call(jobs.get, cmr.last_job().id)
            times.append(row.ended - row.created)
        medians.append(median(times[1:]))
        print(f"{len(processes.alive())} workers: {', '.join(f'{t:.2f}' for t in times[1:])} s")
    print(f"With the slow one, it takes {medians[1] / medians[0]:.2f} times as long.")
    return medians[1] <= 1.3 * medians[0]


def temporary_workspace(stack, emulator):
    """Makes it the default one, with no slots in this process, and gives the folder above it."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    root = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
    if emulator:
        os.environ.update(stack.enter_context(EMULATORS[emulator]()))
        root = "s3://soak"
        init = [sys.executable, "-m", "cmr", "init", f"{root}/workspace"]
        subprocess.run(init, check=True, capture_output=True)
    os.environ.update(CMR_WORKSPACE=f"{root}/workspace", CMR_SLOTS="0", POLARS_MAX_THREADS="1")
    stack.callback(close_sessions)
    return root


def main():
    parser = argparse.ArgumentParser(description="Soak the engine with real processes.")
    parser.add_argument("mode", choices=["kills", "straggler"])
    parser.add_argument("--emulator", choices=["moto", "ministack"])
    parser.add_argument("--jobs", type=int, default=100)
    parser.add_argument("--at-once", type=int, default=2)
    parser.add_argument("--kills-per-job", type=int, default=11)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--tasks", type=int, default=16, help="map tasks. Half as many reduce")
    parser.add_argument("--seconds", type=float, default=1, help="of one task on a fast worker")
    options = parser.parse_args()
    with ExitStack() as stack:
        root = temporary_workspace(stack, options.emulator)
        os.environ["CMR_LEASE_SECONDS"] = str(LEASE_SECONDS)
        stack.callback((processes := Processes()).close)
        if options.mode == "straggler":
            return not straggler(options, processes)
        return soak(options, processes, f"{root}/output")


if __name__ == "__main__":
    if sys.argv[1:2] == ["submit"]:
        soak_job(int(sys.argv[3])).write_jsonl(sys.argv[2], overwrite=True)
    else:
        sys.exit(main())
