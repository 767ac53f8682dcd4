"""Each aggregate that has partial results: what a task keeps of its rows, and how those merge."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import polars as pl

from cmr.expressions.aggregates import around, over_aggregates
from cmr.expressions.expression import Expression, Schema
from cmr.frames.schemas import is_text
from cmr.plan.sums import WIDE, can_overflow, exact_sum, wide_sums

State = Callable[[pl.Expr, Callable[[pl.Expr], pl.Expr]], pl.Expr]
"""Takes a partial result and how a column of them merges. Gives that column."""

_BY_POSITION = ("First", "Last")
_MERGED_BY_THEMSELVES = ("Min", "Max", "FirstNonNull", "LastNonNull", "Any", "All", *_BY_POSITION)
_SKETCH_HASHES = 16_384  # The standard error is one over its root: 0.8%.


def from_states(expression: Expression, schema: Schema, state: State) -> pl.Expr | None:
    """The same value, computed from partial results. `None` if the rows are needed."""
    partials = _Partials(schema, state)
    if found := around(expression, ("TopK", "TopKBy"), pl.element()):
        top, rest = found
        return None if (best := partials.top_k(top)) is None else best.list.agg(rest)
    return over_aggregates(expression, partials.aggregate)


@dataclass
class _Partials:
    schema: Schema
    state: State

    def aggregate(self, aggregate: Expression) -> pl.Expr | None:
        kind, options, inputs = aggregate.operation
        if kind == "Len":
            return self._counted(pl.len())
        if not inputs or not all(map(self._is_column, inputs)):
            return None
        values, (dtype,) = inputs[0].polars, inputs[0].outputs(self.schema).values()
        (answer,), numeric = aggregate.outputs(self.schema).values(), dtype.is_numeric()
        # After a filter, a task's "first" may be of no rows at all, and must not win.
        aligned = all(input.keeps_length(self.schema) for input in inputs)
        match kind:
            case "Count" | "NullCount":
                return self._counted(aggregate.polars)
            case "HasNulls":
                return self._counted(values.null_count()) > 0
            case "Sum":
                return exact_sum(values, dtype, self._summed)
            case "Mean" if numeric or dtype == pl.Boolean:
                return self._mean(values, dtype).cast(answer)
            case "Mean" if dtype.is_temporal():
                ticks = self._mean(values.cast(answer).to_physical(), pl.Int64())
                return ticks.cast(pl.Int64).cast(answer)
            case "Var" | "Std" if numeric or dtype == pl.Boolean:
                variance = self._variance(values.cast(pl.Float64), ddof=options[1])
                return (variance.sqrt() if kind == "Std" else variance).cast(answer)
            case "MinBy" | "MaxBy" if aligned:
                by = inputs[1].polars
                least = self.state(aggregate.applied_to(by), lambda b: aggregate.applied_to(b, b))
                return self.state(aggregate.polars, lambda own: aggregate.applied_to(own, least))
            case "ApproxNUnique":
                return self._about_n_unique(values.cast(pl.String) if is_text(dtype) else values)
        if kind in _MERGED_BY_THEMSELVES and (aligned or kind not in _BY_POSITION):
            return self.state(aggregate.polars, aggregate.applied_to)
        return None

    def top_k(self, top: Expression) -> pl.Expr | None:
        """A list, in no set order."""
        values, k, *by = top.operation.inputs
        if k.columns or k.counts_rows or not all(map(self._is_column, [values, *by])):
            return None
        if not by:
            return self.state(top.polars.implode(), lambda s: top.applied_to(_items(s)).implode())
        if not all(input.keeps_length(self.schema) for input in [values, *by]):
            return None
        rows = pl.struct(input.polars.alias(str(n)) for n, input in enumerate([values, *by]))

        def merged(state: pl.Expr) -> pl.Expr:
            keys = (_items(state).struct.field(str(n + 1)) for n in range(len(by)))
            return top.applied_to(_items(state), k.polars, *keys).implode()

        best = self.state(top.applied_to(rows).implode(), merged)
        return best.list.eval(pl.element().struct.field("0"))

    def _is_column(self, input: Expression) -> bool:
        alone = len(input.outputs(self.schema)) == 1
        return alone and input.works_row_by_row(self.schema) and not input.is_scalar(self.schema)

    def _summed(self, addends: pl.Expr) -> pl.Expr:
        return self.state(addends.sum(), pl.Expr.sum)

    def _counted(self, count: pl.Expr) -> pl.Expr:
        return self.state(count.cast(pl.Int64), pl.Expr.sum)

    def _mean(self, values: pl.Expr, dtype: pl.DataType) -> pl.Expr:
        if can_overflow(dtype):
            exact, rough, wrapped = wide_sums(values, self._summed)
            total = pl.when(wrapped).then(rough).otherwise(exact.cast(pl.Float64))
            total /= 10.0 ** getattr(dtype, "scale", 0)
        elif dtype.is_decimal() or dtype == pl.Float64:
            total = self._summed(values)
        else:
            total = self._summed(values.cast(pl.Float64 if dtype.is_float() else WIDE))
        count = self._counted(values.count())
        return pl.when(count > 0).then(total.cast(pl.Float64) / count)

    def _variance(self, values: pl.Expr, ddof: int) -> pl.Expr:
        """By Chan, Golub and LeVeque's update, since a sum of squares loses the small digits."""
        count = self._counted(values.count())

        def offsets(means: pl.Expr) -> tuple[pl.Expr, pl.Expr]:
            """Of each mean, and of the mean of all, from one of them. Equal means give just 0."""
            each = means - means.first(ignore_nulls=True)
            return each, (each * count).sum() / count.sum()

        means = self.state(values.mean(), lambda m: m.first(ignore_nulls=True) + offsets(m)[1])
        each, common = offsets(means)
        squares = self.state(
            values.var(ddof=0) * values.count(),
            lambda own: (own + count * (each - common) ** 2).sum(),
        )
        return pl.when(count > ddof).then(squares / (count - ddof))

    def _about_n_unique(self, values: pl.Expr) -> pl.Expr:
        """The more distinct values there are, the smaller is the k-th smallest of their hashes."""

        def smallest(hashes: pl.Expr) -> pl.Expr:
            return hashes.unique().bottom_k(_SKETCH_HASHES).implode()

        sketch: Any = self.state(smallest(values.hash()), lambda s: smallest(_items(s))).list
        estimate = (_SKETCH_HASHES - 1) * 2.0**64 / sketch.max().cast(pl.Float64)
        exact = sketch.len() < _SKETCH_HASHES
        return pl.when(exact).then(sketch.len()).otherwise(estimate.round()).cast(pl.Int64)


def _items(lists: pl.Expr) -> pl.Expr:
    return lists.explode(empty_as_null=False, keep_nulls=False)
