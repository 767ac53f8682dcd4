"""A fleet on EC2: an Auto Scaling group, so that AWS replaces what it takes away.

An instance that is idle, or cannot boot, lowers the group's target as it goes. Two scheduled
actions empty the group whatever its instances do: one at the fleet's end, and an early one that
the first worker to join removes.
"""

import shlex
import time
from base64 import b64encode
from collections.abc import Callable
from datetime import UTC, datetime
from importlib import metadata, resources
from typing import Any

from cmr.errors import ServiceError, UnavailableError
from cmr.fleet import placement, records
from cmr.fleet.account import WORKSPACE_TAG, Account, filters
from cmr.fleet.placement import Image, Placement
from cmr.fleet.records import FleetRow, fleet_folder, fleet_id
from cmr.protocol import names
from cmr.protocol.records import Recipe
from cmr.settings import MOST_INSTANCES, Settings
from cmr.task.request import Access

PROBATION = "no-worker-joined"
_PROBATION_SECONDS = 20 * 60
_POLL_SECONDS = 3
_LAUNCH_POLLS = 15
_REMOVAL_POLLS = 200
_QUOTA_HINTS = {
    "vCPU": "Ask for more vCPUs in the Service Quotas console, under Amazon EC2.",
    "Max spot instance count": "Ask for more Spot vCPUs in the Service Quotas console.",
    "capacity": "More instance types or subnets would give it more to choose from.",
}


def launch(
    access: Access,
    account: Account,
    settings: Settings,
    recipe: Recipe,
    resize: Callable[[int], int],
    say: Callable[[str], None],
) -> FleetRow:
    """Every step is safe to repeat. `resize` turns the group's present target into its next."""
    where = placement.place(account, settings.instance_type, settings.subnet)
    image = placement.current_image(account, where)
    for sentence in where.unusable:
        say(sentence)
    fleet = FleetRow(
        id=fleet_id("ec2", where, settings.spot, recipe.python, recipe.wheels[0]),
        kind="ec2",
        description=f"{'spot' if settings.spot else 'on-demand'} {', '.join(where.types)}",
        slots=int(where.has.cpus),
        has=where.has,
        until=time.time() + settings.max_hours * 3600,
    )
    account.fleets_asked_for.add(fleet.id)
    name = f"{account.name}-{fleet.id}"
    group = describe(account, name)
    if group and group.get("Status"):
        say(f"Waiting for the instances that `fleet stop` ended in {fleet.id}")
        await_removal(account, name)
        group = None
    before = group["DesiredCapacity"] if group else 0
    fleet = fleet.changed(size=resize(before))
    access.call(records.put, fleet)
    versions = "\n".join(recipe.preferences).encode()
    access.store.put(f"{fleet_folder(access.url, fleet.id)}/versions.txt", versions)
    template = _template(account, name, where, image, user_data(account, fleet, settings, recipe))
    if not before:
        _make_group(account, name, template, where, spot=settings.spot)
        _empty_at(account, name, PROBATION, min(time.time() + _PROBATION_SECONDS, fleet.until - 60))
    _empty_at(account, name, "max-hours", fleet.until)
    if fleet.size > before:  # Last, so that no instance runs before its end is arranged.
        seen = {activity["ActivityId"] for activity in _activities(account, name)}
        _set_target(account, name, fleet.size)
        _report_launch(account, name, fleet, before, seen, say)
    return fleet


def user_data(account: Account, fleet: FleetRow, settings: Settings, recipe: Recipe) -> str:
    """Any process on the instance can read this, so it holds only names and places."""
    values = {
        "workspace": account.workspace,
        "region": account.region,
        "group": f"{account.name}-{fleet.id}",
        "folder": fleet_folder(account.workspace, fleet.id),
        "wheel": names.wheel_url(account.workspace, recipe.wheels[0]),
        "python": recipe.python,
        "uv_version": metadata.version("uv"),
        "gpus": int(fleet.has.gpus),
        "idle_seconds": settings.idle_seconds,
        "max_minutes": round(settings.max_hours * 60),
    }
    lines = "\n".join(f"{name}={shlex.quote(str(value))}" for name, value in values.items())
    script = resources.files("cmr.workers").joinpath("ec2_boot.sh").read_text()
    return script.replace("# {settings}", lines)


def describe(account: Account, name: str) -> dict[str, Any] | None:
    action = "autoscaling:DescribeAutoScalingGroups"
    groups = account.find(action, "AutoScalingGroups", AutoScalingGroupNames=[name])
    return groups[0] if groups else None


def instances_of(group: dict[str, Any] | None) -> int:
    states = [instance["LifecycleState"] for instance in (group or {}).get("Instances", ())]
    return sum(state.startswith(("Pending", "InService")) for state in states)


def deployed(account: Account) -> set[str]:
    """The names of the groups and launch templates, whatever the ledger says."""
    tagged = [{"Name": f"tag:{WORKSPACE_TAG}", "Values": [account.name]}]
    groups = account.find(
        "autoscaling:DescribeAutoScalingGroups",
        "AutoScalingGroups[].AutoScalingGroupName",
        Filters=tagged,
    )
    templates = account.find(
        "ec2:DescribeLaunchTemplates", "LaunchTemplates[].LaunchTemplateName", Filters=tagged
    )
    return {name for name in groups + templates if name.startswith(f"{account.name}-ec2-")}


def remove(account: Account, name: str) -> None:
    """Terminates its instances. AWS goes on with that after this returns."""
    group = describe(account, name)
    if group and not group.get("Status"):  # It has one only while it is being deleted.
        action = "autoscaling:DeleteAutoScalingGroup"
        account.call(action, name, AutoScalingGroupName=name, ForceDelete=True)
    missing = ("InvalidLaunchTemplateName.NotFoundException",)
    account.call("ec2:DeleteLaunchTemplate", name, ignore=missing, LaunchTemplateName=name)


def await_removal(account: Account, name: str) -> None:
    for _ in range(_REMOVAL_POLLS):
        if describe(account, name) is None:
            return
        time.sleep(_POLL_SECONDS)
    raise UnavailableError(f"AWS is still terminating the instances of {name}. Try again soon.")


def made_security_groups(account: Account) -> list[str]:
    wanted = filters(group_name=[placement.made_group_name(account)])
    return account.find("ec2:DescribeSecurityGroups", "SecurityGroups[].GroupId", Filters=wanted)


def _template(
    account: Account, name: str, where: Placement, image: Image, script: str
) -> dict[str, str]:
    tags = [{"Key": WORKSPACE_TAG, "Value": account.name}, {"Key": "Name", "Value": name}]
    disk = {"VolumeSize": image.disk_gib, "VolumeType": "gp3", "Encrypted": True}
    data = {
        "ImageId": image.id,
        "InstanceType": where.types[0],
        "IamInstanceProfile": {"Name": f"{account.name}-ec2"},
        "SecurityGroupIds": [placement.security_group(account, where.vpc)],
        "UserData": b64encode(script.encode()).decode(),
        "MetadataOptions": {"HttpTokens": "required", "HttpPutResponseHopLimit": 1},
        "InstanceInitiatedShutdownBehavior": "terminate",
        "BlockDeviceMappings": [
            {"DeviceName": image.root_device, "Ebs": disk | {"DeleteOnTermination": True}}
        ],
        "TagSpecifications": [{"ResourceType": t, "Tags": tags} for t in ("instance", "volume")],
    }
    request: dict[str, Any] = {"LaunchTemplateName": name, "LaunchTemplateData": data}
    made = account.call(
        "ec2:CreateLaunchTemplate",
        name,
        ignore=("InvalidLaunchTemplateName.AlreadyExistsException",),
        TagSpecifications=[{"ResourceType": "launch-template", "Tags": tags}],
        **request,
    )
    if not made and _is_outdated(account, name, data):
        account.call("ec2:CreateLaunchTemplateVersion", name, **request)
    return {"LaunchTemplateName": name, "Version": "$Latest"}


def _is_outdated(account: Account, template: str, wanted: dict[str, Any]) -> bool:
    action = "ec2:DescribeLaunchTemplateVersions"
    reply = account.call(action, template, LaunchTemplateName=template, Versions=["$Latest"])
    latest = reply["LaunchTemplateVersions"][0]["LaunchTemplateData"]
    return any(latest.get(field) != wanted[field] for field in ("ImageId", "UserData"))


def _make_group(
    account: Account, name: str, template: dict[str, str], where: Placement, *, spot: bool
) -> None:
    overrides = [{"InstanceType": instance_type} for instance_type in where.types]
    policy = {
        "LaunchTemplate": {"LaunchTemplateSpecification": template, "Overrides": overrides},
        "InstancesDistribution": {
            "OnDemandPercentageAboveBaseCapacity": 0 if spot else 100,
            "SpotAllocationStrategy": "price-capacity-optimized",
        },
    }
    account.call_patiently(
        "autoscaling:CreateAutoScalingGroup",
        name,
        "Invalid IAM Instance Profile",
        ignore=("AlreadyExists",),
        AutoScalingGroupName=name,
        MixedInstancesPolicy=policy,
        MinSize=0,
        MaxSize=MOST_INSTANCES,
        DesiredCapacity=0,
        VPCZoneIdentifier=",".join(where.subnets),
        Tags=[{"Key": WORKSPACE_TAG, "Value": account.name, "PropagateAtLaunch": False}],
    )
    # Or it would end busy instances to even out the zones as idle ones leave.
    action = "autoscaling:SuspendProcesses"
    account.call(action, name, AutoScalingGroupName=name, ScalingProcesses=["AZRebalance"])


def _empty_at(account: Account, name: str, action: str, moment: float) -> None:
    account.call(
        "autoscaling:PutScheduledUpdateGroupAction",
        name,
        AutoScalingGroupName=name,
        ScheduledActionName=action,
        StartTime=datetime.fromtimestamp(int(moment), UTC),
        DesiredCapacity=0,
    )


def _set_target(account: Account, name: str, size: int) -> None:
    action = "autoscaling:SetDesiredCapacity"
    account.call(action, name, AutoScalingGroupName=name, DesiredCapacity=size)


def _activities(account: Account, name: str) -> list[dict[str, Any]]:
    """The latest hundred, newest first."""
    reply = account.call("autoscaling:DescribeScalingActivities", name, AutoScalingGroupName=name)
    return list(reply["Activities"])


def _report_launch(
    account: Account,
    name: str,
    fleet: FleetRow,
    before: int,
    seen: set[str],
    say: Callable[[str], None],
) -> None:
    launched, refusal = _await_launch(account, name, fleet.size, seen)
    if launched >= fleet.size:
        return say(
            f"Fleet {fleet.id}: {launched} instances ({fleet.description}) are up or booting."
        )
    if refusal is None:
        return say(f"Fleet {fleet.id}: {launched} of {fleet.size} instances so far.")
    hint = next((hint for sign, hint in _QUOTA_HINTS.items() if sign in refusal), "")
    if not launched:
        _set_target(account, name, before)  # It may still be waiting to replace those.
        raise ServiceError(f"EC2 launched no instance: {refusal} {hint}".strip())
    return say(
        f"Fleet {fleet.id}: EC2 launched {launched} of {fleet.size} instances, and will go on "
        f"trying for the rest. It says: {refusal} {hint}".strip()
    )


def _await_launch(account: Account, name: str, size: int, seen: set[str]) -> tuple[int, str | None]:
    refusals: list[str] = []
    for _ in range(_LAUNCH_POLLS):
        launched = instances_of(describe(account, name))
        if launched >= size:
            break
        new = [found for found in _activities(account, name) if found["ActivityId"] not in seen]
        refusals = [a.get("StatusMessage", "") for a in new if a["StatusCode"] == "Failed"]
        if refusals and launched:  # With none yet, another zone or type may still give some.
            break
        time.sleep(_POLL_SECONDS)
    return launched, refusals[0] if refusals else None
