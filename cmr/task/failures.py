"""Turning an exception into what the user needs to read, with none of our own frames."""

import reprlib
import traceback
from functools import cache
from pathlib import Path

from cmr.errors import AccessError, Error, LostRaceError, ServiceError, UnavailableError
from cmr.protocol.records import Failure

_HERE = Path(__file__).parents[2]
_OUR_FOLDERS = (f"{_HERE}/cmr/", f"{_HERE}/gridbatch_ops/")
_MESSAGE_CHARACTERS = 2000
_TRACEBACK_CHARACTERS = 8000

_short = reprlib.Repr()
_short.maxstring = _short.maxother = 300
_short.maxdict = _short.maxlist = _short.maxtuple = 30


class RecordError(BaseException):
    """Carries a failure out of a task. Not an `Exception`, so that no user's handler stops it."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


def describe(error: BaseException, *, in_user_code: bool = False) -> Failure:
    if isinstance(error, UnavailableError):
        return Failure(kind="outage", message=str(error))
    if isinstance(error, AccessError | ServiceError):
        return Failure(kind="error", message=str(error))
    report = traceback.TracebackException.from_exception(error)
    if in_user_code or isinstance(error, Error):
        _drop_our_frames(report)
    *frames, last = report.format()
    stack = clip("".join(frames), _TRACEBACK_CHARACTERS)
    if isinstance(error, Error):
        return Failure(
            kind="refusal",
            message=clip(str(error)),
            traceback=stack if in_user_code else "",
            of_a_service=isinstance(error, ServiceError),
            lost_race=isinstance(error, LostRaceError),
        )
    if isinstance(error, MemoryError):
        return Failure(kind="memory", message="The task ran out of memory.", traceback=stack)
    return Failure(kind="error", message=clip(last.rstrip()), traceback=stack)


def over_the_limit(failure: Failure, allowed: int) -> Failure:
    """For a bad record that a higher `max_bad_records` would skip."""
    limit = f"\nThat is more than the {allowed:,} that max_bad_records allows."
    advice = limit if allowed else " Fix it, or set max_bad_records."
    return failure.changed(message=failure.message + advice)


def unskipped(failure: Failure, why: str) -> Failure:
    """For a job that may skip records, unless the failure speaks of that already."""
    if "max_bad_records" in failure.message:
        return failure
    return failure.changed(message=f"{failure.message}\nmax_bad_records does not apply: {why}.")


def is_ours(filename: str) -> bool:
    return filename.startswith(_OUR_FOLDERS)


@cache
def our_module(filename: str) -> str:
    """Its name inside its package, as in `task.failures`. Empty for a file that is not ours."""
    inside = filename.removeprefix(f"{_HERE}/").partition("/")[2] if is_ours(filename) else ""
    return inside.removesuffix(".py").replace("/", ".")


def show(record: object) -> str:
    return clip(_short.repr(record), 600)


def clip(text: str, characters: int = _MESSAGE_CHARACTERS) -> str:
    """Short enough for a ledger row, and free of the lone surrogates that JSON cannot hold."""
    if len(text) > characters:
        text = f"{text[: characters // 2]} [...] {text[-characters // 2 :]}"
    return text.encode(errors="backslashreplace").decode()


def _drop_our_frames(report: traceback.TracebackException | None) -> None:
    while report:
        theirs = [frame for frame in report.stack if not is_ours(frame.filename)]
        report.stack = traceback.StackSummary.from_list(theirs)
        report = report.__cause__ or report.__context__


def is_our_noise(line: str) -> bool:
    """Whether a line of a dying process's stack dump is about us, and not the user's code."""
    ours = (*_OUR_FOLDERS, 'File "<string>"', "Extension modules:")
    return not line or any(mark in line for mark in ours)
