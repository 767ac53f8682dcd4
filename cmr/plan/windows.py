"""Expressions that need other rows, as steps that add hidden columns and then a plain one."""

from collections.abc import Collection, Sequence
from functools import cached_property, reduce

import polars as pl

from cmr.errors import UsageError
from cmr.expressions.aggregates import around
from cmr.expressions.expression import Expression, column, columns_read, expanded
from cmr.expressions.terms import (
    TERM,
    Layer,
    Length,
    Scope,
    drops_values,
    layered,
    length_of,
    needs_other_rows,
)
from cmr.frames.checks import polars_errors
from cmr.plan.aggregates import Aggregation
from cmr.plan.groups import GroupedRows, GroupLimit, names_of_keys
from cmr.plan.nodes import Node, SameRows, Schema, listed, node
from cmr.plan.projections import Evaluates, Rename, Select, WithColumns, checked
from cmr.plan.sums import with_exact_sums
from cmr.plan.tables import Aggregate
from cmr.plan.transforms import Method, Reshape

WORTH_TWO_PASSES_BYTES = 64 << 20


@node
class AddsColumns(SameRows):
    """It keeps every row and every column."""

    @property
    def added(self) -> Collection[str]:
        """Those that it is sure to add."""
        raise NotImplementedError

    @cached_property
    def columns(self) -> Collection[str]:
        return self.schema or dict.fromkeys([*self.input.columns, *self.added])


@node
class Terms(Evaluates, AddsColumns):
    reads_all = True

    @property
    def added(self) -> Collection[str]:
        return self.named

    @cached_property
    def schema(self) -> Schema | None:
        schema = self.input.schema
        return schema and {**schema, **checked(self.verb, exact(self.expressions, schema), schema)}

    @property
    def can_raise(self) -> bool:
        return any(e.can_raise(self.input.schema, overflow=False) for e in self.expressions)


@node
class Running(Terms):
    """Each of its terms needs only a row's neighbours, or a running total."""

    verb = "run along the table"


@node
class Window(Terms, GroupedRows):
    followed: bool = True
    """The next step may group by the same keys, so the rows should stay where it leaves them."""

    verb = "window"

    def __str__(self) -> str:
        return f"window {self.by}: {listed(self.expressions)}"

    @property
    def narrow(self) -> frozenset[str] | None:
        """The only columns to shuffle, if the window leaves most of a large input unread."""
        read, schema = columns_read([*self.expressions, *self.keys]), self.input.schema or {}
        if read is None or self.followed or not (self.ordered and self.keys and self.all_named):
            return None
        widths = {n: 1 if _is_fixed_width(schema.get(n)) else 2 for n in self.input.columns}
        idle = sum(width for name, width in widths.items() if name not in read)
        large = self.input.size.bytes >= WORTH_TWO_PASSES_BYTES
        return read if large and 2 * idle >= sum(widths.values()) else None

    @property
    def ignores_order(self) -> bool:
        return all(expression.ignores_order for expression in self.expressions)


@node
class WithAggregates(AddsColumns):
    """Each row of its first input, beside the one row of its second."""

    def __str__(self) -> str:
        return "broadcast the aggregates"

    @property
    def added(self) -> Collection[str]:
        return self.inputs[1].columns

    @cached_property
    def schema(self) -> Schema | None:
        rows, aggregates = (input.schema for input in self.inputs)
        return {**rows, **aggregates} if rows and aggregates else None


@node
class Position(AddsColumns):
    """A column that rises with the rows' order, and is spread over the range of a `UInt64`."""

    name: str

    def __str__(self) -> str:
        return "note each row's position"

    @property
    def added(self) -> Collection[str]:
        return [self.name]

    @cached_property
    def schema(self) -> Schema | None:
        return self.input.schema and {**self.input.schema, self.name: pl.UInt64()}


def _is_fixed_width(dtype: pl.DataType | None) -> bool:
    return dtype is None or dtype.is_numeric() or dtype.is_temporal()


def exact(expressions: Sequence[Expression], schema: Schema) -> list[Expression]:
    with polars_errors("over"):
        return [with_exact_sums(expression, schema) for expression in expanded(expressions, schema)]


def _spans_rows(expression: Expression, schema: Schema | None) -> bool:
    """Polars has the last word where it can tell, since it knows more kinds of expression."""
    if schema:
        return not expression.works_row_by_row(schema)
    return needs_other_rows(expression) and not expression.surely_works_row_by_row


def spanning_rows(
    verb: str, expressions: Sequence[Expression], schema: Schema | None
) -> list[Expression]:
    """The expressions that need other rows. It raises for any that cannot be done exactly."""
    alone = verb == "select" and sum(e.columns != frozenset() for e in expressions) == 1
    with polars_errors(verb):
        spanning = [
            e for e in expressions if _spans_rows(e, schema) or (not alone and drops_values(e))
        ]
    _refuse_the_impossible(verb, spanning, expressions)
    return spanning


def in_steps(step: Evaluates) -> Node:
    """A `select`, `with_columns` or `filter`, as steps that each suit any cut of the rows."""
    if not (spanning := spanning_rows(step.verb, step.expressions, step.input.schema)):
        return step
    lengths = set(map(length_of, step.expressions))
    if isinstance(step, Select) and Length.ROWS not in lengths:
        return _of_whole_table(step)
    layers, changed = layered(spanning)
    by_row = dict(zip(spanning, changed, strict=True))
    rows = reduce(_with_layer, layers, step.input)
    rows = step.on(rows, expressions=tuple(by_row.get(e, e) for e in step.expressions))
    if isinstance(step, Select):
        return rows
    names = [term.name for layer in layers for term in layer.terms]
    if None in names:
        return Select((rows,), (Expression.of(pl.exclude(f"^{TERM}(?s:.*)$")),))
    return Rename((rows,), tuple((name or "", None) for name in names))


def _refuse_the_impossible(
    verb: str, spanning: Sequence[Expression], every: Sequence[Expression]
) -> None:
    for expression in spanning:
        if expression.guesses_a_format:
            raise UsageError(
                f"{verb}: {expression} does not work row by row, as it guesses the format from the "
                "first value. Give it an explicit format."
            )
        if length_of(expression) is not Length.ANY:
            continue
        if expression.calls_user:
            raise UsageError(
                f"{verb}: {expression} does not work row by row, as its function would be given "
                "the whole column. Pass is_elementwise=True, or add .over(keys)."
            )
        others = verb != "select" or any(length_of(e) is Length.ROWS for e in every)
        if others or expression.columns == frozenset():
            raise UsageError(
                f"{verb}: {expression} does not work row by row, and may not give one value for "
                "each row. Select it by itself, or join it as a table."
            )


def _with_layer(rows: Node, layer: Layer) -> Node:
    match layer.scope:
        case Scope.ROW:
            return WithColumns((rows,), layer.terms)
        case Scope.TABLE:
            return WithAggregates((rows, _aggregated(rows, layer.terms)))
        case Scope.NEIGHBORS:
            return Running((rows,), layer.terms)
    if rows.schema:
        names_of_keys(layer.keys, rows.schema, "over")
    return Window(inputs=(rows,), keys=layer.keys, ordered=True, expressions=layer.terms)


def _aggregated(rows: Node, expressions: Sequence[Expression]) -> Node:
    return Aggregate((rows,), Aggregation((), tuple(expressions), ()).expanded(rows.schema))


def _of_whole_table(select: Select) -> Node:
    """One row of aggregates. Where one gives several values, such as a `top_k`, a row for each."""
    first, *others = select.expressions
    if not others and (distinct := _distinct_first(select.input, first)):
        return distinct
    layers, aggregates = layered(select.expressions, to_aggregate=True)
    rows = reduce(_with_layer, layers, select.input)
    if not others and layers and not needs_other_rows(aggregates[0]):
        return Select((rows,), aggregates)
    row = _aggregated(rows, aggregates)
    lists = [e.name for e in select.expressions if length_of(e) is Length.ANY]
    if not lists:
        return row
    if None in lists and len(lists) < len(select.expressions):
        raise UsageError(f"select: list the columns in {listed(select.expressions)}.")
    chosen = pl.all() if None in lists else pl.selectors.by_name([name or "" for name in lists])
    return Reshape((row,), Method.of("explode", chosen), None, fallible=True)


def _distinct_first(rows: Node, expression: Expression) -> Node | None:
    """Plan an expression's `unique` as its own step, so that the values need not fit in memory."""
    if not (found := around(expression, ["Unique"], pl.element())) or expression.name is None:
        return None
    unique = found[0].operation
    name = unique.inputs[0].name or ""
    _, rest = around(expression, ["Unique"], column(name).polars) or found
    values = in_steps(Select((rows,), (unique.inputs[0],)))
    distinct = GroupLimit((values,), (column(name),), unique.options, 1, "first")
    return in_steps(Select((distinct,), (Expression.of(rest).alias(expression.name),)))
