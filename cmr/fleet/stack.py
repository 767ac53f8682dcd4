"""A workspace's CloudFormation stack."""

import time
from collections.abc import Callable
from typing import Any

from botocore.exceptions import ClientError

from cmr.errors import ServiceError
from cmr.fleet.templates import is_earlier_template, template, template_version
from cmr.services.aws.sdk import translated

_POLL_SECONDS = 2
_TIMEOUT_SECONDS = 1800
_CAPABILITIES = ["CAPABILITY_NAMED_IAM"]
_USABLE = (
    *("CREATE_COMPLETE", "UPDATE_COMPLETE", "UPDATE_ROLLBACK_COMPLETE"),
    *("IMPORT_COMPLETE", "IMPORT_ROLLBACK_COMPLETE"),
)
# CloudFormation allows nothing but the deletion of a stack in these states.
_ONLY_DELETABLE = {
    "ROLLBACK_COMPLETE": "whose creation failed",
    "ROLLBACK_FAILED": "whose creation failed",
    "DELETE_FAILED": "whose deletion was not finished",
}
_STUCK_IN_UPDATE = "UPDATE_ROLLBACK_FAILED"


def remaking_advice(workspace_url: str) -> str:
    """Only the ledger knows which files make up a stored table, and it goes with the stack."""
    return (
        f"Run `cmr destroy -w {workspace_url}`, which keeps stored tables and bookmarks, "
        f"and then `cmr init {workspace_url}`."
    )


def _parameters_of(stack: dict[str, Any]) -> dict[str, str]:
    return {given["ParameterKey"]: given["ParameterValue"] for given in stack.get("Parameters", [])}


def _version_of(stack: dict[str, Any]) -> int:
    outputs = {output["OutputKey"]: output["OutputValue"] for output in stack.get("Outputs", [])}
    version = outputs.get("TemplateVersion", "")
    return int(version) if version.isdecimal() else 1


class Stack:
    def __init__(self, client: Any, name: str, say: Callable[[str], None]) -> None:
        self._client = client
        self.name = name
        self._say = say

    def parameters(self) -> dict[str, str] | None:
        """The stack's parameters, or `None`. It first rolls back or deletes a stuck stack."""
        stack = self._settled()
        if stack and stack["StackStatus"] == _STUCK_IN_UPDATE:
            self._say(f"Finishing the rollback of the stack {self.name}, whose update failed")
            with translated("cloudformation:ContinueUpdateRollback", self.name):
                self._client.continue_update_rollback(StackName=self.name)
            stack = self._settled()
        if stack is None:
            return None
        if why := _ONLY_DELETABLE.get(stack["StackStatus"]):
            self._say(f"Removing the stack {self.name}, {why}")
            self.delete()
            return None
        if stack["StackStatus"] not in _USABLE:
            raise self._failure(stack)
        return _parameters_of(stack)

    def deployed(self) -> dict[str, str] | None:
        """The parameters of the stack, in whatever state it is. This changes nothing."""
        stack = self._describe()
        return stack and _parameters_of(stack)

    def is_only_deletable(self) -> bool:
        stack = self._describe()
        return stack is not None and stack["StackStatus"] in _ONLY_DELETABLE

    def is_half_deleted(self) -> bool:
        stack = self._settled()
        return stack is not None and stack["StackStatus"] == "DELETE_FAILED"

    def is_outdated(self) -> bool:
        stack = self._describe()
        return stack is not None and _version_of(stack) < template_version()

    def has_earlier_template(self) -> bool:
        """One of ours, as we shipped it. Any other is a platform team's, and is not replaced."""
        with translated("cloudformation:GetTemplate", self.name):
            body = self._client.get_template(StackName=self.name, TemplateStage="Original")
        # The SDK parses a template that is JSON, which none of ours was.
        return isinstance(text := body["TemplateBody"], str) and is_earlier_template(text)

    def problem(self, workspace_url: str) -> str | None:
        """Why the stack is stuck or outdated, and what to do. It makes one call, to describe it."""
        if (stack := self._describe()) is None:
            return None
        status, init = stack["StackStatus"], f"Run `cmr init {workspace_url}`"
        if status not in _USABLE and not status.endswith("_IN_PROGRESS"):
            remake = status == "DELETE_FAILED"
            advice = remaking_advice(workspace_url) if remake else f"{init} to mend it."
            return f"The stack {self.name} is stuck in the state {status}. {advice}"
        if status in _USABLE and _version_of(stack) < template_version():
            return (
                f"The stack {self.name} has version {_version_of(stack)} of the template, and "
                f"this cmr needs {template_version()}. {init} to update it."
            )
        return None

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

    def update(self, parameters: dict[str, str], *, new_template: bool = False) -> None:
        self._say(f"Updating the stack {self.name}" + " to this version's template" * new_template)
        source = {"TemplateBody": template()} if new_template else {"UsePreviousTemplate": True}
        with translated("cloudformation:UpdateStack", self.name):
            self._client.update_stack(**self._request(parameters), **source)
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
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while (stack := self._describe()) and stack["StackStatus"].endswith("_IN_PROGRESS"):
            # A stack under review waits for a person to execute its change set.
            if stack["StackStatus"] == "REVIEW_IN_PROGRESS" or time.monotonic() > deadline:
                raise self._failure(stack)
            time.sleep(_POLL_SECONDS)
        return stack

    def _describe(self) -> dict[str, Any] | None:
        with translated("cloudformation:DescribeStacks", self.name):
            try:
                reply = self._client.describe_stacks(StackName=self.name)
            except ClientError as error:
                if "does not exist" not in str(error):
                    raise
                return None
        stack: dict[str, Any] = reply["Stacks"][0]
        return None if stack["StackStatus"] == "DELETE_COMPLETE" else stack

    def _failure(self, stack: dict[str, Any]) -> ServiceError:
        status, failures = stack["StackStatus"], self._failures()
        # Later failures are consequences of the first.
        causes = [f"{e['LogicalResourceId']}: {e.get('ResourceStatusReason')}" for e in failures]
        cause = causes[0] if causes else stack.get("StackStatusReason") or "no cause was given"
        return ServiceError(
            f"The stack {self.name} is in the state {status}: {cause.rstrip('.')}. "
            f"Put that right, and run the command again.{self._recovery_advice(status, failures)}"
        )

    def _recovery_advice(self, status: str, failures: list[dict[str, Any]]) -> str:
        """A command for the user to run. We do not run it, since it leaves resources untracked."""
        stuck = " ".join(sorted({event["LogicalResourceId"] for event in failures} - {self.name}))
        which = f"--region {self._client.meta.region_name} --stack-name {self.name}"
        if status == "DELETE_FAILED" and stuck:
            return (
                " A policy cannot be deleted while it is attached to anybody. Or, to leave behind "
                "what is stuck and delete it by hand, first run:\n"
                f"  aws cloudformation delete-stack {which} --retain-resources {stuck}"
            )
        if status == _STUCK_IN_UPDATE and stuck:
            return (
                " Or, to leave what is stuck as it is, first run:\n  aws cloudformation "
                f"continue-update-rollback {which} --resources-to-skip {stuck}"
            )
        if status in ("CREATE_FAILED", "UPDATE_FAILED"):  # It was deployed with rollback disabled.
            return f" First run:\n  aws cloudformation rollback-stack {which}"
        return ""

    def _failures(self) -> list[dict[str, Any]]:
        """The events of the latest operation's failures, oldest first."""
        failures = []
        with translated("cloudformation:DescribeStackEvents", self.name):
            pages = self._client.get_paginator("describe_stack_events").paginate(
                StackName=self.name
            )
            for event in pages.search("StackEvents"):  # Newest first.
                reason = event.get("ResourceStatusReason", "")
                if reason == "User Initiated":
                    break
                if event["ResourceStatus"].endswith("_FAILED") and "cancelled" not in reason:
                    failures.append(event)
        return failures[::-1]
