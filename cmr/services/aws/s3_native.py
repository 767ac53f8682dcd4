"""An object's bytes through obstore, which starts at once and moves them quickly."""

import re
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import obstore
from obstore.exceptions import BaseError
from obstore.store import S3Store

from cmr.errors import Error, UnavailableError
from cmr.services import meter
from cmr.services.aws.names import bucket_and_key
from cmr.services.aws.refusals import CHECK_THE_WAY, refusal
from cmr.services.aws.routes import Route
from cmr.services.interfaces import Entry, Span

T = TypeVar("T")

DELETES_AT_ONCE = 1000
SINGLE_PUT_BYTES = 512 << 20
PART_BYTES = 64 << 20
_QUICK_PUT_BYTES = 4 << 20
# S3 may answer SlowDown for a minute while it splits a busy prefix. Each pause is drawn from
# between the first and `base` times the last, so a small base hardly grows. Time sets the limit.
RETRIES: Any = {
    "max_retries": 200,
    "retry_timeout": timedelta(minutes=2),
    "backoff": {
        "init_backoff": timedelta(seconds=0.1),
        "max_backoff": timedelta(seconds=10),
        "base": 4,
    },
}
# obstore asks for keys again five minutes before this is up.
_KEY_LIFE = timedelta(minutes=5, seconds=5)
# obstore drops a slash at either end of a key, and refuses the rest of these.
_UNSPELLABLE = re.compile(r"(^|/)\.{0,2}(/|\Z)|[\x00-\x1f\x7f]")


class ObjectRange(NamedTuple):
    """Bytes of a file, with the size and the version of the whole."""

    data: bytes
    size: int
    version: str


def can_spell(key: str) -> bool:
    return not _UNSPELLABLE.search(key)


def quoted(etag: str) -> str:
    """A version is an ETag in quotes, which some stores leave out of their listings."""
    return '"' + etag.strip('"') + '"'


class NativeBucket:
    """A bucket through obstore, for keys that pass `can_spell`."""

    def __init__(self, route: Route) -> None:
        self._route = route
        self._store = self._open(read_timeout="30s")

    @cached_property
    def _patient_store(self) -> S3Store:
        """For large uploads, during which S3 says nothing."""
        return self._open()

    def _open(self, **more: str) -> S3Store:
        route = self._route
        config: Any = route.for_object_store()
        options: Any = {"allow_http": True, "timeout": "1h", **more}
        with _translated("Signing in to AWS", f"s3://{route.bucket}"):
            if bundle := route.location.ca_bundle:
                options["root_certificate"] = Path(bundle).read_bytes()
            return S3Store(
                route.bucket,
                config=config,
                client_options=options,
                retry_config=RETRIES,
                credential_provider=self._credentials if route.keys else None,
            )

    def _credentials(self) -> Any:
        assert self._route.keys
        return self._route.keys()._asdict() | {"expires_at": datetime.now(UTC) + _KEY_LIFE}

    @contextmanager
    def _calling(self, action: str, subject: str, ignore: int | None = None) -> Iterator[None]:
        if keys := self._route.keys:
            keys()  # If there are none, say so here. obstore would garble the error.
        with _translated(action, subject, ignore):
            yield

    def read(self, span: Span) -> ObjectRange | None:
        """`None` if the span starts at or past the end of the file."""
        options: Any = {} if span.version is None else {"if_match": span.version}
        if span.stop is not None:
            options["range"] = (span.start, span.stop)
        elif span.start:
            options["range"] = {"offset": span.start}

        def fetch() -> tuple[Entry, bytes]:
            reply = obstore.get(self._store, _key(span.url), options=options)
            return self._entry(reply.meta), bytes(reply.bytes())

        with self._calling("s3:GetObject", span.url, ignore=416):
            meter.count(store_reads=1)
            entry, data = _interruptible(fetch)
            meter.count(bytes_read=len(data))
            return ObjectRange(data, entry.size, entry.version)
        return None

    def head(self, url: str) -> Entry:
        with self._calling("s3:GetObject", url):
            meter.count(store_reads=1)
            return self._entry(_interruptible(lambda: obstore.head(self._store, _key(url))))

    def write(self, url: str, data: bytes) -> None:
        with self._calling("s3:PutObject", url):
            store = self._store if len(data) <= _QUICK_PUT_BYTES else self._patient_store
            in_parts = len(data) > SINGLE_PUT_BYTES
            requests = 2 + meter.units(len(data), PART_BYTES) if in_parts else 1
            meter.count(store_writes=requests, bytes_written=len(data))
            put = partial(obstore.put, use_multipart=in_parts, chunk_size=PART_BYTES)
            _interruptible(lambda: put(store, _key(url), data))

    def delete(self, urls: Sequence[str]) -> None:
        with self._calling("s3:DeleteObject", urls[0]):
            meter.count(store_deletes=1)
            obstore.delete(self._store, [_key(url) for url in urls])

    def _entry(self, found: Any) -> Entry:
        url = f"s3://{self._route.bucket}/{found['path']}"
        return Entry(url, found["size"], quoted(found["e_tag"]), found["last_modified"].timestamp())


def _key(url: str) -> str:
    return bucket_and_key(url)[1]


def _interruptible(request: Callable[[], T]) -> T:
    """obstore hears no Ctrl-C in its minutes of retries. The request goes on without us."""
    if threading.current_thread() is not threading.main_thread():
        return request()
    outcome: Future[T] = Future()

    def work() -> None:
        try:
            outcome.set_result(request())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=work, name="s3", daemon=True).start()
    return outcome.result()


@contextmanager
def _translated(action: str, subject: str, ignore: int | None = None) -> Iterator[None]:
    try:
        yield
    except (BaseError, OSError, ValueError) as error:
        # obstore gives S3's status and code only in its text.
        text = str(error).partition("\n\nDebug source")[0]
        if not (reply := re.search(r"non-2xx status code: (\d{3})", text)):
            raise _without_status(action, subject, text) from None
        if (status := int(reply[1])) != ignore:
            code, message = (_element(name, text) for name in ("Code", "Message"))
            raise refusal(action, subject, status, code or str(status), message) from None


def _without_status(action: str, subject: str, text: str) -> Error:
    cause = re.sub(r"^Generic S3 error: |, max_retries: .*?(?= - HTTP error)", "", text)
    if left := re.search(r"failed for key (.*): (.*) \(code: (\w+)\)$", cause):  # Of a bulk delete.
        return refusal(
            action, f"s3://{bucket_and_key(subject)[0]}/{left[1]}", 200, left[3], left[2]
        )
    if "redirect without LOCATION" in cause:
        return refusal(action, subject, 301, "PermanentRedirect", "")
    return UnavailableError(f"{action} on {subject} failed ({cause}). {CHECK_THE_WAY}")


def _element(name: str, text: str) -> str:
    found = re.search(f"<{name}>(.*?)</{name}>", text)
    return found[1] if found else ""
