"""Taking an earlier job's commit in place of running a task.

The submitter lets a stage adopt only from one that was planned, and whose parents had finished
and are adopted too. So a commit is never used with other input than it was made from.
"""

from cmr.protocol import attempts
from cmr.protocol.records import TaskId, TaskRow
from cmr.protocol.view import JobView


async def adopt(job: JobView, task: TaskId) -> TaskRow | None:
    """The task's row, committed. `None` if it must be run."""
    source = job.graph.stages[task.stage].adopts
    if source is None:
        return None
    # If our parent task ran afresh, the old job's may have split at other records.
    if task.path and not (await job.commit_of(task.parent)).is_adopted:
        return None
    commit = (await job.row(task._replace(job=source.job, stage=source.stage))).commit
    if commit is None:
        return None
    attempt = commit.attempt if commit.is_adopted else f"{source.job}/{commit.attempt}"
    return await attempts.adopt(job.workspace, task, commit.changed(attempt=attempt))
