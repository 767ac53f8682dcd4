"""Operators: how a stage divides its input into parts, and what one part yields.

An operator is built by the submitter and pickled. `plan` then runs in the stage's planner, after
its parents have committed, and `read` in each of its other tasks.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from cmr.task.context import Part, Task

Step = Callable[[Iterator[Any], Task], Iterator[Any]]


class Operator(ABC):
    """Yields records one by one, or frames.

    Every part of a table yields at least one frame, if only to show the schema, and all have the
    same schema. A frame with no columns stands for an empty table of unknown schema.
    """

    @abstractmethod
    def plan(self, task: Task) -> list[Part]: ...

    @abstractmethod
    def read(self, detail: Any, task: Task) -> Iterator[Any]: ...

    @abstractmethod
    def size_bytes(self, task: Task) -> int:
        """In memory, of what it reads: measured, if an earlier stage wrote that."""

    def read_several(self, details: Sequence[Any], task: Task) -> Iterator[Any]:
        """Those parts in turn. An operator may fetch ahead across them."""
        return chain.from_iterable(self.read(detail, task) for detail in details)

    def is_clustered(self, task: Task) -> bool:
        """Confirms at run time that equal keys are in one part, where lowering expected so."""
        return True

    def is_displaced(self, task: Task) -> bool:
        """Confirms at run time that the rows are out of order, where lowering expected so."""
        return True


@dataclass
class Unary(Operator):
    input: Operator

    def plan(self, task: Task) -> list[Part]:
        return self.input.plan(task)

    def read(self, detail: Any, task: Task) -> Iterator[Any]:
        return self.input.read(detail, task)

    def size_bytes(self, task: Task) -> int:
        return self.input.size_bytes(task)

    def is_clustered(self, task: Task) -> bool:
        return self.input.is_clustered(task)

    def is_displaced(self, task: Task) -> bool:
        return self.input.is_displaced(task)


@dataclass
class Piped(Unary):
    """A step that is fused into its input's tasks."""

    step: Step

    def read(self, detail: Any, task: Task) -> Iterator[Any]:
        return self.step(self.input.read(detail, task), task)


@dataclass
class NeverNoPart(Unary):
    """A dataset may have no parts. A table needs one, to show its schema."""

    def plan(self, task: Task) -> list[Part]:
        parts = [part._replace(detail=[part.detail]) for part in self.input.plan(task)]
        return parts or [Part([], "no records")]

    def read(self, detail: list[Any], task: Task) -> Iterator[Any]:
        return self.input.read(detail[0], task) if detail else iter(())


@dataclass
class Concatenated(Operator):
    """The parts of one operator, and then those of the next."""

    inputs: Sequence[Operator]

    def plan(self, task: Task) -> list[Part]:
        return [
            part._replace(detail=(number, part.detail))
            for number, input in enumerate(self.inputs)
            for part in input.plan(task)
        ]

    def read(self, detail: tuple[int, Any], task: Task) -> Iterator[Any]:
        number, inner = detail
        return self.inputs[number].read(inner, task)

    def size_bytes(self, task: Task) -> int:
        return sum(input.size_bytes(task) for input in self.inputs)


@dataclass
class Coalesced(Unary):
    """Neighbouring parts in one: that many at a time, or else all."""

    at_a_time: int | None = None

    def plan(self, task: Task) -> list[Part]:
        parts = self.input.plan(task)
        step = self.at_a_time or len(parts) or 1
        return [
            Part(
                [part.detail for part in group],
                group[0].label + (f" and the {len(group) - 1} after it" if group[1:] else ""),
            )
            for group in (parts[start : start + step] for start in range(0, len(parts), step))
        ]

    def read(self, detail: list[Any], task: Task) -> Iterator[Any]:
        return self.input.read_several(detail, task)
