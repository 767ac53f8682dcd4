"""Every ledger key, queue name and store path of a job."""

from cmr.protocol.records import PLAN, TaskId
from cmr.services.interfaces import LedgerKey

JOBS = "jobs"
ACTIVE = "active"
WORKERS = "workers"
DESTINATIONS = "destinations"
REDUCE_QUEUE_PREFIX = "r-"
JOB_ID = r"\d{6}-\d{6}-[0-9a-f]{10}"
"""Users may keep files of their own in a workspace, so nothing is deleted without this."""


def job_key(job: str) -> LedgerKey:
    return LedgerKey(JOBS, job)


def active_key(job: str, epoch: int) -> LedgerKey:
    return LedgerKey(ACTIVE, f"{job}/{epoch}")


# A group is DynamoDB's partition key, so these three spread a job's load over many.
def task_key(task: TaskId) -> LedgerKey:
    return LedgerKey(f"task/{task.job}/{task.stage}/{task.number}")


def tally_key(job: str, stage: int, shard: int) -> LedgerKey:
    return LedgerKey(f"tally/{job}/{stage}/{shard}")


def sent_key(job: str, stage: int) -> LedgerKey:
    return LedgerKey(f"sent/{job}/{stage}")


def usage_group(job: str) -> str:
    return f"usage/{job}"


def reduce_queue(job: str, stage: int, partition: int) -> str:
    return f"{REDUCE_QUEUE_PREFIX}{job}-{stage}-{partition}"


def job_of_reduce_queue(queue: str) -> str:
    return queue.removeprefix(REDUCE_QUEUE_PREFIX).rsplit("-", 2)[0]


def output_queue(name: str) -> str:
    return f"out-{name}"


def modules_url(workspace: str, digest: str) -> str:
    return f"{workspace}/code/{digest}.zip"


def wheel_url(workspace: str, key: str) -> str:
    return f"{workspace}/code/{key}"


class JobPaths:
    """`scratch` goes when the job succeeds. `kept` stays until gc removes the job."""

    def __init__(self, workspace: str, job: str) -> None:
        self._job = job
        self.scratch = f"{workspace}/scratch/{job}"
        self.kept = f"{workspace}/jobs/{job}"
        self.graph = f"{self.kept}/graph.json"
        self.logs = f"{self.kept}/logs"
        self.collected = f"{self.kept}/collected"
        self.programs = f"{self.scratch}/programs"
        self.variables = f"{self.scratch}/variables.json"
        self.changed_globals = f"{self.scratch}/globals"

    def attachment(self, name: str) -> str:
        return f"{self.scratch}/attached/{name}"

    def attempt_folder(self, attempt: str) -> str:
        # Attempt ids are random, which spreads requests over S3's prefixes.
        return f"{self.scratch}/{attempt}"

    def spill(self, attempt: str, spill: int) -> str:
        return f"{self.attempt_folder(attempt)}/spill-{spill}"

    def page(self, attempt: str, page: int) -> str:
        return f"{self.attempt_folder(attempt)}/page-{page}.json"

    def result(self, attempt: str) -> str:
        return f"{self.kept}/results/{attempt}.json"

    def log(self, task: TaskId, attempt: str, piece: int) -> str:
        number = "plan" if task.number == PLAN else f"{task.number:06}"
        return f"{self.logs}/{task.stage:04}-{number}-{attempt}-{piece:04}.txt"

    def owner_of_log(self, url: str) -> tuple[TaskId, str]:
        """The task and the attempt."""
        stage, number, attempt, _ = url.rpartition("/")[2].split("-")
        return TaskId(self._job, int(stage), PLAN if number == "plan" else int(number)), attempt
