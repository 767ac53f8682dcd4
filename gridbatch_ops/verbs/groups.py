"""`group_by` and `group_by_dynamic`."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Generic, TypeVar

import polars as pl

from cmr.errors import UsageError
from cmr.expressions.expression import Expression, column
from cmr.frames.sorting import Order
from cmr.hidden import HIDDEN
from cmr.plan.aggregates import Aggregation
from cmr.plan.groups import GroupLimit, MapGroups
from cmr.plan.joins import Join, JoinType
from cmr.plan.nodes import Node
from cmr.plan.tables import Aggregate, Sort
from cmr.plan.transforms import EARLIEST, LOWER, UPPER, Method, Reshape, TimeWindows
from cmr.task.sizing import check_count
from gridbatch_ops.operators.functions import user_function
from gridbatch_ops.verbs.arguments import exactly, one_of, parse
from gridbatch_ops.verbs.columns import filtered, positioned, select, with_columns, without
from gridbatch_ops.verbs.hints import Hinting
from gridbatch_ops.verbs.rows import by_positions

T = TypeVar("T")
FIRST = f"{HIDDEN}first_position"


class _Aggregating(Hinting, Generic[T]):
    @abstractmethod
    def agg(self, *aggs: Any, **named_aggs: Any) -> T: ...

    def len(self, name: str | None = None) -> T:
        """The number of rows in each group."""
        return self.agg(pl.len().alias("len" if name is None else name))

    def all(self) -> T:
        """Each column's values, as a list."""
        return self.agg(pl.all())

    def first(self, *, ignore_nulls: bool = False) -> T:
        return self.agg(pl.all().first(ignore_nulls=ignore_nulls))

    def last(self, *, ignore_nulls: bool = False) -> T:
        return self.agg(pl.all().last(ignore_nulls=ignore_nulls))

    def sum(self) -> T:
        return self.agg(pl.all().sum())

    def mean(self) -> T:
        return self.agg(pl.all().mean())

    def min(self) -> T:
        return self.agg(pl.all().min())

    def max(self) -> T:
        return self.agg(pl.all().max())

    def median(self) -> T:
        return self.agg(pl.all().median())

    def quantile(self, quantile: float, interpolation: Any = "nearest") -> T:
        return self.agg(pl.all().quantile(quantile, interpolation))

    def n_unique(self) -> T:
        return self.agg(pl.all().n_unique())


class GroupBy(_Aggregating[T]):
    """Groups come in no set order, unless it was made with `maintain_order`."""

    def __init__(
        self, table: Callable[[Node], T], rows: Node, keys: Sequence[Expression], ordered: bool
    ) -> None:
        self._table, self._rows, self._keys = table, rows, keys
        self._ordered = ordered and bool(keys)

    def agg(self, *aggs: Any, **named_aggs: Any) -> T:
        """One row for each group, from any Polars aggregations."""
        expressions = parse(aggs, named_aggs)
        if not (expressions or self._keys):
            raise UsageError("group_by().agg() needs a key or an aggregation.")
        if not self._ordered:
            return self._table(aggregated(self._rows, self._keys, expressions))
        rows, position = positioned(self._rows, "group")
        groups = aggregated(rows, self._keys, [*expressions, pl.col(position).min()])
        return self._table(by_positions(groups, position))

    def having(self, *predicates: Any) -> "GroupBy[T]":
        """Only the groups whose aggregates pass."""
        rows, names = with_keys(self._rows, self._keys)
        tests = [test.over(map(exactly, names)) if names else test for test in parse(predicates)]
        keys = [column(name).alias(k.name or "") for name, k in zip(names, self._keys, strict=True)]
        return GroupBy(self._table, filtered(rows, tests), keys, self._ordered)

    def head(self, n: int = 5) -> T:
        """The first `n` rows of each group, with the keys as their first columns."""
        return self._limited(check_count(n, "head"), "first")

    def tail(self, n: int = 5) -> T:
        """The last `n` rows of each group, with the keys as their first columns."""
        return self._limited(check_count(n, "tail"), "last")

    def map_groups(
        self, function: Callable[[pl.DataFrame], Any], schema: Mapping[str, Any] | None = None
    ) -> T:
        """`function` gets all of one group's rows as a frame, in table order, and returns one."""
        rows, keys = with_keys(self._rows, self._keys)
        if self._ordered:
            rows, keys = with_firsts(rows, keys), (FIRST, *keys)
            rows = Sort((rows,), Order.by(keys), together=len(keys))
        captured = replace(user_function(function, True, None, schema), whole_groups=True)
        return self._table(MapGroups((rows,), tuple(map(column, keys)), self._ordered, captured))

    def _limited(self, n: int, keep: str) -> T:
        rows, keys = with_keys(self._rows, self._keys)
        rows = with_firsts(rows, keys) if self._ordered else rows
        rows = GroupLimit((rows,), tuple(map(column, keys)), self._ordered, n, keep)
        rows = by_positions(rows, FIRST) if self._ordered else rows
        names = [key.name or "" for key in self._keys]
        firsts = (exactly(key).alias(name) for key, name in zip(keys, names, strict=True))
        return self._table(select(rows, [*firsts, ~pl.selectors.by_name(names, require_all=False)]))


class DynamicGroupBy(_Aggregating[T]):
    """Windows of time, in order."""

    def __init__(
        self,
        table: Callable[[Node], T],
        rows: Node,
        time: Expression,
        keys: Sequence[Expression],
        options: Mapping[str, Any],
    ) -> None:
        options = dict(options)
        self._label, self._with_bounds = options.pop("label"), options.pop("include_boundaries")
        one_of(self._label, "label", ("left", "right", "datapoint"))
        self._table, self._rows, self._time, self._keys = table, rows, time, keys
        self._windows = Method.of("group_by_dynamic", **options, include_boundaries=True)

    def agg(self, *aggs: Any, **named_aggs: Any) -> T:
        """One row for each window that holds any, from any Polars aggregations."""
        expressions, name = parse(aggs, named_aggs), self._time.name or ""
        rows, (time, *keys) = with_keys(self._rows, [self._time, *self._keys])
        in_order = not Aggregation((), tuple(map(Expression.of, expressions)), ()).ignores_order
        rows, *ties = positioned(rows, "dynamic") if in_order else (rows,)
        windows = TimeWindows(self._windows, time, tuple(keys))
        read = frozenset([time, EARLIEST, *keys])
        rows = Reshape((_with_earliest(rows, time, keys),), windows, read, fallible=True)
        rows = Sort((rows,), Order.by([time, *ties])) if in_order else rows
        dtype = pl.dtype_of(exactly(time))  # The bounds of dates are datetimes.
        labels = {"left": pl.col(LOWER).cast(dtype), "right": pl.col(UPPER).cast(dtype)}
        label = labels.get(self._label, exactly(time).min().over(*map(exactly, keys), LOWER))
        bounds = {LOWER: "_lower_boundary", UPPER: "_upper_boundary"} if self._with_bounds else {}
        by = [column(key).alias(k.name or "") for key, k in zip(keys, self._keys, strict=True)]
        by += [column(key).alias(new) for key, new in (bounds or {LOWER: LOWER}).items()]
        groups = aggregated(rows, [*by, Expression.of(label.alias(name))], expressions)
        groups = Sort((groups,), Order.by([key.name or "" for key in by]))
        return self._table(groups if bounds else without(groups, [LOWER]))


def with_keys(rows: Node, keys: Sequence[Expression]) -> tuple[Node, tuple[str, ...]]:
    """A computed key gets a hidden name, so that it hides no column from an aggregation."""
    names = tuple(k.name or "" if k.copies == k.name else f"{HIDDEN}by_{k.name}" for k in keys)
    computed = [k.polars.alias(n) for k, n in zip(keys, names, strict=True) if k.copies != n]
    return with_columns(rows, computed) if computed else rows, names


def aggregated(rows: Node, keys: Sequence[Expression], expressions: Iterable[pl.Expr]) -> Node:
    rows, hidden = with_keys(rows, keys)
    names = tuple(key.name or "" for key in keys)
    return Aggregate((rows,), Aggregation(hidden, tuple(map(Expression.of, expressions)), names))


def with_firsts(rows: Node, keys: Sequence[str]) -> Node:
    rows, position = positioned(rows, "group")
    first = pl.col(position).min().over(map(exactly, keys))
    return without(with_columns(rows, [first.alias(FIRST)]), [position])


def _with_earliest(rows: Node, time: str, keys: Sequence[str]) -> Node:
    """By a join, and not a window, since a few keys may hold all of the rows."""
    earliest = exactly(time).min().alias(EARLIEST)
    if not keys:
        return with_columns(rows, [earliest])
    type = JoinType("left", (tuple(keys), tuple(keys)), nulls_equal=True)
    return Join((rows, aggregated(rows, list(map(column, keys)), [earliest])), type, together=False)
