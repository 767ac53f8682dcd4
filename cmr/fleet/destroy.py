"""Removing a workspace. Only what is recognisably ours goes, since users keep files there too."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from cmr.errors import AccessError, MissingError, ServiceError, UnavailableError, UsageError
from cmr.fleet import ec2, kept_tables, records
from cmr.fleet.account import Account
from cmr.fleet.fleets import Fleets, stop_each
from cmr.fleet.kept_tables import kept_url
from cmr.fleet.provision import stack_without_marker
from cmr.fleet.stack import Stack
from cmr.protocol import bookmarks, checkpoints, cleanup, jobs, names, presence, rows, secrets
from cmr.protocol.calls import for_each
from cmr.services.aws.calls import in_batches
from cmr.services.aws.names import bucket_and_key
from cmr.services.aws.s3 import S3Store
from cmr.services.embedded.privacy import DATABASE, FOLDERS, remove_ignore_files
from cmr.services.interfaces import (
    BOOKMARKS,
    OUTPUT_QUEUES,
    TABLES,
    TASK_QUEUES,
    Entry,
    is_remote,
)
from cmr.services.routing import RoutingStore, absolute
from cmr.services.workspace import Workspace, marker_url
from cmr.task.request import Access

_OURS = {
    "code": r"[0-9a-f]{64}(\.zip|/[^/]+\.whl)$",
    "fleet": r"(ec2|lambda)-[0-9a-f]{8}/",
    "jobs": f"{names.JOB_ID}/",
    "scratch": f"{names.JOB_ID}/",
}
_OUR_TABLES = {TABLES: rf"([^/]+/(data|manifests)|\.bookmarks)/{names.JOB_ID}\."}


@dataclass
class Removal:
    url: str
    say: Callable[[str], None]
    steps: list[tuple[str, Callable[[], object]]] = field(default_factory=list)
    """Each is a description and an action. One with no description is not shown to the user."""
    last_steps: list[tuple[str, Callable[[], object]]] = field(default_factory=list)
    """The steps that run after this process has disconnected from the workspace."""
    notes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        going = [f"  {what}" for what, _ in self.steps + self.last_steps if what]
        return "\n".join([f"From {self.url}, this removes:", *going, *self.notes])

    def carry_out(self, disconnect: Callable[[], None]) -> None:
        for what, step in [*self.steps, ("", disconnect), *self.last_steps]:
            if what:
                self.say(f"Removing {what}")
            step()
        self.say("Done.")


def plan_removal(
    location: str, connect: Callable[[], Access], say: Callable[[str], None], *, tables: bool
) -> Removal:
    """The marker goes last, so a removal that is cut short can be run again."""
    url = absolute(location)
    if not RoutingStore().stat(marker_url(url)):  # Opening a folder would make it a workspace.
        return _plan_failed_creation(url, say)
    access = connect()
    plan, ledger = Removal(access.url, say), _has_ledger(access)
    if ledger:
        _plan_jobs_and_tables(plan, access, tables)
    if is_remote(access.url):
        _plan_aws(plan, access, Fleets(access, say), ledger, tables)
    folders = _our_folders(tables)
    files = _our_files(access, folders)
    what = f"{len(files):,} files of ours, {sum(f.size for f in files):,} bytes in all"
    plan.steps.append((what, partial(_remove_files, access, folders)))
    if tables:
        plan.steps.append(("", partial(access.store.delete, [kept_url(access.url)])))
    if not is_remote(access.url):
        plan.last_steps.append(("the ledger and the queues", partial(_remove_folder, access.url)))
    plan.notes.append("Files that your jobs wrote, and any others of yours, stay.")
    return plan


def _plan_failed_creation(url: str, say: Callable[[str], None]) -> Removal:
    """An `init` that failed has written no marker, but may have left its stack."""
    stack = stack_without_marker(url, say) if is_remote(url) else None
    if stack and stack.is_only_deletable():
        return Removal(url, say, [(f"the stack {stack.name}, which failed", stack.delete)])
    if stack and stack.deployed() is not None:
        raise UsageError(
            f"{url} has the stack {stack.name}, but its set-up was not finished. "
            f"Run `cmr init {url}`, and then this command again."
        )
    raise UsageError(f"There is no workspace at {url}.")


def _has_ledger(access: Access) -> bool:
    try:
        access.call(records.all_fleets)
    except ServiceError as error:
        if "ResourceNotFoundException" not in str(error):
            raise
        return False
    return True


def _plan_jobs_and_tables(plan: Removal, access: Access, tables: bool) -> None:
    every, stored = access.call(jobs.all_jobs), access.call(rows.group, TABLES)
    claims = {row.claimant: name for name, row in access.call(bookmarks.by_name).items()}
    for job in (row.id for row in every if row.may_run and row.id in claims and not tables):
        raise UsageError(
            f"Job {job} has yet to move the bookmark {claims[job]}, so its files could be loaded "
            f"twice. Run `cmr resume {job}`, or `cmr bookmarks --release {claims[job]}`."
        )
    running = [row.id for row in every if row.state == "running"]
    what = f"the records of {len(every):,} jobs"
    what += f", cancelling those that still run: {', '.join(running)}" if running else ""
    plan.steps.append((what, partial(access.call, _cancel_all)))
    if access.call(secrets.by_job):
        plan.steps.append(("the jobs' values of --env", partial(access.call, secrets.remove_all)))
    if stored and tables:
        plan.steps.append((f"the stored tables {', '.join(stored)}", lambda: None))
    elif not tables:
        plan.steps.append(("", partial(_keep_tables, access)))
    if stored and not tables:
        again = ", and come back with `cmr init`" if is_remote(access.url) else ""
        plan.notes.append(
            f"The stored tables {', '.join(stored)} stay{again}. --tables removes them."
        )
    if workers := access.call(presence.live_workers):
        plan.notes.append(f"{len(workers)} workers are alive. Stop any that you started yourself.")
    if queues := access.call(_job_queues):
        outputs = [queue for queue in queues if queue.startswith("out-")]
        what = f"{len(queues):,} queues of jobs"
        what += f", with any unread output in {', '.join(outputs)}" if outputs else ""
        plan.steps.append((what, lambda: None))
    plan.steps.append(("", partial(access.call, _drop_queues)))


def _plan_aws(plan: Removal, access: Access, fleets: Fleets, ledger: bool, tables: bool) -> None:
    account = fleets.account
    list_fleets = fleets.ids if ledger else fleets.ids_on_aws

    def remove_fleets() -> None:
        ids = sorted(list_fleets())  # Again: fleets may come and go while the user reads the plan.
        if ledger:
            fleets.stop(ids)
        else:
            stop_each(ids, fleets.remove_from_aws)
        for fleet in (fleet for fleet in ids if fleet.startswith("ec2")):
            ec2.await_removal(account, account.name_for(fleet))  # They hold the security group.

    listed = ", ".join(sorted(list_fleets()))
    plan.steps.insert(0, (f"the fleets {listed}" if listed else "", remove_fleets))
    with suppress(AccessError):  # Then no launch of this user's can have made one.
        for group in ec2.made_security_groups(account):
            action, in_use = "ec2:DeleteSecurityGroup", "DependencyViolation"
            remove = partial(account.call_with_retries, action, group, in_use, GroupId=group)
            plan.steps.append((f"the security group {group}", remove))
    if not ledger:
        plan.steps.append(("", partial(_remove_unlisted_secrets, account)))
    stack = Stack(account.client("cloudformation"), account.name, plan.say)
    parameters = stack.deployed()
    if parameters:
        what = f"the stack {stack.name}: the ledger, task queues, roles and Lambda's logs"
        plan.steps.append((what, stack.delete))
    elif ledger:
        plan.steps.append(("", partial(access.call, _empty_ledger, tables)))
        plan.notes.append(
            f"No stack {stack.name} made the ledger and the task queues, so they stay."
        )
    plan.last_steps.append(("", partial(access.store.delete, [marker_url(access.url)])))
    plan.last_steps.append(("", partial(_remove_old_versions, plan, tables)))
    if parameters and parameters.get("CreateBucket") == "true":
        bucket = bucket_and_key(access.url)[0]
        what = f"the bucket {bucket}, which the stack made, if nothing else is in it"
        plan.last_steps.append((what, partial(_remove_bucket, plan, account)))


def _remove_unlisted_secrets(account: Account) -> None:
    """Finds secrets by their path in SSM, since the ledger that listed them has been deleted."""
    with suppress(AccessError):  # Whoever may not use SSM has most likely stored nothing there.
        path = f"/{account.name}"
        found = account.find(
            "ssm:GetParametersByPath", "Parameters[].Name", Path=path, Recursive=True
        )
        for batch in in_batches(found, 10):
            account.call("ssm:DeleteParameters", path, Names=batch)


def _remove_old_versions(plan: Removal, tables: bool) -> None:
    """With versioning turned on, deleting our files has only hidden them."""
    folders = _our_folders(tables)
    ours = {f"{plan.url}/{folder}/": pattern for folder, pattern in folders.items()}
    ours |= dict.fromkeys([marker_url(plan.url), *[kept_url(plan.url)] * tables], "$")
    store = S3Store()
    try:
        for start, pattern in ours.items():
            store.delete_old_versions(start, pattern)
    except AccessError as error:
        plan.say(f"If the bucket has versioning, it keeps old versions of our files. {error}")


def _remove_bucket(plan: Removal, account: Account) -> None:
    bucket = bucket_and_key(plan.url)[0]
    if not account.call("s3:DeleteBucket", bucket, ignore=("BucketNotEmpty",), Bucket=bucket):
        plan.say(f"The bucket {bucket} stays, as it holds other files, or old versions of them.")


def _our_folders(tables: bool) -> dict[str, str]:
    """By folder, the pattern that the names of our files begin with."""
    return _OURS | (_OUR_TABLES if tables else {})


def _our_files(access: Access, folders: dict[str, str]) -> list[Entry]:
    return [
        entry
        for folder, pattern in folders.items()
        for entry in access.store.walk(f"{access.url}/{folder}")
        if re.match(pattern, entry.url.removeprefix(f"{access.url}/{folder}/"))
    ]


def _remove_files(access: Access, folders: dict[str, str]) -> None:
    access.store.delete([entry.url for entry in _our_files(access, folders)])


def _remove_folder(url: str) -> None:
    for suffix in ("", "-wal", "-shm", ".lock"):
        with suppress(FileNotFoundError):
            os.remove(f"{url}/{DATABASE}{suffix}")
    os.remove(marker_url(url))
    kept_tables.restore(url)
    if not any(Path(url, TABLES).rglob("*.json")):  # Tables that stay are still not for git.
        remove_ignore_files(Path(url))
    for top in FOLDERS:
        for folder, _, _ in os.walk(f"{url}/{top}", topdown=False):
            with suppress(OSError):  # It is not empty.
                os.rmdir(folder)
    with suppress(OSError):
        os.rmdir(url)


def _keep_tables(access: Access) -> None:
    for job in access.call(jobs.all_jobs):
        if job.state == "running" and job.publishing and access.call(presence.live_workers, job.id):
            raise UsageError(
                f"Job {job.id} is committing its output, and a table's new version could be lost. "
                "Run this again when that job has ended, or its workers have gone."
            )
    tables, marks = (access.call(rows.group, group) for group in (TABLES, BOOKMARKS))
    kept_tables.save(access.store, access.url, tables, marks)


async def _cancel_all(workspace: Workspace) -> None:
    for row in await jobs.all_jobs(workspace):
        if row.state == "running":
            # The job may be publishing, or the queue for its clean-up may have been deleted.
            with suppress(UsageError, UnavailableError, MissingError):
                await jobs.cancel(workspace, row.id)


async def _empty_ledger(workspace: Workspace, tables: bool) -> None:
    for name in await checkpoints.by_name(workspace):
        await checkpoints.forget(workspace, name)
    await cleanup.collect_garbage(workspace, 0)
    groups = [names.JOBS, names.ACTIVE, names.DESTINATIONS, OUTPUT_QUEUES]
    for group in groups + [TABLES, BOOKMARKS] * tables:
        await rows.delete_group(workspace, group)


async def _job_queues(workspace: Workspace) -> list[str]:
    return [queue for queue in await workspace.queues.names("") if queue not in TASK_QUEUES]


async def _drop_queues(workspace: Workspace) -> None:
    await for_each(workspace.queues.drop, await _job_queues(workspace))
