"""group_by: partial results in each task, a shuffle if need be, and then the answers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

import polars as pl

from cmr.dataflow.builder import Builder, Demand, Node, Stream
from cmr.errors import DataError
from cmr.frames.batches import batch_bytes, regrouped, size_of, working_bytes
from cmr.frames.sorting import Order, sorted_frames, whole_groups
from cmr.frames.spool import Spool
from cmr.shipping.capture import Captured
from cmr.shuffle.rounds import shuffle
from cmr.task.context import Task
from gridbatch_ops.operators import aggregates
from gridbatch_ops.operators.base import Frames, Operator, polars_errors, require
from gridbatch_ops.operators.distribute import distributed, keeps_together
from gridbatch_ops.operators.expressions import columns_read
from gridbatch_ops.operators.native import WithColumns
from gridbatch_ops.storage.manifest import Index

_TRIAL_ROWS = 32_768


@dataclass(frozen=True)
class Aggregation:
    """Both halves decide from the input's schema whether partial results are possible.

    So `partials` yields an empty frame of that schema first, which a shuffle passes on.
    """

    keys: tuple[str, ...]
    expressions: Captured[list[pl.Expr]]
    key_names: tuple[str, ...]
    """What the keys are called in the result."""

    def steps(self, schema: pl.Schema) -> aggregates.Steps | None:
        require(self.keys, schema, "group_by")
        return aggregates.take_apart(self._expanded(schema), schema)

    def partials(self, frames: Frames, task: Task) -> Frames:
        """Partial results, or the rows themselves where those would be no more to send."""
        first = next(frames)
        yield first.clear()
        if not first.width:
            return
        with polars_errors("agg"):
            steps = self.steps(first.schema)
            rows = (frame for frame in chain([first], frames) if frame.height)
            if steps is None or not self._shrinks(first.head(_TRIAL_ROWS), steps):
                yield from rows
            else:
                batches = regrouped(rows, batch_bytes(task))
                yield from self._merged(
                    (self._group(f, steps.partial) for f in batches), steps, task
                )

    def answers(self, frames: Frames, task: Task) -> Frames:
        blank, limit_bytes = next(frames), working_bytes(task)
        if not blank.width:
            yield blank if self.keys else aggregates.of_nothing(self.expressions.load())
            return
        with polars_errors("agg"):
            steps = self.steps(blank.schema)
            held = Spool(limit_bytes)
            batches = regrouped((frame for frame in frames if frame.height), limit_bytes)
            rows_only = []
            for batch in chain([next(batches, blank)], batches):
                rows_only.append(batch.schema == blank.schema)
                held.add(self._group(batch, steps.partial) if steps and rows_only[-1] else batch)
            del batch
            for frame in self._whole_keys(held, steps, task):
                # One batch of rows has just been grouped, and there is nothing to merge it with.
                merged = self._group(frame, steps.merge) if steps and rows_only != [True] else frame
                yield self._finish(merged, blank.schema, steps)

    def _shrinks(self, trial: pl.DataFrame, steps: aggregates.Steps) -> bool:
        if trial.height < _TRIAL_ROWS // 8:  # Too few to tell.
            return True
        return size_of(self._group(trial, steps.partial)) < 0.9 * size_of(trial)

    def _whole_keys(self, held: Spool, steps: aggregates.Steps | None, task: Task) -> Frames:
        groups: Iterator[Spool] = iter([held])
        if not held.fits and self.keys:
            ordered = sorted_frames(held, Order.by(self.keys), working_bytes(task))
            groups = whole_groups(ordered, self.keys, working_bytes(task))
        for group in groups:
            shrunk = self._merged(iter(group), steps, task) if steps and not group.fits else group
            yield pl.concat(shrunk)

    def _merged(self, partials: Frames, steps: aggregates.Steps, task: Task) -> Frames:
        """Merge partial results as they gather, for as long as that makes them fewer."""
        held: list[pl.DataFrame] = []
        for frame in partials:
            held.append(frame)
            if (size := sum(map(size_of, held))) > batch_bytes(task):
                merged = self._group(pl.concat(held), steps.merge) if held[1:] else frame
                held = [merged]
                if size_of(merged) > size // 2:
                    yield held.pop()
                    yield from partials
        yield from held

    def _finish(
        self, frame: pl.DataFrame, schema: pl.Schema, steps: aggregates.Steps | None
    ) -> pl.DataFrame:
        try:
            if steps is None:
                exact = [aggregates.with_exact_sums(e, schema) for e in self._expanded(schema)]
                answers = self._group(frame, exact)
            else:
                answers = frame.select(*self.keys, *steps.final)
        except pl.exceptions.InvalidOperationError as error:
            if aggregates.OVERFLOW in str(error):
                sums = ", ".join(str(e) for e in self._expanded(schema) if "sum()" in str(e))
                raise DataError(
                    f"agg: a sum is too large for its type, in {sums}. Cast it to pl.Float64."
                ) from None
            if "`i128`" not in str(error):
                raise
            raise DataError(
                "agg: a sum does not fit 64 bits. Cast its column to pl.Int128."
            ) from None
        return answers.rename(dict(zip(self.keys, self.key_names, strict=True)))

    def result_schema(self, schema: pl.Schema) -> pl.Schema:
        with polars_errors("agg"):
            steps, blank = self.steps(schema), schema.to_frame()
            return self._finish(
                self._group(blank, steps.partial) if steps else blank, schema, steps
            ).schema

    def _expanded(self, schema: pl.Schema) -> list[pl.Expr]:
        hidden = set(self.keys).difference(self.key_names)
        visible = pl.Schema({name: dtype for name, dtype in schema.items() if name not in hidden})
        return aggregates.expand(self.expressions.load(), visible, self.key_names)

    def _group(self, frame: pl.DataFrame, expressions: Sequence[pl.Expr]) -> pl.DataFrame:
        if self.keys:
            return frame.lazy().group_by(self.keys).agg(expressions).collect()
        return aggregates.whole_table(frame, expressions)


@dataclass(eq=False)
class GroupBy(Operator):
    inputs: tuple[Node] = field()
    aggregation: Aggregation

    def schema(self, builder: Builder, *inputs: pl.Schema) -> pl.Schema:
        return self.aggregation.result_schema(inputs[0])

    def demands(self, builder: Builder, demand: Demand) -> list[Demand]:
        read = columns_read(self.aggregation.expressions.load())
        return [Demand(read, ordered=False).needing(self.aggregation.keys)]

    def compile(self, builder: Builder, inputs: list[Stream], demand: Demand) -> Stream:
        aggregation, keys = self.aggregation, self.aggregation.keys
        schema = builder.schemas[self.inputs[0]]
        by = f"by {', '.join(aggregation.key_names)}" if keys else "the whole table"
        early = "" if schema and not aggregation.steps(schema) else f"partial aggregation {by}"
        stream = self.narrowed(builder, inputs, demand)[0].then(early, aggregation.partials)
        if keeps_together(stream, keys):
            by += ", with no rows moved"
        elif keys:
            index = Index(columns=keys, chunks=builder.partitions(stream.size_bytes))
            stream = distributed(builder, stream, index)
        else:
            stream = Stream(shuffle(builder, stream, _to_the_first, 1, "all results"), 0, parts=1)
        indexed = stream.layout and set(stream.layout.columns) <= set(keys) & set(
            aggregation.key_names
        )
        return replace(
            stream.then(f"aggregate {by}", aggregation.answers),
            layout=stream.layout if indexed else None,
            size_bytes=stream.size_bytes if keys else 1 << 10,
        )


def group_by(source: Node, keys: list[pl.Expr], aggregations: list[pl.Expr]) -> Node:
    """A computed key gets a hidden name at first, so that it hides no column from `agg`."""
    names = [key.meta.output_name() for key in keys]
    computed = {
        f"__cmr_by_{n}": key for n, key in zip(names, keys, strict=True) if not key.meta.is_column()
    }
    hidden = tuple(f"__cmr_by_{name}" if f"__cmr_by_{name}" in computed else name for name in names)
    if computed:
        source = WithColumns(source, [key.alias(name) for name, key in computed.items()])
    return GroupBy((source,), Aggregation(hidden, Captured(aggregations, "agg"), tuple(names)))


def _to_the_first(frame: pl.DataFrame, task: Task) -> tuple[pl.DataFrame, pl.Series]:
    return frame, pl.zeros(frame.height, pl.UInt32, eager=True)
