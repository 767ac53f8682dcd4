"""What is found out before a launch: routes, disks, keys, quotas and a role that is too new."""

from functools import partial
from types import SimpleNamespace

import pytest

from cmr.client.session import session
from cmr.errors import AccessError, ServiceError, UsageError
from cmr.fleet import ec2, ec2_checks, hardware, network, placement
from cmr.fleet.account import Account, clients
from cmr.protocol.records import Resources
from cmr.report import prices
from cmr.settings import Settings
from tests.fleet.conftest import cli, route_to_the_internet
from tests.fleet.test_ec2 import groups, template_of
from tests.services.scripted import Reply, scripted_aws

pytestmark = pytest.mark.usefixtures("usual_packages")

LOCAL = {"DestinationCidrBlock": "10.0.0.0/16", "GatewayId": "local"}
S3_ENDPOINT = {"DestinationPrefixListId": "pl-1", "GatewayId": "vpce-1"}


def default(**target):
    return {"DestinationCidrBlock": "0.0.0.0/0", "State": "active"} | target


def answering(**replies):
    """An account that gives each action's reply, or raises it."""

    def reply(action, *_, **__):
        if isinstance(found := replies[action.partition(":")[2]], Exception):
            raise found
        return found

    account = Account.__new__(Account)
    account.workspace, account.name, account.region = "s3://b/x", "cmr-0", "r"
    account.call = account.find = reply
    return account


def egress(routes, endpoints=(), *, named=True, **subnet):
    """The subnet has a table of its own, beside a main one that does lead out."""
    tables = [
        {"Associations": [{"Main": True}], "Routes": [LOCAL, default(NatGatewayId="nat-0")]},
        {"Associations": [{"SubnetId": "a"}], "Routes": [LOCAL, *routes]},
    ]
    names = [f"com.amazonaws.us-east-1.{service}" for service in endpoints]
    account = answering(DescribeRouteTables=tables, DescribeVpcEndpoints=names)
    subnets = [{"SubnetId": "a", "VpcId": "vpc"} | subnet, {"SubnetId": "b", "VpcId": "vpc"}]
    return network.egress(account, subnets, named=named)


@pytest.mark.parametrize(
    "routes",
    [
        [],
        [S3_ENDPOINT],
        [default(NatGatewayId="nat-deleted", State="blackhole")],
        [{"DestinationIpv6CidrBlock": "::/0", "EgressOnlyInternetGatewayId": "eigw-1"}],
    ],
)
def test_a_subnet_with_no_way_out_is_refused_if_named_and_else_left_out(routes):
    with pytest.raises(UsageError, match=r"in a could not reach .* endpoint for dynamodb, sqs\."):
        egress(routes, ["s3"])
    assert [subnet["SubnetId"] for subnet in egress(routes, named=False).subnets] == ["b"]


def test_what_can_work_is_not_refused():
    for target in ("NatGatewayId", "TransitGatewayId", "NetworkInterfaceId", "CoreNetworkArn"):
        assert egress([default(**{target: "x"})])[1:] == (False, [])
    assert egress([default(GatewayId="vpce-of-a-firewall")])[1:] == (False, [])
    gateway = [default(GatewayId="igw-1")]
    assert egress(gateway)[1:] == (True, [])
    assert egress(gateway, MapPublicIpOnLaunch=True)[1:] == (False, [])
    blocked = {"InternetGatewayBlockMode": "block-ingress"}
    assert "Block Public Access" in egress(gateway, BlockPublicAccessStates=blocked).warnings[0]
    peered = {"DestinationCidrBlock": "10.1.0.0/16", "VpcPeeringConnectionId": "pcx-1"}
    for found in (egress([peered]), egress([S3_ENDPOINT], ["s3", "sqs", "dynamodb"])):
        assert "a has no default route" in found.warnings[0]
    for tables, warning in [
        ([], "is hidden"),
        (AccessError("Allow it."), "Allow it. If the stack"),
    ]:
        account, subnet = answering(DescribeRouteTables=tables), {"SubnetId": "a", "VpcId": "vpc"}
        assert warning in network.egress(account, [subnet], named=True).warnings[0]


def test_a_new_subnet_is_refused_until_it_has_a_gateway_and_then_gets_an_address(aws, on_aws):
    client = aws("ec2")
    vpc = client.create_vpc(CidrBlock="10.9.0.0/16")["Vpc"]["VpcId"]
    subnet = client.create_subnet(VpcId=vpc, CidrBlock="10.9.0.0/24", AvailabilityZone="us-east-1a")
    add = partial(cli, "fleet", "add", "--ec2", 1, "--subnet", subnet["Subnet"]["SubnetId"])
    with pytest.raises(UsageError, match=f"no IPv4 route leaves {vpc}"):
        add()
    assert groups(aws, on_aws) == []
    in_vpc = [{"Name": "vpc-id", "Values": [vpc]}]
    (table,) = client.describe_route_tables(Filters=in_vpc)["RouteTables"]
    route_to_the_internet(client, vpc, table["RouteTableId"])
    add()
    settings = Settings(subnet=subnet["Subnet"]["SubnetId"])
    assert "public address" in ec2_checks.routes(session().fleets.account, settings)
    template = template_of(aws, groups(aws, on_aws)[0])
    (interface,) = template["NetworkInterfaces"]
    assert interface["AssociatePublicIpAddress"]
    assert interface["Groups"]
    assert "SecurityGroupIds" not in template
    disk = template["BlockDeviceMappings"][0]["Ebs"]
    assert (disk["VolumeSize"], disk["Throughput"], disk["Iops"]) == (100, 137, 3000)


def test_a_disk_suits_its_instance_types():
    def kind(memory_gib, megabytes_per_second, nvme="unsupported"):
        return {
            "MemoryInfo": {"SizeInMiB": memory_gib << 10},
            "EbsInfo": {"EbsOptimizedInfo": {"BaselineThroughputInMBps": megabytes_per_second}},
            "InstanceStorageInfo": {"NvmeSupport": nvme},
        }

    disk_for, with_store = (
        partial(hardware.disk_for, instance_store=True),
        kind(64, 625, "required"),
    )
    assert disk_for([kind(2, 40)]) == (50, 125)
    assert disk_for([kind(768, 5000)]) == (1500, 1000)
    assert disk_for([kind(64, 625), kind(32, 312.5)]) == (340, 298)
    assert disk_for([with_store]) == (50, 125)
    assert disk_for([with_store, kind(32, 312.5)]) == (180, 298)
    assert disk_for([with_store], instance_store=False) == (340, 596)


def test_a_slot_is_priced_with_its_share_of_the_disk_and_the_address():
    assert prices.of_slot_time(4 * 3600) == pytest.approx(0.2016 + 0.011 + 0.005, abs=1e-4)


@pytest.fixture
def scripted(monkeypatch):
    monkeypatch.setattr("cmr.fleet.account._RETRY_DELAYS_SECONDS", (0, 0))
    with scripted_aws(monkeypatch) as server:
        account = Account.__new__(Account)
        account.name, account.region, account.client = "cmr-0", "us-east-1", clients("us-east-1")
        yield server, account


def test_a_first_launch_waits_for_the_service_linked_role(scripted):
    def refusal(code, message, status=400):
        error = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"
        return Reply(status, f"<ErrorResponse>{error}</ErrorResponse>")

    server, account = scripted
    make = partial(ec2._make_group, account, "g", {"AutoScalingGroupName": "g"})
    where = SimpleNamespace(subnets=["a"])
    not_ready = [
        refusal("ServiceLinkedRoleFailure", "Not ready.", 500)
    ] * 5  # botocore's own tries.
    unusable = refusal("ValidationError", "Access denied when attempting to assume role X.")
    server.answer(*not_ready, unusable, Reply(200, "<Response/>"))
    make(where)
    assert b"SuspendProcesses" in server.requests[-1].body
    for reply, tries in [(refusal("ValidationError", "A mistake."), 1), (unusable, 3)]:
        server.answer(reply)
        with pytest.raises(ServiceError, match="autoscaling:CreateAutoScalingGroup on g failed"):
            make(where)
        assert len(server.requests) == tries


def test_a_vcpu_quota_is_compared_with_the_fleet(scripted, monkeypatch):
    server, account = scripted
    where = SimpleNamespace(types=["m7i.xlarge"], has=Resources(cpus=4))
    monkeypatch.setattr(placement, "place", lambda *_: where)
    server.answer({"Quota": {"Value": 5.0}})
    assert "5 vCPUs of Standard on-demand" in ec2_checks.vcpu_quota(account, Settings(ec2=1))
    where.types = ["g6.xlarge"]
    with pytest.raises(UsageError, match=r"G and VT spot .* needs 8\. .* quota L-3819A6DF"):
        ec2_checks.vcpu_quota(account, Settings(ec2=2, spot=True))
    where.types = ["inf2.xlarge"]
    assert "not checked" in ec2_checks.vcpu_quota(account, Settings())


def test_a_customers_key_a_missing_role_and_a_floating_version_are_noticed():
    assert ec2_checks.ebs_key(answering(GetEbsDefaultKmsKeyId={"KmsKeyId": "alias/aws/ebs"}))
    with pytest.raises(ServiceError, match=r"key/1\. .* AWSServiceRoleForAutoScaling use it"):
        ec2_checks.ebs_key(answering(GetEbsDefaultKmsKeyId={"KmsKeyId": "arn:aws:kms:r:0:key/1"}))
    assert "first launch will make" in ec2_checks.service_linked_role(answering(GetRole=None))

    def following(version):
        policy = {"LaunchTemplate": {"LaunchTemplateSpecification": {"Version": version}}}
        group = {"AutoScalingGroupName": "cmr-0-ec2-1", "MixedInstancesPolicy": policy}
        return answering(DescribeAutoScalingGroups=[group])

    assert ec2_checks.template_versions(following("1"))
    with pytest.raises(UsageError, match=r"\$Latest .* `cmr fleet stop ec2-1`"):
        ec2_checks.template_versions(following("$Latest"))
