"""Fleets for steps that state their needs. No GPU is used: moto only describes such instances."""

import asyncio
import os
from base64 import b64decode
from fnmatch import fnmatch

import pytest
from cmr.workers.ec2 import work

import cmr
from cmr.client.progress import say
from cmr.client.session import session
from cmr.errors import UnfitWorkerError, UsageError
from cmr.fleet import hardware, needs
from cmr.fleet.account import Account
from cmr.fleet.watchdog import Watchdog
from cmr.protocol import presence
from cmr.protocol.records import Resources
from cmr.protocol.view import JobView
from tests.fleet import iam
from tests.fleet.conftest import cli
from tests.fleet.instance import booted, metadata_service
from tests.fleet.test_ec2 import groups, template_of

pytestmark = pytest.mark.usefixtures("usual_packages")

IMAGES = (
    "/aws/service/deeplearning/ami/{}/base-oss-nvidia-driver-gpu-amazon-linux-2023/latest/ami-id"
)


@pytest.fixture(autouse=True)
def _no_gpu_and_no_waiting(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr("cmr.fleet.watchdog._INTERVAL_SECONDS", 0)


@pytest.fixture
def asked(monkeypatch):
    """The names of the GPU images that were looked up. moto has none, and lets nobody add them."""
    call, names = Account.call, []

    def with_gpu_images(self, action, subject, **request):
        if action == "ssm:GetParameter" and "deeplearning" in subject:
            names.append(subject)
            request["Name"] = "/aws/service/ami-amazon-linux-latest/al2023-ami-kernel-default-arm64"
        if action == "ec2:DescribeImages":
            disks = [
                {"DeviceName": "/dev/sdb"},
                {"DeviceName": "/dev/sda1", "Ebs": {"VolumeSize": 75}},
            ]
            return {"Images": [{"RootDeviceName": "/dev/sda1", "BlockDeviceMappings": disks}]}
        return call(self, action, subject, **request)

    monkeypatch.setattr(Account, "call", with_gpu_images)
    return names


def submit(url, **needed):
    output = f"{url}/out-{os.urandom(4).hex()}"
    return cmr.from_items([1]).map(str, **needed).write_text(output, wait=False)


def test_a_fleet_that_cannot_meet_a_need_is_refused_with_one_that_can(aws, on_aws, internet):
    url = on_aws
    cmr.configure(slots=0)
    for settings, needed, complaint in [
        (
            {"ec2": 1, "instance_type": "g6.xlarge,g6.12xlarge"},
            {"gpus": 2},
            "1 GPU.*type g6.12xlarge",
        ),
        ({"ec2": 1, "instance_type": "inf2.xlarge"}, {"gpus": 1}, "inf2.xlarge has AWS Neuron"),
        ({"ec2": 1, "instance_type": "g5.xlarge,m5.large"}, {}, "as g5.xlarge.* m5.large has none"),
        ({"ec2": 1}, {"memory_bytes": "16GiB"}, "--ec2 1 with --instance-type r7i.xlarge"),
        ({"lambdas": 1}, {"cpus": 2}, "--lambda-megabytes 3538"),
        ({"lambdas": 1}, {"gpus": 0.5}, "Lambda has no such worker.* g6.xlarge"),
    ]:
        cmr.configure(**dict.fromkeys(["ec2", "lambdas", "instance_type"]) | settings)
        with pytest.raises(UsageError, match=complaint):
            submit(url, **needed)
    assert groups(aws, url) == []
    assert cli("jobs").stdout == ""


@pytest.mark.parametrize(
    ("maker", "name", "count"), [("AMD", "Radeon", 1), ("NVIDIA", "V100", 8), ("NVIDIA", "L4", 0)]
)
def test_gpus_without_a_driver_are_named_and_not_counted(maker, name, count):
    details = {
        "InstanceType": "x1.large",
        "VCpuInfo": {"DefaultVCpus": 2},
        "MemoryInfo": {"SizeInMiB": 8192},
        "GpuInfo": {"Gpus": [{"Manufacturer": maker, "Name": name, "Count": count}]},
    }
    assert hardware.resources_of(details).gpus == 0
    assert fnmatch(hardware.unusable(details), f"x1.large has *{maker}'s {name} GPUs*")


def test_gpus_get_an_image_with_drivers_and_a_boot_that_tries_them(
    aws, on_aws, internet, asked, tmp_path
):
    url = on_aws
    cmr.configure(ec2=1, instance_type="g5g.xlarge", detach=True)
    submit(url, gpus=1)
    assert asked == [IMAGES.format("arm64")]
    assert iam.Stack().allows(iam.SUBMITTER, "ssm:GetParameter", iam.parameter_arn(asked[0]))
    (group,) = groups(aws, url)
    template = template_of(aws, group)
    (disk,) = template["BlockDeviceMappings"]
    assert (disk["DeviceName"], disk["Ebs"]["VolumeSize"]) == ("/dev/sda1", 75 + 60)

    cmr.configure(instance_type=None)  # The first fleet can do the stage, though none has joined.
    submit(url, gpus=1)
    assert len(groups(aws, url)) == 2

    script = b64decode(template["UserData"]).decode()
    for status, tries in ((0, 1), (9, 7)):
        host = tmp_path / f"host-{status}"
        # With no wheel to be had, a boot that gets past the GPUs ends there.
        stand_ins = {"nvidia-smi": f"exit {status}", "aws": "exit 1"}
        with metadata_service("i-1") as (imds, _), booted(script, host, imds, **stand_ins) as boot:
            boot.wait(60)
        calls = (host / "calls").read_text()
        assert calls.count("nvidia-smi") == tries
        assert ("dnf install" in calls) == (status == 0)
        assert ("mount --bind /opt/dlami/nvme" in calls) == (status == 0)
        assert "mkfs" not in calls
        assert "--should-decrement-desired-capacity" in calls


def test_nobody_waits_or_is_billed_for_a_stage_that_nobody_can_run(on_aws, internet, asked, capsys):
    url = on_aws
    cli("fleet", "add", "--ec2", 1)
    cmr.configure(slots=1)
    job = submit(url, gpus=1)
    assert "will have to wait" in capsys.readouterr().err
    with pytest.raises(UnfitWorkerError, match=r"needs 1 GPU.* g6\.xlarge in `cmr fleet add`"):
        job.wait()
    with metadata_service("i-1") as (imds, _):
        assert asyncio.run(work(url, "no-such-fleet", "i-1", imds, 0.1)) == 0

    call = session().call
    view = call(JobView.open, job.id)
    look = Watchdog(session(), session().fleets, job.id, session().fleets.live(), say).check
    now = session().workspace.now()
    other = presence.WorkerRow(id="w", slots=1, joined=now, until=now + 99, has=Resources(gpus=1))
    call(presence.announce, other)
    assert not call(lambda _: needs.is_stranded(view, Resources(cpus=4)))
    look()
    call(presence.announce, other.changed(declined={job.id: "it lacks a package"}))
    assert call(lambda _: needs.is_stranded(view, Resources(cpus=4)))
    assert "to wait" not in cli("fleet", "add", "--ec2", 1, "--instance-type", "g6.xlarge").stderr
    assert asked == [IMAGES.format("x86_64")]
    look()
    job.cancel()
