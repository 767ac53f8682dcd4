"""What EC2 instances to launch, and where."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from cmr.errors import UnavailableError, UsageError
from cmr.fleet import hardware, network
from cmr.fleet.account import WORKSPACE_TAG, Account, filters
from cmr.fleet.hardware import Disk
from cmr.protocol.records import Resources

# Alike in size, so that spot has several pools to draw on. Each has 4 GiB for a core.
DEFAULT_TYPES = ("m7i.xlarge", "m6i.xlarge", "m6a.xlarge", "m5.xlarge")
_IMAGE_PARAMETER = "/aws/service/ami-amazon-linux-latest/al2023-ami-kernel-default-{}"
_GPU_IMAGE_PARAMETER = (
    "/aws/service/deeplearning/ami/{}/base-oss-nvidia-driver-gpu-amazon-linux-2023/latest/ami-id"
)
_ARCHITECTURES = ("x86_64", "arm64")


class Placement(NamedTuple):
    types: list[str]
    architecture: str
    has: Resources
    """The least that an instance has, whichever of the types it is."""
    unusable: list[str]
    """A sentence for each type whose accelerators will lie idle."""
    vpc: str
    subnets: list[str]
    public_address: bool
    """Whether instances must ask for one."""
    route_warnings: list[str]
    disk: Disk

    @property
    def traits(self) -> tuple[object, ...]:
        """The part of a placement that goes into a fleet's id."""
        return self.types, self.subnets


class Image(NamedTuple):
    id: str
    root_device: str
    size_gib: int
    """What it takes of the root volume, beyond a plain system."""


def likely_cores(types: Sequence[str]) -> int:
    """Going by the first type's name, for a plan that is made before AWS is asked."""
    size = (types or DEFAULT_TYPES)[0].rpartition(".")[2]
    if multiple := re.search(r"(\d*)xl", size):
        return 4 * int(multiple[1] or 1)
    return {"large": 2, "metal": 64}.get(size, 1)


def place(account: Account, types: Sequence[str], subnet_ids: Sequence[str]) -> Placement:
    egress = network.egress(account, _subnets(account, subnet_ids), named=bool(subnet_ids))
    subnets = egress.subnets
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
    details.sort(key=lambda detail: detail["InstanceType"])  # For the messages that list them.
    _require_one_image(details)
    usable, has = {offer["Location"] for offer in offers}, hardware.least_of(details)
    return Placement(
        types=chosen,
        architecture=_architecture(details),
        has=has,
        unusable=list(filter(None, map(hardware.unusable, details))),
        vpc=subnets[0]["VpcId"],
        subnets=sorted(s["SubnetId"] for s in subnets if s["AvailabilityZone"] in usable),
        public_address=egress.public_address,
        route_warnings=egress.warnings,
        # The GPU image mounts instance store itself, which we cannot count on.
        disk=hardware.disk_for(details, instance_store=not has.gpus),
    )


def current_image(account: Account, where: Placement) -> Image:
    name = (_GPU_IMAGE_PARAMETER if where.has.gpus else _IMAGE_PARAMETER).format(where.architecture)
    image = account.call("ssm:GetParameter", name, Name=name)["Parameter"]["Value"]
    if not where.has.gpus:
        return Image(image, "/dev/xvda", 0)
    # CUDA fills much of this image's disk, whose size changes between releases.
    (found,) = account.call("ec2:DescribeImages", image, ImageIds=[image])["Images"]
    root = found["RootDeviceName"]
    disks = {disk["DeviceName"]: disk for disk in found["BlockDeviceMappings"]}
    return Image(image, root, disks[root]["Ebs"]["VolumeSize"])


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
    if made:
        return str(made["GroupId"])
    if groups := existing():
        return groups[0]
    # EC2's listings are eventually consistent.
    raise UnavailableError(f"EC2 has made the security group {ours} but not listed it. Try again.")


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


def _require_one_image(details: list[dict[str, Any]]) -> None:
    without = [detail for detail in details if not hardware.resources_of(detail).gpus]
    if 0 < len(without) < len(details):
        others = ", ".join(d["InstanceType"] for d in details if d not in without)
        reasons = (hardware.unusable(d) or f"{d['InstanceType']} has none." for d in without)
        raise UsageError(
            f"The instance types of one fleet must all have GPUs, as {others}, or all have none. "
            f"{' '.join(reasons)} `cmr fleet add` can make a second fleet."
        )


def _architecture(details: list[dict[str, Any]]) -> str:
    for name in _ARCHITECTURES:
        if all(name in detail["ProcessorInfo"]["SupportedArchitectures"] for detail in details):
            return name
    raise UsageError("The instance types of one fleet must be all x86 or all Arm.")
