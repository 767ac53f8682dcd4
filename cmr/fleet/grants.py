"""Finding out, before a launch, whether cloud workers may touch what a job reads and writes."""

import shlex
from collections.abc import Iterable
from contextlib import suppress

from cmr.errors import AccessError
from cmr.fleet.account import Account
from cmr.fleet.stack import Stack
from cmr.services.aws.names import bucket_and_key
from cmr.services.interfaces import is_remote


def granted(account: Account) -> tuple[set[str], set[str]] | None:
    """The buckets that workers may read, and write. `None` if the stack is another team's."""
    with suppress(AccessError):
        if parameters := Stack(account.client("cloudformation"), account.name, print).deployed():
            read, write = (parameters.get(key, "") for key in ("ReadBuckets", "WriteBuckets"))
            return set(read.split(",")) - {""}, set(write.split(",")) - {""}
    return None


def require_grants(account: Account, reads: Iterable[str], destinations: Iterable[str]) -> None:
    outside = (url for url in destinations if not url.startswith(f"{account.workspace}/"))
    to_read, to_write = set(reads), {bucket_and_key(url)[0] for url in outside if is_remote(url)}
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
