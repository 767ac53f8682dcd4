"""A dataset's steps where each call is expensive: overlapping calls, and batches."""

import pickle
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from cmr.errors import UsageError
from cmr.execute.narrowing import Narrowing
from cmr.shipping.capture import Function, freeze
from cmr.task.context import Task
from cmr.task.failures import show
from cmr.task.options import CallOptions
from cmr.task.overlapping import Overlapping
from cmr.task.results import IMMUTABLE, finished, verdict
from cmr.task.retries import fresh_copies


def overlapped(
    verb: str, options: CallOptions, captured: Function, records: Iterator[Any], task: Task
) -> Iterator[Any]:
    finish = {"map": _one, "flat_map": _all, "filter": _truth}[verb]
    calls = Overlapping(captured.load(), options, task, finish)
    for (record,), result, error, place in calls.each((record,) for record in records):
        if error:
            task.reject(record, error, place)
        elif verb != "filter":
            yield from map(pickle.loads, result)
        elif result:
            yield record


def in_batches(
    size: int, options: CallOptions | None, captured: Function, records: Iterator[Any], task: Task
) -> Iterator[Any]:
    # The step before may change its record while a batch fills.
    own = (r if type(r) in IMMUTABLE else next(fresh_copies((r,)))[0] for r in records)
    function = captured.load()
    batches = ((batch,) for batch in iter(lambda: list(islice(own, size)), []))
    if options is None:
        # It may empty its list, which is still needed if it fails.
        narrowing = Narrowing(lambda batch: _of_a_batch(function(batch[:])), _first, task)
        for batch in batches:
            yield from map(pickle.loads, narrowing(batch))
        return
    calls = Overlapping(function, options, task, _of_a_batch)
    for batch, results, error, _ in calls.each(batches):
        found = Narrowing(calls, _first, task).after(error, batch) if error else results
        yield from map(pickle.loads, found)


def _one(result: Any) -> list[bytes]:
    return _all([finished(result)])


def _all(results: Iterable[Any]) -> list[bytes]:
    """Frozen, since the function may change them while they wait their turn."""
    return list(map(freeze, finished(results)))


def _truth(result: Any) -> bool:
    return bool(verdict(result))


def _of_a_batch(results: Any) -> list[bytes]:
    if isinstance(results, str | bytes | dict) or not isinstance(finished(results), Iterable):
        raise UsageError(
            f"map_batches's argument returned {show(results)}. Return a list, or yield."
        )
    return _all(results)


def _first(batch: Any) -> Any:
    return batch[0][0]
