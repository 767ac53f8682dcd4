"""A poison record: one that kills every process that runs it, and now has a task to itself."""

from collections.abc import Callable
from hashlib import blake2b

from cmr.protocol import names
from cmr.protocol.attempts import MAX_FAILURES
from cmr.protocol.records import Skipped, TaskId
from cmr.services.workspace import Workspace
from cmr.task import failures
from cmr.task.context import Task


def passes_over(record: Callable[[], object], task: Task) -> bool:
    """Whether to skip the record. The last attempt does not run it, so that it can report it."""
    request, failure = task.request, task.request.earlier_failure
    share, last_chance = request.share, request.failures == MAX_FAILURES - 1
    alone = share and share.stop - share.start == 1
    if not (share and alone and failure and failure.suspects == share[:3] and last_chance):
        return False
    failure = failure.changed(
        place=failures.clip(str(task.place())), record=failures.show(record())
    )
    # Each is a task of its own, so without a count they might all be tried, one by one.
    if not task.may_skip or task.link.call(_count, task.id) > request.max_bad_records:
        raise failures.RecordError(failures.over_the_limit(failure, request.max_bad_records))
    task.skipped.append(Skipped(place=failure.place, error=failure.message, record=failure.record))
    return True


async def _count(workspace: Workspace, task: TaskId) -> int:
    member = int.from_bytes(blake2b(f"{task.stage}/{task}".encode(), digest_size=6).digest())
    return len(await workspace.ledger.add(names.deaths_key(task.job), member))
