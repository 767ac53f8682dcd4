"""A value that a planner gives to many of its tasks. A large one is stored once."""

import pickle
from collections.abc import Iterable
from functools import lru_cache
from itertools import count
from typing import Any, Generic, NamedTuple, TypeVar

from cmr.services.interfaces import Span, Store
from cmr.task.context import Task

T = TypeVar("T")
INLINE_SHARED_BYTES = 2 << 10


class Shared(NamedTuple, Generic[T]):
    data: bytes
    url: str = ""

    def load(self, task: Task) -> T:
        value: T = _stored(task.store, self.url) if self.url else pickle.loads(self.data)
        return value


def share(value: T, planner: Task) -> Shared[T]:
    return share_all([value], planner)[0]


def share_all(values: Iterable[T], planner: Task) -> list[Shared[T]]:
    numbers = planner.once("shared", count)
    shared = [
        Shared[T](
            data, f"{planner.folder}/shared-{next(numbers)}" * (len(data) > INLINE_SHARED_BYTES)
        )
        for data in map(pickle.dumps, values)
    ]
    if stored := [(each.url, each.data) for each in shared if each.url]:
        planner.store.put_all(stored)
    return [each._replace(data=b"") if each.url else each for each in shared]


@lru_cache(maxsize=16)
def _stored(store: Store, url: str) -> Any:
    return pickle.loads(store.get(Span(url)))
