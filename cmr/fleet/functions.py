"""A fleet on Lambda: one function for each recipe, invoked directly."""

import json
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from math import ceil
from pathlib import Path
from typing import Any

from cmr.errors import AccessError, ServiceError
from cmr.fleet import records
from cmr.fleet.account import WORKSPACE_TAG, Account
from cmr.fleet.concurrency import SCALER, InvocationEvent
from cmr.fleet.lambda_package import LIMIT_BYTES, build_package
from cmr.fleet.records import FleetRow, fleet_folder, fleet_id
from cmr.protocol.records import Resources
from cmr.services.aws.names import bucket_and_key
from cmr.settings import TASKS_SHARE_OF_MEMORY, Settings
from cmr.shipping.building import Installer
from cmr.task.request import Access

_MEGABYTES_PER_CORE = 1769
_MOST_MEGABYTES = 10_240
_DISK_MEGABYTES = 4096
_POLL_SECONDS = 1
_ACTIVATION_POLLS = 300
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
    name, old = f"{account.name}-{fleet.id}", access.call(records.find, fleet.id)
    if not (exists := _configuration(account, name)):
        _create(account, fleet, settings, installer, say)
    if not (exists and old):  # The row is written last, and so says that all this was done.
        _await_activation(account, name)
        # Lambda would cut a chain of hand-overs after 16. Ours has bounds of its own.
        action = "lambda:PutFunctionRecursionConfig"
        account.call(action, name, FunctionName=name, RecursiveLoop="Allow")
        _try_out(account, name)
    before = old.size if old and not old.why_over(time.time()) else 0
    fleet = fleet.changed(size=_within_quota(account, resize(before), say))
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


def _create(
    account: Account,
    fleet: FleetRow,
    settings: Settings,
    installer: Installer,
    say: Callable[[str], None],
) -> None:
    name, recipe, store = f"{account.name}-{fleet.id}", installer.recipe, installer.store
    url = f"{fleet_folder(account.workspace, fleet.id)}/package.zip"
    say("Building the Lambda package")
    with tempfile.NamedTemporaryFile(suffix=".zip") as package:
        size = build_package(installer, Path(package.name))
        say(
            f"It is {size / 2**20:.1f} MiB unzipped, of the {LIMIT_BYTES >> 20} that Lambda allows."
        )
        store.copy(package.name, url)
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
    account.call_patiently(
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
        EphemeralStorage={"Size": _DISK_MEGABYTES},
        Environment={"Variables": variables},
        LoggingConfig={"LogGroup": f"/aws/lambda/{account.name}"},
        Tags={WORKSPACE_TAG: account.name},
    )
    _await_activation(account, name)
    store.delete([url])  # Lambda keeps its own copy.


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


def _try_out(account: Account, name: str) -> None:
    """Workers are invoked asynchronously, which would hide that the function cannot start."""
    payload = InvocationEvent(lease=SCALER, ticket="none").dump()
    reply = account.call("lambda:InvokeFunction", name, FunctionName=name, Payload=payload)
    if reply.get("FunctionError"):
        error = json.load(reply["Payload"]).get("errorMessage")
        raise ServiceError(f"The function {name} cannot start a worker: {error}")


def _within_quota(account: Account, size: int, say: Callable[[str], None]) -> int:
    with suppress(AccessError):
        if size > (quota := concurrency_quota(account)):
            say(
                f"This account may run only {quota} Lambda functions at once. For more, raise "
                "Concurrent executions in the Service Quotas console."
            )
            return quota
    return size
