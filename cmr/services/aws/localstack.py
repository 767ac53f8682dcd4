"""Using LocalStack in place of AWS."""

import os

from localstack_client.config import get_service_endpoint


def aim_at_localstack() -> None:
    """Send the AWS calls of this process and its children to LocalStack.

    It is found at `AWS_ENDPOINT_URL`, or else at `LOCALSTACK_HOST`, or else on its usual port.
    """
    os.environ["AWS_ENDPOINT_URL"] = get_service_endpoint("s3")
    os.environ.pop("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS", None)
    os.environ.setdefault("AWS_DEFAULT_REGION", "us-east-1")
    if not os.environ.get("AWS_ACCESS_KEY_ID"):
        os.environ.update(AWS_ACCESS_KEY_ID="test", AWS_SECRET_ACCESS_KEY="test")
