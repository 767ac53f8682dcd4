"""Aggregates of a group that does not fit in memory, from passes over its rows on disk.

An aggregate is merged from partial results, or found by a sort, or else its columns must fit.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import polars as pl

from cmr.execute.groups import Group
from cmr.execute.limit import without_first_rows
from cmr.expressions.aggregates import over_aggregates
from cmr.expressions.expression import Expression, Schema
from cmr.expressions.windows import constant
from cmr.frames.batches import Frames, batch_bytes, rebatch, size_of, working_bytes
from cmr.frames.schemas import side_by_side
from cmr.frames.sorting import Order, run_starts, sorted_frames
from cmr.frames.spool import Spool
from cmr.hidden import HIDDEN
from cmr.plan.aggregates import Aggregation, Steps
from cmr.task.context import Task

_VALUES = "values"


def aggregated(expressions: Sequence[Expression], group: Group) -> pl.DataFrame:
    """The aggregates of one group, as one row."""
    schema, names = group.rows[0].schema, dict[Expression, str]()

    def named(aggregate: Expression) -> pl.Expr | None:
        if not (_steps([aggregate.alias(_VALUES)], schema).in_parts or _sorts(aggregate, schema)):
            return None
        return pl.col(names.setdefault(aggregate, f"{HIDDEN}aggregate{len(names)}"))

    finals = [None if e.name is None else _in_terms_of(named, e) for e in expressions]
    sorting = {name: e for e, name in names.items() if _sorts(e, schema)}
    merging = [e.alias(name) for e, name in names.items() if name not in sorting]
    found = side_by_side([*_from_parts(merging, group), *_from_sorted(sorting, group)])
    columns: list[pl.Series] = []
    for expression, final in zip(expressions, finals, strict=True):
        if final is None:
            steps, rows = _steps([expression], schema), group.whole(expression, expression.columns)
            columns.extend(
                steps.answers(steps.grouped(rows, steps.partial) if steps.in_parts else rows)
            )
        else:
            columns.extend(found.select(final.alias(expression.name or "")))
    return side_by_side(columns)


def merged(partials: Frames, steps: Steps, task: Task) -> Frames:
    """Merge partial results as they gather, for as long as that makes them fewer."""
    held: list[pl.DataFrame] = []
    for frame in partials:
        held.append(frame)
        if (size := sum(map(size_of, held))) > batch_bytes(task):
            held = [steps.grouped(pl.concat(held), steps.merge) if held[1:] else frame]
            if held[0].height > 1 and size_of(held[0]) > size // 2:
                yield held.pop()
                yield from partials
    yield from held


def _in_terms_of(named: Any, expression: Expression) -> pl.Expr | None:
    final = over_aggregates(expression, named)
    return named(expression) if final is None else final


def _steps(expressions: Iterable[Expression], schema: Schema) -> Steps:
    return Aggregation((), tuple(expressions), ()).steps(schema)


def _from_parts(expressions: Sequence[Expression], group: Group) -> Iterable[pl.Series]:
    if not expressions:
        return ()
    steps = _steps(expressions, group.rows[0].schema)
    batches = (batch for batch in rebatch(group.rows, batch_bytes(group.task)) if batch.height)
    partials = merged((steps.grouped(batch, steps.partial) for batch in batches), steps, group.task)
    return steps.answers(steps.grouped(pl.concat(partials), steps.merge)).get_columns()


def _sorts(aggregate: Expression, schema: Schema) -> bool:
    kind, _, inputs = aggregate.operation
    if kind == "Count" and inputs[0].operation.name == "Unique":
        inputs = inputs[0].operation.inputs
    elif kind not in ("NUnique", "Median", "Quantile") or not aggregate.is_scalar(schema):
        return False
    values, *others = inputs
    constants = not any(e.reads_rows for e in others)
    return constants and values.works_row_by_row(schema) and not values.is_scalar(schema)


def _values_of(aggregate: Expression) -> Expression:
    kind, _, (values, *_) = aggregate.operation
    return values.operation.inputs[0] if kind == "Count" else values


def _from_sorted(aggregates: Mapping[str, Expression], group: Group) -> Iterator[pl.Series]:
    """One pass sets apart the values that each needs. Those are then sorted in turn."""
    limit_bytes = working_bytes(group.task)
    inputs = dict.fromkeys(map(_values_of, aggregates.values()))
    spools = {values: Spool(limit_bytes // len(inputs)) for values in inputs}
    for frame in rebatch(group.rows if spools else (), batch_bytes(group.task)):
        for values, spool in spools.items():
            spool.add(frame.select(values.polars.alias(_VALUES)))
    for values in inputs:
        spool = spools.pop(values)
        nulls = sum(frame[_VALUES].null_count() for frame in spool)
        present = (frame.drop_nulls() for frame in spool)
        ordered = Spool(limit_bytes, sorted_frames(present, Order.by([_VALUES]), limit_bytes))
        for name, aggregate in aggregates.items():
            if _values_of(aggregate) == values:
                yield _of_sorted(aggregate, ordered, nulls).alias(name)


def _of_sorted(aggregate: Expression, values: Spool, nulls: int) -> pl.Series:
    kind, options, inputs = aggregate.operation
    if kind in ("NUnique", "Count"):
        counts_null = kind == "NUnique" or options["include_nulls"]
        return pl.Series([_count_runs(values) + bool(nulls and counts_null)])
    if not values.rows:
        return values[0].select(aggregate.applied_to(pl.col(_VALUES))).to_series()
    shares = constant(inputs[1]) if kind == "Quantile" else 0.5
    each = []
    for share in shares if isinstance(shares, pl.Series) else [shares]:
        place = share * (values.rows - 1)
        if kind == "Quantile" and options["method"] == "Equiprobable":
            place = max(math.ceil(share * values.rows) - 1, 0)
        # Polars interpolates between the two nearest values as it would among them all.
        rest = without_first_rows(int(place), iter(values))
        pair = pl.concat(_at_least_two(rest)).head(1 + (place > int(place)))
        each.append(pair.select(aggregate.applied_to(pl.col(_VALUES), pl.lit(place % 1.0))))
    found = pl.concat(each).to_series()
    return found.implode() if isinstance(shares, pl.Series) else found


def _at_least_two(frames: Frames) -> Frames:
    rows = 0
    while rows < 2 and (frame := next(frames, None)) is not None:
        rows += frame.height
        yield frame


def _count_runs(ordered: Spool) -> int:
    count, last = 0, ordered[0].clear()
    for frame in ordered:
        count += len(run_starts(both := pl.concat([last, frame]), [_VALUES])) - last.height
        last = both.tail(1)
    return count
