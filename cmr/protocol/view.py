"""Reading a job. What is committed never changes, so it is read once."""

import asyncio
from collections.abc import Iterable, Iterator, Sequence
from typing import Self

from cmr.errors import MissingError
from cmr.protocol import names
from cmr.protocol.records import (
    PLAN,
    Assignment,
    Commit,
    Graph,
    Page,
    Result,
    StagePlan,
    TaskId,
    TaskRow,
)
from cmr.services.interfaces import LedgerKey, Span, Store
from cmr.services.workspace import Workspace

# Keeps a shard within one DynamoDB write unit, and under its key's rate limit.
TASKS_PER_SHARD = 128
_PAGES_KEPT = 32


class JobView:
    def __init__(self, workspace: Workspace, job: str, graph: Graph) -> None:
        self.workspace = workspace
        self.id = job
        self.graph = graph
        self.paths = names.JobPaths(workspace.url, job)
        self._plan_commits: dict[int, Commit] = {}
        self._plans: dict[int, StagePlan] = {}
        self._pages: dict[str, Page] = {}
        self._finished: set[int] = set()

    @classmethod
    async def open(cls, workspace: Workspace, job: str) -> Self:
        span = Span(names.JobPaths(workspace.url, job).graph)
        return cls(workspace, job, Graph.load(await asyncio.to_thread(workspace.store.get, span)))

    @property
    def stages(self) -> range:
        return range(len(self.graph.stages))

    def children(self, stage: int) -> list[int]:
        return [child for child in self.stages if stage in self.graph.stages[child].parents]

    def tasks(self, stage: int, numbers: Iterable[int]) -> list[TaskId]:
        return [TaskId(self.id, stage, number) for number in numbers]

    async def row(self, task: TaskId) -> TaskRow:
        return (await task_rows(self.workspace, [task]))[0]

    async def rows(self, stage: int, numbers: Iterable[int]) -> list[TaskRow]:
        return await task_rows(self.workspace, self.tasks(stage, numbers))

    async def all_rows(self, stage: int) -> dict[TaskId, TaskRow]:
        """The planner's row, and then each task's, in input order."""
        tasks = self.tasks(stage, range(PLAN, await self.task_count(stage) or 0))
        return await rows_with_children(self.workspace, tasks)

    async def commit_of(self, task: TaskId) -> Commit:
        """The commit of a task that must have one, such as a child task's parent."""
        if (commit := (await self.row(task)).commit) is None:
            raise _lost(self.id)
        return commit

    async def _plan_commit(self, stage: int) -> Commit | None:
        if stage not in self._plan_commits:
            (row,) = await self.rows(stage, [PLAN])
            self.learn_plan(stage, row.commit)
        return self._plan_commits.get(stage)

    def learn_plan(self, stage: int, commit: Commit | None, plan: StagePlan | None = None) -> None:
        if commit:
            self._plan_commits[stage] = commit
        if plan:
            self._plans[stage] = plan

    async def task_count(self, stage: int) -> int | None:
        """`None` until the stage is planned."""
        commit = await self._plan_commit(stage)
        return commit.tasks if commit else None

    async def partitions(self, stage: int) -> int:
        """How many the stage shuffles into. 0 until it is planned."""
        commit = await self._plan_commit(stage)
        return commit.partitions if commit else 0

    async def plan(self, stage: int) -> StagePlan:
        if stage not in self._plans:
            commit = await self._plan_commit(stage)
            if commit is None:
                raise MissingError(f"Job {self.id} has no plan for stage {stage}.")
            (result,) = await self.results([commit])
            assert result.plan
            self._plans[stage] = result.plan
        return self._plans[stage]

    async def assignment(self, stage: int, number: int) -> Assignment:
        plan = await self.plan(stage)
        page, line = divmod(number, plan.tasks_per_page)
        return (plan.only_page or await self._page(stage, page)).assignments[line]

    async def _page(self, stage: int, number: int) -> Page:
        url = self.paths.page(self._plan_commits[stage].attempt, number)
        if url not in self._pages:
            page = Page.load(await asyncio.to_thread(self.workspace.store.get, Span(url)))
            if len(self._pages) >= _PAGES_KEPT:
                del self._pages[next(iter(self._pages))]
            self._pages[url] = page
        return self._pages[url]

    async def results(self, commits: Sequence[Commit]) -> list[Result]:
        results = read_results(self.workspace.store, self.paths, commits)
        if all(commit.result for commit in commits):
            return list(results)
        return await asyncio.to_thread(lambda: list(results))

    def tally_keys(self, stage: int, task_count: int) -> list[LedgerKey]:
        """Task n is tallied in shard n modulo their number, so neighbours do not contend."""
        shards = -(-task_count // TASKS_PER_SHARD)
        return [names.tally_key(self.id, stage, shard) for shard in range(shards)]

    async def shard_of(self, task: TaskId) -> tuple[LedgerKey, range]:
        """The shard of a task, and all of the tasks that it holds when full."""
        count = await self.task_count(task.stage) or 0
        keys = self.tally_keys(task.stage, count)
        shard = task.number % len(keys)
        return keys[shard], range(shard, count, len(keys))

    async def untallied(self, stage: int) -> list[int]:
        """The tasks that the stage waits for: its planner, then those planned, then none."""
        count = await self.task_count(stage)
        if count is None:
            return [PLAN]
        if stage in self._finished or count == 0:
            return []
        tallied = set[int]().union(
            *await self.workspace.ledger.members(self.tally_keys(stage, count))
        )
        if len(tallied) == count:
            self._finished.add(stage)
        return [number for number in range(count) if number not in tallied]

    async def awaited(self, stage: int, untallied: Iterable[int]) -> list[TaskId]:
        """Those tasks, with each that waits for its children replaced by them."""
        level, found = self.tasks(stage, untallied), list[TaskId]()
        if not self.graph.stages[stage].gates:
            return level
        while level:
            rows = zip(level, await task_rows(self.workspace, level), strict=True)
            split = {
                t: row.commit.children for t, row in rows if row.commit and row.commit.children
            }
            tallies = await self.workspace.ledger.members(list(map(names.children_key, split)))
            left = {
                task: [child for child in task.children(count) if child.path[-1] not in done]
                for (task, count), done in zip(split.items(), tallies, strict=True)
            }
            found += [task for task in level if not left.get(task)]
            level = [child for children in left.values() for child in children]
        return found

    async def all_finished(self, stages: Iterable[int]) -> bool:
        for stage in stages:
            if await self.untallied(stage):
                return False
        return True

    async def ready_stages(self) -> dict[int, list[int]]:
        """Each stage whose parents have finished, with the tasks that it waits for."""
        ready: dict[int, list[int]] = {}
        for number, stage in enumerate(self.graph.stages):
            if all(ready.get(parent) == [] for parent in stage.parents):
                ready[number] = await self.untallied(number)
        return ready

    async def commits(self) -> list[Commit]:
        """Every commit so far, by stage and then by task."""
        found: list[Commit] = []
        for stage in await self.ready_stages():
            found += [row.commit for row in (await self.all_rows(stage)).values() if row.commit]
        return found


async def task_rows(workspace: Workspace, tasks: Sequence[TaskId]) -> list[TaskRow]:
    texts = await workspace.ledger.get([names.task_key(task) for task in tasks])
    return [TaskRow.load(text) if text else TaskRow() for text in texts]


async def rows_with_children(
    workspace: Workspace, tasks: Sequence[TaskId]
) -> dict[TaskId, TaskRow]:
    """In input order: each task is followed by its children, and each of those by its own."""
    found: dict[TaskId, TaskRow] = {}
    while tasks:
        found.update(rows := list(zip(tasks, await task_rows(workspace, tasks), strict=True)))
        tasks = [c for task, row in rows if row.commit for c in task.children(row.commit.children)]
    return {task: found[task] for task in sorted(found)}


async def stage_commits(
    workspace: Workspace, job: str, stage: int, start: int = 0, stop: int | None = None
) -> list[Commit]:
    """A finished stage's commits: the planner's, and then those tasks' and their children's."""
    (planner,) = await task_rows(workspace, [TaskId(job, stage, PLAN)])
    numbers = range(planner.commit.tasks if planner.commit else 0)[start:stop]
    others = await rows_with_children(workspace, [TaskId(job, stage, n) for n in numbers])
    rows = [planner, *others.values()]
    commits = [row.commit for row in rows if row.commit]
    if len(commits) < len(rows):
        raise _lost(job)
    return commits


def _lost(job: str) -> MissingError:
    return MissingError(f"The ledger has lost tasks of job {job}. Has gc removed it?")


def read_results(
    store: Store, paths: names.JobPaths, commits: Sequence[Commit]
) -> Iterator[Result]:
    stored = store.get_all(Span(paths.result(c.attempt)) for c in commits if c.result is None)
    for commit in commits:
        result = commit.result or Result.load(next(stored))
        if result.shuffled and commit.is_adopted:  # Its spills lie with the job that wrote them.
            result = result.changed(shuffled=result.shuffled.changed(attempt=commit.attempt))
        yield result
