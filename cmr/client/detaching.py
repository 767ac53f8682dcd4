"""A detached run: it starts its jobs and waits for none, so none may need another's output."""

from cmr.client.job import Job
from cmr.client.progress import say
from cmr.connectors.submission import Submission
from cmr.errors import UsageError

_let_go: list[Submission] = []


def cannot_wait(need: str) -> UsageError:
    return UsageError(
        f"A detached run cannot wait, and {need}. Run it without --detach. "
        "With --name, a run that is cut short can be taken up again."
    )


def check(submission: Submission) -> None:
    if submission.after_success:
        raise cannot_wait("only a waiting script can fill a local folder from a workspace on AWS")
    for earlier in _let_go:
        if earlier.access.url == submission.access.url and _reads_output(submission, earlier):
            raise cannot_wait(f"this job reads what job {earlier.id} is to write")


def let_go(submission: Submission, job: Job) -> Job:
    _let_go.append(submission)
    print(job.id, flush=True)
    hint = "" if submission.settings.wants_fleet else " It needs a `cmr worker` or a fleet."
    say(f"Job {job.id} is in {job.workspace}.{hint} To follow it: cmr wait {job.id}")
    return job


def _reads_output(reader: Submission, writer: Submission) -> bool:
    folders = tuple(f"{destination}/" for destination in writer.destinations)
    parts = [f"{folder}part-00000-{writer.id}" for folder in folders]
    parts += writer.destinations  # One may be a single file.
    return (
        any(entry.url in writer.destinations for entry in reader.inputs)
        or any(pin.startswith(tuple(writer.updates)) for pin in reader.pins)
        or any(entry.url.startswith(folders) for entry in reader.inputs)
        or any(matches(part) for matches in reader.input_patterns.values() for part in parts)
    )
