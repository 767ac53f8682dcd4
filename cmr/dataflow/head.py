"""The first n, in waves of parts, so that a job reads little more than it must."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from cmr.dataflow.builder import Builder, Node, Stream
from cmr.dataflow.flows import Chained, Flow, Gathered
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
