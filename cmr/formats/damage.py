"""A file whose container cannot be read, as opposed to one with a bad record in it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from cmr.errors import DataError

T = TypeVar("T")


class DamagedError(DataError):
    """Its compression, or its Parquet footer or pages. The message names the file."""


@contextmanager
def suggesting_a_skip() -> Iterator[None]:
    """For the readers that have the option. A stored table does not."""
    try:
        yield
    except DamagedError as error:
        raise DataError(
            f"{str(error).rstrip('.')}. To leave such files out, pass skip_damaged_files=True."
        ) from None


def suggesting_a_skip_in(items: Iterator[T]) -> Iterator[T]:
    with suggesting_a_skip():
        yield from items
