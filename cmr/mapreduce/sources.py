"""Where datasets begin. Nothing is listed or read until a job runs."""

from collections.abc import Iterable
from typing import Any, TypeVar

from cmr.formats import files, jsonl, text
from cmr.formats.listing import Paths, patterns
from cmr.mapreduce.dataset import Dataset
from cmr.mapreduce.items import Items
from cmr.mapreduce.nodes import Source
from cmr.mapreduce.queues import QueueSource, check_name

T = TypeVar("T")


def read_text(paths: Paths, encoding: str = "utf-8", errors: str = "strict") -> Dataset[str]:
    """One string for each line, without its ending."""
    wanted = patterns(paths)
    return Dataset(Source(lambda builder: text.lines(builder, wanted, encoding, errors)))


def read_files(paths: Paths) -> Dataset[tuple[str, bytes]]:
    """One `(path, bytes)` for each file, as stored."""
    wanted = patterns(paths)
    return Dataset(Source(lambda builder: files.whole_files(builder, wanted)))


def read_jsonl(paths: Paths, encoding: str = "utf-8") -> Dataset[Any]:
    """One JSON value for each line."""
    wanted = patterns(paths)
    return Dataset(Source(lambda builder: jsonl.values(builder, wanted, encoding)))


def from_items(items: Iterable[T]) -> Dataset[T]:
    """One record for each item, as it is now."""
    return Dataset(Source(Items(items).open))


def read_queue(name: str) -> Dataset[Any]:
    """Each record that a finished job wrote with `write_queue`, once.

    The queue is emptied as the last step of a job that has read all of it.
    """
    return Dataset(QueueSource(check_name(name)))
