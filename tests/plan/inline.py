"""Runs a compiled job's stages in this process, which is quick enough for property tests."""

import os
import pickle
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

from cmr.client import submit
from cmr.errors import Error
from cmr.execute.frame_chunks import frames_of, in_one_frame
from cmr.lowering.compiler import compile_plan
from cmr.lowering.lower import chunk_writer
from cmr.plan.nodes import Write
from cmr.protocol.records import PLAN, Commit, Page, Result, TaskId
from cmr.services.interfaces import Span
from cmr.task.execute import execute
from cmr.task.files import read_files
from cmr.task.gauge import Gauge
from cmr.task.request import Request


class Inline:
    """It is also its tasks' link. There are no queues, so reducers go by the spills' indexes."""

    def __init__(self, table, **sizing):
        self.job = submit.new_submission(to_run=False)
        self.job.sizing = replace(self.job.sizing, **sizing)
        self.url, self.store = self.job.access.url, self.job.access.store
        self.cache = SimpleNamespace(get_all=lambda spans, metrics: self.store.get_all(spans))
        self.gauge = Gauge()
        self.table, self.commits, self.metrics, self.decisions = table, [], Counter(), []

    def collect(self, at_once=True):
        root = Write((self.table.node,), chunk_writer(True, fetched=True, sorts_itself=at_once))
        stages = self.run(root)
        results = [commit.result for commit in self.commits[self.job.fetched[0]][1:]]
        files = [
            f for result in results for f in result.files if f.output == stages.collected_output
        ]
        pieces = read_files(self.store, files)
        return in_one_frame(frames_of(results, stages.collected_output, pieces))

    def run(self, root):
        compiled = compile_plan([root], self.job)
        stages, self.explanation = compiled.stages, "\n".join(compiled.logical_plan())
        programs = [lowered.program for lowered in stages.all]
        self.job.put_files({self.job.paths.programs: pickle.dumps(([""], programs))})
        for stage in range(len(programs)):
            self.commits.append([])
            plan = self._run(stage, PLAN).plan
            self.decisions += plan.decisions
            for number, assignment in enumerate(self._assignments(stage, plan)):
                self._run(stage, number, part=assignment.part, task_count=plan.tasks)
        return stages

    def send(self, segments):
        pass

    def call(self, function, job, stage, start, stop):
        planner, *tasks = self.commits[stage]
        return [planner, *tasks[start:stop]]

    def _assignments(self, stage, plan):
        pages = range(-(-plan.tasks // plan.tasks_per_page))
        urls = (self.job.paths.page(self.commits[stage][0].attempt, page) for page in pages)
        pages = (
            [plan.only_page]
            if plan.only_page
            else (Page.load(self.store.get(Span(url))) for url in urls)
        )
        return [assignment for page in pages for assignment in page.assignments]

    def _run(self, stage, number, **fields):
        attempt, budget_bytes = os.urandom(6).hex(), self.job.sizing.budget_bytes
        task = TaskId(self.job.id, stage, number)
        answer = execute(Request(self.url, task, attempt, None, budget_bytes, "", **fields), self)
        if not isinstance(answer, Result):
            raise (Error if answer.kind == "refusal" else AssertionError)(str(answer))
        tasks = answer.plan.tasks if answer.plan else 0
        self.commits[stage].append(Commit(attempt=attempt, seconds=0, tasks=tasks, result=answer))
        self.metrics.update(answer.metrics)
        return answer
