"""A fleet's EC2 launch templates. One is never changed: other settings get another template.

Auto Scaling checks who may launch a template only when a group is pointed at it. So a right to add
versions would be a right to launch under any role, and nobody is given one.
"""

import json
import os
from base64 import b64encode
from hashlib import sha256
from typing import Any

from cmr.fleet import placement
from cmr.fleet.account import WORKSPACE_TAG, Account
from cmr.fleet.placement import Image, Placement

_IOPS_INCLUDED = 3000
_IOPS_PER_MIB_SECOND = 4  # gp3 refuses a throughput that has fewer.


def contents(
    account: Account, group: str, where: Placement, image: Image, user_data: str
) -> dict[str, Any]:
    disk = {
        "VolumeType": "gp3",
        "VolumeSize": image.size_gib + where.disk.size_gib,
        "Throughput": where.disk.mib_per_second,
        "Iops": max(_IOPS_INCLUDED, where.disk.mib_per_second * _IOPS_PER_MIB_SECOND),
        "Encrypted": True,
        "DeleteOnTermination": True,
    }
    firewall = [placement.security_group(account, where.vpc)]
    interface = {"DeviceIndex": 0, "Groups": firewall, "AssociatePublicIpAddress": True}
    # EC2 takes the security groups in one place or the other.
    network: dict[str, Any] = (
        {"NetworkInterfaces": [interface | {"DeleteOnTermination": True}]}
        if where.public_address
        else {"SecurityGroupIds": firewall}
    )
    return network | {
        "ImageId": image.id,
        "InstanceType": where.types[0],
        "IamInstanceProfile": {"Name": f"{account.name}-ec2"},
        "UserData": b64encode(user_data.encode()).decode(),
        "MetadataOptions": {"HttpTokens": "required", "HttpPutResponseHopLimit": 1},
        "InstanceInitiatedShutdownBehavior": "terminate",
        "BlockDeviceMappings": [{"DeviceName": image.root_device, "Ebs": disk}],
        "TagSpecifications": [_tags(account, group, kind) for kind in ("instance", "volume")],
    }


def provide(account: Account, group: str, data: dict[str, Any], present: str | None) -> str:
    """The name of a template with those contents, which is `present` if that has them."""
    stem = f"{group}.{sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:12]}."
    if present and present.startswith(stem) and present in names(account):
        return present
    # Nobody can foresee this name, and so put a template of their own under it.
    name = stem + os.urandom(6).hex()
    account.call(
        "ec2:CreateLaunchTemplate",
        name,
        ignore=("InvalidLaunchTemplateName.AlreadyExistsException",),  # The reply was lost.
        LaunchTemplateName=name,
        LaunchTemplateData=data,
        TagSpecifications=[_tags(account, group, "launch-template")],
    )
    return name


def names(account: Account) -> list[str]:
    return account.find(
        "ec2:DescribeLaunchTemplates",
        "LaunchTemplates[].LaunchTemplateName",
        Filters=account.tag_filter(),
    )


def group_of(template: str) -> str:
    return template.partition(".")[0]


def delete(account: Account, name: str) -> None:
    missing = ("InvalidLaunchTemplateName.NotFoundException",)
    account.call("ec2:DeleteLaunchTemplate", name, ignore=missing, LaunchTemplateName=name)


def _tags(account: Account, group: str, kind: str) -> dict[str, Any]:
    tags = [{"Key": WORKSPACE_TAG, "Value": account.name}, {"Key": "Name", "Value": group}]
    return {"ResourceType": kind, "Tags": tags}
