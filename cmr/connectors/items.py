"""Records from the submitter's memory."""

import pickle
from collections.abc import Iterable, Iterator
from itertools import accumulate, pairwise
from typing import Any

from cmr.connectors.interfaces import Reader
from cmr.connectors.submission import Submission
from cmr.errors import UsageError
from cmr.services.interfaces import Span
from cmr.shipping.capture import Captured, freeze_all
from cmr.shipping.digests import Pickled
from cmr.task.context import Part, this_task


class Items:
    """Frozen when declared. Each is frozen apart, so that tasks can share them out in any way."""

    def __init__(self, items: Iterable[Any]) -> None:
        if isinstance(items, str | bytes) or not isinstance(items, Iterable):
            raise UsageError(f"from_items takes a list, not a {type(items).__name__}.")
        self.frozen, classes = freeze_all(items)
        self.classes = Captured(classes, "from_items")

    def __cmr_digest__(self) -> object:
        return list(map(Pickled, self.frozen)), self.classes


class ItemReader(Reader):
    rereadable = True

    def __init__(self, job: Submission, items: Items) -> None:
        self._classes = items.classes  # So that they are shipped to the workers.
        self._count = count = len(items.frozen)
        self._size_bytes = size_bytes = sum(map(len, items.frozen))
        # A few items may each be a lot of work, so even the smallest list is shared out.
        tasks = -(-size_bytes // job.sizing.split_bytes(size_bytes))
        tasks = min(count, tasks if job.settings.split_bytes else max(tasks, 4 * job.slots))
        cuts = [count * n // max(tasks, 1) for n in range(tasks + 1)]
        pieces = [pickle.dumps(items.frozen[start:stop]) for start, stop in pairwise(cuts)]
        url = job.attach(lambda: b"".join(pieces))
        ends = pairwise(accumulate(map(len, pieces), initial=0))
        self._parts = [(Span(url, *end), first) for end, first in zip(ends, cuts, strict=False)]
        self.split_count = tasks

    def __str__(self) -> str:
        return f"{self._count:,} items"

    def size_bytes(self) -> int:
        return self._size_bytes

    def splits(self, columns: Any, predicate: Any, limit: Any) -> list[Part]:
        return [Part(part, f"the items from {part[1]:,} on") for part in self._parts]

    def read(self, split: tuple[Span, int]) -> Iterator[Any]:
        (span, number), task = split, this_task()
        task.place = lambda: f"item {number:,}"
        frozen = pickle.loads(task.store.get(span))
        task.expected_records = len(frozen)
        for record in map(pickle.loads, frozen):
            yield record
            number += 1
