"""Each step whose memory grows with the job, in a process of its own. No fleet is simulated.

Between the steps, the commits of every task that was planned are written to a ledger on disk.
"""

import multiprocessing
import resource
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor

import polars as pl

from cmr.protocol import attempts, jobs
from cmr.protocol.records import PLAN, Attempt, JobRow, Result, TaskId
from cmr.protocol.view import JobView
from cmr.shuffle.reading import read_slice
from cmr.shuffle.spills import SpillWriter
from cmr.task import execute
from cmr.task.context import Task
from cmr.task.sizing import Sizing
from cmr.worker.attempt import request_for
from scripts.simulate_scale import job
from scripts.simulate_scale.disk import open_link
from scripts.simulate_scale.job import BUDGET_BYTES, JOB, OUTPUT, PATHS, work_of

MOST_BYTES = 10**9
_RSS_UNIT_BYTES = 1 if sys.platform == "darwin" else 1024


def measure(options):
    """The targets that were missed."""
    missed, context = [], multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool,
    ):

        def alone(step, *arguments):
            return pool.submit(_measured, f"{folder}/db", step, options, *arguments).result()

        def report(name, step, *arguments):
            found, peak_bytes, seconds = alone(step, *arguments)
            print(
                f"  {name:24} {found:>18} {peak_bytes / 1e6:6,.0f} MB {seconds:6.1f} s", flush=True
            )
            if peak_bytes > MOST_BYTES:
                missed.append(f"No process may need over {MOST_BYTES / 1e9:g} GB: {name} does.")

        report("imports alone", _nothing)
        alone(_put_input)
        report("compile", _compile)
        for number, stage in enumerate(alone(_stages)[0]):
            report(f"plan {stage.name}", _plan, number)
            if stage.reduces:
                report(f"a task of {stage.name}", _locate, number)
            alone(_commit_tasks, number)
    return missed


def _measured(path, step, *arguments):
    with open_link(path) as link:
        found = step(link, *arguments)
    used = resource.getrusage(resource.RUSAGE_SELF)
    return found, used.ru_maxrss * _RSS_UNIT_BYTES, used.ru_utime + used.ru_stime


def _nothing(link, options):
    return ""


def _put_input(link, options):
    for entry in job.input_files(options):
        link.store.add(entry)


def _compile(link, options):
    row = JobRow(id=JOB, name="scale", created=0, destinations=(OUTPUT,))
    link.call(jobs.create, row, job.submit(link, options))
    return f"{job.file_count(options):,} files"


def _stages(link, options):
    return link.call(JobView.open, JOB).graph.stages


def _plan(link, options, stage):
    task = _task(link, stage, PLAN)
    result = execute.run(task)
    link.call(_commit, task.request, result)
    return f"{result.plan.tasks:,} tasks"


def _locate(link, options, stage):
    """The stage's first task finds and reads its segments, each of which has one row."""
    task = _task(link, stage, 0)
    input, get = work_of(task.request, options).input, link.store.get
    sample = _sample_url(input.stage)
    link.store.get = lambda span: get(span._replace(url=sample) if "/spill-" in span.url else span)
    rows = sum(frame.height for frame in read_slice(input, task))
    assert rows == task.metrics["segments_from_store"] > 0
    return f"{rows:,} segments"


def _commit_tasks(link, options, stage):
    async def commit_all(workspace):
        view = await JobView.open(workspace, JOB)
        publishes = view.graph.stages[stage].publishes
        for number in range(await view.task_count(stage)):
            attempt = workspace.new_id()
            request = await request_for(view, TaskId(JOB, stage, number), attempt, BUDGET_BYTES)
            work = None if publishes else work_of(request, options)
            if number == 0 and work and work.target:
                _put_sample_spill(Task(request, link), work.target)
            await _commit(workspace, request, work.result(attempt) if work else Result())

    link.call(commit_all)


def _put_sample_spill(task, target):
    """A real one, which stands for every spill of its stage."""
    writer = SpillWriter(task, target, Sizing(1, BUDGET_BYTES, remote=True), target.partitions)
    buckets = pl.int_range(target.partitions, dtype=pl.UInt32, eager=True) * target.fan
    ((_, data),) = [*writer.add(buckets.to_frame("k"), buckets), *writer.close()]
    task.store.put(_sample_url(task.id.stage), data)


def _sample_url(stage):
    return f"{PATHS.scratch}/sample-{stage}"


def _task(link, stage, number):
    view, attempt = link.call(JobView.open, JOB), link.workspace.new_id()
    return Task(
        link.run(request_for(view, TaskId(JOB, stage, number), attempt, BUDGET_BYTES)), link
    )


async def _commit(workspace, request, result):
    now = workspace.now()
    attempt = Attempt(id=request.attempt, worker="worker-0", epoch=0, started=now, until=now + 30)
    row = await attempts.claim(workspace, request.task, attempt)
    await attempts.commit(workspace, request.task, row, attempt, result)
