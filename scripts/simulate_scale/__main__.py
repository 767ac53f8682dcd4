"""Simulate a large shuffle on a large fleet with AWS's latencies, and meter it.

    scripts/python -m scripts.simulate_scale --help

The compiler, the workers, the protocol, the planners and the publishing are the real ones, on a
virtual clock. Planners are charged the processor time that they take here. Only the bodies of
map and reduce tasks are stubs, which take a modelled time and report modelled segments.
"""

import argparse
import asyncio
import gc
import math
import sys
from collections import Counter
from functools import lru_cache, partial

from cmr.protocol import jobs
from cmr.protocol.records import PLAN, Environment, Graph, JobRow, Page
from cmr.services.workspace import Workspace
from cmr.worker.attempt import Host
from cmr.worker.supervisor import Worker
from scripts.simulate_scale.job import URL, Model
from scripts.simulate_scale.services import BUDGET_BYTES, LIMITS, S3, DynamoDb, Sqs, dice, load, now
from tests.simulator import loop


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
    graph = Graph(stages=model.builder.stages, environment=environment)
    S3.files.put(model.builder.paths.graph, graph.dump().encode())
    await jobs.create(workspace, row, graph)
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
