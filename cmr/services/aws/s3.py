"""The store on S3, for any bucket in any region.

Which client makes a request is known before it is sent. obstore reads, writes and deletes objects
by key. boto3 lists, copies, uploads large files and handles versions, and it takes the keys that
obstore would alter or refuse.
"""

import os
import tempfile
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from functools import cached_property
from math import ceil
from typing import IO, TYPE_CHECKING, TypeVar

from cmr.errors import AccessError, MissingError
from cmr.services.aws import routes
from cmr.services.aws.names import bucket_and_key
from cmr.services.aws.refusals import changed
from cmr.services.aws.s3_native import DELETES_AT_ONCE, NativeBucket, ObjectRange, can_spell
from cmr.services.embedded.folder import local_errors, replace_file
from cmr.services.interfaces import Entry, Span, Store, is_remote

if TYPE_CHECKING:
    from cmr.services.aws.s3_boto import BotoBucket

T = TypeVar("T")
R = TypeVar("R")

_REQUESTS_AHEAD = 32
_BYTES_AHEAD = 64 << 20
# A span with no end may be of any size, so this much of it is fetched ahead, and the rest in parts.
_OPENING_BYTES = 2 << 20
_PART_BYTES = 16 << 20


class _Bucket:
    def __init__(self, route: routes.Route) -> None:
        self.route, self.native = route, NativeBucket(route)

    @cached_property
    def boto(self) -> "BotoBucket":
        from cmr.services.aws.s3_boto import BotoBucket  # Slow to import.

        return BotoBucket(self.route)


class S3Store(Store):
    """Safe to share between threads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._buckets: dict[object, _Bucket] = {}

    def _bucket(self, url: str) -> _Bucket:
        name = bucket_and_key(url)[0]
        key = (name, routes.current.options(name))  # A script may change them between jobs.
        with self._lock:
            if key not in self._buckets:
                self._buckets[key] = _Bucket(routes.current.route(name))
            return self._buckets[key]

    def _client_for(self, url: str) -> "NativeBucket | BotoBucket":
        bucket = self._bucket(url)
        return bucket.native if can_spell(bucket_and_key(url)[1]) else bucket.boto

    def put(self, url: str, data: bytes) -> None:
        self._client_for(url).write(url, data)

    def put_all(self, files: Iterable[tuple[str, bytes]]) -> None:
        for _ in _ahead(lambda file: self.put(*file), files, lambda file: len(file[1])):
            pass

    def get(self, span: Span) -> bytes:
        return self._read(span).data

    def get_all(self, spans: Iterable[Span]) -> Iterator[bytes]:
        def begin(span: Span) -> tuple[Span, ObjectRange]:
            return span, self._read(_opening(span))

        for span, first in _ahead(begin, spans, lambda span: _length(_opening(span))):
            yield first.data if span.stop is not None else b"".join(self._parts(span, first))

    def _parts(self, span: Span, first: ObjectRange) -> Iterator[bytes]:
        """All of a span with no end, given its opening. Every part is of the same version."""
        yield first.data
        starts = range(span.start + _OPENING_BYTES, first.size, _PART_BYTES)
        if starts:
            parts = (Span(span.url, start, start + _PART_BYTES, first.version) for start in starts)
            yield from _ahead(self.get, parts, _length)

    def _read(self, span: Span) -> ObjectRange:
        if span.stop is not None and span.stop <= span.start:  # HTTP has no empty range.
            entry = self._head(span.url)
            if span.version not in (None, entry.version):
                raise changed(span.url)
            return ObjectRange(b"", entry.size, entry.version)
        piece = self._client_for(span.url).read(span)
        if piece is None and span.version is not None:
            # No bytes there, which some stores say before they look at the version.
            return self._read(span._replace(stop=0))
        return piece or ObjectRange(b"", 0, "")

    def _head(self, url: str) -> Entry:
        return self._client_for(url).head(url)

    def stat(self, url: str) -> Entry | None:
        if bucket_and_key(url)[1] and not url.endswith("/"):
            with suppress(MissingError):
                return self._head(url)
        return None

    def walk(self, folder: str) -> Iterator[Entry]:
        yield from self._bucket(folder).boto.walk(folder.rstrip("/"))

    def peek_all(self, folders: Iterable[str], most_files: int) -> Iterator[Entry]:
        for entries in _ahead(lambda folder: self.peek(folder, most_files), folders, lambda _: 0):
            yield from entries

    def copy(self, source: str, target: str) -> None:
        """Either side may also be a local path."""
        if not is_remote(source):
            with local_errors(source), open(source, "rb") as file:
                self._upload(file, target)
        elif not is_remote(target):
            self._download(source, target)
        elif (bucket := self._bucket(target)).route.can_copy_from(self._bucket(source).route):
            bucket.boto.copy(source, target, self._bucket(source).boto)
        else:
            with tempfile.TemporaryDirectory(prefix="cmr-copy-") as folder:
                self.copy(source, path := os.path.join(folder, "file"))
                self.copy(path, target)

    def _upload(self, file: IO[bytes], url: str) -> None:
        data = file.read(_PART_BYTES)
        if len(data) < _PART_BYTES:
            self.put(url, data)
        else:
            file.seek(0)
            self._bucket(url).boto.upload(file, url)

    def _download(self, url: str, path: str) -> None:
        parts = self._parts(Span(url), self._read(_opening(Span(url))))

        def write(draft: str) -> None:
            with open(draft, "wb") as file:
                file.writelines(parts)

        with local_errors(path):
            replace_file(path, write)

    def delete(self, urls: Sequence[str]) -> None:
        # Odd keys go apart, or one of them would send all the others the slow way.
        groups = defaultdict(list)
        for url in urls:
            bucket, key = bucket_and_key(url)
            groups[bucket, can_spell(key)].append(url)
        for group in groups.values():
            for start in range(0, len(group), DELETES_AT_ONCE):
                self._delete(group[start : start + DELETES_AT_ONCE])

    def _delete(self, urls: list[str]) -> None:
        with suppress(MissingError):
            self._client_for(urls[0]).delete(urls)

    def delete_folder(self, folder: str) -> None:
        super().delete_folder(folder)
        # A job must end even where versions are locked. `cmr doctor` says if they are.
        with suppress(AccessError):
            self.delete_old_versions(f"{folder.rstrip('/')}/")

    def delete_old_versions(self, start: str, pattern: str = "") -> None:
        """What a versioned bucket keeps of files whose URLs begin so, and go on as the pattern."""
        self._bucket(start).boto.delete_old_versions(start, pattern)

    def delete_version(self, entry: Entry) -> None:
        # S3 checks the version as it deletes. Some compatible stores do not, so look first too.
        found = self.stat(entry.url)
        # Files with the same bytes have the same version, and only their times tell them apart.
        if found and found.version == entry.version and found.modified <= ceil(entry.modified):
            self._bucket(entry.url).boto.delete_version(entry)


def _opening(span: Span) -> Span:
    return span._replace(stop=span.start + _OPENING_BYTES) if span.stop is None else span


def _length(span: Span) -> int:
    return max((span.stop or 0) - span.start, 0)


def _ahead(work: Callable[[T], R], items: Iterable[T], size: Callable[[T], int]) -> Iterator[R]:
    """Each item's result, in order. Threads work on as many as the limits allow, or on two."""
    running: deque[tuple[Future[R], int]] = deque()
    running_bytes = 0
    pool = ThreadPoolExecutor(_REQUESTS_AHEAD, "s3")
    try:
        for item in items:
            # The context says whose meter counts the request.
            running.append((pool.submit(copy_context().run, work, item), size(item)))
            running_bytes += size(item)
            del item  # It may be large, and should go as soon as it has been sent.
            while len(running) > 1 and (
                len(running) >= _REQUESTS_AHEAD or running_bytes > _BYTES_AHEAD
            ):
                running_bytes -= running[0][1]
                yield running.popleft()[0].result()
        while running:
            yield running.popleft()[0].result()
    finally:
        pool.shutdown(cancel_futures=True)
