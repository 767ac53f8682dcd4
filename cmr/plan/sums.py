"""Polars lets a sum of integers wrap round. These are exact, or else an error."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial

import polars as pl

from cmr.errors import DataError, UsageError
from cmr.expressions.aggregates import with_aggregates
from cmr.expressions.expression import Expression, Schema

WIDE = pl.Int128
_OVERFLOW = "__cmr_overflow"  # An error that mentions this is from a sum that is too large.
_SAFE_DIGITS = 24  # It would take 10**14 rows of such decimals to overflow.


def with_exact_sums(expression: Expression, schema: Schema) -> Expression:
    exact = with_aggregates(expression, partial(_exact, schema))
    return exact if expression.name is None else exact.alias(expression.name)


@contextmanager
def overflow_errors(step: str, expressions: Iterable[Expression]) -> Iterator[None]:
    try:
        yield
    except pl.exceptions.InvalidOperationError as error:
        if _OVERFLOW in str(error):
            every = ", ".join(map(str, expressions))
            raise DataError(
                f"{step}: a sum is too large for its type, among {every}. Cast it to pl.Float64."
            ) from None
        if "`i128`" not in str(error):
            raise
        raise DataError(
            f"{step}: a sum does not fit 64 bits. Cast its column to pl.Int128."
        ) from None


def _exact(schema: Schema, aggregate: Expression) -> pl.Expr:
    kind, _, (values, *_) = aggregate.operation
    dtypes = list(values.outputs(schema).values()) if kind == "Sum" else []
    if len(set(dtypes)) == 1:
        return exact_sum(values.polars, dtypes[0], pl.Expr.sum)
    if dtypes and all(dtype.is_integer() for dtype in dtypes):
        common = WIDE() if any(map(can_overflow, dtypes)) else pl.Int64()
        return exact_sum(values.polars.cast(WIDE), common, pl.Expr.sum)
    if any(dtype.is_integer() for dtype in dtypes):
        raise UsageError(f"agg: sum the integer columns of {values} apart from the rest.")
    return aggregate.polars


def exact_sum(values: pl.Expr, dtype: pl.DataType, summed: Callable[[pl.Expr], pl.Expr]) -> pl.Expr:
    """`summed` adds up an expression over a whole group."""
    if can_overflow(dtype):
        total, _, unfit = wide_sums(values, summed)
        if dtype.is_decimal():
            unfit |= total.cast(pl.Decimal(38, 0), strict=False).is_null()
            total = summed(values)
        return _unless(unfit, total)
    if isinstance(dtype, pl.Duration):
        ticks = summed(values.to_physical().cast(WIDE)).cast(pl.Int64, strict=False)
        return _unless(ticks.is_null(), ticks.cast(dtype))
    if dtype.is_integer() or dtype in (pl.Boolean, pl.Null):
        return summed(values.cast(WIDE)).cast(pl.UInt64 if dtype == pl.UInt64 else pl.Int64)
    return summed(values)


def can_overflow(dtype: pl.DataType) -> bool:
    """Whether a sum might not fit 128 bits."""
    if isinstance(dtype, pl.Decimal):
        return (dtype.precision or 38) > _SAFE_DIGITS
    return dtype in (pl.Int128, pl.UInt128)


def wide_sums(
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
