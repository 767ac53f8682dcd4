"""One S3 bucket through obstore, which starts at once and moves bytes quickly."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import cached_property
from typing import Any, NamedTuple

import obstore
from obstore.exceptions import BaseError
from obstore.store import S3Store

from cmr.errors import UnavailableError
from cmr.services import meter
from cmr.services.aws.names import bucket_and_key
from cmr.services.aws.refusals import CHECK_THE_WAY, refusal
from cmr.services.interfaces import Entry, Span

SINGLE_PUT_BYTES = 512 << 20
PART_BYTES = 64 << 20
_QUICK_PUT_BYTES = 4 << 20
_RETRIES: Any = {
    "max_retries": 8,
    "backoff": {"init_backoff": timedelta(seconds=0.1), "max_backoff": timedelta(seconds=5)},
}
# obstore drops a slash at either end of a key, and refuses the rest of these.
_UNSPELLABLE = re.compile(r"(^|/)\.{0,2}(/|\Z)|[\x00-\x1f\x7f]")


class ObjectRange(NamedTuple):
    """Bytes of a file, with the size and the version of the whole."""

    data: bytes
    size: int
    version: str


class BeyondObstoreError(Exception):
    """boto3 may manage this call, or else it can say better what is wrong."""


class WrongRegionError(BeyondObstoreError):
    """The bucket may be in another region."""


def can_spell(key: str) -> bool:
    return not _UNSPELLABLE.search(key)


def quoted(etag: str) -> str:
    """A version is an ETag in quotes, which some stores leave out of their listings."""
    return '"' + etag.strip('"') + '"'


class NativeBucket:
    def __init__(self, name: str, access: dict[str, Any], options: dict[str, Any]) -> None:
        self._name = name
        self._access = access
        self._options = options
        with _translated("Signing in to AWS", f"s3://{name}"):
            self._store = self._open(read_timeout="30s")

    @cached_property
    def _patient_store(self) -> S3Store:
        """For copies and large uploads, during which S3 says nothing."""
        return self._open()

    def _open(self, **more: str) -> S3Store:
        options: Any = {"allow_http": True, "timeout": "1h", **self._options, **more}
        return S3Store(self._name, client_options=options, retry_config=_RETRIES, **self._access)

    def read(self, span: Span) -> ObjectRange | None:
        """`None` if the span starts at or past the end of the file."""
        options: Any = {} if span.version is None else {"if_match": span.version}
        if span.stop is not None:
            options["range"] = (span.start, span.stop)
        elif span.start:
            options["range"] = {"offset": span.start}
        with _translated("s3:GetObject", span.url, ignore=416):
            meter.count(store_reads=1)
            reply = obstore.get(self._store, _key(span.url), options=options)
            entry, data = self._entry(reply.meta), bytes(reply.bytes())
            meter.count(bytes_read=len(data))
            return ObjectRange(data, entry.size, entry.version)
        return None

    def head(self, url: str) -> Entry:
        with _translated("s3:GetObject", url):
            meter.count(store_reads=1)
            return self._entry(obstore.head(self._store, _key(url)))

    def write(self, url: str, data: bytes) -> None:
        with _translated("s3:PutObject", url):
            store = self._store if len(data) <= _QUICK_PUT_BYTES else self._patient_store
            in_parts = len(data) > SINGLE_PUT_BYTES
            requests = 2 + meter.units(len(data), PART_BYTES) if in_parts else 1
            meter.count(store_writes=requests, bytes_written=len(data))
            obstore.put(store, _key(url), data, use_multipart=in_parts, chunk_size=PART_BYTES)

    def copy(self, source: str, target: str) -> None:
        if bucket_and_key(source)[0] != self._name:
            raise BeyondObstoreError
        with _translated("s3:GetObject and s3:PutObject", f"{source} (to be copied to {target})"):
            meter.count(store_writes=1)
            obstore.copy(self._patient_store, _key(source), _key(target))

    def walk(self, folder: str) -> Iterator[Entry]:
        """In order of key, until a page that may hold a folder marker."""
        with _translated("s3:ListBucket", folder):
            meter.count(store_writes=1)
            for page in obstore.list(self._store, _key(folder), chunk_size=1000):
                meter.count(store_writes=len(page) // 1000)  # A full page has another after it.
                entries = [self._entry(found) for found in page]
                if _may_hold_marker(folder, entries):
                    raise BeyondObstoreError
                yield from entries

    def delete(self, urls: Sequence[str]) -> None:
        with _translated("s3:DeleteObject", urls[0]):
            meter.count(store_deletes=1)
            obstore.delete(self._store, [_key(url) for url in urls])

    def _entry(self, found: Any) -> Entry:
        url = f"s3://{self._name}/{found['path']}"
        return Entry(url, found["size"], quoted(found["e_tag"]), found["last_modified"].timestamp())


def _key(url: str) -> str:
    key = bucket_and_key(url)[1]
    if not can_spell(key):
        raise BeyondObstoreError
    return key


def _may_hold_marker(folder: str, entries: list[Entry]) -> bool:
    """obstore lists a marker without its last slash: as a file that is empty, or is a parent."""
    parents = {folder} | {entry.url.rpartition("/")[0] for entry in entries}
    return any(entry.size == 0 or entry.url in parents for entry in entries)


@contextmanager
def _translated(action: str, subject: str, ignore: int | None = None) -> Iterator[None]:
    try:
        yield
    except (BaseError, OSError, ValueError) as error:
        # obstore tells most failures apart only in their text.
        text = str(error).partition("\n\nDebug source")[0]
        reply = re.search(r"non-2xx status code: (\d{3})", text)
        if not reply:
            raise _without_status(action, subject, text) from None
        if (status := int(reply[1])) != ignore:
            raise _with_status(action, subject, status, text) from None


def _with_status(action: str, subject: str, status: int, text: str) -> Exception:
    code, message = (_element(name, text) for name in ("Code", "Message"))
    if status < 400 or code in (
        "AuthorizationHeaderMalformed",
        "IllegalLocationConstraintException",
    ):
        return WrongRegionError()
    if status == 400 and not code:  # The reply to a HEAD has no body to explain it.
        return WrongRegionError()
    if code in ("InvalidRequest", "EntityTooLarge"):  # Such as a copy of more than 5 GB.
        return BeyondObstoreError()
    return refusal(action, subject, status, code, message)


def _without_status(action: str, subject: str, text: str) -> Exception:
    if "redirect without LOCATION" in text:
        return WrongRegionError()
    if "HTTP error" in text:
        cause = re.sub(r"^Generic S3 error: |, max_retries: .*?(?= - HTTP error)", "", text)
        return UnavailableError(f"{action} on {subject} failed ({cause}). {CHECK_THE_WAY}")
    # Among these: an odd key in a listing, a key that a bulk delete left, and no credentials.
    return BeyondObstoreError()


def _element(name: str, text: str) -> str:
    found = re.search(f"<{name}>(.*?)</{name}>", text)
    return found[1] if found else ""
