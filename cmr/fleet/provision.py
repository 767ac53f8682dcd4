"""Making a workspace on AWS."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress

from cmr.errors import AccessError, MissingError, UsageError
from cmr.fleet import kept_tables
from cmr.fleet.account import Clients, clients
from cmr.fleet.stack import Stack, remaking_advice
from cmr.services.aws.locating import existing_region
from cmr.services.aws.names import bucket_and_key, queue_prefix, resource_name
from cmr.services.aws.profiles import profile
from cmr.services.aws.routes import own_options
from cmr.services.aws.s3 import S3Store
from cmr.services.aws.s3_native import can_spell
from cmr.services.aws.sdk import translated
from cmr.services.interfaces import TASK_QUEUES, Span, is_remote
from cmr.services.routing import absolute
from cmr.services.workspace import Marker, marker_url

_BUCKET_NAME = re.compile(r"[a-z0-9][a-z0-9.-]{1,61}[a-z0-9]")


def create_workspace(
    url: str,
    *,
    read_buckets: Sequence[str] = (),
    write_buckets: Sequence[str] = (),
    say: Callable[[str], None] = lambda line: None,
) -> None:
    """Make a workspace, or finish or update one. It is safe to repeat.

    Each list of data buckets replaces the one that workers had. An empty one leaves it alone.
    """
    url = absolute(url)
    bucket, prefix = _checked_location(url)
    lists = {"ReadBuckets": read_buckets, "WriteBuckets": write_buckets}
    grants = {key: _joined(buckets) for key, buckets in lists.items() if buckets}
    bucket_region = existing_region(bucket, own_options(bucket))
    marked_region = bucket_region and _marked_region(url)
    region = marked_region or bucket_region or _own_region()
    client = clients(region)
    stack = Stack(client("cloudformation"), resource_name(url), say)
    with suppress(AccessError):  # A platform team's stack may be hidden from this user.
        if marked_region and stack.is_half_deleted():  # Its ledger may still be in use.
            raise UsageError(f"The stack {stack.name} is half deleted. {remaking_advice(url)}")
    if grants or not _is_managed_externally(stack, url, client):
        deployed = stack.parameters()
        if deployed is None:
            # Clearing a failed creation away may have taken the bucket with it.
            bucket_region = bucket_region and existing_region(bucket, own_options(bucket))
            if bucket_region:
                say(f"Using the bucket {bucket} as it is, with no rule to clear abandoned uploads")
            place = {"Name": stack.name, "BucketName": bucket, "Prefix": prefix}
            stack.create(place | grants | {"CreateBucket": "false" if bucket_region else "true"})
        elif not _upgrade(stack, deployed | grants, say) and deployed | grants != deployed:
            stack.update(deployed | grants)
        if not _has_services(url, client):
            unused = "Delete the stack, and run the command again."
            raise MissingError(
                f"The stack {stack.name} in {region} has lost its table or a task queue. "
                + (remaking_advice(url) if marked_region else unused)
            )
    # Last, so that nobody opens a workspace that is half made.
    S3Store().put(marker_url(url), Marker(region=region).dump().encode())
    kept_tables.restore(url)
    say(f"{url} is ready, in {region}")


def _upgrade(stack: Stack, parameters: dict[str, str], say: Callable[[str], None]) -> bool:
    """Whether an earlier template of ours was replaced."""
    if not stack.is_outdated():
        return False
    try:
        if stack.has_earlier_template():
            stack.update(parameters, new_template=True)
            return True
        why = "Somebody has adapted it, so it is left as it is."
    except AccessError as error:  # A platform team may have deployed it for this user.
        why = str(error)
    say(
        f"Warning: the stack {stack.name} has an outdated template, which lacks permissions that "
        f"this cmr needs and may grant too much. {why} Have its owner deploy the changes in "
        "infra/workspace.yaml, with its output TemplateVersion."
    )
    return False


def _is_managed_externally(stack: Stack, url: str, client: Clients) -> bool:
    """A platform team's stack may have another name, or be hidden from this user."""
    with suppress(AccessError):
        if stack.parameters() is not None:
            return False
    return _has_services(url, client)


def _checked_location(url: str) -> tuple[str, str]:
    if not is_remote(url):
        raise UsageError(f"{url} is not s3://bucket/prefix. A local workspace needs no set-up.")
    bucket, folder = bucket_and_key(url)
    # IAM would read these three characters as patterns, and grant more than the workspace.
    if folder and (re.search(r"[*?$]", folder) or not can_spell(folder)):
        raise UsageError(f"{url}: a workspace's prefix cannot hold *, ?, $, //, /./ or /../.")
    return _bucket_name(bucket), f"{folder}/" if folder else ""


def _bucket_name(text: str) -> str:
    name = text.removeprefix("s3://").removesuffix("/")
    if not _BUCKET_NAME.fullmatch(name):
        raise UsageError(f"{text!r} is not a bucket's name: 3 to 63 of a-z, 0-9, dot and hyphen.")
    return name


def _joined(buckets: Sequence[str]) -> str:
    return ",".join(sorted({_bucket_name(bucket) for bucket in buckets}))


def _marked_region(url: str) -> str | None:
    """This also finds out, before anything is made, whether the bucket is ours to use."""
    try:
        return Marker.load(S3Store().get(Span(marker_url(url)))).region
    except MissingError:
        return None
    except AccessError as error:
        raise AccessError(f"{error} If the bucket is not yours, choose another name.") from None


def stack_without_marker(url: str, say: Callable[[str], None]) -> Stack:
    """Where `cmr init` would have put it."""
    bucket = bucket_and_key(url)[0]
    region = existing_region(bucket, own_options(bucket)) or _own_region()
    return Stack(clients(region)("cloudformation"), resource_name(url), say)


def _own_region() -> str:
    if region := profile().region:
        return region
    raise UsageError("No AWS region is set for the new bucket. Set AWS_REGION.")


def _has_services(url: str, client: Clients) -> bool:
    """Asked with calls that any user of the workspace may make."""
    table = resource_name(url)
    for name in (queue_prefix(url) + queue for queue in TASK_QUEUES):
        try:
            with translated("sqs:GetQueueUrl", name):
                client("sqs").get_queue_url(QueueName=name)
        except MissingError:
            return False
    with translated("dynamodb:GetItem", table, ignore=("ResourceNotFoundException",)):
        key = {"group": {"S": "-"}, "name": {"S": "-"}}
        client("dynamodb").get_item(TableName=table, Key=key)
        return True
    return False
