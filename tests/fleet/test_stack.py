"""Stacks that are stuck or outdated, on a mock that keeps to CloudFormation's states."""

import os
from types import SimpleNamespace

import pytest
from botocore.exceptions import ClientError

import cmr
from cmr.client.session import session
from cmr.errors import MissingError, ServiceError, UsageError
from cmr.fleet import destroy, provision, templates
from cmr.fleet.account import Account
from cmr.fleet.kept_tables import KeptTables, kept_url
from cmr.fleet.stack import Stack
from cmr.protocol import secrets
from cmr.services.aws.names import bucket_and_key, resource_name
from cmr.services.aws.s3 import S3Store
from cmr.services.interfaces import BOOKMARKS, LedgerKey, SecretKey, Span
from tests.fleet.conftest import cli

OLD = "Resources:\n  Ours: {}\n"
NEW = OLD + 'Outputs:\n  TemplateVersion:\n    Description: Rises.\n    Value: "2"\n'


class CloudFormation:
    """Each operation ends at once, in failure while a resource is `stuck`."""

    meta = SimpleNamespace(region_name="us-east-1")

    def __init__(self):
        self.status, self.body, self.parameters = "CREATE_COMPLETE", OLD, []
        self.stuck = self.denied = False

    def describe_stacks(self, StackName):
        outputs = [{"OutputKey": "TemplateVersion", "OutputValue": "2"}] * (self.body == NEW)
        stack = {"StackStatus": self.status, "Parameters": self.parameters, "Outputs": outputs}
        return {"Stacks": [stack]}

    def get_template(self, **_):
        if self.denied:
            raise ClientError({"Error": {"Code": "AccessDenied"}}, "GetTemplate")
        return {"TemplateBody": self.body}

    def create_stack(self, TemplateBody, Parameters, **_):
        assert self.status == "DELETE_COMPLETE"
        self.status, self.body, self.parameters = "CREATE_COMPLETE", TemplateBody, Parameters

    def update_stack(self, Parameters, TemplateBody=None, **_):
        assert self.status in ("CREATE_COMPLETE", "UPDATE_COMPLETE", "UPDATE_ROLLBACK_COMPLETE")
        self.status, self.parameters = "UPDATE_COMPLETE", Parameters
        self.body = TemplateBody or self.body

    def delete_stack(self, StackName):
        self.status = "DELETE_FAILED" if self.stuck else "DELETE_COMPLETE"

    def continue_update_rollback(self, StackName):
        assert self.status == "UPDATE_ROLLBACK_FAILED"
        self.status = self.status if self.stuck else "UPDATE_ROLLBACK_COMPLETE"

    def get_paginator(self, _):
        event = {"LogicalResourceId": "Ec2Role", "ResourceStatusReason": "Denied"}
        events = SimpleNamespace(search=lambda _: [event | {"ResourceStatus": "ANY_FAILED"}])
        return SimpleNamespace(paginate=lambda **_: events)


@pytest.fixture
def cloud(monkeypatch):
    cloud = CloudFormation()
    for module in ("templates", "stack"):
        monkeypatch.setattr(f"cmr.fleet.{module}.template", lambda: NEW)
    monkeypatch.setattr(templates, "_EARLIER_DIGESTS", {templates.template_digest(OLD)})
    monkeypatch.setattr(provision, "Stack", lambda _, name, say: Stack(cloud, name, say))
    return cloud


def trouble(cloud):
    return Stack(cloud, "stack", print).problem("s3://b/x")


@pytest.mark.parametrize(
    ("status", "way_out"),
    [
        ("ROLLBACK_FAILED", "delete-stack .* --retain-resources Ec2Role"),
        ("DELETE_FAILED", "delete-stack .* --retain-resources Ec2Role"),
        ("UPDATE_ROLLBACK_FAILED", "continue-update-rollback .* --resources-to-skip Ec2Role"),
    ],
)
def test_a_stuck_stack_is_mended_or_the_way_out_is_named(cloud, status, way_out):
    stack, cloud.status, cloud.stuck = Stack(cloud, "stack", print), status, True
    command = "destroy -w" if status == "DELETE_FAILED" else "init"
    assert f"stuck in the state {status}. Run `cmr {command} s3://b/x`" in trouble(cloud)
    with pytest.raises(ServiceError, match=f"(?s)Ec2Role: Denied.*{way_out}"):
        stack.parameters()
    cloud.stuck = False
    assert stack.parameters() == ({} if status.startswith("UPDATE") else None)
    assert cloud.status.endswith("_COMPLETE")


def test_init_replaces_an_earlier_template_only_if_it_is_ours(cloud, aws_workspace):
    def init():
        said = []
        provision.create_workspace(aws_workspace, say=said.append)
        return said[0]

    cloud.parameters = given = [{"ParameterKey": "VpcId", "ParameterValue": "theirs"}]
    cloud.body = adapted = f"{OLD}  Theirs: {{}}\n"
    assert "Somebody has adapted it" in init()
    assert cloud.body == adapted

    cloud.body, cloud.denied = OLD.replace("\n", "\r\n"), True
    assert "Allow cloudformation:GetTemplate" in init()
    assert "has version 1 of the template, and this cmr needs 2" in trouble(cloud)
    cloud.denied = False
    init()
    assert (cloud.body, cloud.parameters, trouble(cloud)) == (NEW, given, None)


def test_init_neither_deletes_a_ledger_in_use_nor_advises_that(cloud, aws, on_aws):
    def init():
        provision.create_workspace(on_aws)

    session().call(lambda workspace: workspace.ledger.swap(LedgerKey(BOOKMARKS, "b"), None, "{}"))
    cmr.from_items([1]).write_queue("unread", wait=False)
    cloud.status = "DELETE_FAILED"
    with pytest.raises(UsageError, match=f"half deleted. Run `cmr destroy -w {on_aws}`"):
        init()
    assert cloud.status == "DELETE_FAILED"

    cloud.status, sqs = "CREATE_COMPLETE", aws("sqs")
    for queue in sqs.list_queues(QueueNamePrefix=resource_name(on_aws))["QueueUrls"]:
        sqs.delete_queue(QueueUrl=queue)
    with pytest.raises(MissingError, match=r"or a task queue\. Run `cmr destroy"):
        init()
    cli("destroy", "--yes")
    assert S3Store().stat(kept_url(on_aws))


def test_destroy_removes_the_stack_of_an_init_that_failed(cloud, aws):
    url = f"s3://never-made-{os.urandom(4).hex()}/x"
    with pytest.raises(UsageError, match="Run `cmr init"):
        cli("destroy", "--yes", "-w", url)
    cloud.status = "ROLLBACK_FAILED"
    cli("destroy", "--yes", "-w", url)
    with pytest.raises(UsageError, match="no workspace"):
        cli("destroy", "--yes", "-w", url)


def test_a_versioned_bucket_goes_unless_it_holds_versions_of_other_files(aws, aws_workspace):
    s3, bucket, said = aws("s3"), bucket_and_key(aws_workspace)[0], []
    account = Account(store := S3Store(), aws_workspace)
    s3.put_bucket_versioning(Bucket=bucket, VersioningConfiguration={"Status": "Enabled"})
    files = ["workspace.json", "scratch/270101-000000-0123456789/spill", "scratch/theirs"]
    for name in files:
        store.put(f"{aws_workspace}/{name}", b"")
        s3.delete_object(Bucket=bucket, Key=f"workspace/{name}")

    plan = destroy.Removal(aws_workspace, said.append)
    destroy._remove_old_versions(plan, tables=False)
    destroy._remove_bucket(plan, account)
    left = s3.list_object_versions(Bucket=bucket)
    theirs = left["Versions"] + left["DeleteMarkers"]
    assert [version["Key"] for version in theirs] == ["workspace/scratch/theirs"] * 2
    assert "stays" in said[0]

    for version in theirs:
        s3.delete_object(Bucket=bucket, Key=version["Key"], VersionId=version["VersionId"])
    store.put(f"{aws_workspace}/workspace.json", b"")
    store.delete([f"{aws_workspace}/workspace.json"])
    destroy._remove_old_versions(plan, tables=False)
    destroy._remove_bucket(plan, account)
    assert bucket not in [each["Name"] for each in s3.list_buckets()["Buckets"]]


def test_destroy_removes_secrets_even_if_the_ledger_has_lost_them(aws, on_aws):
    def stored():
        paths = [f"/{resource_name(on_aws)}/{job}/0" for job in ("lost", "listed")]
        return len(aws("ssm").get_parameters(Names=paths)["Parameters"])

    session().call(lambda workspace: workspace.secrets.put(SecretKey("lost", 1), b"x"))
    destroy._remove_unlisted_secrets(Account(S3Store(), on_aws))
    session().call(secrets.store, "listed", b"hunter2")
    assert stored() == 1
    cli("destroy", "--yes")
    assert stored() == 0


def test_destroy_keeps_the_tables_that_an_interrupted_init_did_not_restore(on_aws):
    store, url = S3Store(), kept_url(on_aws)
    store.put(url, KeptTables(rows={"sales": "{}"}, bookmarks={"b": "old"}).dump().encode())
    session().call(lambda workspace: workspace.ledger.swap(LedgerKey(BOOKMARKS, "b"), None, "new"))
    destroy._keep_tables(session())
    kept = KeptTables.load(store.get(Span(url)))
    assert (kept.rows, kept.bookmarks) == ({"sales": "{}"}, {"b": "new"})
