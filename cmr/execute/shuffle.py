"""The two ends of a shuffle, and what their planners decide from the sizes that they find."""

import math
import pickle
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from operator import add
from typing import Any, NamedTuple

import polars as pl

from cmr.execute.operators import Operator, Step
from cmr.frames.batches import Frames, batch_bytes, rebatch
from cmr.protocol.records import HeavyPartition
from cmr.protocol.segments import queue_count
from cmr.shuffle.reading import ShuffleInput, ShuffleSlice, Winners, read_slice
from cmr.shuffle.skew import Keys, KeySample, heavy_partitions
from cmr.shuffle.spills import FAN, WORTH_SPLITTING_BYTES, SpillWriter, Target, power_of_two
from cmr.task.context import Part, Task
from cmr.task.shared import Shared, share, share_all
from cmr.task.sizing import MAX_PARTITIONS, Sizing, spill_bytes
from cmr.words import several, size

Route = Callable[[pl.DataFrame, int, Task], pl.Series]
"""Given a number of buckets, the bucket of each row."""

_HEADROOM = 1.05  # A task that gets a little more than its share should still need one spill.
_WORTH_A_STEP_BYTES = 4 << 20
_FINAL = "__cmr_final"


class Partitioning(NamedTuple):
    route: Route
    partitions: int
    fan: int = 1
    """Buckets to a partition. With several, the reader may coalesce partitions or split them."""


def by_size(route: Route, sizing: Sizing, size_bytes: int) -> Partitioning:
    return Partitioning(route, sizing.partitions(size_bytes), FAN)


class TwoLevels(NamedTuple):
    """The first round sends each row towards a group of `width` partitions.

    Its tasks are cut into bands of neighbours, so that each group's rows are shared by several
    tasks of the second round, and stay in order.
    """

    width: int
    groups: int
    bands: int


def two_levels(sizing: Sizing, size_bytes: int, tasks: int, partitions: int) -> TwoLevels | None:
    """Each task of the second round gets what fills one spill, however small the first's were."""
    full_spills = size_bytes / spill_bytes(sizing.budget_bytes, sizing.remote)
    spills = math.ceil(full_spills * _HEADROOM) or 1
    if max(spills, tasks) * partitions <= sizing.one_round_segments or partitions < 16:
        return None
    # Where the first round's tasks overflow into more spills, fewer groups make fewer segments.
    overflow = max(tasks * math.ceil(full_spills / max(tasks, 1)) / max(spills, tasks), 1)
    groups = -(-partitions // math.ceil(math.sqrt(partitions * overflow)))
    width = -(-partitions // groups)
    return TwoLevels(width, groups, bands=min(-(-spills // groups), MAX_PARTITIONS // groups))


class Shape(NamedTuple):
    """A planner's note, if its stage shuffles."""

    partitions: int
    fan: int
    levels: TwoLevels | None = None


@dataclass
class ShuffleStage:
    """A task's note is the schemas that it saw."""

    input: Operator
    decide: Callable[[Task], Partitioning | object]
    """Anything but a partitioning says why the rows need not move, and is the planner's note."""
    sizing: Sizing
    has_second_round: bool = False
    keys: Keys | None = None

    def plan(self, task: Task) -> Sequence[Part]:
        if not isinstance(chosen := self.decide(task), Partitioning):
            task.note = chosen
            return []
        parts, levels, (_, count, fan) = self.input.plan(task), None, chosen
        if self.has_second_round:
            levels = two_levels(self.sizing, self.input.size_bytes(task), len(parts), count)
        task.note = shape = Shape(count, fan, levels)
        task.partitions = levels.groups * levels.bands if levels else count
        task.decisions.append(
            f"shuffle into {several(count, 'partition')}" + ", in two rounds" * bool(levels)
        )
        shared = share(chosen.route, task)
        return [part._replace(detail=(part.detail, shared, shape)) for part in parts]

    def run(self, detail: tuple[Any, Shared[Route], Shape], task: Task) -> None:
        inner, shared, (count, fan, levels) = detail
        route, target = shared.load(task), Target(0, count, fan)
        if levels:
            band = task.id.number * levels.bands // task.request.task_count
            target = Target(band * levels.groups, levels.groups)
        sample = KeySample(self.keys, count, fan) if self.keys and count > 1 else None

        def routed(frame: pl.DataFrame) -> tuple[pl.DataFrame, pl.Series]:
            buckets = route(frame, count * fan, task).cast(pl.UInt32)
            if sample and frame.height:
                sample.add(frame, buckets)
            if levels is None:
                return frame, buckets
            return frame.with_columns(buckets.alias(_FINAL)), buckets // (levels.width * fan)

        writer = SpillWriter(task, target, self.sizing, count)
        task.store.put_all(_spills(self.input.read(inner, task), routed, writer, task))
        task.heavy_keys = sample.heaviest() if sample else []


@dataclass
class SecondRound:
    input: "ShuffleReader"

    def plan(self, task: Task) -> Sequence[Part]:
        shape = task.plan_note(self.input.stage)
        if not (isinstance(shape, Shape) and shape.levels):
            return []
        task.partitions, (width, groups, bands) = shape.partitions, shape.levels
        parts = []
        # Tasks that run together take different bands, which spreads their reads over all spills.
        for group, band in product(range(groups), range(bands)):
            number, first = band * groups + group, group * width
            part = self.input.part(ShuffleSlice(number, number + 1), task)
            target = Target(first, min(width, shape.partitions - first), shape.fan)
            parts.append(part._replace(detail=(part.detail, target, shape.partitions), heavy=()))
        return parts

    def run(self, detail: tuple[Any, Target, int], task: Task) -> None:
        inner, target, count = detail

        def routed(frame: pl.DataFrame) -> tuple[pl.DataFrame, pl.Series]:
            return frame.drop(_FINAL), frame[_FINAL] - target.first * target.fan

        writer = SpillWriter(task, target, self.input.sizing, count)
        task.store.put_all(_spills(self.input.read(inner, task), routed, writer, task))


def _spills(
    frames: Frames,
    routed: Callable[[pl.DataFrame], tuple[pl.DataFrame, pl.Series]],
    writer: SpillWriter,
    task: Task,
) -> Iterator[tuple[str, bytes]]:
    schemas: list[pl.Schema] = []
    for batch in rebatch(frames, writer.batch_bytes):
        if batch.width:
            frame, buckets = routed(batch)
            if frame.schema not in schemas:
                schemas.append(frame.schema)
            if frame.height:
                yield from writer.add(frame, buckets)
    yield from writer.close()
    task.note = schemas


@dataclass
class Measured:
    """All that a planner holds of a shuffle: its winning attempts, and each partition's size."""

    sizes: list[float]
    fan: int
    spills: int = 0
    cuts: int = 1
    """The most that any spill has made in a partition."""
    winners: defaultdict[Target, Winners] = field(default_factory=lambda: defaultdict(list))
    notes: dict[bytes, None] = field(default_factory=dict)

    @cached_property
    def heavy(self) -> list[int]:
        return heavy_partitions(self.sizes)


@dataclass
class ShuffleReader(Operator):
    """A part begins with an empty frame of each schema that the stage saw, in any partition."""

    stage: int
    sizing: Sizing
    second_round: int | None = None

    def plan(self, task: Task) -> list[Part]:
        measured = self.measured(task)
        slices = rebalanced([measured], self.sizing, task)
        return [self.part(each, task) for each in slices]

    def whole(self, task: Task) -> Part:
        """For any number of tasks to read."""
        measured = self.measured(task)
        return self.part(ShuffleSlice(0, len(measured.sizes) * measured.fan, alone=False), task)

    def part(self, slice: ShuffleSlice, task: Task) -> Part:
        stage, measured = self._last_stage(task), self.measured(task)
        schemas, winners = task.once(("shuffled", stage), lambda: self._shared(measured, task))
        first, last = slice.start // measured.fan, (slice.stop - 1) // measured.fan
        own = [(t, won) for t, won in winners if t.first <= last and first < t.first + t.partitions]
        alone = slice.alone and bool(queue_count(len(measured.sizes)))
        which = f"partitions {first} to {last}" if first < last else f"partition {first}"
        input = ShuffleInput(stage, slice._replace(alone=alone), own, task.id.job)
        label = f"{'' if slice.alone else 'part of '}{which} of stage {stage + 1}"
        heavy = (HeavyPartition(self.stage, stage, n) for n in measured.heavy if first <= n <= last)
        return Part((input, schemas), label, heavy=tuple(heavy))

    def read(self, detail: tuple[ShuffleInput, Shared[list[pl.Schema]]], task: Task) -> Frames:
        task.file, task.place = None, lambda: task.request.label
        yield from (schema.to_frame() for schema in detail[1].load(task) or [pl.Schema()])
        yield from rebatch(read_slice(detail[0], task), min(batch_bytes(task), _WORTH_A_STEP_BYTES))

    def size_bytes(self, task: Task) -> int:
        return int(sum(self.measured(task).sizes))

    def measured(self, task: Task) -> Measured:
        stage = self._last_stage(task)
        return task.once(("measured", stage), lambda: self._measure(stage, task))

    def _last_stage(self, task: Task) -> int:
        twice = self.second_round is not None and task.plan_note(self.stage).levels
        return self.second_round if twice and self.second_round else self.stage

    def _measure(self, stage: int, task: Task) -> Measured:
        count, fan, levels = task.plan_note(self.stage)
        if levels and stage == self.stage:
            count, fan = levels.groups * levels.bands, 1
        found = Measured([0] * count, fan)
        for result in task.results(stage):
            found.notes[result.note] = None
            if (output := result.shuffled) and output.spills:
                run = slice(output.first, output.first + len(sizes := output.sizes))
                found.sizes[run] = map(add, found.sizes[run], sizes)
                found.winners[Target(run.start, len(sizes), fan)].append(
                    (output.attempt, output.spills)
                )
                found.spills += len(output.spills)
                found.cuts = max(found.cuts, output.spills[-1].cuts)
        return found

    def _shared(
        self, measured: Measured, task: Task
    ) -> tuple[Shared[list[pl.Schema]], list[tuple[Target, Shared[Winners]]]]:
        schemas: list[pl.Schema] = []
        for note in measured.notes:
            schemas += [schema for schema in pickle.loads(note) if schema not in schemas]
        winners = share_all(measured.winners.values(), task)
        return share(schemas, task), list(zip(measured.winners, winners, strict=True))


def rebalanced(
    sides: Sequence[Measured], sizing: Sizing, task: Task, apart: Collection[int] = ()
) -> list[ShuffleSlice]:
    """The reducers of one shuffle, or of a join's two: small neighbours join, large ones split.

    Those that are set `apart` are left as they are.
    """
    fan, sizes = sides[0].fan, list(map(sum, zip(*(side.sizes for side in sides), strict=True)))
    if fan == 1:
        return [ShuffleSlice(number, number + 1) for number in range(len(sizes))]
    total_bytes, cuts = int(sum(sizes)), max(side.cuts for side in sides)
    even_bytes = total_bytes / sizing.partitions(total_bytes)
    slices: list[ShuffleSlice] = []
    held_bytes = math.inf
    for number, size_bytes in enumerate(sizes):
        start, stop = number * fan, (number + 1) * fan
        ways = min(power_of_two(1.2 * size_bytes / max(even_bytes, WORTH_SPLITTING_BYTES)), cuts)
        if number in apart:
            slices.append(ShuffleSlice(start, stop))
            held_bytes = math.inf
        elif ways > 1:
            starts = range(start, stop, fan // ways)
            slices += [ShuffleSlice(at, at + fan // ways, alone=False) for at in starts]
            held_bytes = math.inf
        elif held_bytes + size_bytes <= 1.2 * even_bytes:
            slices[-1] = slices[-1]._replace(stop=stop)
            held_bytes += size_bytes
        else:
            slices.append(ShuffleSlice(start, stop))
            held_bytes = size_bytes
    task.decisions.append(
        f"{size(total_bytes)} in {several(len(sizes), 'partition')}: "
        + several(len(slices), "reducer")
    )
    return slices


@dataclass
class IfShuffled(Operator):
    """What a stage shuffled or, if its planner found no need, the rows where they are."""

    shuffled: ShuffleReader
    in_place: Operator
    then: Step | None = None
    """For the rows that were shuffled."""

    def plan(self, task: Task) -> list[Part]:
        moved = self._moved(task)
        parts = (self.shuffled if moved else self.in_place).plan(task)
        return [part._replace(detail=(moved, part.detail)) for part in parts]

    def read(self, detail: tuple[bool, Any], task: Task) -> Frames:
        moved, inner = detail
        rows = (self.shuffled if moved else self.in_place).read(inner, task)
        return self.then(rows, task) if moved and self.then else rows

    def size_bytes(self, task: Task) -> int:
        return (self.shuffled if self._moved(task) else self.in_place).size_bytes(task)

    def _moved(self, task: Task) -> bool:
        return isinstance(task.plan_note(self.shuffled.stage), Shape)
