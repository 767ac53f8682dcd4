"""A thread that looks in on a process's tasks. Timing each record would cost more than many do."""

import gc
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import accumulate, chain, repeat, starmap, takewhile
from operator import attrgetter, itemgetter
from typing import Any

from cmr.protocol.records import Result
from cmr.task.activities import Call, activity_of, users_stack
from cmr.task.context import current_task
from cmr.task.gauge import Gauge
from cmr.task.request import Answer

_INTERVAL_SECONDS = 0.02
_STACKS_KEPT = 300


@dataclass
class _Samples:
    profile: bool
    latest: float = field(default_factory=time.perf_counter)
    activities: Counter[str] = field(default_factory=Counter)
    stacks: Counter[str] = field(default_factory=Counter)


class Sampler:
    """It takes no lock, which a user's fork could leave held."""

    def __init__(self, gauge: Gauge) -> None:
        self._gauge, self._thread = gauge, threading.get_ident()
        self._samples: _Samples | None = None
        threading.Thread(target=self._run, name="cmr sampler", daemon=True).start()

    def during(self, attempt: Callable[[], Answer], *, profile: bool) -> Answer:
        self._samples = samples = _Samples(profile)
        answer = attempt()
        self._samples = None
        if not isinstance(answer, Result):
            return answer
        stacks = dict(samples.stacks.copy().most_common(_STACKS_KEPT))
        return answer.changed(activities=dict(samples.activities), stacks=stacks)

    def _run(self, sleep: Callable[[float], None] = time.sleep) -> None:
        while True:
            sleep(_INTERVAL_SECONDS)
            if samples := self._samples:
                with suppress(Exception):  # It races with the task. The next sample will serve.
                    self._sample(samples)

    def _sample(self, samples: _Samples) -> None:
        """A call that holds the GIL delays a sample, which then stands for all of that time."""
        with _no_collection():
            own = _stack(map(itemgetter(self._thread), starmap(sys._current_frames, [()])))
            every = _all_stacks() if samples.profile else []
        now = time.perf_counter()
        milliseconds, samples.latest = round(1000 * (now - samples.latest)), now
        samples.activities[activity_of(own)] += milliseconds
        for stack in filter(None, map(users_stack, every)):
            samples.stacks[stack] += milliseconds
        if task := current_task():
            self._gauge.records_done, self._gauge.records_expected = task.progress()


def _stack(innermost: Iterable[Any]) -> list[Call]:
    """Of the one frame that `innermost` gives. No bytecode runs here while a frame is held.

    So the task cannot run meanwhile. If a function returned while we held its frame, its
    variables would outlive it, and a file that it left open would be flushed late.
    """
    frames = takewhile(bool, accumulate(chain(innermost, repeat("f_back")), getattr))
    return list(map(attrgetter("f_code", "f_globals", "f_lineno"), frames))


def _all_stacks() -> list[list[Call]]:
    frames = sys._current_frames()
    del frames[threading.get_ident()]  # Its own frame would keep the others' variables alive.
    return [_stack([frame]) for frame in frames.values()]


@contextmanager
def _no_collection() -> Iterator[None]:
    """Python 3.11 may collect inside `_current_frames`, under a lock that a finalizer can need."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
