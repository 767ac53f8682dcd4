"""The first n, in waves of parts, so that a job reads little more than it must."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, TypeVar

from cmr.dataflow.builder import Builder, Node, Stream
from cmr.dataflow.flows import Chained, Flow
from cmr.errors import UsageError
from cmr.task.context import Part, Task

T = TypeVar("T")
_WAVES = (slice(0, 1), slice(1, 17), slice(17, None))


@dataclass
class Wave(Flow[T]):
    flow: Flow[T]
    parts: slice
    earlier: tuple[int, ...]
    wanted: int

    def plan(self, task: Task) -> list[Part]:
        results = (result for stage in self.earlier for result in task.results(stage))
        found = sum(file.rows for result in results for file in result.files)
        return [] if self.earlier and found >= self.wanted else self.flow.plan(task)[self.parts]

    def read(self, detail: Any, task: Task) -> Iterator[T]:
        return self.flow.read(detail, task)

    def explain(self) -> list[str]:
        if not self.earlier:
            return [*self.flow.explain(), "in the first part only"]
        return [f"more parts of stage {self.earlier[0] + 1}'s input, if rows are still wanted"]

    def inputs(self) -> Sequence[Flow[Any]]:
        return (self.flow,)

    def stages(self) -> set[int]:
        return {*self.earlier, *self.flow.stages()}


@dataclass
class Gathered(Flow[T]):
    """All of a flow in one part."""

    flow: Flow[T]

    def plan(self, task: Task) -> list[Part]:
        parts = self.flow.plan(task)
        wants = tuple(want for part in parts for want in part.wants)
        label = parts[0].label if len(parts) == 1 else f"{len(parts)} parts together"
        return [Part([part.detail for part in parts], label, wants)]

    def read(self, detail: list[Any], task: Task) -> Iterator[T]:
        return chain.from_iterable(self.flow.read(inner, task) for inner in detail)

    def explain(self) -> list[str]:
        return self.flow.explain()

    def inputs(self) -> Sequence[Flow[Any]]:
        return (self.flow,)


def check_count(n: int) -> int:
    if not isinstance(n, int) or n < 0:
        raise UsageError(f"head takes a whole number from 0, not {n!r}.")
    return n


def head(
    builder: Builder,
    node: Node,
    stream: Stream,
    n: int,
    take: Callable[[int, Iterator[Any], Task], Iterator[Any]],
) -> Stream:
    name, step = f"take the first {n:,}", partial(take, n)
    if stream.parts != 1:
        stages: list[int] = []
        waves: list[Flow[Any]] = []
        for parts in _WAVES:
            wave = Wave(stream.flow, parts, tuple(stages), n).then(name, step)
            waves.append(node.store(builder, Stream(wave, 0)).flow)
            stages.append(len(builder.stages) - 1)
        stream = Stream(Gathered(Chained(waves)), stream.size_bytes, parts=1)
    return replace(stream.then(name, step), size_bytes=min(stream.size_bytes, n << 10))
