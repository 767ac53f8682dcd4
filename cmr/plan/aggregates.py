"""Taking aggregations apart, so that each task can do its share before the shuffle.

One that is not known here is left whole, and is then computed after the shuffle from the rows
themselves, which is slower and as exact.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial

import polars as pl

from cmr.errors import DataError, UsageError
from cmr.frames.checks import polars_errors, require
from cmr.frames.expressions import Expression, Schema, column, columns_read
from cmr.frames.schemas import side_by_side

_WIDE = pl.Int128
_OVERFLOW = "__cmr_overflow"  # An error that mentions this is from a sum that is too large.
_SAFE_DIGITS = 24  # It would take 10**14 rows of such decimals to overflow.
_NO_VALUES = "__cmr_no_values"
_MERGED_BY_THEMSELVES = ("Min", "Max", "First", "Last", "FirstNonNull", "LastNonNull")


@dataclass(frozen=True)
class Aggregation:
    keys: tuple[str, ...]
    expressions: tuple[Expression, ...]
    key_names: tuple[str, ...]
    """What the keys are called in the result."""

    @property
    def by(self) -> str:
        return f"by {', '.join(self.key_names)}" if self.keys else "the whole table"

    def expanded(self, schema: Schema | None) -> "Aggregation":
        hidden = set(self.keys).difference(self.key_names)
        visible = schema and {name: dtype for name, dtype in schema.items() if name not in hidden}
        with polars_errors("agg"):
            each = (one for e in self.expressions for one in e.expanded(visible, self.key_names))
            return replace(self, expressions=tuple(each))

    def steps(self, schema: Schema) -> "Steps":
        require(self.keys, schema, "group_by")
        read = columns_read((expanded := self.expanded(schema)).expressions)
        if read is not None and read <= schema.keys():
            schema = {name: schema[name] for name in sorted(read.union(self.keys))}
        with polars_errors("agg"):
            return _steps(expanded, tuple(schema.items()))

    def of_nothing(self) -> pl.DataFrame:
        """The one row of answers for a table with no rows, whose columns are unknown."""
        names = [name for expression in self.expressions for name in expression.columns or ()]
        expanded = self.expanded(dict.fromkeys(names, pl.Int64())).expressions
        return side_by_side(_of_nothing(e, e.name) for e in expanded if e.name is not None)


@dataclass
class Steps:
    """Partial results by name, how two of each merge, and the answers in terms of them."""

    aggregation: Aggregation
    in_parts: bool = True
    """If not, `final` works on the rows themselves."""
    partial: list[pl.Expr] = field(default_factory=list)
    merge: list[pl.Expr] = field(default_factory=list)
    final: list[pl.Expr] = field(default_factory=list)
    schema: Schema = field(default_factory=dict)
    _states: dict[Expression, pl.Expr] = field(default_factory=dict)

    def state(self, partial: pl.Expr, merge: Callable[[pl.Expr], pl.Expr]) -> pl.Expr:
        if (key := Expression.of(partial)) not in self._states:
            self._states[key] = pl.col(name := f"__cmr_state{len(self.partial)}")
            self.partial.append(partial.alias(name))
            self.merge.append(merge(pl.col(name)))
        return self._states[key]

    def grouped(self, frame: pl.DataFrame, expressions: Sequence[pl.Expr]) -> pl.DataFrame:
        if keys := self.aggregation.keys:
            return frame.lazy().group_by(column(k).polars for k in keys).agg(expressions).collect()
        return frame.select(expressions) if self.in_parts else _whole_table(frame, expressions)

    def answers(self, frame: pl.DataFrame) -> pl.DataFrame:
        """From one row of partial results for each group, or else from all of its rows."""
        keys = self.aggregation.keys
        try:
            if self.in_parts:
                answers = frame.select(*(column(key).polars for key in keys), *self.final)
            else:
                answers = self.grouped(frame, self.final)
        except pl.exceptions.InvalidOperationError as error:
            if _OVERFLOW in str(error):
                every = ", ".join(map(str, self.aggregation.expressions))
                raise DataError(
                    f"agg: a sum is too large for its type, among {every}. Cast it to pl.Float64."
                ) from None
            if "`i128`" not in str(error):
                raise
            raise DataError(
                "agg: a sum does not fit 64 bits. Cast its column to pl.Int128."
            ) from None
        return answers.rename(dict(zip(keys, self.aggregation.key_names, strict=True)))


@lru_cache(maxsize=64)
def _steps(aggregation: Aggregation, fields: tuple[tuple[str, pl.DataType], ...]) -> Steps:
    steps, schema, expressions = Steps(aggregation), dict(fields), aggregation.expressions
    for expression in expressions:
        name = expression.name
        final = expression.over_aggregates(partial(_from_states, schema, steps))
        if name is None or final is None:
            break
        steps.final.append(final.alias(name))
    if len(steps.final) < len(expressions) or (expressions and not steps.partial):
        exact = [_named_like(e, e.with_aggregates(partial(_exact, schema))) for e in expressions]
        steps = Steps(aggregation, in_parts=False, final=exact)
    blank = pl.DataFrame(schema=schema)
    blank = steps.grouped(blank, steps.partial) if steps.in_parts else blank
    steps.schema = steps.answers(blank).schema
    return steps


def _named_like(old: Expression, new: Expression) -> pl.Expr:
    return new.polars if old.name is None else new.polars.alias(old.name)


def _exact(schema: Schema, aggregate: Expression) -> pl.Expr:
    """Polars lets a sum of integers wrap round. This one is exact, or else an error."""
    kind, values = aggregate.aggregation or ("", aggregate)
    dtypes = list(values.outputs(schema).values()) if kind == "Sum" else []
    if len(set(dtypes)) == 1:
        return _sum(values.polars, dtypes[0], pl.Expr.sum)
    if dtypes and all(dtype.is_integer() for dtype in dtypes):
        common = _WIDE() if any(map(_can_overflow, dtypes)) else pl.Int64()
        return _sum(values.polars.cast(_WIDE), common, pl.Expr.sum)
    if any(dtype.is_integer() for dtype in dtypes):
        raise UsageError(f"agg: sum the integer columns of {values} apart from the rest.")
    return aggregate.polars


def _from_states(schema: Schema, steps: Steps, aggregate: Expression) -> pl.Expr | None:
    """The same value, computed from partial results. `None` if the rows are needed."""

    def summed(addends: pl.Expr) -> pl.Expr:
        return steps.state(addends.sum(), pl.Expr.sum)

    def counted(count: pl.Expr) -> pl.Expr:
        return steps.state(count.cast(pl.Int64), pl.Expr.sum)

    if aggregate == Expression.of(pl.len()):
        return counted(pl.len())
    kind, input = aggregate.aggregation or ("", aggregate)
    if not kind or len(outputs := input.outputs(schema)) != 1:
        return None
    if not input.works_row_by_row(schema) or input.is_scalar(schema):
        return None
    values, (dtype,) = input.polars, outputs.values()
    if kind == "Count":
        return counted(aggregate.polars)
    if kind == "Sum":
        return _sum(values, dtype, summed)
    if kind == "Mean" and (dtype.is_numeric() or dtype == pl.Boolean):
        if _can_overflow(dtype):
            exact, rough, wrapped = _wide_sums(values, summed)
            total = pl.when(wrapped).then(rough).otherwise(exact.cast(pl.Float64))
            total /= 10.0 ** getattr(dtype, "scale", 0)
        elif dtype.is_decimal() or dtype == pl.Float64:
            total = summed(values)
        else:
            total = summed(values.cast(pl.Float64 if dtype.is_float() else _WIDE))
        count = counted(values.count())
        mean = pl.when(count > 0).then(total.cast(pl.Float64) / count)
        return mean.cast(*aggregate.outputs(schema).values())
    # After a filter, a task's "first" may be of no rows at all, and must not win.
    if kind in _MERGED_BY_THEMSELVES and input.keeps_length(schema):
        return steps.state(aggregate.polars, aggregate.aggregating)
    return None


def _sum(values: pl.Expr, dtype: pl.DataType, summed: Callable[[pl.Expr], pl.Expr]) -> pl.Expr:
    """`summed` adds up an expression over a whole group."""
    if _can_overflow(dtype):
        total, _, unfit = _wide_sums(values, summed)
        if dtype.is_decimal():
            unfit |= total.cast(pl.Decimal(38, 0), strict=False).is_null()
            total = summed(values)
        return _unless(unfit, total)
    if isinstance(dtype, pl.Duration):
        ticks = summed(values.to_physical().cast(_WIDE)).cast(pl.Int64, strict=False)
        return _unless(ticks.is_null(), ticks.cast(dtype))
    if dtype.is_integer() or dtype in (pl.Boolean, pl.Null):
        return summed(values.cast(_WIDE)).cast(pl.UInt64 if dtype == pl.UInt64 else pl.Int64)
    return summed(values)


def _can_overflow(dtype: pl.DataType) -> bool:
    """Whether a sum might not fit 128 bits."""
    if isinstance(dtype, pl.Decimal):
        return (dtype.precision or 38) > _SAFE_DIGITS
    return dtype in (pl.Int128, pl.UInt128)


def _wide_sums(
    values: pl.Expr, summed: Callable[[pl.Expr], pl.Expr]
) -> tuple[pl.Expr, pl.Expr, pl.Expr]:
    """The sum in 128 bits, the sum in floats, and whether the first has wrapped round."""
    exact, rough = summed(values.to_physical()), summed(values.to_physical().cast(pl.Float64))
    # Wrapping is out by a multiple of 2**128, and rounding by far less.
    return exact, rough, (exact.cast(pl.Float64) - rough).abs() > 2.0**126


def _unless(overflowed: pl.Expr, total: pl.Expr) -> pl.Expr:
    """An expression can raise only by failing, as this cast of text to a number does."""
    failure = pl.when(overflowed).then(pl.lit(_OVERFLOW)).cast(pl.Int8)
    return pl.when(failure.is_null()).then(total)


def _of_nothing(expression: Expression, name: str) -> pl.Series:
    def of_no_values(aggregate: Expression) -> pl.Expr:
        """What is aggregated does not matter when there is none of it, and its type is unknown."""
        reads = aggregate.aggregation and aggregate.columns
        return aggregate.aggregating(pl.col(_NO_VALUES)) if reads else aggregate.polars

    simple = expression.with_aggregates(of_no_values)
    for dtype in (pl.Int64, pl.Boolean, pl.String, pl.Null):
        schema = dict.fromkeys(simple.columns or (), dtype) | {_NO_VALUES: pl.Int64}
        with suppress(pl.exceptions.PolarsError):
            answer = _whole_table(pl.DataFrame(schema=schema), [simple.polars]).to_series()
            if not answer.has_nulls():
                return answer.cast(pl.Int64 if answer.dtype == pl.UInt32 else answer.dtype).alias(
                    name
                )
    return pl.Series(name, [None])


def _whole_table(frame: pl.DataFrame, expressions: Sequence[pl.Expr]) -> pl.DataFrame:
    """One row, with a list wherever an expression gives several values, as in a group."""
    schema = frame.schema
    return frame.select(
        e if Expression.of(e).is_scalar(schema) else e.implode() for e in expressions
    )
