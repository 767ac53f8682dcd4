"""Calling a function again before its record is skipped, since only a failure that lasts counts."""

import pickle
import time
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import repeat
from typing import Any, TypeVar

from cmr.errors import UsageError
from cmr.shipping.capture import freeze
from cmr.task import forks
from cmr.task.blame import Blame, blame, is_about_a_value
from cmr.task.context import Task

T = TypeVar("T")
Arguments = tuple[Any, ...]
Copies = Callable[[Arguments], Iterator[Arguments]]
"""Gives the arguments of each try, since a try may change them or use them up."""

_PAUSES_SECONDS = (0.05, 0.25, 1)
_NO_WAITING_SECONDS = 0.001
_FREE_PAUSE_SECONDS = 5
_SHARE_OF_TIME_IN_PAUSES = 0.2


class _Allowance:
    """Keeps a great many bad records from making a job many times slower."""

    def __init__(self) -> None:
        self._began, self._used_seconds = 0.0, 0.0

    def take(self, seconds: float) -> float:
        self._began = self._began or time.monotonic()
        earned = _FREE_PAUSE_SECONDS + _SHARE_OF_TIME_IN_PAUSES * (time.monotonic() - self._began)
        seconds = max(0, min(seconds, earned - self._used_seconds))
        self._used_seconds += seconds
        return seconds


_allowance = _Allowance()


def pickled_copies(arguments: Arguments) -> Iterator[Arguments]:
    try:
        frozen = freeze(arguments)
    except UsageError:  # Between steps, a record need not pickle.
        yield from repeat(arguments)
    yield arguments
    yield from map(pickle.loads, repeat(frozen))


def retrying(
    function: Callable[..., T], task: Task, copies: Copies = pickled_copies, *, alone: bool = True
) -> Callable[..., T]:
    """It raises the last try's error. What a try that failed has counted is taken back.

    A call on several records, and not one `alone`, is repeated only for a service's fault.
    """
    repeated = (Blame.SERVICE, Blame.RECORD) if alone else (Blame.SERVICE,)

    def call(*arguments: Any) -> T:
        counted, pauses = dict(task.counters), iter(_PAUSES_SECONDS)
        for given in copies(arguments):
            began = time.monotonic()
            try:
                return function(*given)
            except Exception as error:
                forks.exit_if_copy(error)
                may_have_waited = time.monotonic() - began > _NO_WAITING_SECONDS
                verdict, seconds = blame(error, arguments), next(pauses, None)
                if seconds is None and alone:  # A skipped record's counts stand, once.
                    raise
                task.counters = Counter(counted)
                if seconds is None or verdict not in repeated:
                    raise
                if verdict is Blame.SERVICE:
                    time.sleep(seconds)
                elif may_have_waited or not is_about_a_value(error):
                    time.sleep(_allowance.take(seconds))
        raise AssertionError("Copies never end.")

    return call if task.may_skip else function
