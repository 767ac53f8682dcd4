"""Adding a shuffle: one stage, or two where one round might cost too many requests."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

from cmr.execute import routes, shuffle
from cmr.execute.shuffle import IfShuffled, SecondRound, ShuffleReader, ShuffleStage
from cmr.lowering.stages import Load, Pipeline, Stages
from cmr.shuffle.index import Index, require_placeable
from cmr.task.context import Task


def shuffled(
    rows: Pipeline,
    decide: Callable[[Task], object],
    expected_partitions: int,
    line: str,
    stages: Stages,
    *,
    after: Iterable[int] = (),
) -> Pipeline:
    """With no partitions expected, the stage will most likely have nothing to do."""
    sizing, count = stages.job.sizing, expected_partitions
    load = rows.load if count else Load()
    levels = shuffle.two_levels(sizing, load.size_bytes, load.tasks, count)
    program = ShuffleStage(rows.operator, decide, sizing, has_second_round=bool(levels))
    into = (levels.groups * levels.bands, levels.groups) if levels else (count, count)
    rounds = f"{line}, round 1 of 2" if levels else line
    first = last = stages.add(
        "map", program, rows, rounds, after=after, load=load, shuffles_into=into
    )
    if levels:
        program_2, line = SecondRound(ShuffleReader(first, sizing)), f"{line}, round 2 of 2"
        between = Load(into[0], load.size_bytes, shuffles=(first,))
        last = stages.add(
            "map",
            program_2,
            None,
            line,
            after=[first],
            load=between,
            shuffles_into=(count, levels.width),
        )
    return Pipeline(
        ShuffleReader(first, sizing, last if levels else None),
        tabular=True,
        load=Load(count, load.size_bytes, shuffles=(last,) if count else ()),
        lines=(f"read the reduce queues of stage {last + 1}",),
        after=frozenset([last]),
        bounded=rows.bounded,
    )


def unless_in_place(moved: Pipeline, in_place: Pipeline) -> Pipeline:
    """For a shuffle whose planner may find that the rows can stay where they are."""
    assert isinstance(moved.operator, ShuffleReader)
    return replace(
        moved,
        operator=IfShuffled(moved.operator, in_place.operator),
        lines=(f"{moved.lines[0]}, or its input if it moved nothing",),
        load=moved.load if moved.load.tasks else in_place.load,
        depth=in_place.depth + 1,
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
        rows = shuffled(rows, decide, index.chunks, line, stages)
    return replace(rows, index=index, single=index.chunks == 1)


def with_chunks(index: Index, rows: Pipeline, stages: Stages) -> Index:
    """Their number is part of what a table is, so it is settled before the job runs."""
    if index.chunks:
        return index
    if rows.index and rows.index.columns == index.columns:
        return index.changed(chunks=rows.index.chunks)
    return index.changed(chunks=stages.job.sizing.partitions(rows.load.size_bytes, stored=True))
