"""The methods that a table has in common with a LazyFrame, with the same arguments and rows."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, Self, TypeVar

import polars as pl
import polars.selectors as cs

from cmr.errors import UsageError
from cmr.expressions.expression import Expression, column, expanded
from cmr.frames.checks import polars_errors
from cmr.plan.nodes import Node, limit
from cmr.task.sizing import check_count
from gridbatch_ops.operators.frames import frame_node
from gridbatch_ops.verbs import columns, joins, reshaping, rows
from gridbatch_ops.verbs.arguments import chosen, exactly, frozen, parse, parse_keys
from gridbatch_ops.verbs.groups import DynamicGroupBy, GroupBy
from gridbatch_ops.verbs.hints import Hinting

T = TypeVar("T", bound="LazyFrameVerbs[Any]")
U = TypeVar("U")
Flags = bool | Sequence[bool]


class LazyFrameVerbs(Hinting, Generic[T]):
    """Polars' own manual describes each. What is said here is only what differs."""

    node: Node

    @abstractmethod
    def _of(self, node: Node) -> T: ...

    @property
    @abstractmethod
    def schema(self) -> pl.Schema: ...

    @abstractmethod
    def collect(self) -> pl.DataFrame: ...

    # Columns

    def select(self, *exprs: Any, **named_exprs: Any) -> T:
        return self._of(columns.select(self.node, parse(exprs, named_exprs)))

    def with_columns(self, *exprs: Any, **named_exprs: Any) -> T:
        return self._of(columns.with_columns(self.node, parse(exprs, named_exprs)))

    select_seq, with_columns_seq = select, with_columns

    def rename(
        self, mapping: Mapping[str, str] | Callable[[str], str], *, strict: bool = True
    ) -> T:
        return self._of(columns.rename(self.node, mapping, strict))

    def drop(self, *names: Any, strict: bool = True) -> T:
        return self._of(columns.drop(self.node, names, strict))

    def cast(self, dtypes: Any, *, strict: bool = True) -> T:
        return self._of(columns.cast(self.node, dtypes, strict))

    def fill_null(
        self,
        value: Any = None,
        strategy: str | None = None,
        limit: int | None = None,
        *,
        matches_supertype: bool = True,
    ) -> T:
        return self._of(columns.fill_null(self.node, value, strategy, limit, matches_supertype))

    def fill_nan(self, value: Any) -> T:
        return self.with_columns(cs.float().fill_nan(value))

    def shift(self, n: Any = 1, *, fill_value: Any = None) -> T:
        return self.with_columns(pl.all().shift(n, fill_value=fill_value))

    def with_row_index(self, name: str = "index", offset: int = 0) -> T:
        return self._of(columns.with_row_index(self.node, name, offset))

    # Rows

    def filter(self, *predicates: Any, **constraints: Any) -> T:
        return self._of(columns.filtered(self.node, columns.predicates(predicates, constraints)))

    def remove(self, *predicates: Any, **constraints: Any) -> T:
        every = pl.all_horizontal(columns.predicates(predicates, constraints) or True)
        return self.filter(every.ne_missing(True))

    def drop_nulls(self, subset: Any = None) -> T:
        return self._of(columns.drop_nulls(self.node, subset))

    def drop_nans(self, subset: Any = None) -> T:
        among = [e.polars.meta.as_selector() & cs.float() for e in chosen(subset, "drop_nans")]
        return self.remove(pl.any_horizontal(False, *(some.is_nan() for some in among)))

    def unique(self, subset: Any = None, *, keep: str = "any", maintain_order: bool = False) -> T:
        keys = frozen(parse([pl.all() if subset is None else subset]))
        return self._of(rows.unique(self.node, keys, keep, maintain_order))

    def sort(
        self,
        by: Any,
        *more_by: Any,
        descending: Flags = False,
        nulls_last: Flags = False,
        within_chunks: bool = False,
        maintain_order: bool = True,
        multithreaded: bool = True,
    ) -> T:
        """It is always stable. `within_chunks` sorts each chunk where it lies."""
        if more_by and all(isinstance(flag, bool) for flag in _flat(more_by)):
            descending, within_chunks = (*more_by, within_chunks)[:2]
            more_by = ()
        keys = self._named(parse_keys([by, *more_by]))
        return self._of(rows.sort(self.node, keys, descending, nulls_last, within_chunks))

    def top_k(self, k: int, *, by: Any, reverse: Flags = False) -> T:
        """In order. Of rows that tie, the earlier win."""
        return self._of(rows.top_k(self.node, k, self._named(parse([by])), reverse, largest=True))

    def bottom_k(self, k: int, *, by: Any, reverse: Flags = False) -> T:
        """In order. Of rows that tie, the earlier win."""
        return self._of(rows.top_k(self.node, k, self._named(parse([by])), reverse, largest=False))

    def reverse(self) -> T:
        node, position = columns.positioned(self.node, "reverse")
        return self._of(
            columns.without(rows.sort(node, [column(position)], True, False), [position])
        )

    def head(self, n: int = 5) -> T:
        return self._of(limit(self.node, n))

    limit = head

    def tail(self, n: int = 5) -> T:
        return self.slice(-check_count(n, "tail"), n)

    def slice(self, offset: int, length: int | None = None) -> T:
        return self._of(rows.sliced(self.node, offset, length))

    def first(self) -> T:
        return self.head(1)

    def last(self) -> T:
        return self.tail(1)

    # Groups

    def group_by(self, *by: Any, maintain_order: bool = False, **named_by: Any) -> GroupBy[T]:
        """With no keys, the whole table is one group."""
        return GroupBy(self._of, self.node, self._named(parse(by, named_by)), maintain_order)

    def group_by_dynamic(
        self,
        index_column: Any,
        *,
        every: Any,
        period: Any = None,
        offset: Any = None,
        include_boundaries: bool = False,
        closed: str = "left",
        label: str = "left",
        group_by: Any = None,
        start_by: str = "window",
    ) -> DynamicGroupBy[T]:
        """The rows need not be sorted."""
        options = {"every": every, "period": period, "offset": offset, "closed": closed}
        options |= {"label": label, "start_by": start_by, "include_boundaries": include_boundaries}
        time, *keys = self._named(parse([index_column, () if group_by is None else group_by]))
        return DynamicGroupBy(self._of, self.node, time, keys, options)

    def sum(self) -> T:
        return self._each(cs.numeric() | cs.boolean() | cs.duration(), pl.Expr.sum)

    def mean(self) -> T:
        return self._each(cs.numeric() | cs.boolean() | cs.temporal(), pl.Expr.mean)

    def median(self) -> T:
        return self._each(cs.numeric() | cs.boolean() | cs.temporal(), pl.Expr.median)

    def quantile(self, quantile: float, interpolation: Any = "nearest") -> T:
        return self._each(
            cs.numeric() | cs.temporal(), lambda e: e.quantile(quantile, interpolation)
        )

    def std(self, ddof: int = 1) -> T:
        return self._each(cs.numeric() | cs.boolean(), lambda e: e.std(ddof))

    def var(self, ddof: int = 1) -> T:
        return self._each(cs.numeric() | cs.boolean(), lambda e: e.var(ddof))

    def min(self) -> T:
        return self.select(pl.all().min())

    def max(self) -> T:
        return self.select(pl.all().max())

    def null_count(self) -> T:
        return self.select(pl.all().null_count())

    def describe(
        self, percentiles: Any = (0.25, 0.5, 0.75), *, interpolation: Any = "nearest"
    ) -> pl.DataFrame:
        """It runs a job."""
        # Polars' own needs no more of a LazyFrame than its schema, `select` and `collect`.
        return pl.LazyFrame.describe(self, percentiles, interpolation=interpolation)  # type: ignore[arg-type]

    # Joins

    def join_where(
        self, other: T, *predicates: Any, how: str = "inner", suffix: str = "_right"
    ) -> T:
        sides = self.node, node_of(other, "join_where")
        return self._of(joins.join_where(sides, parse(predicates), how, suffix))

    def join_asof(
        self,
        other: T,
        *,
        left_on: Any = None,
        right_on: Any = None,
        on: Any = None,
        by_left: Any = None,
        by_right: Any = None,
        by: Any = None,
        strategy: str = "backward",
        suffix: str = "_right",
        tolerance: Any = None,
        coalesce: bool = True,
        allow_exact_matches: bool = True,
        check_sortedness: object = None,
        allow_parallel: object = None,
        force_parallel: object = None,
    ) -> T:
        """Neither side need be sorted."""
        right = node_of(other, "join_asof")
        node = joins.join_asof(
            (self.node, right),
            self._join_keys(right, on, left_on, right_on, "join_asof"),
            (by_left, by_right) if by is None else (by, by),
            suffix,
            strategy=strategy,
            tolerance=tolerance,
            coalesce=coalesce,
            allow_exact_matches=allow_exact_matches,
        )
        return self._of(node)

    # Shapes

    def explode(
        self, columns: Any, *more_columns: Any, empty_as_null: bool = False, keep_nulls: bool = True
    ) -> T:
        options = {"empty_as_null": empty_as_null, "keep_nulls": keep_nulls}
        return self._of(reshaping.explode(self.node, parse([columns, *more_columns]), **options))

    def unnest(self, columns: Any = None, *more_columns: Any, separator: str | None = None) -> T:
        structs = parse([cs.struct() if columns is None else columns, *more_columns])
        return self._of(reshaping.unnest(self.node, structs, separator))

    def unpivot(
        self,
        on: Any = None,
        *,
        index: Any = None,
        variable_name: str | None = None,
        value_name: str | None = None,
    ) -> T:
        names = {"variable_name": variable_name, "value_name": value_name}
        return self._of(reshaping.unpivot(self.node, on, index, **names))

    def pivot(
        self,
        on: Any,
        on_columns: Any = None,
        *,
        index: Any = None,
        values: Any = None,
        aggregate_function: Any = None,
        maintain_order: bool = False,
        sort_columns: bool = False,
        separator: str = "_",
        column_naming: str = "auto",
    ) -> T:
        """Without `on_columns`, it runs a job to find them."""
        if index is None and values is None:
            raise UsageError("pivot needs index=, values= or both.")
        on, index, values = (None if c is None else self._names(c) for c in (on, index, values))
        if index is None or values is None:
            rest = [name for name in self.schema if name not in (*on, *(index or values or ()))]
            index, values = (rest, values) if index is None else (index, rest)
        if on_columns is None:
            found = self.select(map(exactly, on)).unique(maintain_order=True)
            on_columns = reshaping.few(
                found.head(reshaping.MOST_COLUMNS + 1).collect(), sort_columns
            )
        naming: dict[str, Any] = {"separator": separator, "column_naming": column_naming}
        arguments = on, on_columns, index, values, aggregate_function, maintain_order
        return self._of(reshaping.pivot(self.node, *arguments, **naming))

    # The table itself

    def collect_schema(self) -> pl.Schema:
        """Where the types depend on the data, this runs a job to find them."""
        return self.schema

    @property
    def columns(self) -> list[str]:
        return self.schema.names()

    @property
    def dtypes(self) -> list[pl.DataType]:
        return self.schema.dtypes()

    @property
    def width(self) -> int:
        return len(self.schema)

    def pipe(self, function: Callable[..., U], *args: Any, **kwargs: Any) -> U:
        return function(self, *args, **kwargs)

    def lazy(self) -> Self:
        return self

    clone = cache = lazy

    def set_sorted(
        self, column: str, *more: str, descending: Flags = False, nulls_last: Flags = False
    ) -> Self:
        """No step here needs to be told."""
        return self

    def _named(self, keys: Sequence[pl.Expr]) -> tuple[Expression, ...]:
        """A selector among them needs the schema now."""
        each = frozen(keys)
        with polars_errors("keys"):
            return each if all(e.name is not None for e in each) else expanded(each, self.schema)

    def _join_keys(
        self, other: Node, on: Any, left_on: Any, right_on: Any, verb: str
    ) -> list[tuple[Expression, ...]]:
        """Each side's, which may be none."""
        given = (on, on) if left_on is None and right_on is None else (left_on, right_on)
        if not all(
            isinstance(key, str | pl.Expr) for key in _flat([g for g in given if g is not None])
        ):
            raise UsageError(f"{verb}'s keys are names of columns, or expressions.")
        tables: list[LazyFrameVerbs[T]] = [self, self._of(other)]
        sides = zip(tables, given, strict=True)
        left, right = (() if g is None else table._named(parse_keys([g])) for table, g in sides)
        if (
            (on is not None and given[0] is not on)
            or len(left) != len(right)
            or (given[0] is not None and not left)
        ):
            raise UsageError(f"{verb} takes on=, or else left_on= and right_on= of one length.")
        return [left, right]

    def _names(self, selection: Any) -> list[str]:
        return [e.name or "" for e in self._named([e.polars for e in chosen(selection, "pivot")])]

    def _each(self, fitting: cs.Selector, aggregate: Callable[[pl.Expr], pl.Expr]) -> T:
        """A column of another type gives a null."""
        schema = self.schema
        fits = cs.expand_selector(schema, fitting)
        return self.select(
            aggregate(exactly(name))
            if name in fits
            else pl.when(pl.len() < 0).then(pl.lit(None, dtype)).alias(name)
            for name, dtype in schema.items()
        )


def node_of(table: object, role: str) -> Node:
    return table.node if isinstance(table, LazyFrameVerbs) else frame_node(table, role)


def _flat(values: Sequence[Any]) -> list[Any]:
    return [item for v in values for item in (v if isinstance(v, list | tuple) else [v])]
