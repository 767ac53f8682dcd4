"""Calling a function again before its record is skipped, since only a failure that lasts counts."""

import pickle
import resource
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice, repeat
from random import SystemRandom
from typing import Any, TypeVar

from cmr.errors import UsageError
from cmr.shipping.capture import freeze
from cmr.task import forks
from cmr.task.blame import Blame, blame, http_status, is_about_a_value
from cmr.task.context import Task

T = TypeVar("T")
CallArguments = tuple[Any, ...]
Copies = Callable[[CallArguments], Iterator[CallArguments]]
"""Gives the arguments of each try, since a try may change them or use them up."""

_PAUSES_SECONDS: tuple[float, ...] = (0.05, 0.25, 1, 4)
_RETRIES_FOR_A_SERVICE = 5
_FIRST_BACKOFF_SECONDS, _LONGEST_BACKOFF_SECONDS = 0.25, 60
_jitter = SystemRandom()
_FREE_PAUSE_SECONDS = 10
_SHARE_OF_TIME_IN_PAUSES = 0.2


class _PauseBudget:
    """Keeps a great many bad records from making a job many times slower."""

    def __init__(self) -> None:
        self._began, self._used_seconds = 0.0, 0.0

    def take(self, seconds: float) -> float:
        self._began = self._began or time.monotonic()
        earned = _FREE_PAUSE_SECONDS + _SHARE_OF_TIME_IN_PAUSES * (time.monotonic() - self._began)
        seconds = max(0, min(seconds, earned - self._used_seconds))
        self._used_seconds += seconds
        return seconds


_pause_budget = _PauseBudget()


def pickled_copies(arguments: CallArguments) -> Iterator[CallArguments]:
    try:
        frozen = freeze(arguments)
    except UsageError:  # Between steps, a record need not pickle.
        yield from repeat(arguments)
    yield arguments
    yield from map(pickle.loads, repeat(frozen))


def fresh_copies(arguments: CallArguments) -> Iterator[CallArguments]:
    """Only copies, since the step before may change the originals while a call still runs."""
    return islice(pickled_copies(arguments), 1, None)


def backoff_seconds(
    error: BaseException,
    arguments: CallArguments,
    tries: int,
    retries: int | None,
    *,
    may_skip: bool,
) -> float | None:
    """The wait before the next try of a call that has options, or `None` to give up."""
    verdict = blame(error, arguments)
    if verdict is Blame.JOB or not isinstance(error, Exception):
        return None
    if retries is None and verdict is Blame.RECORD:
        return _pause(error, verdict, tries, waited=False) if may_skip else None
    if tries >= (_RETRIES_FOR_A_SERVICE if retries is None else retries):
        return None
    # At random, or calls that were refused together would all come back together.
    seconds = min(_FIRST_BACKOFF_SECONDS * 2.0 ** min(tries, 20), _LONGEST_BACKOFF_SECONDS)
    return max(
        seconds * _jitter.uniform(0.5, 1), min(_retry_after(error), _LONGEST_BACKOFF_SECONDS)
    )


def note_outage(error: BaseException, arguments: CallArguments, task: Task) -> None:
    if blame(error, arguments) is Blame.SERVICE:
        task.link.gauge.met_an_outage = True


def _retry_after(error: BaseException) -> float:
    """What an HTTP reply asked for, in seconds."""
    for holder in (error, getattr(error, "response", None)):
        with suppress(AttributeError, KeyError, TypeError, ValueError):
            return max(0.0, float(holder.headers["Retry-After"]))  # type: ignore[union-attr]
    return 0


def retrying(
    function: Callable[..., T], task: Task, copies: Copies = pickled_copies, *, alone: bool = True
) -> Callable[..., T]:
    """It raises the last try's error. What a try that failed has counted is taken back.

    A call on several records, and not one `alone`, is repeated only for a service's fault.
    """
    repeated = (Blame.SERVICE, Blame.RECORD) if alone else (Blame.SERVICE,)

    def call(*arguments: Any) -> T:
        counted = dict(task.counters)
        for tries, given in enumerate(copies(arguments)):
            waits = _waits() if tries else 0
            try:
                return function(*given)
            except Exception as error:
                forks.exit_if_copy(error)
                verdict = blame(error, arguments)
                seconds = _pause(error, verdict, tries, waited=_waits() > waits > 0)
                if seconds is None and alone:  # A skipped record's counts stand, once.
                    raise
                task.counters = Counter(counted)
                if seconds is None or verdict not in repeated:
                    raise
                note_outage(error, arguments, task)
                time.sleep(seconds if verdict is Blame.SERVICE else _pause_budget.take(seconds))
        raise AssertionError("Copies never end.")

    return call if task.may_skip else function


def _pause(error: Exception, verdict: Blame, tries: int, *, waited: bool) -> float | None:
    """The wait before the next try, or `None` to give up. Longest after a possible outage."""
    if verdict is Blame.RECORD and http_status(error):
        pauses = _PAUSES_SECONDS[:2]
    elif verdict is Blame.RECORD and waited and "polars" not in type(error).__module__:
        pauses = _PAUSES_SECONDS
    elif verdict is Blame.RECORD and is_about_a_value(error):
        pauses = (0, 0)
    else:
        pauses = _PAUSES_SECONDS[:3]
    return pauses[tries] if tries < len(pauses) else None


def _waits() -> int:
    """How often this thread has given up the processor, as it does to wait for a reply."""
    return resource.getrusage(getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)).ru_nvcsw + 1
