import asyncio
import json
import time
from base64 import b64decode
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest
from cmr.workers.ec2 import work

import cmr
from cmr.client.progress import say
from cmr.client.session import session
from cmr.errors import AccessError, ServiceError, UnavailableError, UnfitWorkerError, UsageError
from cmr.fleet import activities, destroy, ec2, placement
from cmr.fleet.fleets import Fleets
from cmr.fleet.watchdog import Watchdog
from cmr.services.aws.names import resource_name
from cmr.services.aws.s3 import S3Store
from cmr.services.interfaces import Span
from cmr.settings import Settings
from tests.conftest import command, until
from tests.fleet.conftest import cli, make_wheel
from tests.fleet.instance import booted, metadata_service, user_data_of

pytestmark = pytest.mark.usefixtures("usual_packages")

SECRET = "hunter2-hunter2"
JOB = """
import contextlib, os, sys, time, cmr

def is_among_the_first_three():
    for ticket in "123":
        with contextlib.suppress(FileExistsError):
            os.mkdir(GATE + ticket)
            return True

def scored(line):
    import only_in_the_job
    print("the token is", os.environ["TOKEN"])
    cmr.increment("on the instance", "/cmr/tmp" in os.environ.get("TMPDIR", ""))
    while not os.path.exists(GATE) and not is_among_the_first_three():
        time.sleep(0.05)
    yield int(line) % 2, only_in_the_job.square(int(line)) + len(os.environ["TOKEN"])

GATE = os.path.abspath("gate")
cmr.read_text("numbers.txt").map_reduce(scored, combiner=sum, partitions=1).write_jsonl(sys.argv[1])
"""


def groups(aws, url):
    found = aws("autoscaling").describe_auto_scaling_groups()["AutoScalingGroups"]
    return [group for group in found if resource_name(url) in group["AutoScalingGroupName"]]


def scheduled(aws, group):
    name = group["AutoScalingGroupName"]
    reply = aws("autoscaling").describe_scheduled_actions(AutoScalingGroupName=name)
    return {
        action["ScheduledActionName"]: action for action in reply["ScheduledUpdateGroupActions"]
    }


def template_of(aws, group):
    wanted = ec2.template_of(group)
    (version,) = aws("ec2").describe_launch_template_versions(
        LaunchTemplateName=wanted["LaunchTemplateName"], Versions=[wanted["Version"]]
    )["LaunchTemplateVersions"]
    return version["LaunchTemplateData"]


def texts_in(folder):
    store = S3Store()
    return [store.get(Span(e.url)).decode() for e in sorted(store.walk(folder)) if e.size]


def test_a_spot_instance_builds_the_job_works_and_hands_back(aws, url, tmp_path, monkeypatch):
    monkeypatch.setattr("cmr.worker.child.packages_in_use", list)  # It has no `tests` to preload.
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # The environment starts twice.
    assert find_spec("only_in_the_job") is None
    wheel = make_wheel(tmp_path, "only_in_the_job", "def square(n): return n * n")
    Path("requirements.txt").write_text(f"./{wheel.name}\n")
    Path("numbers.txt").write_text("".join(f"{n}\n" for n in range(8)))
    Path("job.py").write_text(JOB)
    options = "--ec2 1 --spot --detach --split-bytes 2 --requirements requirements.txt --env"
    done = command("run", *options.split(), f"TOKEN={SECRET}", "job.py", f"{url}/out")
    job = cmr.attach(done.stdout.strip())
    wheel.unlink()

    (group,) = groups(aws, url)
    instance = group["Instances"][0]["InstanceId"]
    script = user_data_of(aws("ec2"), instance)
    assert SECRET not in script + done.stderr
    assert len(script) < 16 << 10
    host = tmp_path / "host"
    with metadata_service(instance) as (imds, values), booted(script, host, imds) as boot:
        try:
            until(lambda: job.status().tasks_done == 3 or boot.poll() is not None)
        finally:
            print((host / "cmr/log").read_text())
        assert boot.poll() is None
        values["spot/instance-action"] = '{"action": "terminate", "time": "2030-01-01T00:00:00Z"}'
        boot.wait(60)
    calls = (host / "calls").read_text().splitlines()
    assert [call for call in calls if "shutdown" in call] == ["shutdown -h +720", "shutdown -h now"]
    assert groups(aws, url)[0]["DesiredCapacity"] == 1  # So AWS launches another.
    assert list(scheduled(aws, group)) == ["max-hours"]
    assert "Handing its tasks over" in "".join(texts_in(f"{url}/fleet"))

    assert job.state == "running"
    Path("gate").touch()
    job.wait()  # On this process, which finds the environment built.
    assert len(list((tmp_path / "cache/cmr/environments").glob("*/built"))) == 1
    sums = [json.loads(line) for text in texts_in(f"{url}/out") for line in text.splitlines()]
    assert sorted(sums) == [[0, 56 + 4 * len(SECRET)], [1, 84 + 4 * len(SECRET)]]
    assert job.counters["on the instance"] == 3
    kept = "".join(texts_in(f"{url}/jobs") + texts_in(f"{url}/fleet"))
    assert "the token is $TOKEN" in kept
    assert SECRET not in kept + "".join(texts_in(f"{url}/scratch"))


def test_an_instance_that_cannot_boot_leaves_its_log_and_is_not_replaced(
    aws, url, tmp_path, monkeypatch
):
    cmr.configure(ec2=1, slots=0)
    monkeypatch.setattr("cmr.fleet.watchdog._INTERVAL_SECONDS", 0)
    job = cmr.from_items([1]).write_text(f"{url}/out", wait=False)
    S3Store().delete_folder(f"{url}/code")
    instance = groups(aws, url)[0]["Instances"][0]["InstanceId"]
    script, host = user_data_of(aws("ec2"), instance), tmp_path / "host"
    with metadata_service(instance) as (imds, _), booted(script, host, imds) as boot:
        boot.wait(60)
    assert "shutdown -h now" in (host / "calls").read_text()
    assert groups(aws, url)[0]["DesiredCapacity"] == 0
    assert "404" in "".join(texts_in(f"{url}/fleet"))
    with pytest.raises(UnfitWorkerError, match=f"with logs in {url}/fleet/ec2-"):
        job.wait()


def test_an_idle_worker_asks_not_to_be_replaced(on_aws):
    with metadata_service("i-1") as (imds, _):
        assert asyncio.run(work(on_aws, "no-such-fleet", "i-1", imds, 0.1)) == 0


def test_a_fleet_is_topped_up_by_a_rerun_grown_by_add_and_gone_after_destroy(aws, url):
    store, name = S3Store(), resource_name(url)
    theirs = [f"{url}/code/mine.zip", f"{url}/jobs/cv.txt", f"{url.removesuffix('/x')}/data"]
    store.put_all((file, b"theirs") for file in theirs)
    cmr.configure(ec2=2, spot=True, instance_type="m6g.large,c6g.xlarge", max_hours=2, slots=1)
    cmr.from_items(["result"]).write_text(f"{url}/out")
    cmr.configure(detach=True)
    cmr.from_items([1]).write_queue("unread")
    (group,) = groups(aws, url)
    assert len(group["Instances"]) == 2
    policy = group["MixedInstancesPolicy"]
    assert policy["InstancesDistribution"]["OnDemandPercentageAboveBaseCapacity"] == 0
    assert len(policy["LaunchTemplate"]["Overrides"]) == 2 <= len(group["AvailabilityZones"])
    ends = {
        n: action["StartTime"].timestamp() - time.time()
        for n, action in scheduled(aws, group).items()
    }
    assert ends == pytest.approx({"no-worker-joined": 1200, "max-hours": 7200}, abs=170)
    template = template_of(aws, group)
    assert template["MetadataOptions"]["HttpTokens"] == "required"
    image = aws("ssm").get_parameter(
        Name="/aws/service/ami-amazon-linux-latest/al2023-ami-kernel-default-arm64"
    )
    assert template["ImageId"] == image["Parameter"]["Value"]
    (firewall,) = aws("ec2").describe_security_groups(GroupIds=template["SecurityGroupIds"])[
        "SecurityGroups"
    ]
    assert firewall["IpPermissions"] == []

    cli("fleet", "add")
    (fleet,) = json.loads(cli("fleet", "list", "--json").stdout)
    assert (fleet["workers"], fleet["size"]) == (4, 4)
    instances = [found["InstanceId"] for found in groups(aws, url)[0]["Instances"]]
    with pytest.raises(UsageError, match="Nothing was removed"):
        cli("destroy")
    assert len(groups(aws, url)) == 1
    assert fleet["id"] in cli("fleet", "stop").stderr
    assert name in cli("destroy", "--yes").stderr

    reservations = aws("ec2").describe_instances(InstanceIds=instances)["Reservations"]
    assert {i["State"]["Name"] for r in reservations for i in r["Instances"]} == {"terminated"}
    listings = [
        aws("autoscaling").describe_auto_scaling_groups(),
        aws("ec2").describe_launch_templates(),
        aws("ec2").describe_security_groups(),
        aws("sqs").list_queues(),
        aws("dynamodb").list_tables(),
        aws("iam").list_roles(),
        aws("logs").describe_log_groups(),
        aws("cloudformation").describe_stacks(),
    ]
    assert [listing for listing in listings if name in str(listing)] == []
    assert texts_in(f"{url}/out") == ["result\n"]
    left = {entry.url for entry in store.walk(url.removesuffix("/x")) if "/out/" not in entry.url}
    assert left == set(theirs)


def test_a_rerun_with_other_time_limits_changes_the_fleet_and_makes_no_second(
    aws, on_aws, internet
):
    url = on_aws
    for hours, idle_seconds in ((2, 300), (3, 77)):
        cmr.configure(ec2=2, detach=True, max_hours=hours, idle_seconds=idle_seconds)
        cmr.from_items([1]).write_queue(f"after-{hours}")
    (group,) = groups(aws, url)
    assert len(group["Instances"]) == 2
    end = scheduled(aws, group)["max-hours"]["StartTime"].timestamp()
    assert end - time.time() == pytest.approx(3 * 3600, abs=170)
    template = template_of(aws, group)
    assert b"idle_seconds=77" in b64decode(template["UserData"])
    templates = aws("ec2").describe_launch_templates()["LaunchTemplates"]
    ours = [t for t in templates if resource_name(url) in t["LaunchTemplateName"]]
    assert [t["LatestVersionNumber"] for t in ours] == [1]


def test_what_would_fail_on_the_instances_is_refused_before_any_launch(aws, url):
    bucket = url.split("/")[2]
    S3Store().put(f"s3://{bucket}/data/a.txt", b"a\n")
    cmr.configure(ec2=1)
    with pytest.raises(AccessError, match=f"cmr init {url} --read-bucket {bucket}$"):
        cmr.read_text(f"s3://{bucket}/data").count()
    with pytest.raises(AccessError, match=f"cmr init {url} --write-bucket {bucket}$"):
        cmr.read_text(f"s3://{bucket}/data").write_text(f"s3://{bucket}/out")
    for settings, complaint in [
        ({"instance_type": "m5.large,m6g.large"}, "all x86 or all Arm"),
        ({"instance_type": "m5.huge"}, "does not offer m5.huge"),
        ({"subnet": "subnet-0"}, "no subnet subnet-0"),
    ]:
        cmr.configure(**settings)
        with pytest.raises(UsageError, match=complaint):
            cmr.from_items([1]).count()
    assert groups(aws, url) == []
    assert cli("jobs").stdout == ""
    assert list(S3Store().walk(f"{url}/scratch")) == []


@pytest.fixture
def launches(monkeypatch):
    """How instances fare, which in moto are in service at once and have no activities."""
    describe, fate = ec2.describe, SimpleNamespace(states=[], status="Failed", message="")
    numbers = count()

    def described(account, name):
        group = describe(account, name)
        states = fate.states if group and group["DesiredCapacity"] else []
        instances = [{"InstanceId": f"i-{n}", "LifecycleState": s} for n, s in enumerate(states)]
        return group and group | {"Instances": instances}

    def latest(*_):
        activity = {"StatusCode": fate.status, "StatusMessage": fate.message}
        return [activity | {"ActivityId": str(next(numbers))}]

    monkeypatch.setattr(ec2, "describe", described)
    monkeypatch.setattr(activities, "latest", latest)
    monkeypatch.setattr(ec2, "_LAUNCH_POLLS", 1)
    monkeypatch.setattr(ec2, "_POLL_SECONDS", 0)
    monkeypatch.setattr("cmr.fleet.watchdog._INTERVAL_SECONDS", 0)
    return fate


def test_launches_that_fail_are_explained(aws, on_aws, internet, launches, capsys):
    launches.states, launches.status = ["Pending"], "Cancelled"
    launches.message = (
        "Instance became unhealthy while waiting for instance to be in InService state. "
        "Termination Reason: Client.InternalError: Client error on launch"
    )
    with pytest.raises(ServiceError, match=r"no instance: .* on launch\. If .* default EBS key"):
        cli("fleet", "add", "--ec2", 3)
    assert groups(aws, on_aws)[0]["DesiredCapacity"] == 0

    launches.states, launches.status = ["InService"], "Failed"
    launches.message = "You have requested more vCPU capacity than your limit of 5 allows."
    said = cli("fleet", "add", "--ec2", 3).stderr
    assert "launched 1 of 3 instances" in said
    assert f"{launches.message} Ask for more vCPUs" in said
    launches.states = []
    with pytest.raises(ServiceError, match="no instance"):
        cli("fleet", "add", "--ec2", 2)
    assert groups(aws, on_aws)[0]["DesiredCapacity"] == 3
    (fleet,) = session().fleets.live()
    assert fleet.size == 3

    cmr.configure(slots=0)
    job = cmr.from_items([1]).write_queue("unread", wait=False)
    look = Watchdog(session(), session().fleets, job.id, [fleet], say).check
    look(), look()
    assert (
        capsys.readouterr().err.count(f"waiting for instances. EC2 says: {launches.message}") == 1
    )

    launches.states = ["Pending"]
    launches.message = f"{activities.ROLE_TOO_NEW} AWSServiceRoleForAutoScaling."
    assert "0 of 4 instances so far" in cli("fleet", "add", "--ec2", 1).stderr


def test_a_fleet_that_cannot_be_stopped_is_not_called_ended_and_spares_no_other(
    aws, on_aws, internet, monkeypatch
):
    cli("fleet", "add", "--ec2", 1)
    cli("fleet", "add", "--ec2", 1, "--spot")
    first, _ = sorted(group["AutoScalingGroupName"] for group in groups(aws, on_aws))
    remove = ec2.remove

    def refusing(account, name):
        if name == first:
            raise AccessError("Denied.")
        remove(account, name)

    monkeypatch.setattr(ec2, "remove", refusing)
    with pytest.raises(AccessError, match=f"Could not stop {first[-12:]}. Denied."):
        cli("fleet", "stop")
    (left,) = json.loads(cli("fleet", "list", "--json").stdout)
    assert (left["id"], left["ended"]) == (first[-12:], None)


def test_doctor_stops_only_the_fleet_that_it_launched(aws, url, monkeypatch):
    await_launch = ec2._await_launch

    def as_a_colleague_launches(*arguments):
        monkeypatch.setattr(ec2, "_await_launch", await_launch)
        Fleets(session(), print).add(Settings(ec2=1, spot=True))
        return await_launch(*arguments)

    monkeypatch.setattr(ec2, "_await_launch", as_a_colleague_launches)
    cmr.configure(slots=1)
    assert "counted 2,000" in cli("doctor", "--run", "--ec2", 1).stdout
    (left,) = json.loads(cli("fleet", "list", "--json").stdout)
    assert left["description"].startswith("spot")


def test_destroy_stops_a_fleet_that_was_launched_while_it_asked(aws, url):
    cli("fleet", "add", "--ec2", 1)
    plan = destroy.plan_removal(url, session, print, tables=False)
    cli("fleet", "add", "--ec2", 1, "--spot")
    _, remove_fleets = plan.steps[0]
    remove_fleets()
    assert groups(aws, url) == []


def test_a_security_group_that_is_not_listed_yet_is_a_reason_to_try_again():
    account = SimpleNamespace(name="cmr-0", find=lambda *_, **__: [], call=lambda *_, **__: None)
    with pytest.raises(UnavailableError, match="Try again"):
        placement.security_group(account, "vpc-0")


def test_a_script_waits_for_a_fleet_that_replaces_its_own(on_aws, internet, launches):
    launches.states = ["InService"]
    cli("fleet", "add", "--ec2", 1)
    (old,) = session().fleets.live()
    cmr.configure(slots=0)
    job = cmr.from_items([1]).write_queue("unread", wait=False)
    check = Watchdog(session(), session().fleets, job.id, [old], say).check
    cli("fleet", "add", "--ec2", 1, "--spot")
    cli("fleet", "stop", old.id)
    check()
    cli("fleet", "stop")
    with pytest.raises(UnfitWorkerError, match="it was stopped"):
        check()
