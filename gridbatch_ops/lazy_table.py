"""A table: lazy operators over rows. `collect`, `count`, `save` and `write_*` each run one job."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import reduce
from operator import or_
from typing import Any, Literal, overload

import polars as pl

from cmr.client import actions, notebook, submit
from cmr.client.job import Job
from cmr.connectors.custom import CustomWriter, capture
from cmr.connectors.folder import FolderWriter
from cmr.connectors.interfaces import Sink
from cmr.errors import UsageError
from cmr.execute.frame_chunks import schema_of
from cmr.formats.table_writing import csv_format, parquet_format, table_jsonl_format
from cmr.formats.writing import Format
from cmr.frames.batches import decode
from cmr.frames.checks import names_of
from cmr.frames.expressions import Expression
from cmr.frames.records import all_records
from cmr.frames.schemas import conform
from cmr.frames.sorting import Order
from cmr.lowering.compiler import resolve
from cmr.mapreduce.dataset import Dataset, Folder
from cmr.plan.joins import JoinType
from cmr.plan.nodes import Apply, Node, Write, limit, union
from cmr.plan.projections import Filter, Rename, Select, WithColumns
from cmr.plan.tables import Call, Output, Repartition, Sort, UserFunction
from cmr.shuffle.index import Index
from cmr.task.sizing import check_partitions
from gridbatch_ops.operators import saving
from gridbatch_ops.operators.distribute import new_index
from gridbatch_ops.operators.functions import join_type, joined, optional_function, user_function
from gridbatch_ops.operators.native import aggregated, parse, row_by_row
from gridbatch_ops.operators.neighbor import Neighbor
from gridbatch_ops.operators.recurse import Recurse

Columns = str | Sequence[str]
Fn = Callable[..., Any]
Schema = Mapping[str, Any]
How = Literal["inner", "left", "right", "full", "semi", "anti"]


class Table:
    """Operators that take `fn` also take `batch`, `outputs` and `schema`.

    A record is a dict. `fn` returns one, returns `None`, or yields any number. With `batch=True`
    it takes frames, lined up row by row, and returns a frame. With `outputs` it emits
    `(name, record)`, and the operator returns a table for each name. `schema` states the types
    of what it emits, which otherwise come from all that it emitted.
    """

    def __init__(self, node: Node) -> None:
        self.node = node

    @overload
    def map(self, fn: Fn, *, batch: bool = ..., schema: Schema | None = ...) -> "Table": ...
    @overload
    def map(
        self, fn: Fn, *, outputs: Sequence[str], batch: bool = ..., schema: Schema | None = ...
    ) -> tuple["Table", ...]: ...
    def map(
        self,
        fn: Fn,
        *,
        batch: bool = False,
        outputs: Sequence[str] | None = None,
        schema: Schema | None = None,
    ) -> Any:
        """`fn(record)` for each row, in order."""
        function = user_function(fn, batch, outputs, schema)
        return _tables(Call((self.node,), function), function)

    def distribute(
        self,
        by: Columns | None = None,
        chunks: int | None = None,
        partitioner: Callable[[Any, int], Any] | None = None,
        like: "Table | None" = None,
    ) -> "Table":
        """An indexed table: rows with equal keys share a chunk, in their present order."""
        if like is None:
            check_partitions(chunks, "chunks")
            return Table(Repartition((self.node,), new_index(by, chunks or 0, partitioner)))
        index = _table(like, "like=").index
        if index is None or chunks or partitioner:
            raise UsageError("like= takes an indexed table, in place of chunks= and partitioner=.")
        columns = index.columns if by is None else names_of(by, "by")
        if len(columns) != len(index.columns):
            raise UsageError(f"like= is indexed by {index}, which {columns} cannot stand for.")
        return Table(Repartition((self.node,), index.changed(columns=columns)))

    def join(
        self,
        other: "Table",
        fn: Fn | None = None,
        *,
        on: Columns | None = None,
        left_on: Columns | None = None,
        right_on: Columns | None = None,
        how: How = "inner",
        together: bool = True,
        batch: bool = False,
        outputs: Sequence[str] | None = None,
        schema: Schema | None = None,
    ) -> Any:
        """`fn(x, y)` for each pair with equal keys, or without `fn` the merged rows.

        Equal keys come out together. `together=False` gives that up, so that a small side can be
        broadcast and the large one need not move.
        """
        if isinstance(fn, str | list):
            raise UsageError(f"join's second argument is a function. Did you mean on={fn!r}?")
        right, function = _table(other, "join").node, optional_function(fn, batch, outputs, schema)
        type = join_type(on, left_on, right_on, how)
        return _tables(joined(self.node, right, type, function, bool(together)), function)

    def cartesian(
        self,
        other: "Table",
        fn: Fn | None = None,
        *,
        batch: bool = False,
        outputs: Sequence[str] | None = None,
        schema: Schema | None = None,
    ) -> Any:
        """`fn(x, y)` once for every pair, in no set order, or without `fn` the merged rows."""
        right = _table(other, "cartesian").node
        function = optional_function(fn, batch, outputs, schema)
        return _tables(joined(self.node, right, JoinType("cross"), function, False), function)

    def recurse(self, fn: Fn, *, batch: bool = False, schema: Schema | None = None) -> "Table":
        """One row, from an associative `fn(a, b)`. With `batch=True`, `fn(frame)` shrinks rows."""
        return Table(Recurse((self.node,), user_function(fn, batch, None, schema)))

    def neighbor(
        self,
        k: int,
        fn: Fn,
        *,
        batch: bool = False,
        outputs: Sequence[str] | None = None,
        schema: Schema | None = None,
    ) -> Any:
        """`fn(r1, ..., rk)` for each window of k neighbouring rows, across chunk edges too."""
        check_partitions(0 if k is None else k, "k")
        function = user_function(fn, batch, outputs, schema)
        return _tables(Neighbor((self.node,), function, k), function)

    def select(self, *exprs: Any, **named_exprs: Any) -> "Table":
        """As on a LazyFrame, for expressions that work row by row."""
        return Table(Select((self.node,), row_by_row("select", parse(exprs, named_exprs))))

    def with_columns(self, *exprs: Any, **named_exprs: Any) -> "Table":
        """As on a LazyFrame, for expressions that work row by row."""
        expressions = row_by_row("with_columns", parse(exprs, named_exprs))
        return Table(WithColumns((self.node,), expressions))

    def filter(self, *predicates: Any, **constraints: Any) -> "Table":
        """As on a LazyFrame, for expressions that work row by row."""
        equalities = [pl.col(name) == value for name, value in constraints.items()]
        return Table(
            Filter((self.node,), row_by_row("filter", [*parse(predicates, {}), *equalities]))
        )

    def rename(self, mapping: Mapping[str, str]) -> "Table":
        """Rename columns, from each key to its value."""
        if not isinstance(mapping, Mapping):
            raise UsageError("rename takes a dict of old names to new ones.")
        return Table(Rename((self.node,), tuple(mapping.items())))

    def drop(self, *columns: Columns | pl.Expr) -> "Table":
        """Without those columns."""
        selections = parse(columns, {})
        names = [Expression.of(selection).copies for selection in selections]
        if None not in names:
            return Table(Rename((self.node,), tuple((name or "", None) for name in names)))
        return self.select(~reduce(or_, (selection.meta.as_selector() for selection in selections)))

    def union(self, *others: "Table") -> "Table":
        """These rows, and then the others'. Columns are matched by name."""
        return Table(union([self.node, *(_table(t, "union").node for t in others)]))

    def head(self, n: int = 5) -> "Table":
        """The first `n` rows."""
        return Table(limit(self.node, n))

    def group_by(self, *keys: Any, **named_keys: Any) -> "Groups":
        """Follow with `agg`. With no keys, the whole table is one group."""
        expressions = row_by_row("group_by", parse(keys, named_keys))
        if any(expression.name is None for expression in expressions):
            raise UsageError("group_by takes each key by itself, not a selector of several.")
        return Groups(self.node, expressions)

    def sort(
        self, by: Columns, descending: bool | Sequence[bool] = False, within_chunks: bool = False
    ) -> "Table":
        """A stable sort, with nulls first: of the whole table, or of each chunk where it lies."""
        columns = names_of(by, "sort")
        flags = (descending,) * len(columns) if isinstance(descending, bool) else tuple(descending)
        if len(flags) != len(columns) or not all(isinstance(flag, bool) for flag in flags):
            raise UsageError("sort takes its columns as one list, and descending= for all or each.")
        return Table(Sort((self.node,), Order(columns, flags), within_chunks))

    def to_dataset(self) -> Dataset[dict[str, Any]]:
        """The rows as `cmr` records, within the same job."""
        return Dataset(Apply((self.node,), "turn rows into records", all_records))

    @property
    def schema(self) -> pl.Schema:
        """The column types. Where they depend on the data, this runs a job to find them."""
        (resolved,) = resolve([self.node], submit.new_submission(to_run=False))
        return pl.Schema(resolved.schema) if resolved.schema else self.head(0).collect().schema

    @property
    def index(self) -> Index | None:
        """How the rows are laid out in chunks, or `None` for a plain table."""
        return actions.rehearse(self.node).stages.index

    def collect(self) -> pl.DataFrame:
        """Run a job, and return the rows."""
        with actions.collected(self.node) as (results, output, pieces):
            schema = schema_of(results, output)
            return pl.concat([schema.to_frame(), *(conform(decode(p), schema) for p in pieces)])

    def count(self) -> int:
        """Run a job, and return the number of rows."""
        return actions.count(self.node)

    def explain(self) -> str:
        """The plan after the rules, the stages that `collect` would run, and what moves."""
        return actions.explain(self.node)

    def save(self, name: str, *, overwrite: bool = False, wait: bool = True) -> Job:
        """Store it in the workspace, with its index, in one atomic step."""
        return actions.write(*saving.saves({name: self.node}, overwrite), wait=wait)

    def write(self, sink: Sink, *, wait: bool = True) -> Job:
        """Give the rows, as frames, to a `cmr.Sink` of your own."""
        writer = CustomWriter(capture(sink, Sink, "write"), tabular=True)
        return actions.write(Write((self.node,), writer), wait=wait)

    def write_parquet(
        self,
        dest: Folder,
        *,
        overwrite: bool = False,
        wait: bool = True,
        compression: str | None = "zstd",
    ) -> Job:
        """Write a folder of ordered Parquet files."""
        return _write({dest: self.node}, parquet_format(compression), overwrite, wait)

    def write_csv(
        self,
        dest: Folder,
        *,
        overwrite: bool = False,
        wait: bool = True,
        compression: str | None = None,
        separator: str = ",",
    ) -> Job:
        """Write a folder of ordered CSV files, each with a header."""
        return _write({dest: self.node}, csv_format(compression, separator), overwrite, wait)

    def write_jsonl(
        self,
        dest: Folder,
        *,
        overwrite: bool = False,
        wait: bool = True,
        compression: str | None = None,
    ) -> Job:
        """Write a folder of ordered JSON Lines files."""
        return _write({dest: self.node}, table_jsonl_format(compression), overwrite, wait)

    def _repr_html_(self) -> str:
        return notebook.plan_as_html("table", self.explain)

    def __iter__(self) -> Iterator[Any]:
        raise UsageError("A table is lazy. Call .collect() for its rows, or .head(n).collect().")

    def __reduce__(self) -> Any:
        raise TypeError("a table cannot be used inside a function. Join it, or collect it first")


class Groups:
    def __init__(self, node: Node, keys: Sequence[Expression]) -> None:
        self._node, self._keys = node, keys

    def agg(self, *aggs: Any, **named_aggs: Any) -> Table:
        """One row for each group, in no set order, from any Polars aggregations."""
        expressions = parse(aggs, named_aggs)
        if not (expressions or self._keys):
            raise UsageError("group_by().agg() needs a key or an aggregation.")
        return Table(aggregated(self._node, self._keys, expressions))


def save(tables: Mapping[str, Table], *, overwrite: bool = False, wait: bool = True) -> Job:
    """Store several tables from one job. A step that they share runs once."""
    return actions.write(*saving.saves(_nodes(tables, "save"), overwrite), wait=wait)


def write_parquet(
    tables: Mapping[Any, Table],
    *,
    overwrite: bool = False,
    wait: bool = True,
    compression: str | None = "zstd",
) -> Job:
    """Write several tables, each to its folder, from one job."""
    return _write(_nodes(tables, "write_parquet"), parquet_format(compression), overwrite, wait)


def _nodes(tables: Mapping[Any, Table], role: str) -> dict[Any, Node]:
    if not isinstance(tables, Mapping) or not tables:
        raise UsageError(f"{role} takes a dict of one or more tables.")
    return {name: _table(table, role).node for name, table in tables.items()}


def _table(value: object, role: str) -> Table:
    if not isinstance(value, Table):
        raise UsageError(f"{role} takes a table, not a {type(value).__name__}. See gb.from_frame.")
    return value


def _write(tables: Mapping[Any, Node], format: Format, overwrite: bool, wait: bool) -> Job:
    writers = (FolderWriter.of(folder, format, overwrite=overwrite) for folder in tables)
    return actions.write(*map(Write, zip(tables.values()), writers), wait=wait)


def _tables(node: Node, function: UserFunction | None) -> Table | tuple[Table, ...]:
    if function and function.named:
        return tuple(Table(Output((node,), function, name)) for name in function.outputs)
    return Table(node)
