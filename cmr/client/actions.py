"""What a dataset or a table can be asked for. Each of these but `explain` runs one job."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from weakref import WeakKeyDictionary

from cmr.client import detaching, submit
from cmr.client.bookmarks import settle_bookmarks
from cmr.client.job import Job
from cmr.errors import Error
from cmr.execute.chunks import Counter
from cmr.lowering.compiler import Compiled, compile_plan
from cmr.lowering.lower import chunk_writer
from cmr.plan.nodes import Node, Write
from cmr.protocol.records import Result
from cmr.protocol.view import read_results, stage_commits
from cmr.report.explain import explanation
from cmr.task.files import read_files

_last_jobs: WeakKeyDictionary[Node, Job] = WeakKeyDictionary()


def write(*plan: Write, wait: bool) -> Job:
    settle_bookmarks(plan)
    submission = submit.new_submission()
    submission.moves_bookmarks = True
    return _run(compile_plan(list(plan), submission), wait)


def count(node: Node) -> int:
    job, results = _results(
        compile_plan([Write((node,), Counter(node.tabular))], submit.new_submission())
    )
    job.record_usage()
    return sum(result.metrics["output_records"] for result in results)


@contextmanager
def collected(
    node: Node, *, at_once: bool = True
) -> Iterator[tuple[list[Result], str, Iterator[bytes]]]:
    """The last stage's results, its output's name, and the files. Only a named run keeps them.

    Rows that are taken `at_once` may be out of order, each with its position.
    """
    compiled = _for_collecting(node, to_run=True, at_once=at_once)
    (job, results), output = _results(compiled), compiled.stages.collected_output
    store = compiled.job.access.store
    files = [file for result in results for file in result.files if file.output == output]
    with suppress(GeneratorExit):  # Its reader needed no more.
        yield results, output, read_files(store, files)
    if not compiled.job.settings.name:
        store.delete_folder(compiled.job.paths.collected)
    job.record_usage()


def rehearse(node: Node) -> Compiled:
    return _for_collecting(node, to_run=False)


def explain(node: Node) -> str:
    compiled = rehearse(node)
    text = explanation(compiled.logical_plan(), [lowered.stage for lowered in compiled.stages.all])
    if node.tabular and not any(lowered.may_shuffle for lowered in compiled.stages.all):
        text += "\nNo shuffle."
    with suppress(Error):  # gc may have removed it.
        if (job := _last_jobs.get(node)) and any(decided := job.decisions()):
            lines = (f"  Stage {n}: {line}" for n, some in enumerate(decided, 1) for line in some)
            text += "\n".join([f"\n\nWhat job {job.id} decided at run time", *lines])
    return text


def _for_collecting(node: Node, *, to_run: bool, at_once: bool = True) -> Compiled:
    root = Write((node,), chunk_writer(node.tabular, fetched=True, sorts_itself=at_once))
    return compile_plan([root], submit.new_submission(to_run=to_run))


def _run(compiled: Compiled, wait: bool) -> Job:
    job = submit.run(compiled, wait=wait)
    _last_jobs.update({root.input: job for root in compiled.declared})
    return job


def _results(compiled: Compiled) -> tuple[Job, list[Result]]:
    if compiled.job.settings.detach:
        raise detaching.cannot_wait("collect and count return a job's result")
    job, submission = _run(compiled, wait=True), compiled.job
    commits = submission.access.call(stage_commits, job.id, submission.fetched[-1])
    return job, list(read_results(submission.access.store, submission.paths, commits[1:]))
