"""What EC2 instances to launch, and where."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from cmr.errors import UsageError
from cmr.fleet.account import WORKSPACE_TAG, Account, filters

# Alike in size, so that spot has several pools to draw on. Each has 4 GiB for a core.
DEFAULT_TYPES = ("m7i.xlarge", "m6i.xlarge", "m6a.xlarge", "m5.xlarge")
_IMAGE_PARAMETER = "/aws/service/ami-amazon-linux-latest/al2023-ami-kernel-default-{}"
_ARCHITECTURES = ("x86_64", "arm64")


class Placement(NamedTuple):
    types: list[str]
    architecture: str
    cores: int
    """Of the smallest type."""
    vpc: str
    subnets: list[str]


def likely_cores(types: Sequence[str]) -> int:
    """Going by the first type's name, for a plan that is made before AWS is asked."""
    size = (types or DEFAULT_TYPES)[0].rpartition(".")[2]
    if multiple := re.search(r"(\d*)xl", size):
        return 4 * int(multiple[1] or 1)
    return {"large": 2, "metal": 64}.get(size, 1)


def place(account: Account, types: Sequence[str], subnet_ids: Sequence[str]) -> Placement:
    subnets = _subnets(account, subnet_ids)
    zones = {subnet["AvailabilityZone"] for subnet in subnets}
    offers = account.find(
        "ec2:DescribeInstanceTypeOfferings",
        "InstanceTypeOfferings",
        LocationType="availability-zone",
        Filters=filters(instance_type=types or DEFAULT_TYPES, location=zones),
    )
    offered = {offer["InstanceType"] for offer in offers}
    missing = [name for name in types or DEFAULT_TYPES if name not in offered]
    if missing and (types or not offered):
        raise UsageError(
            f"EC2 does not offer {', '.join(missing)} in {', '.join(sorted(zones))}. "
            "Choose another with --instance-type."
        )
    chosen = [name for name in dict.fromkeys(types or DEFAULT_TYPES) if name in offered]
    details = account.find("ec2:DescribeInstanceTypes", "InstanceTypes", InstanceTypes=chosen)
    usable = {offer["Location"] for offer in offers}
    return Placement(
        types=chosen,
        architecture=_architecture(details),
        cores=min(detail["VCpuInfo"]["DefaultVCpus"] for detail in details),
        vpc=subnets[0]["VpcId"],
        subnets=sorted(s["SubnetId"] for s in subnets if s["AvailabilityZone"] in usable),
    )


def current_image(account: Account, architecture: str) -> str:
    name = _IMAGE_PARAMETER.format(architecture)
    return str(account.call("ssm:GetParameter", name, Name=name)["Parameter"]["Value"])


def security_group(account: Account, vpc: str) -> str:
    """The stack's if it has one in this VPC, or else one of ours. Neither lets anything in."""
    ours = made_group_name(account)
    wanted = filters(vpc_id=[vpc], group_name=[account.name, ours])

    def existing() -> list[str]:
        return account.find(
            "ec2:DescribeSecurityGroups", "SecurityGroups[].GroupId", Filters=wanted
        )

    if groups := existing():
        return groups[0]
    tags = [{"Key": WORKSPACE_TAG, "Value": account.name}]
    made = account.call(
        "ec2:CreateSecurityGroup",
        vpc,
        ignore=("InvalidGroup.Duplicate",),
        GroupName=ours,
        Description="Cloud MapReduce workers, which accept no connection",
        VpcId=vpc,
        TagSpecifications=[{"ResourceType": "security-group", "Tags": tags}],
    )
    return str(made["GroupId"]) if made else existing()[0]


def made_group_name(account: Account) -> str:
    return f"{account.name}-workers"


def _subnets(account: Account, ids: Sequence[str]) -> list[dict[str, Any]]:
    wanted = filters(subnet_id=ids) if ids else filters(default_for_az=["true"])
    subnets = account.find("ec2:DescribeSubnets", "Subnets", Filters=wanted)
    if unknown := set(ids) - {subnet["SubnetId"] for subnet in subnets}:
        raise UsageError(f"There is no subnet {min(unknown)} in {account.region}.")
    if not subnets:
        raise UsageError(f"{account.region} has no default VPC. Name a subnet with --subnet.")
    if len({subnet["VpcId"] for subnet in subnets}) > 1:
        raise UsageError("The subnets of one fleet must be in one VPC.")
    return subnets


def _architecture(details: list[dict[str, Any]]) -> str:
    for name in _ARCHITECTURES:
        if all(name in detail["ProcessorInfo"]["SupportedArchitectures"] for detail in details):
            return name
    raise UsageError("The instance types of one fleet must be all x86 or all Arm.")
