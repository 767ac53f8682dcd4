"""Records from the submitter's memory."""

import pickle
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

from cmr.dataflow.builder import Builder, Stream
from cmr.dataflow.flows import Flow
from cmr.errors import UsageError
from cmr.mapreduce import steps
from cmr.services.interfaces import Span
from cmr.shipping.capture import Captured, freeze_all
from cmr.shipping.digests import Pickled
from cmr.task.context import Part, Task


class Items:
    """Frozen when declared. Each is frozen apart, so that tasks can share them out in any way."""

    def __init__(self, items: Iterable[Any]) -> None:
        if isinstance(items, str | bytes) or not isinstance(items, Iterable):
            raise UsageError(f"from_items takes a list, not a {type(items).__name__}.")
        self._frozen, classes = freeze_all(items)
        self._classes = Captured(classes)

    def __cmr_digest__(self) -> object:
        return list(map(Pickled, self._frozen)), self._classes

    def open(self, builder: Builder) -> Stream:
        count, size_bytes = len(self._frozen), sum(map(len, self._frozen))
        # A few items may each be a lot of work, so even the smallest list is shared out.
        tasks = -(-size_bytes // builder.split_bytes(size_bytes))
        tasks = min(count, tasks if builder.settings.split_bytes else max(tasks, 4 * builder.slots))
        cuts = [count * n // max(tasks, 1) for n in range(tasks + 1)]
        pieces = [pickle.dumps(self._frozen[start:stop]) for start, stop in pairwise(cuts)]
        url = builder.attach(lambda: b"".join(pieces))
        ends = pairwise(accumulate(map(len, pieces), initial=0))
        parts = [(Span(url, *end), first) for end, first in zip(ends, cuts, strict=False)]
        return Stream(ItemFlow(parts, count, self._classes), size_bytes, parts=tasks)


@dataclass
class ItemFlow(Flow[Any]):
    parts: list[tuple[Span, int]]
    count: int
    classes: Captured[list[type]]
    rereadable = True

    def plan(self, task: Task) -> list[Part]:
        return [Part(part, f"the items from {part[1]:,} on") for part in self.parts]

    def read(self, detail: tuple[Span, int], task: Task) -> Iterator[Any]:
        span, number = detail
        task.place = lambda: f"item {number:,}"
        for record in steps.from_pieces([task.store.get(span)]):
            yield record
            number += 1

    def explain(self) -> list[str]:
        return [f"read {self.count:,} items"]
