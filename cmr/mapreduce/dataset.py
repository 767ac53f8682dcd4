"""A dataset: lazy steps over Python records. `collect`, `count` and `write_*` each run one job."""

import os
import shlex
from collections.abc import (
    AsyncIterable,
    Awaitable,
    Callable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from functools import partial
from itertools import islice
from typing import Any, Generic, TypeVar, Unpack, overload

from cmr.client import actions, notebook
from cmr.client.job import Job
from cmr.connectors.custom import CustomWriter, capture
from cmr.connectors.interfaces import Sink, Writer
from cmr.connectors.named_files import FilesWriter
from cmr.connectors.queue import QueueWriter, check_name
from cmr.errors import UsageError
from cmr.execute import command, expensive, records
from cmr.formats.writing import jsonl_format, text_format
from cmr.mapreduce import arranging
from cmr.mapreduce.round import Round
from cmr.plan.checkpoints import checkpoint
from cmr.plan.nodes import Apply, Node, Write, limit, repartitioned, union
from cmr.plan.outputs import FileOptions, TableFileOptions, file_output
from cmr.services.routing import absolute
from cmr.shipping.capture import capture_function
from cmr.task.options import Options, call_options
from cmr.task.results import from_pieces
from cmr.task.sizing import check_count, check_partitions

T_co = TypeVar("T_co", covariant=True)
U = TypeVar("U")
Folder = str | os.PathLike[str]
Several = Iterable[U] | AsyncIterable[U] | Awaitable[Iterable[U]]


class Dataset(Generic[T_co]):
    """A lazy sequence of Python records."""

    def __init__(self, node: Node) -> None:
        self.node = node

    @overload
    def map(
        self, fn: Callable[[T_co], Awaitable[U]], **options: Unpack[Options]
    ) -> "Dataset[U]": ...
    @overload
    def map(self, fn: Callable[[T_co], U], **options: Unpack[Options]) -> "Dataset[U]": ...
    def map(self, fn: Callable[[T_co], Any], **options: Unpack[Options]) -> "Dataset[Any]":
        """One record for each record."""
        return self._apply("map", records.mapped, fn, options)

    def flat_map(
        self, fn: Callable[[T_co], Several[U]], **options: Unpack[Options]
    ) -> "Dataset[U]":
        """Any number of records for each record."""
        return self._apply("flat_map", records.flat_mapped, fn, options)

    def filter(self, fn: Callable[[T_co], object], **options: Unpack[Options]) -> "Dataset[T_co]":
        """The records for which `fn` is true."""
        return self._apply("filter", records.filtered, fn, options)

    def map_batches(
        self,
        fn: Callable[[list[T_co]], Several[U]],
        batch_size: int = 1024,
        **options: Unpack[Options],
    ) -> "Dataset[U]":
        """`fn(records)` returns or yields any number. Only a task's last batch is short."""
        size = check_count(batch_size, "batch_size", 1)
        calls = call_options("map_batches", fn, options)
        captured = capture_function(fn, "map_batches's argument", may_await=True)
        step = partial(expensive.in_batches, size, calls)
        return Dataset(Apply((self.node,), "map_batches", step, captured, calls, bool(calls), size))

    def map_command(self, argv: Sequence[str]) -> "Dataset[str]":
        """The lines that a program prints, when it is given a task's records as lines."""
        words = command.check_command(argv)
        step = partial(command.through, words)
        return Dataset(
            Apply((self.node,), f"map_command {shlex.join(words)}", step, runs_a_program=True)
        )

    def union(self, other: "Dataset[U]") -> "Dataset[T_co | U]":
        """These records, and then the other's."""
        if not isinstance(other, Dataset):
            raise UsageError(f"union takes a dataset, not a {type(other).__name__}.")
        return Dataset(union([self.node, other.node]))

    def map_reduce(
        self,
        mapper: Callable[[T_co], Iterable[tuple[Any, Any]]],
        reducer: Callable[[Any, Iterator[Any]], Iterable[Any]] | None = None,
        *,
        combiner: Callable[[list[Any]], Any] | None = None,
        partitions: int | None = None,
        partitioner: Callable[[Any, int], int] | None = None,
        sort_values_by: Callable[[Any], Any] | None = None,
    ) -> "Dataset[Any]":
        """One round of MapReduce.

        `mapper(record)` yields `(key, value)` pairs. `reducer(key, values)` gets a key's values in
        input order, or in that of `sort_values_by(value)`, and yields records. `combiner(values)`
        returns one value, and may be given its own results. With no reducer, the records are
        `(key, combined value)`.
        """
        if reducer is None and combiner is None:
            raise UsageError("map_reduce needs a reducer, a combiner such as sum, or both.")
        if reducer in list[object]((sum, min, max)):
            raise UsageError("A reducer takes (key, values). Pass sum, min or max as combiner=.")
        if sort_values_by is not None and combiner is not None:
            raise UsageError("sort_values_by cannot go with a combiner, which leaves one value.")
        check_partitions(partitions, "partitions")
        optional = {"reducer": reducer, "combiner": combiner, "partitioner": partitioner}
        optional["sort_values_by"] = sort_values_by
        captured: dict[str, Any] = {
            role: None if function is None else capture_function(function, role)
            for role, function in optional.items()
        }
        mapping = capture_function(mapper, "mapper")
        return Dataset(Round((self.node,), mapping, partitions=partitions, **captured))

    def head(self, n: int) -> "Dataset[T_co]":
        """The first `n` records."""
        return Dataset(limit(self.node, n))

    def distinct(self) -> "Dataset[T_co]":
        """The first of each set of equal records, in no set order."""
        pairs = self.map_reduce(arranging.keyed_by_itself, combiner=arranging.first)
        return pairs.map(arranging.record_of)

    def sample(
        self, n: int | None = None, *, fraction: float | None = None, seed: int | None = None
    ) -> "Dataset[T_co]":
        """`n` records in random order, or each record with a chance of `fraction`."""
        return Dataset(arranging.sampled(self.node, n, fraction, seed))

    def shuffle(self, seed: int | None = None) -> "Dataset[T_co]":
        """The records in random order."""
        return Dataset(arranging.shuffled(self.node, seed))

    def repartition(self, n: int) -> "Dataset[T_co]":
        """The same records in the same order, in `n` parts of even length."""
        return Dataset(repartitioned(self.node, n))

    def checkpoint(self, name: str) -> "Dataset[T_co]":
        """The same records, kept for later jobs while their steps, code and inputs are the same."""
        return Dataset(checkpoint(self.node, name))

    def iter_batches(self, batch_size: int = 1024) -> Iterator[list[T_co]]:
        """Run a job, and yield its records in order, as lists. Only the last may be short."""
        return _batches(self.node, check_count(batch_size, "iter_batches", 1))

    def collect(self) -> list[T_co]:
        """Run a job, and return its records."""
        with actions.collected(self.node) as (_, _, pieces):
            return list(from_pieces(pieces))

    def count(self) -> int:
        """Run a job, and return the number of its records."""
        return actions.count(self.node)

    def explain(self) -> str:
        """The plan and the stages that `collect` would run."""
        return actions.explain(self.node)

    def write(self, sink: Sink, *, wait: bool = True) -> Job:
        """Give the records, in lists, to a `Sink` of your own."""
        return self._write(CustomWriter(capture(sink, Sink, "write"), tabular=False), wait)

    def write_jsonl(
        self,
        dest: Folder,
        *,
        wait: bool = True,
        compression: str | None = None,
        **options: Unpack[FileOptions],
    ) -> Job:
        """Write one JSON value to a line, in a folder of ordered part files or in one file."""
        output = file_output(self.node, dest, jsonl_format, compression, **options)
        return actions.write(output, wait=wait)

    def write_text(
        self,
        dest: Folder,
        *,
        wait: bool = True,
        compression: str | None = None,
        **options: Unpack[FileOptions],
    ) -> Job:
        """Write one record to a line, with a tab between the items of a pair."""
        output = file_output(self.node, dest, text_format, compression, **options)
        return actions.write(output, wait=wait)

    def write_parquet(
        self,
        dest: Folder,
        schema: Mapping[str, Any] | None = None,
        *,
        wait: bool = True,
        compression: str | None = "zstd",
        **options: Unpack[TableFileOptions],
    ) -> Job:
        """Write records such as dicts or dataclasses as the rows of Parquet files."""
        from cmr.formats.table_writing import parquet_format  # These import Polars.
        from cmr.plan.tables import from_records

        rows = from_records(self.node, schema)
        output = file_output(rows, dest, parquet_format, compression, **options)
        return actions.write(output, wait=wait)

    def write_queue(self, name: str, *, overwrite: bool = False, wait: bool = True) -> Job:
        """Send the records as JSON to an output queue, for `read_queue` or any SQS client."""
        return self._write(QueueWriter(check_name(name), overwrite), wait)

    def write_files(self, dest: Folder, *, overwrite: bool = False, wait: bool = True) -> Job:
        """Write each `(relative path, bytes)` as a file under `dest`."""
        return self._write(FilesWriter(absolute(dest), overwrite), wait)

    def _repr_html_(self) -> str:
        return notebook.plan_as_html("dataset", self.explain)

    def __iter__(self) -> Iterator[T_co]:
        raise UsageError(
            "A dataset is lazy. Call .collect() for its records, or .head(n).collect()."
        )

    def __reduce__(self) -> Any:
        raise TypeError("a dataset cannot be used inside a function. Collect it first")

    def _apply(
        self, verb: str, step: Callable[..., Iterator[Any]], fn: Any, options: Options
    ) -> "Dataset[Any]":
        captured = capture_function(fn, f"{verb}'s argument", may_await=True)
        if calls := call_options(verb, fn, options):
            step = partial(expensive.overlapped, verb, calls)
        return Dataset(Apply((self.node,), verb, step, captured, calls, bool(calls)))

    def _write(self, writer: Writer, wait: bool) -> Job:
        return actions.write(Write((self.node,), writer), wait=wait)


def _batches(node: Node, size: int) -> Iterator[list[Any]]:
    with actions.collected(node, at_once=False) as (_, _, pieces):
        records = from_pieces(pieces)
        yield from iter(lambda: list(islice(records, size)), [])
