"""What Auto Scaling says of a group's launches, and what to do about one that failed."""

from collections.abc import Container
from typing import Any

from cmr.fleet.account import Account

# Matched by text, since a scaling activity has no error code.
ROLE_TOO_NEW = "Access denied when attempting to assume role"
KEY_ADVICE = (
    "If the account's default EBS key is a customer managed one, its key policy must let the role "
    "AWSServiceRoleForAutoScaling use it and create grants."
)
_ADVICE = {
    "vCPU": "Ask for more vCPUs in the Service Quotas console, under Amazon EC2.",
    "Max spot instance count": "Ask for more Spot vCPUs in the Service Quotas console.",
    "KMS": KEY_ADVICE,
    "Client error on launch": KEY_ADVICE,
    ROLE_TOO_NEW: "A new account's role for Auto Scaling takes a while. Run the command again.",
    "capacity": "More instance types or subnets would give it more to choose from.",
}


def latest(account: Account, group: str) -> list[dict[str, Any]]:
    """Up to a hundred, newest first."""
    action = "autoscaling:DescribeScalingActivities"
    return list(account.call(action, group, AutoScalingGroupName=group)["Activities"])


def failures(activities: list[dict[str, Any]], seen: Container[str] = ()) -> list[str]:
    """Each with its remedy. A launch whose instance dies while it is pending is `Cancelled`."""
    return [
        _with_advice(activity.get("StatusMessage") or activity["StatusCode"])
        for activity in activities
        if activity["StatusCode"] in ("Failed", "Cancelled") and activity["ActivityId"] not in seen
    ]


def _with_advice(message: str) -> str:
    advice = next((advice for sign, advice in _ADVICE.items() if sign in message), "")
    return f"{message.rstrip('.')}. {advice}".strip()
