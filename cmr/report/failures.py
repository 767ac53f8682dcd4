"""The errors of a job's attempts, even those that a retry made good."""

from collections import Counter
from collections.abc import Sequence

from cmr.protocol.records import Failure, Stage, TaskId, TaskRow
from cmr.report.totals import LISTED
from cmr.terminal import plain_output
from cmr.words import several, task_name

Failed = tuple[TaskId, Failure]


def failures_in(task: TaskId, row: TaskRow) -> list[Failed]:
    return [(task, failure) for failure in (*row.earlier_failures, row.failure) if failure]


def grouped(stages: Sequence[Stage], failures: Sequence[Failed]) -> list[dict[str, str]]:
    """One entry for each message, the commonest first."""
    counts = Counter(failure.message for _, failure in failures)
    examples = {failure.message: (task, failure) for task, failure in reversed(failures)}
    entries = []
    for message, count in counts.most_common(LISTED):
        task, failure = examples[message]
        where = task_name(stages[task.stage].name, task.number, task.path)
        others = f", and {several(count - 1, 'other task')}" if count > 1 else ""
        entries.append({"message": message, "where": where + others, **described(failure)})
    return entries


def described(failure: Failure) -> dict[str, str]:
    return {"detail": str(failure), "printed": plain_output(failure.printed)}
