"""A fleet on Lambda: one function for each recipe, invoked directly."""

import json
import re
import time
from collections.abc import Callable
from contextlib import suppress
from math import ceil
from typing import Any

from cmr.errors import AccessError, ServiceError, UnavailableError, UsageError
from cmr.fleet import lambda_package, records
from cmr.fleet.account import WORKSPACE_TAG, Account
from cmr.fleet.concurrency import SCALER, TRIAL, InvocationEvent
from cmr.fleet.lambda_environment import archive_url, pack
from cmr.fleet.records import FleetRow, fleet_folder, fleet_id
from cmr.protocol.records import Recipe, Resources
from cmr.services.aws.names import bucket_and_key
from cmr.services.routing import RoutingStore
from cmr.settings import TASKS_SHARE_OF_MEMORY, Settings
from cmr.shipping.building import Installer
from cmr.task.request import Access

_MEGABYTES_PER_CORE = 1769
_MOST_MEGABYTES = 10_240
_POLL_SECONDS = 1
_ACTIVATION_POLLS = 300
_QUOTA_ADVICE = "For more, raise Concurrent executions in the Service Quotas console."
_MISSING = ("ResourceNotFoundException",)


def slots_of(settings: Settings) -> int:
    return max(1, settings.lambda_megabytes // _MEGABYTES_PER_CORE)


def resources_of(settings: Settings) -> Resources:
    return Resources(cpus=slots_of(settings), memory_bytes=settings.lambda_megabytes << 20)


def megabytes_for(needs: Resources) -> int | None:
    """The size of the smallest function that has as much, if there is one."""
    megabytes = max(ceil(needs.cpus) * _MEGABYTES_PER_CORE, ceil(needs.memory_bytes / 2**20))
    return megabytes if megabytes <= _MOST_MEGABYTES and not needs.gpus else None


def deploy(
    access: Access,
    account: Account,
    settings: Settings,
    installer: Installer,
    resize: Callable[[int], int],
    say: Callable[[str], None],
) -> FleetRow:
    """Every step is safe to repeat. `resize` turns the fleet's present cap into its next."""
    recipe, megabytes = installer.recipe, settings.lambda_megabytes
    fleet = FleetRow(
        id=fleet_id("lambda", recipe.digest, megabytes, settings.lambda_seconds),
        kind="lambda",
        description=f"Python {recipe.python}, {megabytes} MB",
        slots=slots_of(settings),
        has=resources_of(settings),
        until=time.time() + settings.max_hours * 3600,
    )
    account.fleets_asked_for.add(fleet.id)
    name, old = account.name_for(fleet.id), access.call(records.find, fleet.id)
    before = old.size if old and not old.why_ended(time.time()) else 0
    fleet = fleet.changed(size=_capped_to_quota(account, resize(before), say))
    exists = _configuration(account, name) and access.store.stat(archive_url(access.url, fleet.id))
    if not exists:
        _create(account, fleet, settings, installer, say)
    # The row is written last, and so says that all this was done. An ended one may be that of an
    # earlier function of this name.
    if not (exists and old and not old.ended):
        _await_activation(account, name)
        # Lambda stops a chain of invocations after 16. Concurrency leases bound ours instead.
        action = "lambda:PutFunctionRecursionConfig"
        account.call(action, name, FunctionName=name, RecursiveLoop="Allow")
        _invoke_trial(account, name, say)
    access.call(records.put, fleet)
    if fleet.size != before:
        say(f"Fleet {fleet.id}: up to {fleet.size} Lambda workers ({fleet.description}).")
    return fleet


def deployed(account: Account) -> set[str]:
    """The names of the functions, whatever the ledger says."""
    names = account.find("lambda:ListFunctions", "Functions[].FunctionName")
    return {name for name in names if name.startswith(f"{account.name}-lambda-")}


def concurrency_quota(account: Account) -> int:
    limits = account.call("lambda:GetAccountSettings", "this account")["AccountLimit"]
    return int(limits["UnreservedConcurrentExecutions"])


def remove(account: Account, name: str) -> None:
    account.call("lambda:DeleteFunction", name, ignore=_MISSING, FunctionName=name)
    fleet = account.fleet_of(name)
    RoutingStore(account.workspace).delete_folder(fleet_folder(account.workspace, fleet))


def _create(
    account: Account,
    fleet: FleetRow,
    settings: Settings,
    installer: Installer,
    say: Callable[[str], None],
) -> None:
    store, url = installer.store, f"{fleet_folder(account.workspace, fleet.id)}/package.zip"
    say("Building the Lambda package")
    with lambda_package.built(installer, say) as package:
        store.copy(str(package.function), url)
        # Before the long upload, since Lambda may refuse. It gets ready meanwhile.
        try:
            _create_function(
                account, fleet, settings, installer.recipe, url, package.disk_megabytes
            )
        except ServiceError as error:
            store.delete([url])
            raise type(error)(f"{error} {_advice(str(error), installer.recipe)}".strip()) from None
        pack(package.environment, archive := package.environment.with_suffix(".archive"))
        say(
            f"The job's environment is {package.environment_megabytes:,} MiB. "
            f"Uploading it as {archive.stat().st_size / 2**20:,.0f}."
        )
        store.copy(str(archive), archive_url(account.workspace, fleet.id))
    _await_activation(account, account.name_for(fleet.id))
    store.delete([url])  # Lambda keeps its own copy.


def _advice(refusal: str, recipe: Recipe) -> str:
    """Lambda has one code for every parameter that it refuses."""
    if "MemorySize" in refusal:
        return "New accounts are allowed less memory. Lower --lambda-megabytes, or use --ec2."
    if re.search("runtime parameter|at 'runtime'", refusal):
        return (
            f"Lambda makes no functions for Python {recipe.python}, which workers must share with "
            "the script. Run the script with a Python that Lambda supports, or use --ec2."
        )
    return ""


def _create_function(
    account: Account,
    fleet: FleetRow,
    settings: Settings,
    recipe: Recipe,
    url: str,
    disk_megabytes: int,
) -> None:
    name = account.name_for(fleet.id)
    bucket, key = bucket_and_key(url)
    budget_bytes = int((settings.lambda_megabytes << 20) * TASKS_SHARE_OF_MEMORY / fleet.slots)
    variables = {
        "CMR_WORKSPACE": account.workspace,
        "CMR_FLEET": fleet.id,
        "CMR_RECIPE": recipe.digest,
        "CMR_SLOTS": str(fleet.slots),
        "CMR_MEMORY_BYTES": str(budget_bytes),
        "HOME": "/tmp",  # The only place that a function may write to.
    }
    account.call_with_retries(
        "lambda:CreateFunction",
        name,
        "cannot be assumed by Lambda",
        ignore=("ResourceConflictException",),
        FunctionName=name,
        Runtime=f"python{recipe.python}",
        Architectures=["x86_64"],
        Role=account.role_arn("lambda"),
        Handler="cmr.workers.lambda_function.handle",
        Code={"S3Bucket": bucket, "S3Key": key},
        Timeout=settings.lambda_seconds,
        MemorySize=settings.lambda_megabytes,
        EphemeralStorage={"Size": disk_megabytes},
        Environment={"Variables": variables},
        LoggingConfig={"LogGroup": f"/aws/lambda/{account.name}"},
        Tags={WORKSPACE_TAG: account.name},
    )


def _configuration(account: Account, name: str) -> Any:
    return account.call("lambda:GetFunctionConfiguration", name, ignore=_MISSING, FunctionName=name)


def _await_activation(account: Account, name: str) -> None:
    for _ in range(_ACTIVATION_POLLS):
        found = _configuration(account, name) or {"State": "Pending"}
        if found["State"] == "Failed":
            remove(account, name)
            raise ServiceError(f"Lambda could not set up {name}: {found.get('StateReason')}")
        if found["State"] != "Pending":
            return
        time.sleep(_POLL_SECONDS)
    raise ServiceError(f"The function {name} is still pending. Try again soon.")


def _invoke_trial(account: Account, name: str, say: Callable[[str], None]) -> None:
    """Workers are invoked asynchronously, which would hide that the function cannot start."""
    payload, began = InvocationEvent(lease=SCALER, ticket=TRIAL).dump(), time.monotonic()
    try:
        reply = account.call("lambda:InvokeFunction", name, FunctionName=name, Payload=payload)
    except UnavailableError as error:
        raise UnavailableError(
            f"{error} Other functions may be using all that this account may run at once. "
            f"Try again. {_QUOTA_ADVICE}"
        ) from None
    outcome = json.load(reply["Payload"])
    if reply.get("FunctionError"):
        why = outcome.get("errorMessage")
        raise ServiceError(f"The function {name} cannot start a worker: {why}")
    if outcome is None:  # The handler of an earlier release, which cannot use the archive.
        remove(account, name)
        raise UsageError(
            "The job was submitted by an earlier release of cmr. Add Lambda workers with that "
            "release, or use --ec2."
        )
    if (unpacking := outcome["unpack_seconds"]) is None:
        return say("The job's environment is slow to unpack. A larger function would be quicker.")
    seconds = time.monotonic() - began
    return say(f"A cold start took {seconds:.1f} s, of which {unpacking:.1f} were for unpacking.")


def _capped_to_quota(account: Account, size: int, say: Callable[[str], None]) -> int:
    with suppress(AccessError):
        if size > (quota := concurrency_quota(account)):
            limit = f"This account may run only {quota} Lambda functions at once. {_QUOTA_ADVICE}"
            if not quota:
                raise UsageError(limit)
            say(limit)
            return quota
    return size
