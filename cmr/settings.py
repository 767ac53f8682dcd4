"""Settings. Each is a keyword of `configure`, a variable `CMR_<NAME>` and a key of `[tool.cmr]`."""

import json
import os
from dataclasses import fields
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ByteSize, ConfigDict, Field, ValidationError

from cmr.bucket_options import BUCKET_NAME, BucketOptions
from cmr.errors import UsageError
from cmr.host import default_slots, host_memory_bytes
from cmr.project import project_settings

TASKS_SHARE_OF_MEMORY = 0.6
_EC2_SLOT_BYTES = 3840 << 20  # The default instances have 4 GiB a core, less what Linux keeps.
_LAMBDA_SLOT_MEGABYTES = 2048
MOST_INSTANCES = 10_000


def _listed(value: Any) -> Any:
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    if isinstance(value, list | tuple):
        return [os.fspath(item) if isinstance(item, os.PathLike) else item for item in value]
    return value


def _parsed(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) else value


def _bare(bucket: Any) -> Any:
    return bucket.removeprefix("s3://").removesuffix("/") if isinstance(bucket, str) else bucket


Bucket = Annotated[str, Field(pattern=f"^{BUCKET_NAME}$"), BeforeValidator(_bare)]
Several = Annotated[tuple[str, ...], BeforeValidator(_listed)]
"""A list, or one string with commas."""


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    workspace: str = Field(default=".cmr", min_length=1)
    slots: int | None = Field(default=None, ge=0)
    gpus: int | None = Field(default=None, ge=0, le=1024)
    split_bytes: ByteSize | None = Field(default=None, gt=0)
    memory_bytes: ByteSize | None = Field(default=None, gt=0)
    lease_seconds: float = Field(default=30, gt=0, le=3600)
    task_seconds: float | None = Field(default=None, gt=0)
    max_bad_records: int = Field(default=0, ge=0)
    name: str | None = Field(default=None, pattern=r"^[A-Za-z0-9_.:-]{1,100}$")
    resume: str | None = Field(default=None, min_length=1)
    keep_done_tasks: bool = False
    detach: bool = False
    dry_run: bool = False
    profile: bool = False
    buckets: Annotated[dict[Bucket, BucketOptions], BeforeValidator(_parsed)] = {}

    requirements: str | None = Field(default=None, min_length=1)
    include: Several = ()
    env: Several = ()
    """Only names. The values are this process's own."""

    ec2: int = Field(default=0, ge=0, le=MOST_INSTANCES)
    spot: bool = False
    instance_type: Several = ()
    subnet: Several = ()
    idle_seconds: float = Field(default=300, gt=0)
    lambdas: int = Field(default=0, ge=0, le=1000)
    lambda_megabytes: int = Field(default=2048, ge=512, le=10_240)
    lambda_seconds: int = Field(default=900, ge=10, le=900)
    max_hours: float = Field(default=12, ge=0.1, le=24 * 30)

    @property
    def wants_fleet(self) -> bool:
        return bool(self.ec2 or self.lambdas)

    @property
    def local_slots(self) -> int:
        if self.detach:
            return 0
        if self.slots is None:
            return 0 if self.wants_fleet else default_slots()
        return self.slots

    @property
    def budget_bytes(self) -> int:
        """The memory of one slot on this host."""
        if self.memory_bytes:
            return int(self.memory_bytes)
        shared_by = max(self.local_slots, default_slots())
        return int(host_memory_bytes() * TASKS_SHARE_OF_MEMORY / shared_by)

    @property
    def planned_budget_bytes(self) -> int:
        """The memory of a slot that will do a job's work, which on AWS may not be this host's."""
        if self.memory_bytes or self.local_slots or not self.workspace.startswith("s3://"):
            return self.budget_bytes
        on_lambda = min(self.lambda_megabytes, _LAMBDA_SLOT_MEGABYTES) << 20
        return int((on_lambda if self.lambdas else _EC2_SLOT_BYTES) * TASKS_SHARE_OF_MEMORY)


_configured: dict[str, Any] = {}


def configure(**settings: Any) -> None:
    """Change settings for the jobs that this process starts. `None` undoes a change."""
    given = {
        name: os.fspath(value) if isinstance(value, os.PathLike) else value
        for name, value in (_configured | settings).items()
        if value is not None or name not in Settings.model_fields
    }
    _resolve(given)
    _configured.clear()
    _configured.update(given)


def current_settings() -> Settings:
    return _resolve(_configured)


def _resolve(given: dict[str, Any]) -> Settings:
    project = project_settings()
    variables = {name: os.environ.get(f"CMR_{name.upper()}") for name in Settings.model_fields}
    variables = {name: text for name, text in variables.items() if text}
    try:
        return Settings.model_validate(project.values | variables | given)
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        source = name if name in given or name not in variables else f"CMR_{name.upper()}"
        place = "" if name in given or name in variables else f"{project.file}, [tool.cmr]: "
        raise UsageError(place + _explained(problem, source)) from None


def _explained(problem: Any, source: str) -> str:
    name, *inner = problem["loc"]
    if name not in Settings.model_fields:
        return f"There is no setting {name!r}. The settings are {', '.join(Settings.model_fields)}."
    advice = problem["msg"].removeprefix("Value error, ")
    if problem["type"].startswith("byte_size"):
        advice = "Write a size like 512MB or 2GiB"
    elif problem["type"] in ("unexpected_keyword_argument", "dataclass_type"):
        advice = f"A bucket's options are {', '.join(f.name for f in fields(BucketOptions))}"
    elif inner[-1:] == ["[key]"]:
        inner, advice = inner[:-1], "That is not a bucket's name"
    if name == "buckets":  # Like env, it may have been given a secret.
        return f"{source}{''.join(f'[{key!r}]' for key in inner)}: {advice}."
    return f"{source}{'' if name == 'env' else '=' + repr(problem['input'])}: {advice}."
