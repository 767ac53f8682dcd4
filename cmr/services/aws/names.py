"""What a workspace's AWS resources are called.

Names follow from the workspace's URL alone, so nothing is looked up and IAM can grant by prefix.
"""

from hashlib import sha256


def resource_name(workspace_url: str) -> str:
    """The name of the stack and of the table."""
    return f"cmr-{sha256(workspace_url.encode()).hexdigest()[:12]}"


def queue_prefix(workspace_url: str) -> str:
    return f"{resource_name(workspace_url)}-"


def bucket_and_key(url: str) -> tuple[str, str]:
    bucket, _, key = url.removeprefix("s3://").partition("/")
    return bucket, key
