"""Bringing the two sides of a join into one task, by the method that their sizes call for."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from operator import mul
from statistics import median_low
from typing import Any, NamedTuple

from cmr.execute.operators import Operator
from cmr.execute.shuffle import Partitioning, Route, Shape, ShuffleReader, by_size, rebalanced
from cmr.frames.batches import Frames
from cmr.plan.joins import LEFT, RIGHT, SIDE_NAMES, JoinType
from cmr.shuffle.reading import ShuffleSlice
from cmr.shuffle.spills import WORTH_SPLITTING_BYTES
from cmr.task.context import Part, Task
from cmr.task.shared import share
from cmr.task.sizing import Sizing
from cmr.words import size

SKEW = 3
"""A partition is skewed if it is this many times the median."""
_MOST_WAYS = 1000

Combine = Callable[[int, bool, Frames, Frames, Task], Iterator[Any]]
"""Takes the build side's number, whether it is broadcast, the probe side and the build side."""


class Broadcast(NamedTuple):
    side: int
    shuffled: bool = False
    """It proved small only once it had been shuffled."""


@dataclass
class ChooseMethod:
    """The planner of a join's first shuffle. Later stages follow the method in its note."""

    inputs: Sequence[Operator]
    measured: Sequence[int]
    """The sides whose sizes are known, and which may be broadcast."""
    selectivities: Sequence[float]
    """A guess at how much of each side its filters leave. Reducers make up for a poor one."""
    route: Route
    sizing: Sizing
    otherwise: Partitioning | None = None
    """Into the index of a side that stays where it is."""

    def __call__(self, task: Task) -> Partitioning | Broadcast:
        sizes = [input.size_bytes(task) for input in self.inputs]
        for side in sorted(self.measured, key=sizes.__getitem__)[:1]:
            if _fits(side, sizes[side], sizes[1 - side], self.sizing, task):
                return Broadcast(side)
        expected_bytes = int(sum(map(mul, sizes, self.selectivities)))
        return self.otherwise or by_size(self.route, self.sizing, expected_bytes)


@dataclass
class FollowFirst:
    """The planner of a join's second shuffle, which is skipped if the first side proved small."""

    first: ShuffleReader
    first_side: int | None
    """`None` if it may not be broadcast."""
    input: Operator
    route: Route

    def __call__(self, task: Task) -> Partitioning | Broadcast:
        shape: Shape | Broadcast = task.plan_note(self.first.stage)
        if isinstance(shape, Broadcast):
            return shape
        if (side := self.first_side) is not None:
            sizes = self.first.size_bytes(task), self.input.size_bytes(task)
            if _fits(side, *sizes, self.first.sizing, task):
                return Broadcast(side, shuffled=True)
        return Partitioning(self.route, shape.partitions, shape.fan)


def _fits(side: int, size_bytes: int, other_bytes: int, sizing: Sizing, task: Task) -> bool:
    fits = size_bytes <= sizing.broadcast_bytes(other_bytes)
    verdict = "broadcast it" if fits else "too large to broadcast"
    task.decisions.append(f"the {SIDE_NAMES[side]} side is {size(size_bytes)}: {verdict}")
    return fits


@dataclass
class JoinInputs(Operator):
    type: JoinType
    inputs: Sequence[Operator]
    combine: Combine
    sizing: Sizing
    method: Broadcast | int | None
    """As lowering fixed it, or the stage that decides, or `None` for sides that lie alike."""
    shuffled: Sequence[ShuffleReader | None] = (None, None)
    together: bool = True

    def plan(self, task: Task) -> list[Part]:
        if method := self._method(task):
            return self._broadcast(method, task)
        left, right = self.shuffled
        if left and right:
            return self._shuffled((left, right), task)
        sides = self._sides(None)
        build = self._build_side([side.size_bytes(task) for side in sides])
        pairs = zip(*(side.plan(task) for side in sides), strict=True)
        return [_paired(parts, build) for parts in pairs]

    def read(self, detail: tuple[Broadcast | int, Any, Any], task: Task) -> Iterator[Any]:
        chosen, probe_detail, build_detail = detail
        method, build = (chosen, chosen.side) if isinstance(chosen, Broadcast) else (None, chosen)
        sides = self._sides(method)

        def build_rows() -> Frames:  # Lazily: this process may have them already.
            details = build_detail.load(task) if method else [build_detail]
            yield from sides[build].read_several(details, task)

        probe_rows = sides[1 - build].read_several([probe_detail], task)
        return self.combine(build, bool(method), probe_rows, build_rows(), task)

    def size_bytes(self, task: Task) -> int:
        return sum(side.size_bytes(task) for side in self._sides(self._method(task)))

    def is_clustered(self, task: Task) -> bool:
        left, right = self.shuffled
        if self._method(task) is not None:
            return False
        return not (left and right and self._skewed((left, right), task))

    def is_displaced(self, task: Task) -> bool:
        method = self._method(task)
        return not method or method.side == LEFT

    def _method(self, task: Task) -> Broadcast | None:
        method = task.plan_note(self.method) if isinstance(self.method, int) else self.method
        return method if isinstance(method, Broadcast) else None

    def _sides(self, method: Broadcast | None) -> list[Operator]:
        """Where each side's rows are."""
        moved = (not method or method == Broadcast(side, shuffled=True) for side in (LEFT, RIGHT))
        return [
            reader if reader and is_moved else input
            for input, reader, is_moved in zip(self.inputs, self.shuffled, moved, strict=True)
        ]

    def _build_side(self, sizes: Sequence[float]) -> int:
        return RIGHT if self.type.how in ("semi", "anti") else int(sizes[RIGHT] <= sizes[LEFT])

    def _broadcast(self, method: Broadcast, task: Task) -> list[Part]:
        sides = self._sides(method)
        build, probe = sides[method.side], sides[1 - method.side]
        parts = [build.whole(task)] if isinstance(build, ShuffleReader) else build.plan(task)
        whole = share([part.detail for part in parts], task)
        return [part._replace(detail=(method, part.detail, whole)) for part in probe.plan(task)]

    def _shuffled(self, sides: tuple[ShuffleReader, ShuffleReader], task: Task) -> list[Part]:
        measured = [side.measured(task) for side in sides]
        fan, skewed, parts = measured[0].fan, self._skewed(sides, task), []
        for whole in rebalanced(measured, self.sizing, task, apart=skewed):
            run = slice(whole.start // fan, (whole.stop - 1) // fan + 1)
            build = self._build_side([sum(side.sizes[run]) for side in measured])
            ways = skewed.get(run.start, 1)
            for way in range(ways):
                # Each takes its share of the large side's spills, and all of the other side.
                slices = [whole._replace(way=way, ways=ways, alone=whole.alone and ways == 1)] * 2
                slices[build] = ShuffleSlice(whole.start, whole.stop, alone=whole.alone and not way)
                parts.append(
                    _paired([s.part(x, task) for s, x in zip(sides, slices, strict=True)], build)
                )
        for number, ways in list(skewed.items())[:10]:
            task.decisions.append(f"partition {number} is skewed: {ways} tasks share it")
        usual = self._build_side([sum(side.sizes) for side in measured])
        task.decisions.append(f"build on the {SIDE_NAMES[usual]} side, in most partitions")
        return parts

    def _skewed(self, sides: tuple[ShuffleReader, ShuffleReader], task: Task) -> dict[int, int]:
        """For each partition that a few keys have made large, how many tasks should share it."""
        left, right = (side.measured(task) for side in sides)
        pairs = list(zip(left.sizes, right.sizes, strict=True))
        usual_bytes = max(median_low(map(sum, pairs)), WORTH_SPLITTING_BYTES / SKEW)
        spills, skewed = (left.spills, right.spills), {}
        for number, sizes in enumerate(() if self.together else pairs):
            probe = 1 - (build := self._build_side(sizes))
            ways = int(
                min(sizes[probe] // max(usual_bytes, sizes[build]), spills[probe], _MOST_WAYS)
            )
            if sizes[probe] > SKEW * usual_bytes and ways > 1 and self.type.can_broadcast(build):
                skewed[number] = ways
        return skewed


def _paired(parts: Sequence[Part], build: int) -> Part:
    probe, other = parts[1 - build], parts[build]
    home = other.home if probe.home is None else probe.home
    return Part((build, probe.detail, other.detail), probe.label, home, probe.heavy + other.heavy)
