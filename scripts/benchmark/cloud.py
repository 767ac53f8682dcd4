"""The benchmark on AWS's services, as emulated here: MinIO for S3, and ministack for the rest."""

import os
import sys
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import boto3

from cmr.fleet.provision import create_workspace
from scripts import emulators
from scripts.benchmark import processes
from scripts.benchmark.latency import delayed

BUCKET = "benchmark"
WORKSPACE = f"s3://{BUCKET}/workspace"
DELAY_SECONDS = {"S3": 0.03, "SQS": 0.01, "DYNAMODB": 0.01}


@contextmanager
def emulated_workspace():
    """Yields the variables that aim a process at it, and aims this one too."""
    own = {name: text for name, text in os.environ.items() if not name.startswith("AWS_")}
    with emulators.minio() as variables, patch.dict(os.environ, own | variables, clear=True):
        boto3.client("s3").create_bucket(Bucket=BUCKET)
        create_workspace(WORKSPACE)
        yield variables | {"CMR_WORKSPACE": WORKSPACE}


def uploaded(folder, names):
    s3 = boto3.client("s3")
    for name in names:
        for path in (folder / name).iterdir():
            s3.upload_file(str(path), BUCKET, f"{folder.name}/{name}/{path.name}")
    return f"s3://{BUCKET}/{folder.name}"


@contextmanager
def behind_proxies(variables):
    """The same variables, with endpoints that delay each request."""
    with ExitStack() as proxies:
        names = {f"AWS_ENDPOINT_URL_{service}": s for service, s in DELAY_SECONDS.items()}
        yield variables | {
            name: proxies.enter_context(delayed(variables[name], seconds))
            for name, seconds in names.items()
        }


@contextmanager
def waiting_worker(runner):
    """A runner whose scripts leave their work to a `cmr worker` that is known to be up."""
    folder = runner.scratch / "worker"
    folder.mkdir(exist_ok=True)
    submitter = replace(runner, variables=runner.variables | {"CMR_SLOTS": "0"})
    command = [Path(sys.executable).with_name("cmr"), "worker"]
    with processes.running(command, folder, runner.variables):
        if submitter.measure("tiny").problem:
            print((folder / "log").read_text(), file=sys.stderr)
        yield submitter
