"""Checking a workspace by doing, in small, each thing that a job would."""

import resource
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import date
from functools import partial
from typing import Literal, NamedTuple

from cmr.errors import AccessError, Error, ServiceError
from cmr.fleet import ec2, ec2_checks, functions, grants, placement, preflight
from cmr.fleet.account import Account
from cmr.host import default_slots, host_cores, host_memory_bytes, raise_open_files_limit
from cmr.protocol import jobs, names, presence, secrets
from cmr.services.aws import routes
from cmr.services.aws.profiles import profile
from cmr.services.aws.s3 import S3Store
from cmr.services.aws.sdk import translated
from cmr.services.interfaces import TASK_QUEUES, LedgerKey, Span, is_remote
from cmr.services.workspace import Workspace
from cmr.settings import Settings
from cmr.shipping.building import Installer
from cmr.shipping.recipes import ship_recipe
from cmr.task.request import Access
from cmr.words import several, size

_RECEIVES = 5


class Finding(NamedTuple):
    verdict: Literal["ok", "note", "FAILED"]
    subject: str
    detail: str

    def __str__(self) -> str:
        return f"{self.verdict:7} {self.subject:12} {self.detail}"


def examine(settings: Settings, connect: Callable[[], Access]) -> Iterator[Finding]:
    yield Finding("ok", "host", _host(settings))
    essentials = {"credentials": _credentials} if is_remote(settings.workspace) else {}
    for subject, check in (essentials | {"workspace": lambda: connect().url}).items():
        yield (finding := _run_check(subject, check))
        if finding.verdict == "FAILED":
            return
    access = connect()
    yield _run_check("store", partial(_store, access))
    yield (ledger := _run_check("ledger", partial(access.call, _ledger)))
    yield _run_check("queues", partial(access.call, _queues))
    if ledger.verdict == "ok":
        yield _run_check("workers", partial(access.call, _workers))
    for bucket in settings.buckets:
        yield _run_check("bucket", partial(_bucket, access, bucket), needed=False)
    if is_remote(access.url):
        account = Account(access.store, access.url)
        yield _run_check("versions", partial(_versions, access), needed=False)
        yield _run_check("secrets", partial(access.call, _secrets), needed=bool(settings.env))
        yield from _examine_grants(account, settings)
        yield from _examine_ec2(access, account, settings)
        yield _run_check("lambda", partial(_lambda, account), needed=bool(settings.lambdas))
        if settings.lambdas:
            yield _run_check("packages", partial(_packages, access, settings, None))


def _examine_grants(account: Account, settings: Settings) -> Iterator[Finding]:
    if problem := grants.stack_problem(account):
        yield Finding("FAILED", "stack", problem)
    yield _run_check("grants", partial(_grants, account), needed=False)
    for bucket in sorted(set(settings.buckets).union(*grants.granted(account) or ())):
        options = routes.current.options(bucket)
        if reason := grants.why_unreachable(account, bucket, options):
            yield Finding("note", "bucket", reason)
        with suppress(Error):  # The check of that bucket has reported any failure.
            if crossing := routes.crossing(account.workspace, bucket):
                yield Finding("note", "bucket", f"{crossing}.")


def _examine_ec2(access: Access, account: Account, settings: Settings) -> Iterator[Finding]:
    needed = bool(settings.ec2)
    yield (finding := _run_check("ec2", partial(_ec2, account, settings), needed=needed))
    if finding.verdict != "ok":
        return
    yield _run_check("routes", partial(ec2_checks.routes, account, settings), needed=needed)
    yield _run_check("templates", partial(ec2_checks.template_versions, account))
    # A launch may work though these cannot be looked at, or look doubtful.
    yield _run_check("quota", partial(ec2_checks.vcpu_quota, account, settings), needed=False)
    yield _run_check("disk key", partial(ec2_checks.ebs_key, account), needed=False)
    yield _run_check("service role", partial(ec2_checks.service_linked_role, account), needed=False)
    if needed:
        yield _run_check("packages", partial(_packages, access, settings, account))


def _run_check(subject: str, check: Callable[[], str], *, needed: bool = True) -> Finding:
    try:
        return Finding("ok", subject, check())
    except (Error, OSError) as error:
        return Finding("FAILED" if needed else "note", subject, str(error))


def _host(settings: Settings) -> str:
    raise_open_files_limit()
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return (
        f"{several(host_cores(), 'core')} and {size(host_memory_bytes())} within its limits, so "
        f"{several(default_slots(), 'slot')} of {size(settings.budget_bytes)}; {files:,} open files"
    )


def _credentials() -> str:
    with translated("sts:GetCallerIdentity", "these credentials"):
        return str(profile().client("sts").get_caller_identity()["Arn"])


def _bucket(access: Access, bucket: str) -> str:
    try:
        next(access.store.walk(f"s3://{bucket}"), None)
    except AccessError as error:
        raise AccessError(f"{error} A job that lists only a folder of it may still work.") from None
    return f"listed s3://{bucket} at {routes.current.route(bucket).location.endpoint}"


def _versions(access: Access) -> str:
    store, folder = S3Store(), names.JobPaths(access.url, access.call(jobs.new_id)).scratch
    store.put(f"{folder}/first", b"")
    store.delete([f"{folder}/first"])
    try:
        store.delete_old_versions(f"{folder}/")
    except AccessError as error:
        raise AccessError(
            f"If the bucket has versioning, it will keep and bill every shuffle. {error}"
        ) from None
    return "a deleted file leaves no old version"


async def _secrets(workspace: Workspace) -> str:
    job = await jobs.new_id(workspace)
    try:
        found = await workspace.secrets.get(await secrets.store(workspace, job, b"hello"))
    finally:
        await secrets.discard(workspace, job)
    if found != b"hello":
        raise ServiceError("What was put in SSM did not come back.")
    return "stored, read and deleted a secure string, as --env does"


def _store(access: Access) -> str:
    store, folder = access.store, names.JobPaths(access.url, access.call(jobs.new_id)).scratch
    try:
        store.put(f"{folder}/first", b"0123")
        store.copy(f"{folder}/first", f"{folder}/second")
        if store.get(Span(f"{folder}/second", 1, 3)) != b"12" or len([*store.walk(folder)]) != 2:
            raise ServiceError(f"What was written to {folder} did not come back.")
    finally:
        store.delete_folder(folder)
    return "wrote, copied, read, listed and deleted a file"


async def _ledger(workspace: Workspace) -> str:
    ledger, group = workspace.ledger, f"doctor/{workspace.new_id()}"
    row, tally = LedgerKey(group, "row"), LedgerKey(group, "tally")
    await ledger.swap(row, None, "first")
    try:
        overwritten = await ledger.swap(row, None, "second")
        await ledger.add(tally, 1)
        await ledger.members([tally, LedgerKey(group, "none")])
        if overwritten or await ledger.get([row]) != ["first"] or not await ledger.rows(group):
            raise ServiceError("The ledger does not keep to conditional writes.")
    finally:
        await ledger.delete([row, tally])
    return "wrote, read, listed and deleted rows, and was refused a stale write"


async def _queues(workspace: Workspace) -> str:
    queues, queue = workspace.queues, names.reduce_queue(await jobs.new_id(workspace), 0, 0)
    for name in TASK_QUEUES:  # Whatever this takes is back in the queue at once.
        await queues.receive(name, 1, wait_seconds=0, hide_seconds=0)
    await queues.create(queue)
    try:
        await queues.send(queue, ["hello"])
        await queues.names(queue)
        for _ in range(_RECEIVES):
            if messages := await queues.receive(queue, 1, wait_seconds=2, hide_seconds=30):
                await queues.hide(queue, messages[0], 30)
                await queues.acknowledge(queue, messages)
                return "found the task queues, and passed a message through a new queue"
        raise ServiceError(f"A message that was sent to {queue} did not arrive.")
    finally:
        await queues.drop(queue)


async def _workers(workspace: Workspace) -> str:
    workers = await presence.live_workers(workspace)
    return f"{len(workers)} alive, with {sum(worker.slots for worker in workers)} slots"


def _grants(account: Account) -> str:
    if (granted := grants.granted(account)) is None:
        raise ServiceError(
            f"The stack {account.name} is missing or hidden, so what cloud workers may read and "
            "write cannot be checked before a launch."
        )
    read, write = (", ".join(sorted(buckets)) or "no bucket" for buckets in granted)
    return f"outside the workspace, cloud workers may read {read} and write to {write}"


def _ec2(account: Account, settings: Settings) -> str:
    where = placement.place(account, settings.instance_type, settings.subnet)
    image = placement.current_image(account, where).id
    fleets = len(ec2.deployed(account))
    return f"{fleets} fleets; would launch {image} on {', '.join(where.types)} in {where.vpc}"


def _lambda(account: Account) -> str:
    quota = functions.concurrency_quota(account)
    return f"{len(functions.deployed(account))} fleets; this account may run {quota:,} at once"


def _packages(access: Access, settings: Settings, on_ec2: Account | None) -> str:
    recipe = ship_recipe(access.store, access.url, (), settings.requirements)
    where = placement.place(on_ec2, settings.instance_type, settings.subnet) if on_ec2 else None
    installer = Installer(access.store, access.url, recipe, {})
    return preflight.examine_packages(installer, where, date.today())
