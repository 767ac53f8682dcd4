"""A table: lazy operators over rows. `collect`, `count`, `save` and `write_*` each run one job."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NoReturn, TypeVar, Unpack, cast, overload

import polars as pl

from cmr.client import actions, notebook, submit
from cmr.client.job import Job
from cmr.connectors.custom import CustomWriter, capture
from cmr.connectors.interfaces import Sink
from cmr.errors import UsageError
from cmr.execute.frame_chunks import frames_of, in_one_frame
from cmr.formats.table_writing import csv_format, parquet_format, table_jsonl_format
from cmr.frames.batches import of_height
from cmr.frames.checks import names_of
from cmr.frames.records import all_records
from cmr.lowering.compiler import resolve
from cmr.mapreduce.dataset import Dataset, Folder
from cmr.plan import sampling
from cmr.plan.checkpoints import checkpoint
from cmr.plan.joins import JoinType
from cmr.plan.nodes import Apply, Node, Write, repartitioned, union
from cmr.plan.outputs import TableFileOptions, file_output
from cmr.plan.tables import Call, Output, Repartition, UserFunction
from cmr.shuffle.index import Index
from cmr.task.options import Options, call_options
from cmr.task.sizing import check_count, check_partitions
from gridbatch_ops.operators import saving
from gridbatch_ops.operators.distribute import new_index
from gridbatch_ops.operators.functions import in_batches_of, optional_function, user_function
from gridbatch_ops.operators.neighbor import Neighbor
from gridbatch_ops.operators.recurse import Recurse
from gridbatch_ops.polars_methods import LazyFrameVerbs, node_of
from gridbatch_ops.verbs import joins
from gridbatch_ops.verbs.concat import concat as concatenated
from gridbatch_ops.verbs.hints import MissingCallError

if TYPE_CHECKING:
    from cmr.lake.tables import TableLocation

Columns = str | Sequence[str]
Rows = TypeVar("Rows", "Table", pl.LazyFrame)
Fn = Callable[..., Any]
Schema = Mapping[str, Any]
How = Literal["inner", "left", "right", "full", "semi", "anti", "cross"]


class Table(LazyFrameVerbs["Table"]):
    """Operators that take `fn` also take `batch`, `outputs` and `schema`.

    A record is a dict. `fn` returns one, returns `None`, or yields any number. With `batch=True`
    it takes frames, lined up row by row, and returns a frame. With `outputs` it emits
    `(name, record)`, and the operator returns a table for each name. `schema` states the types
    of what it emits, which otherwise come from all that it emitted.
    """

    def __init__(self, node: Node) -> None:
        self.node = node

    def _of(self, node: Node) -> "Table":
        return Table(node)

    @overload
    def map(self, fn: Fn, *, outputs: None = ..., **options: Any) -> "Table": ...
    @overload
    def map(self, fn: Fn, *, outputs: Sequence[str], **options: Any) -> tuple["Table", ...]: ...
    def map(  # type: ignore[misc]
        self,
        fn: Fn,
        *,
        batch: bool = False,
        outputs: Sequence[str] | None = None,
        schema: Schema | None = None,
        batch_size: int | None = None,
        batch_format: str | None = None,
        **calls: Unpack[Options],
    ) -> Any:
        """`fn(record)` for each row, in order. It may be an `async def`."""
        options = call_options("map", fn, calls)
        function = user_function(fn, batch, outputs, schema, may_await=True)
        function = replace(in_batches_of(function, batch_size, batch_format), options=options)
        return _tables(Call((self.node,), function, ends_stage=bool(options)), function)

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
        index = like.index if isinstance(like, Table) else None
        if index is None or chunks or partitioner:
            raise UsageError("like= takes an indexed table, in place of chunks= and partitioner=.")
        columns = index.columns if by is None else names_of(by, "by")
        if len(columns) != len(index.columns):
            raise UsageError(f"like= is indexed by {index}, which {columns} cannot stand for.")
        return Table(Repartition((self.node,), index.changed(columns=columns)))

    def join(
        self,
        other: "Table",
        on_or_fn: Any = None,
        how: How = "inner",
        *,
        on: Any = None,
        fn: Fn | None = None,
        left_on: Any = None,
        right_on: Any = None,
        suffix: str = "_right",
        nulls_equal: bool = False,
        coalesce: bool | None = None,
        validate: str = "m:m",
        maintain_order: str | None = None,
        build_side: object = None,
        allow_parallel: object = None,
        force_parallel: object = None,
        together: bool = True,
        batch: bool = False,
        outputs: Sequence[str] | None = None,
        schema: Schema | None = None,
    ) -> Any:
        """The merged rows of each pair with equal keys, or else `fn(x, y)` for each.

        Equal keys come out together. `together=False` gives that up, so that a small side can be
        broadcast and the large one need not move.
        """
        is_fn = callable(on_or_fn) and not isinstance(on_or_fn, pl.Expr)
        if on_or_fn is not None and (fn if is_fn else on) is not None:
            raise UsageError(f"join was given {'fn' if is_fn else 'on'} twice.")
        fn, on = (on_or_fn, on) if is_fn else (fn, on if on_or_fn is None else on_or_fn)
        function = optional_function(fn, batch, outputs, schema)
        right = node_of(other, "join")
        node = joins.join(
            (self.node, right),
            self._join_keys(right, on, left_on, right_on, "join"),
            JoinType(how, suffix=suffix, nulls_equal=bool(nulls_equal)),
            function,
            together=bool(together),
            coalesce=coalesce,
            validate=validate,
            maintain_order=maintain_order,
        )
        return _tables(node, function)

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
        return self.join(other, how="cross", fn=fn, batch=batch, outputs=outputs, schema=schema)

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

    def union(self, *others: "Table") -> "Table":
        """These rows, and then the others'. Columns are matched by name."""
        return Table(union([self.node, *(node_of(other, "union") for other in others)]))

    def sample(
        self, n: int | None = None, *, fraction: float | None = None, seed: int | None = None
    ) -> "Table":
        """`n` rows in random order, or each row with a chance of `fraction`."""
        return Table(sampling.sampled(self.node, n, fraction, seed))

    def shuffle(self, seed: int | None = None) -> "Table":
        """The rows in random order."""
        return Table(sampling.shuffled(self.node, seed))

    def repartition(self, n: int) -> "Table":
        """The same rows in the same order, in `n` parts of even length."""
        return Table(repartitioned(self.node, n))

    def checkpoint(self, name: str) -> "Table":
        """The same rows, kept for later jobs while their steps, code and inputs are the same."""
        return Table(checkpoint(self.node, name))

    def to_dataset(self) -> Dataset[dict[str, Any]]:
        """The rows as `cmr` records, within the same job."""
        return Dataset(Apply((self.node,), "turn rows into records", all_records, keeps_count=True))

    @property
    def schema(self) -> pl.Schema:
        """The column types. Where they depend on the data, this runs a job to find them."""
        (resolved,) = resolve([self.node], submit.new_submission(to_run=False))
        return pl.Schema(resolved.schema) if resolved.schema else self.head(0).collect().schema

    @property
    def index(self) -> Index | None:
        """How the rows are laid out in chunks, or `None` for a plain table."""
        return actions.rehearse(self.node).stages.index

    def collect(self, *, engine: object = None, optimizations: object = None) -> pl.DataFrame:
        """Run a job, and return the rows. Polars' own options change nothing here."""
        with actions.collected(self.node) as found:
            return in_one_frame(frames_of(*found))

    def iter_batches(self, batch_size: int = 65_536) -> Iterator[pl.DataFrame]:
        """Run a job, and yield its rows in order, as frames. Only the last may be short."""
        return _batches(self.node, check_count(batch_size, "iter_batches", 1))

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
        wait: bool = True,
        compression: str | None = "zstd",
        **options: Unpack[TableFileOptions],
    ) -> Job:
        """Write a folder of ordered Parquet files, a folder for each partition, or one file."""
        output = file_output(self.node, dest, parquet_format, compression, **options)
        return actions.write(output, wait=wait)

    def write_csv(
        self,
        dest: Folder,
        *,
        wait: bool = True,
        compression: str | None = None,
        separator: str = ",",
        escape_formulas: bool | None = None,
        **options: Unpack[TableFileOptions],
    ) -> Job:
        """The same as CSV, with a header in each file. A single file has its formulas escaped."""
        escapes = bool(options.get("single_file") if escape_formulas is None else escape_formulas)
        format_of = partial(csv_format, separator=separator, escape_formulas=escapes)
        output = file_output(self.node, dest, format_of, compression, **options)
        return actions.write(output, wait=wait)

    def write_jsonl(
        self,
        dest: Folder,
        *,
        wait: bool = True,
        compression: str | None = None,
        **options: Unpack[TableFileOptions],
    ) -> Job:
        """The same as JSON Lines."""
        output = file_output(self.node, dest, table_jsonl_format, compression, **options)
        return actions.write(output, wait=wait)

    def write_delta(
        self,
        uri: Folder,
        *,
        mode: str | None = None,
        partition_by: Columns | None = None,
        wait: bool = True,
    ) -> Job:
        """Commit the rows to a Delta table, which is created if it is missing.

        `mode` is "append", "overwrite", or "partitions" to replace only those that get rows.
        Without one, the table must be new.
        """
        from cmr.lake.delta.location import DeltaLocation

        keys = () if partition_by in (None, [], ()) else names_of(partition_by, "partition_by")
        return actions.write(self._lake_write(DeltaLocation.of(uri), mode, keys), wait=wait)

    def write_iceberg(self, table: Any, *, mode: str | None = None, wait: bool = True) -> Job:
        """Commit the rows to a PyIceberg table. `mode` is as for `write_delta`."""
        from cmr.lake.iceberg.location import iceberg_location

        job = actions.write(self._lake_write(iceberg_location(table), mode), wait=wait)
        with suppress(Exception):  # The rows are in the table, so this must not look like failure.
            table.refresh()
        return job

    def _lake_write(
        self, location: "TableLocation", mode: str | None, keys: Sequence[str] = ()
    ) -> Write:
        from cmr.lake.writing import schema_now, write_node

        name = str(location).partition(" table ")[2]
        rows = saving.parsed_as(self.node, name, partial(schema_now, location))
        return write_node(rows, location, mode, keys)

    def _repr_html_(self) -> str:
        return notebook.plan_as_html("table", self.explain)

    def __iter__(self) -> NoReturn:
        raise UsageError("A table is lazy. Call .collect() for its rows, or .iter_batches(n).")

    def __len__(self) -> NoReturn:
        raise MissingCallError("A table is lazy. Call .count() for the number of its rows.")

    def __bool__(self) -> bool:
        return True

    def __reduce__(self) -> Any:
        raise TypeError("a table cannot be used inside a function. Join it, or collect it first")


def concat(
    tables: Iterable[Rows], how: Any = "vertical", *, rechunk: bool = False, parallel: bool = True
) -> Rows:
    """As `pl.concat`. LazyFrames are handed to that, so that one function can serve both."""
    if isinstance(tables, Table):
        raise UsageError("concat takes its tables as one list.")
    each: list[Any] = list(tables)
    if each and all(isinstance(item, pl.LazyFrame) for item in each):
        return cast(Rows, pl.concat(each, how=how, rechunk=rechunk, parallel=parallel))
    nodes = [node_of(item, "concat") for item in each]
    table: Any = Table(concatenated(nodes, how, lambda node: Table(node).schema))
    return cast(Rows, table)


def save(tables: Mapping[str, Table], *, overwrite: bool = False, wait: bool = True) -> Job:
    """Store several tables from one job. A step that they share runs once."""
    return actions.write(*saving.saves(_nodes(tables, "save"), overwrite), wait=wait)


def write_parquet(
    tables: Mapping[Any, Table],
    *,
    wait: bool = True,
    compression: str | None = "zstd",
    **options: Unpack[TableFileOptions],
) -> Job:
    """Write several tables, each to its own destination, from one job."""
    each = _nodes(tables, "write_parquet").items()
    outputs = (file_output(rows, to, parquet_format, compression, **options) for to, rows in each)
    return actions.write(*outputs, wait=wait)


def _nodes(tables: Mapping[Any, Table], role: str) -> dict[Any, Node]:
    if not isinstance(tables, Mapping) or not tables:
        raise UsageError(f"{role} takes a dict of one or more tables.")
    return {name: node_of(table, role) for name, table in tables.items()}


def _batches(node: Node, height: int) -> Iterator[pl.DataFrame]:
    with actions.collected(node, at_once=False) as found:
        yield from of_height(frames_of(*found), height)


def _tables(node: Node, function: UserFunction | None) -> Table | tuple[Table, ...]:
    if function and function.named:
        return tuple(Table(Output((node,), function, name)) for name in function.outputs)
    return Table(node)
