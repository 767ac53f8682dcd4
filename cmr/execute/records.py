"""The steps that take one record at a time. Each is lazy, so no record waits in a buffer."""

import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from cmr.shipping.capture import Function, freeze
from cmr.task.context import USER_ERRORS, Task
from cmr.task.results import finished, verdict
from cmr.task.retries import Copies, pickled_copies, retrying


def mapped(captured: Function, records: Iterator[Any], task: Task) -> Iterator[Any]:
    function, checked = retrying(captured.load(), task), None
    for record in records:
        try:
            if type(result := function(record)) is not checked:
                checked = type(finished(result))
        except USER_ERRORS as error:
            task.reject(record, error)
        else:
            yield result


def filtered(captured: Function, records: Iterator[Any], task: Task) -> Iterator[Any]:
    function, checked = retrying(captured.load(), task), None
    for record in records:
        try:
            if not (kept := function(record)):
                continue
            if type(kept) is not checked:
                checked = type(verdict(kept))
        except USER_ERRORS as error:
            task.reject(record, error)
        else:
            yield record


def flat_mapped(captured: Function, records: Iterator[Any], task: Task) -> Iterator[Any]:
    function = all_or_nothing(captured.load(), task)
    for record in records:
        try:
            yield from function(record)
        except USER_ERRORS as error:
            task.reject(record, error)


@contextmanager
def rejecting(task: Task, calls: Any, in_hand: Callable[[], object]) -> Iterator[None]:
    """For work on what the generator `calls` yields. An error that ends it is an earlier step's."""
    try:
        yield
    except USER_ERRORS as error:
        if not calls.gi_suspended:
            raise
        task.reject(in_hand(), error)


def all_or_nothing(
    function: Callable[..., Iterable[Any]], task: Task, copies: Copies = pickled_copies
) -> Callable[..., Iterable[Any]]:
    """Where a record may be skipped, one that fails halfway must leave nothing behind."""

    def whole(*arguments: Any) -> Iterable[Any]:
        return map(pickle.loads, [freeze(made) for made in finished(function(*arguments))])

    return retrying(whole, task, copies) if task.may_skip else function
