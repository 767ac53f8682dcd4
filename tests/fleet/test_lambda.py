"""Making a Lambda fleet, and its cold starts. `scripts/check_aws.py` runs a real package."""

import asyncio
import io
import json
import os
import subprocess
import tempfile
import time
import zipfile
from contextlib import closing
from math import inf
from pathlib import Path

import pytest

from cmr import __version__
from cmr.client.session import session
from cmr.errors import Error, ServiceError, UsageError
from cmr.fleet import (
    cold_start,
    concurrency,
    functions,
    lambda_environment,
    lambda_package,
    records,
)
from cmr.fleet.account import Account
from cmr.fleet.concurrency import SCALER, TRIAL, ConcurrencyLeases, InvocationEvent
from cmr.fleet.lambda_environment import OutOfTimeError, archive_url, pack, packages_in, unpack
from cmr.protocol.records import Environment
from cmr.services.aws.refusals import refusal
from cmr.services.interfaces import Span
from cmr.services.routing import RoutingStore
from cmr.services.workspace import open_workspace
from cmr.settings import current_settings
from cmr.shipping.recipes import BUILT_FROM, make_recipe, what_is_lacking
from cmr.worker.slots import Prebuilt, Slots
from tests.conftest import until
from tests.fleet.package_index import installer_for, source, wheel
from tests.fleet.test_concurrency import FLEET


class NewAccount(Account):
    """Its Lambda has the reduced quotas of a new account, and runs nothing."""

    def __init__(self, store, workspace):
        super().__init__(store, workspace)
        self.store, self.functions, self.at_once = store, {}, 10

    def role_arn(self, kind):
        return kind

    def call(self, action, subject, *, ignore=(), **request):
        match action.removeprefix("lambda:"):
            case "GetAccountSettings":
                return {"AccountLimit": {"UnreservedConcurrentExecutions": self.at_once}}
            case "CreateFunction":
                if complaint := self._complaint(request):
                    raise refusal(action, subject, 400, "InvalidParameterValueException", complaint)
                code = self.store.get(Span("s3://{S3Bucket}/{S3Key}".format(**request["Code"])))
                files = zipfile.ZipFile(io.BytesIO(code)).namelist()
                self.functions.setdefault(subject, request | {"State": "Active", "files": files})
            case "GetFunctionConfiguration":
                return self.functions.get(subject)
            case "DeleteFunction":
                del self.functions[subject]
            case "InvokeFunction":
                return {"Payload": io.StringIO(json.dumps({"unpack_seconds": 1}))}
        return None

    def call_with_retries(self, action, subject, retry_on, **request):
        return self.call(action, subject, **request)

    def _complaint(self, request):
        if request["Runtime"] == "python3.9":
            return "The runtime parameter of python3.9 is no longer supported for creating"
        return request["MemorySize"] > 3008 and "'MemorySize' value failed to satisfy constraint"


def test_a_fleet_is_a_small_function_and_an_archive_that_goes_with_it(on_aws, monkeypatch):
    access, said = session(), []
    account = NewAccount(access.store, on_aws)
    wheel(
        "big", "1", files={"big.so": "0" * (3 << 20), "big/tests/a.py": "", "pandas/tests/a.py": ""}
    )
    source("pure", "1", compiles=False)

    def deploy(*requirements, python="3.10", **settings):
        installer = installer_for(*requirements, workspace=on_aws, python=python)
        settings = current_settings().model_copy(update=settings)
        return functions.deploy(access, account, settings, installer, lambda _: 100, said.append)

    def stored():
        return [entry.url for entry in access.store.walk(f"{on_aws}/fleet")]

    with pytest.raises(ServiceError, match=r"no functions for Python 3\.9"):
        deploy(python="3.9")
    with pytest.raises(ServiceError, match="Lower --lambda-megabytes"):
        deploy(lambda_megabytes=4096)
    with monkeypatch.context() as patch:
        patch.setattr(lambda_package, "_MOST_DISK_MEGABYTES", 1024 + 3)
        with pytest.raises(UsageError, match=r"4 MiB.*room for 3\. The largest are big 3,"):
            deploy("big")
    assert not stored()

    fleet = deploy("big", "pure", "boto3>=1.45")
    assert fleet.size == 10
    ((name, function),) = account.functions.items()
    assert function["EphemeralStorage"] == {"Size": 4096 + 4}
    assert "boto3-1.40.dist-info/METADATA" in function["files"]
    assert not {"polars.py", "big.so"} & set(function["files"])
    assert stored() == [archive_url(on_aws, fleet.id)]
    unpack(access.store, stored()[0], home := Path("home").absolute(), inf)
    assert not list(packages_in(home).glob("*/direct_url.json"))  # A URL may hold a secret.
    assert not [file for file in function["files"] if file.endswith("direct_url.json")]
    found = {str(path.relative_to(packages_in(home))) for path in packages_in(home).rglob("*.py")}
    assert found == {"big/tests/a.py", "boto3.py", "cloud_mapreduce.py", "polars.py", "pure.py"}
    recipe = make_recipe([], None)[0]
    assert not what_is_lacking(recipe.changed(requirements=("boto3>=1.45",)), packages_in(home))
    assert what_is_lacking(recipe.changed(requirements=("pytest",)), packages_in(home)) == "pytest"

    for ended, trials in ((None, 0), ("it was stopped", 1)):
        access.call(records.put, fleet.changed(ended=ended))
        said.clear()
        deploy("big", "pure", "boto3>=1.45")
        assert sum("A cold start took" in line for line in said) == trials

    functions.remove(account, name)
    assert not stored()
    account.at_once = 0
    with pytest.raises(UsageError, match="only 0 Lambda functions"):
        deploy()


def test_a_fleet_serves_a_job_only_with_what_its_own_fleet_would_have(tmp_path):
    zipfile.ZipFile(wheel("numpy", "2.2")).extractall(tmp_path)
    job = make_recipe([], None)[0].changed(requirements=("numpy==2.4",))
    built = job.changed(preferences=("numpy==2.4",), wheels=(*job.wheels, "first/ours-1.whl"))
    (tmp_path / BUILT_FROM).write_text(built.model_dump_json())
    assert what_is_lacking(job, tmp_path) == "numpy==2.4"
    job = job.changed(undeclared=job.requirements)
    assert not what_is_lacking(job.changed(wheels=built.wheels), tmp_path)
    rebuilt = job.changed(wheels=(*job.wheels, "second/ours-1.whl"))
    assert what_is_lacking(rebuilt, tmp_path) == "the submitter's build of ours-1.whl"
    other = job.changed(requirements=("numpy==2.3",), undeclared=("numpy==2.3",))
    assert what_is_lacking(other, tmp_path) == "numpy==2.3"


def archive_at(url):
    files = {
        "a.py": b"print('a')",
        "noise": os.urandom(300_000),
        "bin/tool": b"#!/bin/sh\necho tool",
    }
    for name, data in files.items():
        Path("packages", name).parent.mkdir(exist_ok=True)
        Path("packages", name).write_bytes(data)
    Path("packages/bin/tool").chmod(0o700)
    Path(url).parent.mkdir(parents=True, exist_ok=True)
    pack(Path("packages"), Path(url))


def test_an_unpacking_that_was_cut_short_is_done_again_and_a_whole_one_is_not(monkeypatch):
    monkeypatch.setattr(lambda_environment, "_RANGE_BYTES", 50_000)
    store, url, home = RoutingStore(), os.path.abspath("archive"), Path("home").absolute()
    archive_at(url)
    with pytest.raises(OutOfTimeError):
        unpack(store, url, home, time.monotonic())
    whole = Path(url).read_bytes()
    Path(url).write_bytes(whole[:-2])
    with pytest.raises(EOFError):
        unpack(store, url, home, inf)
    (packages_in(home) / "left over").touch()
    Path(url).write_bytes(whole)
    unpack(store, url, home, inf)
    os.remove(url)
    unpack(store, url, home, inf)

    assert not (packages_in(home) / "left over").exists()
    assert (packages_in(home) / "noise").read_bytes() == Path("packages/noise").read_bytes()
    assert subprocess.check_output([home / "bin/tool"]) == b"tool\n"
    seen = subprocess.run([home / "bin/python", "-c", "import a, boto3"], capture_output=True)
    assert seen.stdout == b"a\n"
    assert b"No module named 'boto3'" in seen.stderr  # Though this Python has one.


def test_a_slow_cold_start_keeps_its_lease_and_a_hopeless_one_ends_the_fleet(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(cold_start, "_EXTEND_SECONDS", 0.01)
    url, events = os.path.abspath(".cmr"), []

    async def scenario():
        async with open_workspace(url) as workspace:
            await records.put(workspace, FLEET)
            leases, loop = (
                ConcurrencyLeases(workspace, FLEET.id, events.append),
                asyncio.get_running_loop(),
            )
            with monkeypatch.context() as patch:
                patch.setattr(concurrency, "_RESERVATION_SECONDS", 0)
                await leases.start(FLEET, SCALER)

            def unpack_until_extended(*_):
                taken = lambda: concurrency.taken(workspace, FLEET.id)  # noqa: E731
                until(lambda: asyncio.run_coroutine_threadsafe(taken(), loop).result(), 10)

            with monkeypatch.context() as patch:
                patch.setattr(lambda_environment, "unpack", unpack_until_extended)
                assert await cold_start.unpack(url, FLEET.id, events[0], inf)

            with pytest.raises(Error, match="is missing"):
                await cold_start.unpack(url, FLEET.id, events[0].changed(ticket=TRIAL), inf)
            late = InvocationEvent(lease=SCALER, ticket="stale")
            assert not await cold_start.unpack(url, FLEET.id, late, inf)
            assert await leases.live_fleet()
            archive_at(archive_url(url, FLEET.id))
            assert not await cold_start.unpack(url, FLEET.id, events[0], time.monotonic())
            return await records.find(workspace, FLEET.id)

    assert "Raise --lambda-seconds" in asyncio.run(scenario()).ended


def test_a_worker_clears_what_one_that_timed_out_left_and_builds_nothing(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    spills = [tmp_path / f"cmr-worker-{pid}-old" for pid in (os.getpid(), os.getppid())]
    for folder in spills:
        folder.mkdir()
    recipe = make_recipe([], None)[0]
    (tmp_path / BUILT_FROM).write_text(recipe.model_dump_json())
    environment = Environment(python=recipe.python, engine=__version__, recipe=recipe)

    async def prepare(built_from):
        with closing(Slots(1, prebuilt=Prebuilt(built_from, "python", tmp_path))) as slots:
            async with open_workspace(".cmr") as workspace:
                return await slots.prepare(workspace, environment)

    assert asyncio.run(prepare(recipe.digest)) is None
    assert "built for another job" in asyncio.run(prepare("another")).reason
    assert [folder.exists() for folder in spills] == [False, True]
