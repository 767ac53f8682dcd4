"""`skip_damaged_files`: a stage reads every file to its end before any is read for its rows.

Damage may show only in a file's last bytes, when other tasks have long passed its rows on.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from cmr.connectors.files import FileReader
from cmr.connectors.submission import Submission
from cmr.formats.splits import Split, label, pack
from cmr.protocol.records import Skipped, each_file_once
from cmr.protocol.view import JobView
from cmr.services.workspace import Workspace
from cmr.task.context import Part, Task
from cmr.task.failures import clip
from cmr.terminal import echo
from cmr.words import several

VERB = "check"


@dataclass
class FindDamage:
    """Each task's note holds the cause for each file that it found damaged."""

    reader: FileReader

    def plan(self, task: Task) -> Sequence[Part]:
        reader = self.reader
        files = [(f, extent) for f, _ in reader.listed() if (extent := reader.extent_to_check(f))]
        return [Part(splits, label(splits)) for splits in pack(files, reader.split_bytes)]

    def run(self, detail: list[Split], task: Task) -> None:
        causes = {file.name: str(error) for file, error in self.reader.damage_in(detail, task)}
        task.note = causes
        task.damaged_files = [
            Skipped(place=clip(path), error=clip(cause), record="")
            for path, cause in causes.items()
        ]


def tell_of_damage(job: Submission) -> None:
    """Report the files that a job skipped, after the job has succeeded."""
    if files := job.access.call(_damaged_files, job.id):
        echo(
            f"cmr: Skipped {several(len(files), 'damaged file')}, listed in Job.skipped and in "
            f"the job's report. {files[0].error}",
            err=True,
        )


async def _damaged_files(workspace: Workspace, job: str) -> list[Skipped]:
    """By the stored graph, since a named run may have taken up a job with other stages."""
    view, found = await JobView.open(workspace, job), list[Skipped]()
    for number, stage in enumerate(view.graph.stages):
        if stage.name.endswith(VERB):
            commits = [row.commit for row in (await view.all_rows(number)).values() if row.commit]
            found += [one for result in await view.results(commits) for one in result.damaged_files]
    return each_file_once(found)
