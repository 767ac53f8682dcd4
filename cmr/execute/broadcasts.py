"""A broadcast side is the same for each task of a stage, so a process keeps it until the next."""

from typing import Any
from weakref import WeakKeyDictionary

from cmr.task.context import Task

_kept: WeakKeyDictionary[object, tuple[object, Any]] = WeakKeyDictionary()


def kept(join: object, task: Task) -> Any:
    """`None` if there is none."""
    for other, (stage, _) in list(_kept.items()):
        if stage != task.id[:2]:
            del _kept[other]
    return _kept.get(join, (None, None))[1]


def keep(join: object, side: object, task: Task) -> None:
    _kept[join] = task.id[:2], side
