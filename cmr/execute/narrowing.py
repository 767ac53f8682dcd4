"""A batch that fails is halved until each bad record stands alone, and can be skipped."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import repeat
from typing import Any

from cmr.errors import UsageError
from cmr.task.blame import Blame, blame
from cmr.task.context import USER_ERRORS, Task
from cmr.task.overlapping import Overlapping
from cmr.task.retries import retrying

Batch = Sequence[Any]
"""A call's arguments: lists or frames, lined up."""


class Narrowing:
    def __init__(
        self,
        results: Callable[..., Iterable[Any]],
        first: Callable[[Batch], object],
        task: Task,
        *,
        narrows: bool = True,
    ) -> None:
        """`results` leaves its arguments as they are. `first` gives a batch's first record."""
        self._results, self._first, self._task = results, first, task
        self._narrows = narrows and task.may_skip

    def __call__(self, batch: Batch) -> Iterator[Any]:
        task, results = self._task, self._results
        if not self._narrows:
            try:
                yield from results(*batch)
            except USER_ERRORS as error:
                task.fail(_named(batch), error)
            return
        call = results
        if not isinstance(results, Overlapping):  # That has tries of its own.
            alone = _rows(batch) == 1
            call = retrying(lambda *given: list(results(*given)), task, repeat, alone=alone)
        try:
            found: Iterable[Any] = call(*batch)
        except USER_ERRORS as error:
            found = self.after(error, batch)
        yield from found

    def after(self, error: BaseException, batch: Batch) -> Iterator[Any]:
        """What the good records give, once the whole has failed."""
        if not self._narrows:
            self._task.fail(_named(batch), error)
        rows = _rows(batch)
        if rows == 1 or blame(error, batch) is Blame.SERVICE or isinstance(error, UsageError):
            return self._task.reject(self._first(batch) if rows == 1 else _named(batch), error)
        for half in (slice(rows // 2), slice(rows // 2, None)):
            yield from self([part[half] for part in batch])


def _rows(batch: Batch) -> int:
    return max(map(len, batch))


def _named(batch: Batch) -> str:
    return f"a batch of {_rows(batch):,} {'records' if isinstance(batch[0], list) else 'rows'}"
