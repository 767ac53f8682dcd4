"""What could go wrong with a fleet on EC2, found without launching anything.

Each check gives a sentence, or raises with the remedy.
"""

import re

from cmr.errors import ServiceError, UsageError
from cmr.fleet import ec2, placement
from cmr.fleet.account import Account
from cmr.fleet.activities import KEY_ADVICE
from cmr.fleet.records import upgrade_advice
from cmr.services.aws.sdk import translated
from cmr.settings import Settings

_SERVICE_ROLE = "AWSServiceRoleForAutoScaling"
# By the letters that begin a type's name: the quota's name, and its codes on demand and for spot.
_VCPU_QUOTAS = {
    "a|c|d|h|i|im|is|m|r|t|z": ("Standard", "L-1216C47A", "L-34B43A08"),
    "g|gr|vt": ("G and VT", "L-DB2E81BA", "L-3819A6DF"),
    "p": ("P", "L-417A185B", "L-7212CCBC"),
}


def routes(account: Account, settings: Settings) -> str:
    where = placement.place(account, settings.instance_type, settings.subnet)
    address = ", with a public address that instances ask for" * where.public_address
    return " ".join(where.route_warnings) or f"a default route leaves each subnet{address}"


def ebs_key(account: Account) -> str:
    """Whether Auto Scaling may use a customer's key cannot be told without a launch."""
    key = account.call("ec2:GetEbsDefaultKmsKeyId", "this account")["KmsKeyId"]
    if not key.endswith("alias/aws/ebs"):
        raise ServiceError(f"Disks will be encrypted with the key {key}. {KEY_ADVICE}")
    return "disks are encrypted with the AWS managed key"


def vcpu_quota(account: Account, settings: Settings) -> str:
    """Instances that are already running count against the quota too, and are not counted here."""
    where = placement.place(account, settings.instance_type, settings.subnet)
    first, count = where.types[0], max(settings.ec2, 1)
    found = [quota for family, quota in _VCPU_QUOTAS.items() if re.match(rf"({family})\d", first)]
    if not found:
        return f"the vCPU quota for {first} was not checked"
    family, on_demand, spot = found[0]
    code = spot if settings.spot else on_demand
    with translated("servicequotas:GetServiceQuota", code):
        reply = account.client("service-quotas").get_service_quota(
            ServiceCode="ec2", QuotaCode=code
        )
    quota, needed = int(reply["Quota"]["Value"]), count * int(where.has.cpus)
    allows = f"may run {quota:,} vCPUs of {family} {'spot' if settings.spot else 'on-demand'} types"
    if quota < needed:
        raise UsageError(
            f"This account {allows} in {account.region}, and --ec2 {count} needs {needed:,}. "
            f"Ask for more of the quota {code} in the Service Quotas console, under Amazon EC2."
        )
    return f"this account {allows}"


def service_linked_role(account: Account) -> str:
    missing = ("NoSuchEntity",)
    if account.call("iam:GetRole", _SERVICE_ROLE, ignore=missing, RoleName=_SERVICE_ROLE):
        return f"the role {_SERVICE_ROLE} exists"
    return f"the first launch will make the role {_SERVICE_ROLE}, and wait for it"


def template_versions(account: Account) -> str:
    for group in ec2.groups(account):
        if not (version := ec2.template_of(group).get("Version", "$Default")).isdigit():
            fleet = account.fleet_of(group["AutoScalingGroupName"])
            raise UsageError(
                f"The fleet {fleet} follows the version {version} of its launch template, so "
                "whoever may add a version may launch under any role. "
                f"Run `cmr fleet stop {fleet}`. {upgrade_advice(account.workspace)}"
            )
    return "every fleet names a version of its launch template"
