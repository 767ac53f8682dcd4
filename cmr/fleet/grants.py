"""Finding out, before a launch, whether cloud workers may touch what a job reads and writes."""

import shlex
from contextlib import suppress

from cmr.bucket_options import BucketOptions
from cmr.errors import AccessError, UsageError
from cmr.fleet.account import Account
from cmr.fleet.stack import Stack
from cmr.protocol.records import Graph
from cmr.services.aws.names import bucket_and_key


def granted(account: Account) -> tuple[set[str], set[str]] | None:
    """The buckets that workers may read, and write. `None` if the stack is another team's."""
    with suppress(AccessError):
        if parameters := _stack(account).deployed():
            read, write = (parameters.get(key, "") for key in ("ReadBuckets", "WriteBuckets"))
            return set(read.split(",")) - {""}, set(write.split(",")) - {""}
    return None


def stack_problem(account: Account) -> str | None:
    with suppress(AccessError):
        return _stack(account).problem(account.workspace)
    return None


def _stack(account: Account) -> Stack:
    return Stack(account.client("cloudformation"), account.name, print)


def why_unreachable(account: Account, bucket: str, options: BucketOptions) -> str | None:
    """For a bucket that no grant would open to cloud workers."""
    if bucket == bucket_and_key(account.workspace)[0]:
        return None
    if options.profile:
        reason = f"they do not have the profile {options.profile}"
    elif options.is_outside_aws and _uses_worker_role(options):
        reason = f"{options.endpoint_url} would not know their role"
    else:
        return None
    return (
        f"Cloud workers cannot reach s3://{bucket}: {reason}. In the setting buckets, name its "
        "keys with key_variables, or use `cmr worker` on a machine that can."
    )


def _uses_worker_role(options: BucketOptions) -> bool:
    return not (options.anonymous or options.key_variables)


def require_access(account: Account, graph: Graph) -> None:
    """For a job that cloud workers are about to be launched for."""
    for bucket, options in graph.environment.buckets:
        used = bucket in (*graph.read_buckets, *graph.write_buckets)
        if used and (reason := why_unreachable(account, bucket, options)):
            raise UsageError(reason)
    if graph.environment.secret and (problem := stack_problem(account)):
        raise UsageError(f"Cloud workers could not read the job's variables. {problem}")
    require_grants(account, graph)


def require_grants(account: Account, graph: Graph) -> None:
    exempt = {
        bucket
        for bucket, options in graph.environment.buckets
        if options.profile or not _uses_worker_role(options)
    } - {bucket_and_key(account.workspace)[0]}
    to_read, to_write = set(graph.read_buckets) - exempt, set(graph.write_buckets) - exempt
    if not (to_read or to_write) or (grants := granted(account)) is None:
        return
    readable, writable = grants
    unwritable, unreadable = to_write - writable, to_read - readable - writable - to_write
    if unreadable or unwritable:
        lacks = [f"read s3://{bucket}" for bucket in sorted(unreadable)]
        lacks += [f"write to s3://{bucket}" for bucket in sorted(unwritable)]
        command = ["cmr init", shlex.quote(account.workspace)]
        command += [f"--read-bucket {bucket}" for bucket in sorted(readable | unreadable)]
        command += [f"--write-bucket {bucket}" for bucket in sorted(writable | unwritable)]
        raise AccessError(
            f"Outside the workspace, cloud workers may not {' or '.join(lacks)}. "
            f"To let them, run:\n  {' '.join(command)}"
        )
