"""How this process reaches each bucket: its endpoint, its region and the keys that it takes."""

import os
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from cmr.bucket_options import BUCKET_NAME, PLAIN, BucketOptions
from cmr.errors import AccessError, UsageError
from cmr.services.aws.keys import KeyCache, Keys
from cmr.services.aws.names import bucket_and_key
from cmr.settings import current_settings

T = TypeVar("T")

BETWEEN_REGIONS_DOLLARS_PER_GB = 0.02


class Location(NamedTuple):
    endpoint: str
    region: str
    ca_bundle: str | None


class Route(NamedTuple):
    bucket: str
    options: BucketOptions
    location: Location
    keys: KeyCache | None
    """`None` for a bucket that takes unsigned requests."""

    def can_copy_from(self, source: "Route") -> bool:
        """Whether our store would find the source, and let our keys read it."""
        ours, theirs = self.options, source.options
        alike = replace(theirs, region=ours.region, requester_pays=ours.requester_pays) == ours
        return alike and ours.requester_pays >= theirs.requester_pays

    def for_object_store(self) -> dict[str, str]:
        """In the words of Rust's object_store, less the keys."""
        endpoint = self.location.endpoint
        # deltalake would add the variable's token to keys that have none, and send it to any store.
        no_token = {"aws_session_token": ""} if "AWS_SESSION_TOKEN" in os.environ else {}
        return no_token | {
            "aws_region": self.location.region,
            # It reads the variables too, so both of its names for the endpoint must be set.
            "aws_endpoint": endpoint,
            "aws_endpoint_url_s3": endpoint,
            "aws_skip_signature": str(self.keys is None).lower(),
            "aws_request_payer": str(self.options.requester_pays).lower(),
        }


class Routes:
    """The routes of a script or a supervisor, which has the settings and can sign in."""

    def options(self, bucket: str) -> BucketOptions:
        return own_options(bucket)

    def route(self, bucket: str) -> Route:
        if not re.fullmatch(BUCKET_NAME, bucket):
            raise UsageError(f"s3://{bucket} does not start with s3:// and a bucket's name.")
        options = self.options(bucket)
        keys = KeyCache(lambda: self._keys(bucket, options), options.key_variables)
        location = self.ask(_locate, bucket, options)
        return Route(bucket, options, location, None if options.anonymous else keys)

    def ask(self, function: Callable[..., T], *args: Any) -> T:
        """Call a function in the process that can sign in."""
        return function(*args)

    def _keys(self, bucket: str, options: BucketOptions) -> Keys:
        if not options.key_variables:
            return self.ask(_keys_of, options.profile)
        if unset := [name for name in options.key_variables if not os.environ.get(name)]:
            raise AccessError(f"The keys of s3://{bucket} are to be in {unset[0]}, which is unset.")
        return Keys(*(os.environ[name] for name in options.key_variables))


current = Routes()
"""A process that runs a job's tasks puts the job's here, where libraries' hooks find them too."""


def own_options(bucket: str) -> BucketOptions:
    return current_settings().buckets.get(bucket, PLAIN)


def crossing(workspace: str, bucket: str) -> str | None:
    """For a bucket in another region than the workspace, unless the user has stated that one."""
    there, home = current.route(bucket), current.route(bucket_and_key(workspace)[0])
    apart = there.options.region or there.options.is_outside_aws or home.options.is_outside_aws
    if apart or there.location.region == home.location.region:
        return None
    return (
        f"s3://{bucket} is in {there.location.region}, and the workspace in {home.location.region}."
        f" AWS bills about ${BETWEEN_REGIONS_DOLLARS_PER_GB} for each GB between them"
    )


def _locate(bucket: str, options: BucketOptions) -> Location:
    from cmr.services.aws.locating import locate  # Task processes need not import botocore.

    return Location(*locate(bucket, options))


def _keys_of(name: str | None) -> Keys:
    from cmr.services.aws.profiles import keys_of

    return keys_of(name)
