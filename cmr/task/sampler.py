"""A thread that looks in on a process's tasks. Timing each record would cost more than many do."""

import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from cmr.protocol.records import Result
from cmr.task.activities import activity_of, users_stack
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
                self._sample(samples)

    def _sample(self, samples: _Samples) -> None:
        """A call that holds the GIL delays a sample, which then stands for all of that time."""
        frames, now = sys._current_frames(), time.perf_counter()
        del frames[threading.get_ident()]  # Its own frame would keep the others' variables alive.
        milliseconds, samples.latest = round(1000 * (now - samples.latest)), now
        samples.activities[activity_of(frames[self._thread])] += milliseconds
        for stack in filter(None, map(users_stack, frames.values())) if samples.profile else ():
            samples.stacks[stack] += milliseconds
        if task := current_task():
            self._gauge.records_done, self._gauge.records_expected = task.progress()
