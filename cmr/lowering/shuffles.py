"""Adding a shuffle: one stage, or two where one round might cost too many requests."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

from cmr.execute import routes, shuffle
from cmr.execute.operators import Step
from cmr.execute.shuffle import IfShuffled, SecondRound, ShuffleReader, ShuffleStage
from cmr.lowering.stages import Load, Pipeline, Stages
from cmr.shuffle.index import Index, require_placeable
from cmr.shuffle.skew import Keys
from cmr.task.context import Task
from cmr.task.sizing import Sizing

_SWELLING_ALLOWED_FOR = 30
"""Add a second round if rows this many times larger would need it. It cannot be added later."""


def shuffled(
    rows: Pipeline,
    decide: Callable[[Task], object],
    expected_partitions: int,
    line: str,
    stages: Stages,
    *,
    keys: Keys | None = None,
    after: Iterable[int] = (),
    likely: bool = True,
    sizing: Sizing | None = None,
) -> Pipeline:
    """Unless it is `likely`, its planner will probably find that nothing need move."""
    sizing = sizing or stages.job.sizing
    count, (tasks, size_bytes, *_) = expected_partitions, rows.load
    levels = shuffle.two_levels(sizing, size_bytes, tasks, count)
    swollen_bytes = size_bytes * _SWELLING_ALLOWED_FOR * bool(rows.after and not rows.bounded)
    twice = levels or shuffle.two_levels(sizing, swollen_bytes, 1, sizing.partitions(swollen_bytes))
    program = ShuffleStage(rows.operator, decide, sizing, has_second_round=bool(twice), keys=keys)
    load, into = (rows.load if likely else Load()), (count, count)
    if levels:
        into = levels.groups * levels.bands, levels.groups
    rounds = f"{line}, round 1 of 2" if twice else line
    first = last = stages.add(
        "map", program, rows, rounds, after=after, load=load, shuffles_into=into, may_split=True
    )
    drained = (first,)
    if twice:
        second, line = SecondRound(ShuffleReader(first, sizing)), f"{line}, round 2 of 2, if needed"
        between = Load(into[0], size_bytes, shuffles=drained) if levels and likely else Load()
        into = count, levels.width if levels else count
        last = stages.add(
            "map", second, None, line, after=[first], load=between, shuffles_into=into
        )
        drained = (last,) if levels else drained
    return Pipeline(
        ShuffleReader(first, sizing, last if twice else None),
        tabular=True,
        load=Load(count, size_bytes, shuffles=drained) if likely else Load(),
        lines=(f"read the reduce queues of stage {last + 1}",),
        after=frozenset([last]),
        bounded=rows.bounded,
        repeatable=True,
    )


def unless_in_place(moved: Pipeline, in_place: Pipeline, then: Step | None = None) -> Pipeline:
    """For a shuffle whose planner may find that the rows can stay where they are."""
    assert isinstance(moved.operator, ShuffleReader)
    return replace(
        moved,
        operator=IfShuffled(moved.operator, in_place.operator, then),
        lines=(f"{moved.lines[0]}, or its input if it moved nothing",),
        load=moved.load if moved.load.tasks else in_place.load,
        depth=in_place.depth + 1,
        repeatable=False,
    )


def is_laid_out(rows: Pipeline, index: Index) -> bool:
    return bool(
        rows.index and rows.index.columns == index.columns and rows.index.places_like(index)
    )


def distributed(rows: Pipeline, index: Index, stages: Stages) -> Pipeline:
    """The rows in that layout. They move only if they must."""
    if not is_laid_out(rows, index):
        require_placeable(index)
        decide = partial(routes.as_declared, routes.into_index(index))
        line = f"shuffle by {', '.join(index.columns)} into {index.chunks} partitions"
        keys = partial(routes.values_in, index.columns)
        rows = shuffled(rows, decide, index.chunks, line, stages, keys=keys)
    return replace(rows, index=index, single=index.chunks == 1)


def with_chunks(index: Index, rows: Pipeline, stages: Stages) -> Index:
    """The index with its number of chunks, which must be settled before the job runs."""
    if index.chunks:
        return index
    if rows.index and rows.index.columns == index.columns:
        return index.changed(chunks=rows.index.chunks)
    return index.changed(chunks=stages.job.sizing.partitions(rows.load.size_bytes, stored=True))
