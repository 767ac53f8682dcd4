"""The AWS account and region of a workspace, for calls that make, find and remove resources."""

import time
from collections.abc import Callable
from typing import Any

from botocore import xform_name
from botocore.exceptions import ClientError

from cmr.services.aws.names import resource_name
from cmr.services.aws.profiles import profile
from cmr.services.aws.sdk import error_code, translated
from cmr.services.interfaces import Span, Store
from cmr.services.workspace import Marker, marker_url

Clients = Callable[[str], Any]

WORKSPACE_TAG = "cmr:workspace"
_METHODS = {"lambda:InvokeFunction": "invoke"}
_RETRY_DELAYS_SECONDS = (2, 4, 8, 16)


def clients(region: str | None) -> Clients:
    return lambda service: profile().client(service, region)


class Account:
    """Actions are spelt as in an IAM policy, so that a refusal names the one to allow."""

    def __init__(self, store: Store, workspace: str) -> None:
        self.fleets_asked_for: set[str] = set()
        """The fleets that this process has tried to launch, whether or not they came up."""
        self.workspace = workspace
        self.name = resource_name(workspace)
        self.region = Marker.load(store.get(Span(marker_url(workspace)))).region
        self.client = clients(self.region)

    def call(
        self, action: str, subject: str, *, ignore: tuple[str, ...] = (), **request: Any
    ) -> Any:
        """The reply, or `None` for an error in `ignore`."""
        method = self._method(action)
        with translated(action, subject, ignore=ignore):
            return method(**request)
        return None

    def call_with_retries(
        self,
        action: str,
        subject: str,
        *retry_on: str,
        ignore: tuple[str, ...] = (),
        **request: Any,
    ) -> Any:
        """As `call`, but waits out the refusals that follow a change, such as a new role.

        Each of `retry_on` is an error's code, or words of its message where it has no code of its
        own.
        """
        method = self._method(action)
        with translated(action, subject, ignore=ignore):
            for pause_seconds in _RETRY_DELAYS_SECONDS:
                try:
                    return method(**request)
                except ClientError as error:
                    code, message = error_code(error), error.response["Error"].get("Message") or ""
                    if not any(marker == code or marker in message for marker in retry_on):
                        raise
                time.sleep(pause_seconds)
            return method(**request)
        return None

    def find(self, action: str, expression: str, **request: Any) -> list[Any]:
        """What a JMESPath expression picks from every page of a listing."""
        service, _, operation = action.partition(":")
        pages = self.client(service).get_paginator(xform_name(operation)).paginate(**request)
        with translated(action, self.region or self.workspace):
            return [found for found in pages.search(expression) if found is not None]

    def tag_filter(self) -> list[dict[str, Any]]:
        """The `Filters` parameter that selects this workspace's resources."""
        return [{"Name": f"tag:{WORKSPACE_TAG}", "Values": [self.name]}]

    def name_for(self, fleet: str) -> str:
        """The name of a fleet's Auto Scaling group or Lambda function."""
        return f"{self.name}-{fleet}"

    def fleet_of(self, name: str) -> str:
        return name.removeprefix(f"{self.name}-")

    def role_arn(self, kind: str) -> str:
        caller = self.call("sts:GetCallerIdentity", "these credentials")
        partition = caller["Arn"].split(":")[1]
        return f"arn:{partition}:iam::{caller['Account']}:role/{self.name}-{kind}"

    def _method(self, action: str) -> Any:
        service, _, operation = action.partition(":")
        return getattr(self.client(service), _METHODS.get(action) or xform_name(operation))


def filters(**values: Any) -> list[dict[str, Any]]:
    """The `Filters` parameter of EC2's Describe calls."""
    return [{"Name": name.replace("_", "-"), "Values": list(v)} for name, v in values.items()]
