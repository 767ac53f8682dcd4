"""S3 through boto3: slower to start and to run than obstore, but able to do everything."""

import threading
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta
from typing import IO, Any

import boto3
from boto3.s3.transfer import TransferConfig
from botocore.config import Config
from botocore.exceptions import ClientError, NoCredentialsError

from cmr.services.aws.metering import metered
from cmr.services.aws.names import bucket_and_key
from cmr.services.aws.s3_native import PART_BYTES, SINGLE_PUT_BYTES, ObjectRange, quoted
from cmr.services.aws.sdk import CLIENT_OPTIONS, configured_region, error_code, translated
from cmr.services.interfaces import Entry, Span

# Many S3-compatible stores reject the checksums that boto3 adds unasked.
_CONFIG = Config(
    **CLIENT_OPTIONS,
    request_checksum_calculation="when_required",
    response_checksum_validation="when_required",
)
# obstore asks again five minutes before this is up, and boto3 renews ten minutes before expiry.
_CREDENTIAL_LIFE = timedelta(minutes=6)


class BotoS3:
    """Its client follows a bucket to whichever region holds it."""

    def __init__(self) -> None:
        with translated("Signing in to AWS", "S3"):
            self._session = boto3.Session()
            self.region = configured_region(self._session) or "us-east-1"
        self._lock = threading.Lock()
        self._clients: dict[str, Any] = {}

    @property
    def _client(self) -> Any:
        return self._client_in(self.region)

    def _client_in(self, region: str) -> Any:
        with self._lock:  # Threads may share a client, but not the session that makes it.
            if region not in self._clients:
                self._clients[region] = metered(self._session.client("s3", region, config=_CONFIG))
            return self._clients[region]

    def endpoint(self, region: str) -> str:
        with translated("Signing in to AWS", "S3"):
            return str(self._client_in(region).meta.endpoint_url)

    def credentials(self) -> dict[str, Any]:
        """In the form that obstore wants."""
        with translated("Signing in to AWS", "S3"):
            if not (source := self._session.get_credentials()):
                raise NoCredentialsError
            current = source.get_frozen_credentials()
        return {
            "access_key_id": current.access_key,
            "secret_access_key": current.secret_key,
            "token": current.token,
            "expires_at": datetime.now(UTC) + _CREDENTIAL_LIFE,
        }

    def bucket_region(self, bucket: str) -> str:
        """Raises `MissingError` if there is no such bucket."""
        with translated("s3:ListBucket", f"s3://{bucket}"):
            try:
                reply = self._client.head_bucket(Bucket=bucket)
            except ClientError as error:
                reply = error.response  # S3 names the region even to one whom it refuses.
                if error_code(error) == "404" or not _region_in(reply):
                    raise
        return _region_in(reply) or self.region

    def read(self, span: Span) -> ObjectRange | None:
        request = _object(span.url)
        if span.start or span.stop is not None:
            request["Range"] = f"bytes={span.start}-{'' if span.stop is None else span.stop - 1}"
        if span.version is not None:
            request["IfMatch"] = span.version
        with translated("s3:GetObject", span.url, ignore=("InvalidRange",)):
            reply = self._client.get_object(**request)
            size = reply.get("ContentRange", "").rpartition("/")[2] or reply["ContentLength"]
            return ObjectRange(reply["Body"].read(), int(size), quoted(reply["ETag"]))
        return None

    def head(self, url: str) -> Entry:
        with translated("s3:GetObject", url):
            reply = self._client.head_object(**_object(url))
        return _entry(url, reply["ContentLength"], reply)

    def write(self, url: str, data: bytes) -> None:
        with translated("s3:PutObject", url):
            self._client.put_object(**_object(url), Body=data)

    def upload(self, file: IO[bytes], url: str) -> None:
        config = TransferConfig(SINGLE_PUT_BYTES, 4, PART_BYTES)
        config.max_in_memory_upload_chunks = 4
        with translated("s3:PutObject", url):
            self._client.upload_fileobj(file, **_object(url), Config=config)

    def copy(self, source: str, target: str) -> None:
        with translated("s3:GetObject and s3:PutObject", f"{source} (to be copied to {target})"):
            try:
                self._client.copy_object(CopySource=_object(source), **_object(target))
            except ClientError as error:
                if error_code(error) not in ("InvalidRequest", "EntityTooLarge"):
                    raise
                config = TransferConfig(multipart_chunksize=SINGLE_PUT_BYTES)  # Past 5 GB.
                self._client.copy(_object(source), **_object(target), Config=config)

    def walk(self, folder: str, after: str) -> Iterator[Entry]:
        """The files below a folder whose keys sort after `after`."""
        bucket, prefix = bucket_and_key(f"{folder}/")
        request = {"Bucket": bucket, "Prefix": prefix} | ({"StartAfter": after} if after else {})
        with translated("s3:ListBucket", folder):
            for page in self._client.get_paginator("list_objects_v2").paginate(**request):
                for found in page.get("Contents", []):
                    if not found["Key"].endswith("/"):
                        yield _entry(f"s3://{bucket}/{found['Key']}", found["Size"], found)

    def delete(self, urls: Sequence[str]) -> None:
        # One at a time, because the XML of a bulk request cannot carry every key.
        for url in urls:
            with translated("s3:DeleteObject", url):
                self._client.delete_object(**_object(url))

    def delete_version(self, entry: Entry) -> None:
        lost = ("PreconditionFailed", "NoSuchKey")
        with translated("s3:DeleteObject", entry.url, ignore=lost):
            try:
                self._client.delete_object(**_object(entry.url), IfMatch=entry.version)
            except ClientError as error:
                if error_code(error) != "NotImplemented":
                    raise
                self._client.delete_object(**_object(entry.url))


def _object(url: str) -> dict[str, str]:
    bucket, key = bucket_and_key(url)
    return {"Bucket": bucket, "Key": key}


def _entry(url: str, size: int, details: dict[str, Any]) -> Entry:
    return Entry(url, size, quoted(details["ETag"]), details["LastModified"].timestamp())


def _region_in(reply: dict[str, Any]) -> str:
    return str(reply["ResponseMetadata"].get("HTTPHeaders", {}).get("x-amz-bucket-region", ""))
