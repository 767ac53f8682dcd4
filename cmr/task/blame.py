"""Whose fault an error in a user's function is. Only a record that is at fault may be skipped."""

import errno
import os
import re
from collections.abc import Iterator
from enum import Enum

from cmr.errors import ServiceError, UsageError

_NETWORK_PACKAGES = {
    *("aiohttp", "boto3", "botocore", "grpc", "http", "httpcore", "httpx", "obstore", "requests"),
    *("socket", "ssl", "urllib", "urllib3"),
}
# No list can name every client's errors, but they name themselves much alike.
_BUSY_NAME = re.compile(
    "RateLimit|Throttl|TooMany|LimitExceeded|ThroughputExceeded|Exhausted|Quota|Overload|Timeout"
    "|Unavailable|Connect|InternalServer|Operational|Expired|Authenticat|Unauthori|Credential"
)
_BUSY_TEXT = re.compile(r"(?i)rate.?limit|throttl|timed out|temporarily|overloaded")
_BUSY_STATUS = re.compile(
    r"(?i)\b(http|https|status|status.code|code|returned|responded|response)\W+(with )?(429|50\d)\b"
    r"|\b(429\W+too many|50\d\W+(internal server|bad gateway|service unavail|gateway time))"
)
_BAD_ADDRESS = re.compile("InvalidURL|InvalidSchema|MissingSchema|UnsupportedProtocol|Redirects")
_NOT_ABOUT_THE_REQUEST = {401, 402, 403, 407, 408, 409, 423, 425, 429}
_BAD_PATH = {errno.ENOENT, errno.EISDIR, errno.ENOTDIR, errno.ENAMETOOLONG}
_OF_THE_JOB = (
    *(UsageError, ServiceError, MemoryError, SystemExit),
    *(ImportError, NameError, StopIteration),
)
_OF_VALUES = (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError)


class Blame(Enum):
    """Each value says why `max_bad_records` does not apply."""

    RECORD = ""
    SERVICE = "a service or the network was busy, down or refusing, which is no fault of the record"
    JOB = "the fault is in the job's code or on the machine, and would strike good records too"
    SEVERAL = "this call was not for one input record, so none can be left out"


def blame(error: BaseException, record: object) -> Blame:
    for cause in _causes(error):
        if isinstance(cause, _OF_THE_JOB) or hasattr(cause, "raised_by_a_loader"):
            return Blame.JOB
        if verdict := _of_a_service(cause):
            return verdict
        if isinstance(cause, OSError) and (cause.errno or isinstance(cause, PermissionError)):
            return Blame.RECORD if _is_a_path_from(record, cause) else Blame.JOB
    # A handler may have raised an error of its own, with no `from`.
    handled = (_of_a_service(c) for e in _causes(error) for c in _causes(e.__context__))
    return Blame.SERVICE if Blame.SERVICE in handled else Blame.RECORD


def is_about_a_value(error: BaseException) -> bool:
    return isinstance(error, _OF_VALUES) or "polars" in _packages(error)


def _causes(error: BaseException | None, depth: int = 20) -> Iterator[BaseException]:
    if error is not None and depth:
        yield error
        grouped = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
        for cause in (*grouped, error.__cause__):
            yield from _causes(cause, depth - 1)


def _of_a_service(error: BaseException) -> Blame | None:
    status = http_status(error)
    names = " ".join(kind.__name__ for kind in type(error).__mro__)
    if isinstance(response := getattr(error, "response", None), dict):  # As botocore has it.
        names += str(response.get("Error", {}).get("Code"))
    if _BAD_ADDRESS.search(names):
        return Blame.RECORD
    if _BUSY_NAME.search(names) or (not status and _BUSY_STATUS.search(str(error))):
        return Blame.SERVICE
    if status:
        return Blame.SERVICE if status >= 500 or status in _NOT_ABOUT_THE_REQUEST else Blame.RECORD
    if is_about_a_value(error):  # Its text may well be the record's.
        return None
    busy = _packages(error) & _NETWORK_PACKAGES or _BUSY_TEXT.search(str(error))
    return Blame.SERVICE if busy else None


def http_status(error: BaseException) -> int | None:
    response = getattr(error, "response", None)
    names = ("status_code", "status", "http_status", "code")
    found = [getattr(holder, name, None) for holder in (error, response) for name in names]
    if isinstance(response, dict):
        found.append(response.get("ResponseMetadata", {}).get("HTTPStatusCode"))
    return next((code for code in found if isinstance(code, int) and 400 <= code < 600), None)


def _is_a_path_from(record: object, error: OSError) -> bool:
    """Whether the record names the bad path. Another, such as a model's, is the job's fault."""
    name = os.path.basename(str(error.filename or ""))
    words = re.findall(r"\w+", repr(record)[:10_000])
    return error.errno in _BAD_PATH and any(word in name for word in words)


def _packages(error: BaseException) -> set[str]:
    return {kind.__module__.partition(".")[0] for kind in type(error).__mro__}
