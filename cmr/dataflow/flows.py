"""Flows: how a stage divides its input into parts, and what one part yields.

A flow is built by the submitter and pickled. `plan` then runs in the stage's planning task, and
`read` in each of its other tasks.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, Generic, TypeVar

from cmr.task.context import Part, Task

T = TypeVar("T")
U = TypeVar("U")
Step = Callable[[Iterator[T], Task], Iterator[U]]


class Flow(ABC, Generic[T]):
    """Yields records one by one, or frames.

    Every part of a flow of frames yields at least one, if only to show the schema, and all have
    the same schema. A frame with no columns stands for an empty table of unknown schema.
    """

    rereadable: bool = False
    """Whether reading it twice is cheap, runs no user code and gives the same answer."""

    @abstractmethod
    def plan(self, task: Task) -> list[Part]: ...

    @abstractmethod
    def read(self, detail: Any, task: Task) -> Iterator[T]: ...

    def read_several(self, details: Sequence[Any], task: Task) -> Iterator[T]:
        """Those parts in turn. A flow may fetch ahead across them."""
        return chain.from_iterable(self.read(detail, task) for detail in details)

    @abstractmethod
    def explain(self) -> list[str]: ...

    def inputs(self) -> Sequence["Flow[Any]"]:
        return ()

    def stages(self) -> set[int]:
        """The stages that must have finished before this can be planned."""
        return set[int]().union(*(flow.stages() for flow in self.inputs()))

    def depth(self) -> int:
        return 1 + max((flow.depth() for flow in self.inputs()), default=0)

    def then(self, name: str, step: Step[T, U]) -> "Flow[U]":
        """This flow with a step fused into its tasks. An empty name is left out of `explain`."""
        return Piped(self, name, step)


@dataclass
class Piped(Flow[U], Generic[T, U]):
    source: Flow[T]
    name: str
    step: Step[T, U]

    def plan(self, task: Task) -> list[Part]:
        return self.source.plan(task)

    def read(self, detail: Any, task: Task) -> Iterator[U]:
        return self.step(self.source.read(detail, task), task)

    def explain(self) -> list[str]:
        return self.source.explain() + ([self.name] if self.name else [])

    def inputs(self) -> Sequence[Flow[Any]]:
        return (self.source,)


class Converted(Piped[T, U]):
    """A flow with a cheap step of our own, which treats each item alone."""

    def __init__(self, source: Flow[T], step: Step[T, U]) -> None:
        super().__init__(source, "", step)
        self.rereadable = source.rereadable

    def read_several(self, details: Sequence[Any], task: Task) -> Iterator[U]:
        return self.step(self.source.read_several(details, task), task)


class Chained(Flow[T]):
    """The parts of one flow, and then those of the next."""

    def __init__(self, flows: Sequence[Flow[T]]) -> None:
        self.flows: list[Flow[T]] = []
        for flow in flows:
            self.flows += flow.flows if isinstance(flow, Chained) else [flow]

    def plan(self, task: Task) -> list[Part]:
        return [
            part._replace(detail=(number, part.detail))
            for number, flow in enumerate(self.flows)
            for part in flow.plan(task)
        ]

    def read(self, detail: tuple[int, Any], task: Task) -> Iterator[T]:
        number, inner = detail
        return self.flows[number].read(inner, task)

    def explain(self) -> list[str]:
        return ["union of", *branches(self.flows)]

    def inputs(self) -> Sequence[Flow[Any]]:
        return self.flows


@dataclass
class Gathered(Flow[T]):
    """Neighbouring parts of a flow in one: that many at a time, or else all."""

    flow: Flow[T]
    at_a_time: int | None = None

    def plan(self, task: Task) -> list[Part]:
        parts = self.flow.plan(task)
        step = self.at_a_time or len(parts)
        return [
            Part(
                [part.detail for part in group],
                group[0].label + (f" and the {len(group) - 1} after it" if group[1:] else ""),
                tuple(want for part in group for want in part.wants),
            )
            for group in (parts[start : start + step] for start in range(0, len(parts), step))
        ]

    def read(self, detail: list[Any], task: Task) -> Iterator[T]:
        return self.flow.read_several(detail, task)

    def explain(self) -> list[str]:
        return self.flow.explain()

    def inputs(self) -> Sequence[Flow[Any]]:
        return (self.flow,)


def branches(flows: Sequence[Flow[Any]]) -> list[str]:
    """The lines of several flows, as a list under the step that reads them."""
    return [
        f"{'    ' if number else '  - '}{line}"
        for flow in flows
        for number, line in enumerate(flow.explain())
    ]
