"""Calling a function on every pair of records without a copy of both for each call.

Those copies cost twice as much as a cheap function does. So calls share records that notice when
they are changed. From the first change on, each call gets copies.
"""

from collections.abc import Callable, Generator, Iterable
from itertools import islice, product
from sys import getrefcount
from typing import Any

from cmr.execute.functions import Called, called
from cmr.frames.records import Record
from cmr.task.context import USER_ERRORS, Task
from cmr.task.forks import exit_if_copy

_CHANGING_METHODS = "__setitem__ __delitem__ __ior__ clear pop popitem setdefault update"
_Result = tuple[tuple[Record, Record], Any]


class Lender:
    def __init__(self, function: Callable[..., Any], task: Task) -> None:
        self._function, self._task = function, task
        self._lending = not task.request.failures
        self._changes: dict[int, Record] = {}
        """By its id, each record that a method has changed, as it was before."""
        self._lent = _noting_changes_in(self._changes)

    def results(self, lefts: list[Record], rights: list[Record]) -> Called:
        """Of the calls that gave something."""
        done = 0
        # What a call that failed has counted must be taken back, which is easy only from nothing.
        if self._lending and not (self._changes or self._task.counters):
            done = yield from self._checked(lefts, rights)
        if done < len(lefts) * len(rights):
            rest = islice(product(lefts, rights), done, None)
            yield from called(self._function, rest, 2, True, self._task)

    def _checked(self, lefts: list[Record], rights: list[Record]) -> Generator[_Result, None, int]:
        """It returns how many pairs it got through."""
        owns, others = list(map(self._lent, lefts)), list(map(self._lent, rights))

        def check() -> None:
            if [self._changes.get(id(lent), lent) for lent in owns + others] != lefts + rights:
                raise _shared_change("by way of `eval` or C code")

        references = _references(owns + others)
        self._task.last_checks.append(check)  # A `head` may never ask for the rest.
        done, last = yield from self._calls(zip(owns, lefts, strict=True), others, rights)
        self._task.last_checks.remove(check)
        if self._changes and done > 1 and _references(owns + others) > references:
            raise _shared_change("and it keeps records from one call to the next")
        if last:
            self._lending = False
            row, place = last
            if not row:  # The calls before were checked, so no other saw a change to these.
                owns[row], others[place] = lefts[row], rights[place]
        check()
        return done

    def _calls(
        self, lefts: Iterable[tuple[Record, Record]], others: list[Record], rights: list[Record]
    ) -> Generator[_Result, None, tuple[int, tuple[int, int] | None]]:
        """It returns how many were done, and the pair that it stopped at, if any."""
        function: Callable[..., Any] = self._first_call
        changes, counters = self._changes, self._task.counters
        both, row = list(zip(others, rights, range(len(rights)), strict=True)), -1
        for row, (own, x) in enumerate(lefts):
            # `eval` and C code change a dict without its methods, so the first calls are checked.
            wary = not row
            for other, y, place in both:
                try:
                    if (result := function(own, other)) is not None:
                        # A record that the caller still held would look like one that is kept.
                        yield (x, y), dict(result) if result is own or result is other else result
                except USER_ERRORS as error:  # It may want plain dicts, and is tried with those.
                    exit_if_copy(error)
                    counters.clear()
                    return row * len(rights) + place, (row, place)
                if wary:
                    function = self._function
                    if not self._lending or own != x or other != y:
                        return place + 1, (row, place)
                if changes or counters:
                    return row * len(rights) + place + 1, (row, place)
        return (row + 1) * len(rights), None

    def _first_call(self, own: Record, other: Record) -> Any:
        """A function that keeps a record could change it during a later call that shares it."""
        before = getrefcount(own) + getrefcount(other)
        result = self._function(own, other)
        returned = result is own or result is other
        self._lending = getrefcount(own) + getrefcount(other) <= before + returned
        return result


def _references(records: list[Record]) -> int:
    return sum(map(getrefcount, records))


def _shared_change(how: str) -> RuntimeError:
    return RuntimeError(
        f"The function changed a record that other calls were given, {how}. "
        "In the next attempt each call gets copies."
    )


def _noting_changes_in(changes: dict[int, Record]) -> Callable[[Record], Record]:
    def noting(method: Callable[..., Any]) -> Callable[..., Any]:
        def noted(record: Record, /, *arguments: Any, **fields: Any) -> Any:
            if id(record) not in changes:
                changes[id(record)] = dict(record)
            return method(record, *arguments, **fields)

        return noted

    methods = {name: noting(getattr(dict, name)) for name in _CHANGING_METHODS.split()}
    as_plain = {"__slots__": (), "__reduce_ex__": lambda self, _: (dict, (dict(self),))}
    return type("dict", (dict,), methods | as_plain)
