"""A fleet on EC2: an Auto Scaling group, so that AWS replaces what it takes away.

An instance that is not needed, or cannot boot, lowers the group's desired capacity as it goes, and
the scaler raises it, up to the group's maximum. Two scheduled actions empty the group whatever its
instances do: one at the fleet's end, and an early one that the first worker to join removes.
"""

import shlex
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib import metadata, resources
from typing import Any

from cmr.errors import AccessError, ServiceError, UnavailableError
from cmr.fleet import activities, launch_templates, placement, records
from cmr.fleet.account import WORKSPACE_TAG, Account, filters
from cmr.fleet.placement import Placement
from cmr.fleet.records import FleetRow, fleet_folder, fleet_id, upgrade_advice
from cmr.fleet.scaling import Capacity
from cmr.protocol import names
from cmr.protocol.records import Recipe
from cmr.settings import MOST_INSTANCES, Settings
from cmr.task.request import Access

Description = dict[str, Any]

PROBATION = "no-worker-joined"
"""The scheduled action that empties the group, unless a worker joins and deletes it."""
_PROBATION_SECONDS = 20 * 60
_POLL_SECONDS = 3
_LAUNCH_POLLS = 30
_REMOVAL_POLLS = 200
# An instance profile, a launch template or the account's service-linked role is seconds old. All
# but the first of these share their codes with mistakes that no waiting cures.
_NOT_PROPAGATED_YET = (
    "ServiceLinkedRoleFailure",
    "Invalid IAM Instance Profile",
    "does not exist",
    "not authorized to use launch template",  # IAM has yet to see its tag.
    activities.ROLE_TOO_NEW,
)


@dataclass(frozen=True)
class AutoScalingGroup:
    account: Account
    name: str

    def describe(self) -> Capacity | None:
        """`None` once it is being deleted."""
        group = describe(self.account, self.name)
        if not group or group.get("Status"):
            return None
        return Capacity(group["DesiredCapacity"], group["MaxSize"], instances_of(group))

    def set_desired(self, size: int) -> None:
        action, name = "autoscaling:SetDesiredCapacity", self.name
        self.account.call(action, name, AutoScalingGroupName=name, DesiredCapacity=size)


def launch(
    access: Access,
    account: Account,
    settings: Settings,
    recipe: Recipe,
    resize: Callable[[int], int],
    say: Callable[[str], None],
) -> FleetRow:
    """Every step is safe to repeat. `resize` turns a present number of instances into the next."""
    where = placement.place(account, settings.instance_type, settings.subnet)
    image = placement.current_image(account, where)
    for sentence in where.unusable + where.route_warnings:
        say(sentence)
    fleet = FleetRow(
        id=fleet_id("ec2", *where.traits, settings.spot, recipe.python, recipe.wheels[0]),
        kind="ec2",
        description=f"{'spot' if settings.spot else 'on-demand'} {', '.join(where.types)}",
        slots=int(where.has.cpus),
        has=where.has,
        until=time.time() + settings.max_hours * 3600,
    )
    account.fleets_asked_for.add(fleet.id)
    name = account.name_for(fleet.id)
    group = describe(account, name)
    if group and group.get("Status"):
        say(f"Waiting for the instances that `fleet stop` ended in {fleet.id}")
        await_removal(account, name)
        group = None
    desired, old = group["DesiredCapacity"] if group else 0, access.call(records.find, fleet.id)
    # A fleet that has shrunk is still entitled to its size. One that has ended is not.
    size_before = max(desired, old.size if old and desired else 0)
    fleet = fleet.changed(size=resize(size_before))
    versions = "\n".join(recipe.preferences).encode()
    access.store.put(f"{fleet_folder(access.url, fleet.id)}/versions.txt", versions)
    script = user_data(account, fleet, settings, recipe)
    data = launch_templates.contents(account, name, where, image, script)
    may_set_maximum = _configure(account, fleet, group, data, where, say, spot=settings.spot)
    access.call(records.put, fleet)
    if not desired:
        probation_end = min(time.time() + _PROBATION_SECONDS, fleet.until - 60)
        _schedule_shutdown(account, name, PROBATION, probation_end, zero_maximum=may_set_maximum)
    _schedule_shutdown(account, name, "max-hours", fleet.until, zero_maximum=may_set_maximum)
    # Last, so that no instance runs before its end is arranged.
    if refusal := _grow(account, fleet, resize, say):
        access.call(records.put, fleet.changed(size=size_before))
        raise ServiceError(f"EC2 launched no instance: {refusal}")
    return fleet


def user_data(account: Account, fleet: FleetRow, settings: Settings, recipe: Recipe) -> str:
    """Any process on the instance can read this, so it holds only names and places."""
    values = {
        "workspace": account.workspace,
        "region": account.region,
        "fleet": fleet.id,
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


def describe(account: Account, name: str) -> Description | None:
    action = "autoscaling:DescribeAutoScalingGroups"
    found = account.find(action, "AutoScalingGroups", AutoScalingGroupNames=[name])
    return found[0] if found else None


def instances_of(
    group: Description | None, states: tuple[str, ...] = ("Pending", "InService")
) -> frozenset[str]:
    instances = (group or {}).get("Instances", ())
    return frozenset(i["InstanceId"] for i in instances if i["LifecycleState"].startswith(states))


def template_of(group: Description | None) -> dict[str, str]:
    policy = (group or {}).get("MixedInstancesPolicy", {})
    return dict(policy.get("LaunchTemplate", {}).get("LaunchTemplateSpecification", {}))


def groups(account: Account) -> list[Description]:
    action = "autoscaling:DescribeAutoScalingGroups"
    return account.find(action, "AutoScalingGroups", Filters=account.tag_filter())


def deployed(account: Account) -> set[str]:
    """The names of the groups that exist or have left a template, whatever the ledger says."""
    found = [group["AutoScalingGroupName"] for group in groups(account)]
    found += map(launch_templates.group_of, launch_templates.names(account))
    return {name for name in found if name.startswith(f"{account.name}-ec2-")}


def remove(account: Account, name: str) -> None:
    """Terminates its instances. AWS goes on with that after this returns."""
    group = describe(account, name)
    if group and not group.get("Status"):  # Only a group being deleted has a Status.
        action = "autoscaling:DeleteAutoScalingGroup"
        account.call(action, name, AutoScalingGroupName=name, ForceDelete=True)
    for template in launch_templates.names(account):
        if launch_templates.group_of(template) == name:
            launch_templates.delete(account, template)


def await_removal(account: Account, name: str) -> None:
    for _ in range(_REMOVAL_POLLS):
        if describe(account, name) is None:
            return
        time.sleep(_POLL_SECONDS)
    raise UnavailableError(f"AWS is still terminating the instances of {name}. Try again soon.")


def made_security_groups(account: Account) -> list[str]:
    wanted = filters(group_name=[placement.made_group_name(account)])
    return account.find("ec2:DescribeSecurityGroups", "SecurityGroups[].GroupId", Filters=wanted)


def _configure(
    account: Account,
    fleet: FleetRow,
    group: Description | None,
    data: dict[str, Any],
    where: Placement,
    say: Callable[[str], None],
    *,
    spot: bool,
) -> bool:
    """Makes or updates the group. Gives whether this user may set its maximum."""
    name, present = account.name_for(fleet.id), template_of(group).get("LaunchTemplateName")
    template = launch_templates.provide(account, name, data, present)
    policy = {
        "LaunchTemplate": {
            "LaunchTemplateSpecification": {"LaunchTemplateName": template, "Version": "1"},
            "Overrides": [{"InstanceType": instance_type} for instance_type in where.types],
        },
        "InstancesDistribution": {
            "OnDemandPercentageAboveBaseCapacity": 0 if spot else 100,
            "SpotAllocationStrategy": "price-capacity-optimized",
        },
    }
    request: dict[str, Any] = {"AutoScalingGroupName": name, "MixedInstancesPolicy": policy}
    if not (group and group["DesiredCapacity"]):
        _make_group(account, name, request, where)
    try:
        action = "autoscaling:UpdateAutoScalingGroup"
        account.call_with_retries(action, name, *_NOT_PROPAGATED_YET, MaxSize=fleet.size, **request)
    except AccessError as error:  # The first version of the stack does not allow it.
        refusal = f"{error} {upgrade_advice(account.workspace)}"
        if group and group["MaxSize"] < fleet.size:
            raise AccessError(f"Fleet {fleet.id} cannot be made larger. {refusal}") from None
        stale = ", and keeps its earlier image and limits" if group and template != present else ""
        say(f"Fleet {fleet.id} may not shrink in a job's narrow phases{stale}. {refusal}")
        return False
    if present and present != template:
        launch_templates.delete(account, present)
    return True


def _make_group(account: Account, name: str, request: dict[str, Any], where: Placement) -> None:
    account.call_with_retries(
        "autoscaling:CreateAutoScalingGroup",
        name,
        *_NOT_PROPAGATED_YET,
        ignore=("AlreadyExists",),
        MinSize=0,
        MaxSize=MOST_INSTANCES,  # For a user who turns out to have no right to change it.
        DesiredCapacity=0,
        # If two writers of the desired capacity cross, those that have just been launched go.
        TerminationPolicies=["NewestInstance"],
        VPCZoneIdentifier=",".join(where.subnets),
        Tags=[{"Key": WORKSPACE_TAG, "Value": account.name, "PropagateAtLaunch": False}],
        **request,
    )
    # Rebalancing would terminate busy instances to even out the zones as idle ones leave.
    action = "autoscaling:SuspendProcesses"
    account.call(action, name, AutoScalingGroupName=name, ScalingProcesses=["AZRebalance"])


def _schedule_shutdown(
    account: Account, name: str, action: str, moment: float, *, zero_maximum: bool
) -> None:
    """With a maximum of 0, no instance that outlives the moment can bring the group back."""
    sizes = ("MinSize", "MaxSize", "DesiredCapacity") if zero_maximum else ("DesiredCapacity",)
    request: dict[str, Any] = dict.fromkeys(sizes, 0)
    account.call(
        "autoscaling:PutScheduledUpdateGroupAction",
        name,
        AutoScalingGroupName=name,
        ScheduledActionName=action,
        StartTime=datetime.fromtimestamp(int(moment), UTC),
        **request,
    )


def _grow(
    account: Account, fleet: FleetRow, resize: Callable[[int], int], say: Callable[[str], None]
) -> str | None:
    """Gives EC2's refusal if the fleet has no instance, and then has undone the growth."""
    group = AutoScalingGroup(account, account.name_for(fleet.id))
    seen = {activity["ActivityId"] for activity in activities.latest(account, group.name)}
    now = group.describe()  # Again, since the scaler may have changed it.
    before = now.desired if now else 0
    if (desired := min(resize(before), fleet.size)) <= before:
        return None
    group.set_desired(desired)
    running, refusal = _await_launch(account, group.name, desired, seen)
    if running >= desired:
        say(f"Fleet {fleet.id}: {running} instances ({fleet.description}) are up or booting.")
    elif refusal is None:
        say(f"Fleet {fleet.id}: {running} of {desired} instances so far.")
    elif running:
        say(
            f"Fleet {fleet.id}: EC2 launched {running} of {desired} instances, and will go on "
            f"trying for the rest. It says: {refusal}"
        )
    else:
        group.set_desired(before)  # Not 0: the group may be replacing earlier instances.
        return refusal
    return None


def _await_launch(account: Account, name: str, size: int, seen: set[str]) -> tuple[int, str | None]:
    """A pending instance does not count: one whose disk cannot be encrypted gets that far."""
    refusals: list[str] = []
    for _ in range(_LAUNCH_POLLS):
        group = describe(account, name)
        running = len(instances_of(group, ("InService",)))
        pending = instances_of(group, ("Pending",))
        if running >= size:
            break
        refusals = activities.failures(activities.latest(account, name), seen)
        if running or pending:  # The group has tried again by itself, with a role that now works.
            refusals = [refusal for refusal in refusals if activities.ROLE_TOO_NEW not in refusal]
        if refusals and running and not pending:  # With none, another zone may still give some.
            break
        time.sleep(_POLL_SECONDS)
    return running, refusals[0] if refusals else None
