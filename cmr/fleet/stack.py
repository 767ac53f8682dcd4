"""A workspace's CloudFormation stack."""

import time
from collections.abc import Callable
from importlib import resources
from typing import Any

from botocore.exceptions import ClientError

from cmr.errors import ServiceError
from cmr.services.aws.sdk import translated

_POLL_SECONDS = 2
_PATIENCE_SECONDS = 1800
_CAPABILITIES = ["CAPABILITY_NAMED_IAM"]
_USABLE = ("CREATE_COMPLETE", "UPDATE_COMPLETE", "UPDATE_ROLLBACK_COMPLETE", "IMPORT_COMPLETE")


def template() -> str:
    return resources.files("cmr.infra").joinpath("workspace.yaml").read_text()


def _parameters_of(stack: dict[str, Any]) -> dict[str, str]:
    return {given["ParameterKey"]: given["ParameterValue"] for given in stack["Parameters"]}


class Stack:
    def __init__(self, client: Any, name: str, say: Callable[[str], None]) -> None:
        self._client = client
        self.name = name
        self._say = say

    def parameters(self) -> dict[str, str] | None:
        """Those of the working stack, or `None` if there is none. Clears away a failed creation."""
        stack = self._settled()
        if stack and stack["StackStatus"] == "ROLLBACK_COMPLETE":
            self._say(f"Removing the stack {self.name}, whose creation failed")
            self.delete()
            stack = self._settled()
        if stack is None:
            return None
        if stack["StackStatus"] not in _USABLE:
            raise self._failure(stack)
        return _parameters_of(stack)

    def deployed(self) -> dict[str, str] | None:
        """The parameters of the stack, in whatever state it is. This changes nothing."""
        stack = self._describe()
        return stack and _parameters_of(stack)

    def create(self, parameters: dict[str, str]) -> None:
        self._say(f"Creating the stack {self.name}")
        with translated(
            "cloudformation:CreateStack", self.name, ignore=("AlreadyExistsException",)
        ):
            self._client.create_stack(
                **self._request(parameters),
                TemplateBody=template(),
                Tags=[{"Key": "cmr:workspace", "Value": self.name}],
            )
        self._expect("CREATE_COMPLETE")

    def update(self, parameters: dict[str, str]) -> None:
        """The deployed template stays, since whoever deployed it may have adapted it."""
        self._say(f"Updating the stack {self.name}")
        with translated("cloudformation:UpdateStack", self.name):
            self._client.update_stack(**self._request(parameters), UsePreviousTemplate=True)
        self._expect("UPDATE_COMPLETE")

    def delete(self) -> None:
        with translated("cloudformation:DeleteStack", self.name):
            self._client.delete_stack(StackName=self.name)
        if stack := self._settled():
            raise self._failure(stack)

    def _request(self, parameters: dict[str, str]) -> dict[str, Any]:
        pairs = [{"ParameterKey": key, "ParameterValue": text} for key, text in parameters.items()]
        return {"StackName": self.name, "Parameters": pairs, "Capabilities": _CAPABILITIES}

    def _expect(self, status: str) -> None:
        stack = self._settled()
        if stack is None:
            raise ServiceError(f"The stack {self.name} was deleted while it was being deployed.")
        if stack["StackStatus"] != status:
            raise self._failure(stack)

    def _settled(self) -> dict[str, Any] | None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while (stack := self._describe()) and stack["StackStatus"].endswith("_IN_PROGRESS"):
            # A stack under review waits for a person to execute its change set.
            if stack["StackStatus"] == "REVIEW_IN_PROGRESS" or time.monotonic() > deadline:
                raise self._failure(stack)
            time.sleep(_POLL_SECONDS)
        return stack

    def _describe(self) -> dict[str, Any] | None:
        with translated("cloudformation:DescribeStacks", self.name):
            try:
                stack: dict[str, Any] = self._client.describe_stacks(StackName=self.name)["Stacks"][
                    0
                ]
            except ClientError as error:
                if "does not exist" not in str(error):
                    raise
                return None
        return None if stack["StackStatus"] == "DELETE_COMPLETE" else stack

    def _failure(self, stack: dict[str, Any]) -> ServiceError:
        cause = self._first_failure() or stack.get("StackStatusReason") or "no cause was given"
        return ServiceError(
            f"The stack {self.name} is in the state {stack['StackStatus']}: {cause.rstrip('.')}. "
            "Put that right, and run the command again."
        )

    def _first_failure(self) -> str | None:
        """Of the latest operation. Those after the first only follow from it."""
        cause = None
        with translated("cloudformation:DescribeStackEvents", self.name):
            pages = self._client.get_paginator("describe_stack_events").paginate(
                StackName=self.name
            )
            for event in pages.search("StackEvents"):  # Newest first.
                reason = event.get("ResourceStatusReason", "")
                if reason == "User Initiated":
                    break
                if event["ResourceStatus"].endswith("_FAILED") and "cancelled" not in reason:
                    cause = f"{event['LogicalResourceId']}: {reason}"
        return cause
