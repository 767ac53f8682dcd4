"""Where datasets begin. Nothing is listed or read until a job runs."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, BinaryIO, Literal, TypeVar, overload

from cmr.connectors.custom import CustomRecords, capture
from cmr.connectors.files import Streams, WholeFiles
from cmr.connectors.interfaces import Reader, Source
from cmr.connectors.items import ItemReader, Items
from cmr.connectors.listing import Inputs, Paths
from cmr.connectors.queue import QueueInput, QueueReader, check_name
from cmr.connectors.text import JsonValues, Lines
from cmr.formats.encodings import Encoding
from cmr.mapreduce.dataset import Dataset
from cmr.plan.nodes import Read

T = TypeVar("T")


def read_text(
    paths: Paths,
    encoding: str = "utf-8",
    errors: str = "strict",
    *,
    compression: str | None = None,
    skip_damaged_files: bool = False,
    bookmark: str | None = None,
) -> Dataset[str]:
    """One string for each line, without its ending."""
    stated = Encoding.checked(encoding, errors, compression)
    return _dataset(Lines, Inputs.of(paths, bookmark), stated, bool(skip_damaged_files))


@overload
def read_files(
    paths: Paths, stream: Literal[False] = ..., *, bookmark: str | None = ...
) -> Dataset[tuple[str, bytes]]: ...
@overload
def read_files(
    paths: Paths, stream: Literal[True], *, bookmark: str | None = ...
) -> Dataset[tuple[str, BinaryIO]]: ...
def read_files(paths: Paths, stream: bool = False, *, bookmark: str | None = None) -> Dataset[Any]:
    """One `(path, bytes)` for each file, as stored. With `stream`, a file object of any size."""
    return _dataset(Streams if stream else WholeFiles, Inputs.of(paths, bookmark))


def read_jsonl(
    paths: Paths,
    encoding: str = "utf-8",
    *,
    compression: str | None = None,
    skip_damaged_files: bool = False,
    bookmark: str | None = None,
) -> Dataset[Any]:
    """One JSON value for each line."""
    stated = Encoding.checked(encoding, compression=compression)
    return _dataset(JsonValues, Inputs.of(paths, bookmark), stated, bool(skip_damaged_files))


def from_items(items: Iterable[T]) -> Dataset[T]:
    """One record for each item, as it is now."""
    return _dataset(ItemReader, Items(items))


def read_queue(name: str) -> Dataset[Any]:
    """Each record that a finished job wrote with `write_queue`, once.

    The queue is emptied as the last step of a job that has read all of it.
    """
    return _dataset(QueueReader, QueueInput(check_name(name)))


def read(source: Source) -> Dataset[Any]:
    """The records of a `Source` of your own."""
    return _dataset(CustomRecords, capture(source, Source, "read"))


def _dataset(reader: Callable[..., Reader], *arguments: Hashable) -> Dataset[Any]:
    return Dataset(Read((), reader, arguments))
