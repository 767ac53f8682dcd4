"""Finding the credentials, region and endpoint of each bucket, without boto3 where that is safe."""

import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from cmr.errors import AccessError
from cmr.services.aws.refusals import bad_endpoint
from cmr.services.aws.s3_native import BeyondObstoreError, NativeBucket, WrongRegionError

if TYPE_CHECKING:
    from cmr.services.aws.s3_boto import BotoS3

T = TypeVar("T")

_LEFT_TO_BOTO3 = (
    "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS",
    "AWS_USE_DUALSTACK_ENDPOINT",
    "AWS_USE_FIPS_ENDPOINT",
)


class S3Access:
    """Safe to share between threads."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._buckets: dict[str, NativeBucket] = {}
        self._regions: dict[str, str] = {}
        self._boto: BotoS3 | None = None

    def use(self, bucket: str, act: "Callable[[NativeBucket | BotoS3], T]") -> T:
        """Act through obstore if it can, and else through boto3."""
        with self.watching_credentials():
            try:
                return act(self.native(bucket))
            except WrongRegionError:
                self._relocate(bucket)
            except BeyondObstoreError:
                pass
            return act(self.boto())

    @contextmanager
    def watching_credentials(self) -> Iterator[None]:
        """Look for credentials afresh after a refusal, since the user may sign in again."""
        try:
            yield
        except AccessError:
            with self._lock:
                self._buckets.clear()
                self._boto = None
            raise

    def boto(self) -> "BotoS3":
        with self._lock:
            if self._boto is None:
                from cmr.services.aws.s3_boto import BotoS3  # Slow to import.

                self._boto = BotoS3()
            return self._boto

    def native(self, bucket: str) -> NativeBucket:
        with self._lock:
            if bucket not in self._buckets:
                access = self._place(bucket) | self._credentials()
                self._buckets[bucket] = NativeBucket(bucket, access, _trust())
            return self._buckets[bucket]

    def options(self, bucket: str) -> dict[str, str]:
        """The same access, for another library that is built on Rust's object_store."""
        with self._lock:
            if self._place(bucket)["endpoint"].endswith(".amazonaws.com"):
                self._relocate(bucket)
            place, provider = self._place(bucket), self._credentials().get("credential_provider")
        options = {"aws_region": place["region"], "aws_endpoint_url": place["endpoint"]}
        if provider:
            found = provider()
            options |= {f"aws_{key}": found[key] for key in ("access_key_id", "secret_access_key")}
            options |= {"aws_session_token": found["token"]} if found["token"] else {}
        return options | {"aws_allow_http": "true"}

    def _relocate(self, bucket: str) -> None:
        with self._lock:
            if bucket not in self._regions:
                self._regions[bucket] = self.boto().bucket_region(bucket)
                self._buckets.pop(bucket, None)

    def _place(self, bucket: str) -> dict[str, Any]:
        region = self._regions.get(bucket) or _variable("AWS_REGION", "AWS_DEFAULT_REGION")
        config_file = os.path.expanduser(os.environ.get("AWS_CONFIG_FILE", "~/.aws/config"))
        plain = not (os.path.isfile(config_file) or _variable(*_LEFT_TO_BOTO3))
        if plain and region and not region.startswith(("cn-", "eusc-")) and "-iso" not in region:
            given = _variable("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL")
            endpoint = given or f"https://s3.{region}.amazonaws.com"
        else:
            region = region or self.boto().region
            endpoint = self.boto().endpoint(region)
        if not re.fullmatch(r"(?i)https?://[^\s/]\S*", endpoint):  # obstore would panic.
            raise bad_endpoint(endpoint)
        # obstore reads the variables too, so both of its names for the endpoint must be set.
        endpoint = endpoint.rstrip("/")
        return {"region": region, "endpoint": endpoint, "aws_endpoint_url_s3": endpoint}

    def _credentials(self) -> dict[str, Any]:
        # Keys in the environment come first for boto3 too, and obstore reads them itself.
        if _variable("AWS_ACCESS_KEY_ID") and _variable("AWS_SECRET_ACCESS_KEY"):
            return {}
        provider = self.boto().credentials
        provider()  # If there are none, say so here and not from inside obstore.
        return {"credential_provider": provider}


def _trust() -> dict[str, Any]:
    bundle = _variable("AWS_CA_BUNDLE")
    return {"root_certificate": Path(bundle).read_bytes()} if bundle else {}


def _variable(*names: str) -> str:
    return next(filter(None, map(os.environ.get, names)), "")
