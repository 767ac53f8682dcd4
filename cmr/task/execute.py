"""Running one attempt at a task: plan a stage, or do one part of it."""

import pickle
import sys
from collections.abc import Sequence
from functools import lru_cache

from cmr.errors import UnfitWorkerError
from cmr.protocol.records import PLAN, Assignment, Page, Result, StagePlan
from cmr.services.interfaces import Span, Store
from cmr.task import failures
from cmr.task.context import Part, Program, Task, running
from cmr.task.request import Answer, Declined, Link, Request

PAGE_BYTES = 256 << 10


def execute(request: Request, link: Link) -> Answer:
    task = Task(request, link)
    try:
        return run(task)
    except failures.RecordError as error:
        return error.failure
    except UnfitWorkerError as error:
        return Declined(str(error))
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and task.lacks(error):
            return Declined(f"it lacks the module {error.name!r}, which the job imports")
        return failures.describe(error).changed(place=failures.clip(request.label))


def run(task: Task) -> Result:
    plan = remainder = None
    with running(task):
        program = _programs(task.store, task.paths.programs)[task.id.stage]
        if task.id.number == PLAN:
            plan = _write_plan(program.plan(task), task)
        else:
            program.run(pickle.loads(task.request.part), task)
            remainder = next(filter(None, (find() for find in task.remainders)), None)
            for check in task.last_checks:
                check()
    return Result(
        files=task.files,
        shuffled=task.shuffled,
        heavy_keys=task.heavy_keys,
        note=b"" if task.note is None else pickle.dumps(task.note),
        counters={failures.clip(name): count for name, count in task.counters.items()},
        metrics=task.metrics,
        skipped=task.skipped,
        damaged_files=task.damaged_files,
        plan=plan,
        remainder=remainder,
        continues=bool(task.id.path),
    )


@lru_cache(maxsize=2)
def _programs(store: Store, url: str) -> list[Program]:
    stored: tuple[list[str], list[Program]] = pickle.loads(store.get(Span(url)))
    sys.argv, programs = stored  # A function may read its script's arguments.
    return programs


def _write_plan(parts: Sequence[Part], task: Task) -> StagePlan:
    lines = [
        Assignment(label=failures.clip(part.label), part=pickle.dumps(part.detail))
        for part in parts
    ]
    size = sum(len(line.part) + len(line.label) for line in lines)
    per_page = max(1, len(lines) * PAGE_BYTES // max(size, 1))
    homes = tuple(part.home for part in parts) if any(p.home is not None for p in parts) else ()
    plan = StagePlan(
        tasks=len(lines),
        tasks_per_page=per_page,
        homes=homes,
        partitions=task.partitions,
        heavy=tuple((one, number) for number, part in enumerate(parts) for one in part.heavy),
        decisions=tuple(map(failures.clip, dict.fromkeys(task.decisions))),
    )
    if len(lines) <= per_page:
        return plan.changed(only_page=Page(assignments=lines))
    task.store.put_all(
        (
            task.paths.page(task.request.attempt, number),
            Page(assignments=lines[start : start + per_page]).dump().encode(),
        )
        for number, start in enumerate(range(0, len(lines), per_page))
    )
    return plan
