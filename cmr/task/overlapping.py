"""Calls that overlap, each with its own tries and time limit. Their results keep their order.

Coroutines run on one event loop, and plain functions on threads. Both last as long as the process,
so that a client from `per_process` serves every task.
"""

import asyncio
import inspect
import threading
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from contextvars import copy_context
from functools import cache
from typing import Any, NamedTuple

from cmr.shipping.capture import is_async
from cmr.task import forks
from cmr.task.context import USER_ERRORS, OverlappedCall, Task, in_a_call
from cmr.task.options import MAX_CONCURRENCY, CallOptions
from cmr.task.permits import Permits
from cmr.task.retries import CallArguments, Copies, backoff_seconds, fresh_copies, note_outage
from cmr.task.splitting import RESULTS_AHEAD


class OverdueError(Exception):
    """Not a `TimeoutError`, which would be taken for a service's fault and never skipped."""


class Outcome(NamedTuple):
    arguments: CallArguments
    result: Any
    error: BaseException | None
    place: object
    """Where its record came from."""


Started = Future[tuple[Outcome, OverlappedCall]]


class Overlapping:
    def __init__(
        self,
        function: Callable[..., Any],
        options: CallOptions,
        task: Task,
        finish: Callable[[Any], Any],
        copies: Copies = fresh_copies,
    ) -> None:
        """`finish` is part of each try. It takes all that a generator yields, for example."""
        self._function, self._options, self._task = function, options, task
        self._finish, self._copies, self._is_async = finish, copies, is_async(function)
        rate = options.calls_per_second
        self._permits = Permits(rate, options.step, task) if rate else None

    def __call__(self, *arguments: Any) -> Any:
        """One call, with its tries."""
        (outcome,) = self.each([arguments])
        if outcome.error:
            raise outcome.error
        return outcome.result

    def each(self, calls: Iterable[CallArguments]) -> Iterator[Outcome]:
        """Once a call has failed that cannot be skipped, no more begin."""
        most, pending = self._options.concurrency, deque[Started]()
        free, failed = threading.Semaphore(most - 1), threading.Event()
        in_flight: set[Started] = set()

        def ended(call: Started) -> None:
            if not (call.cancelled() or self._task.may_skip) and (
                call.exception() or call.result()[0].error
            ):
                failed.set()
            in_flight.discard(call)
            free.release()

        try:
            for arguments in calls:
                if self._permits:
                    self._permits.wait(most - len(in_flight))
                pending.append(self._start(arguments))
                in_flight.add(pending[-1])
                pending[-1].add_done_callback(ended)
                free.acquire()  # Before the next record is asked for, so that a `head` stops it.
                while pending and (
                    pending[0].done() or failed.is_set() or len(pending) >= RESULTS_AHEAD * most
                ):
                    yield self._taken(pending.popleft())
            while pending:
                yield self._taken(pending.popleft())
        finally:
            for call in pending:
                call.cancel()

    def _start(self, arguments: CallArguments) -> Started:
        task = self._task
        # The first copy is made now, since the step before may change its record next.
        own = next(copies := self._copies(arguments))
        tries = self._tries(own, copies, task.file, task.place())
        return asyncio.run_coroutine_threadsafe(tries, _loop())

    def _taken(self, future: Started) -> Outcome:
        outcome, call = future.result()
        self._task.count(call.counters)
        return outcome

    async def _tries(
        self,
        arguments: CallArguments,
        copies: Iterator[CallArguments],
        file: str | None,
        place: object,
    ) -> tuple[Outcome, OverlappedCall]:
        """Only what the last try counts is kept."""
        for tries, given in enumerate(copies):
            in_a_call.set(call := OverlappedCall(file, Counter()))
            try:
                return Outcome(arguments, await self._try(given), None, place), call
            except (*USER_ERRORS, asyncio.CancelledError) as error:
                if (this := asyncio.current_task()) and this.cancelling():
                    raise
                retries, may_skip = self._options.retries, self._task.may_skip
                seconds = backoff_seconds(error, arguments, tries, retries, may_skip=may_skip)
                if seconds is None:
                    return Outcome(arguments, None, error, place), call
                note_outage(error, arguments, self._task)
            await asyncio.sleep(seconds)
            if self._permits:
                await asyncio.wrap_future(_threads().submit(self._permits.wait))
        raise AssertionError("Copies never end.")

    async def _try(self, arguments: CallArguments) -> Any:
        seconds = self._options.timeout_seconds
        try:
            async with asyncio.timeout(seconds) as limit:
                return await self._result(arguments)
        except TimeoutError:
            if not limit.expired():
                raise
        raise OverdueError(f"The call passed its limit of {seconds:g} s (timeout_seconds).")

    async def _result(self, arguments: CallArguments) -> Any:
        result = (
            self._function(*arguments) if self._is_async else await self._on_a_thread(arguments)
        )
        if isinstance(result, AsyncIterator):
            return self._finish([item async for item in result])
        if inspect.isawaitable(result):
            return self._finish(await result)
        return result

    async def _on_a_thread(self, arguments: CallArguments) -> Any:
        """A thread cannot be stopped. One that is overdue runs on, and what it gives is ignored."""

        def call() -> tuple[Any, BaseException | None]:
            try:
                result = self._function(*arguments)
                later = inspect.isawaitable(result) or isinstance(result, AsyncIterator)
                return result if later else self._finish(result), None
            except USER_ERRORS as error:  # A future cannot carry a `StopIteration`.
                forks.exit_if_copy(error)
                return None, error

        result, error = await asyncio.wrap_future(_threads().submit(copy_context().run, call))
        if error:
            raise error
        return result


@cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="cmr calls", daemon=True).start()
    return loop


@cache
def _threads() -> Executor:
    """It starts one only when none is idle, so there are as many as calls in flight or overdue."""
    from concurrent.futures import ThreadPoolExecutor  # A script named queue.py breaks this.

    return ThreadPoolExecutor(2 * MAX_CONCURRENCY, "cmr call")
