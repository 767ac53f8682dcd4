"""What reading and writing ask of a table format."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from importlib.util import find_spec
from typing import Any, ClassVar, Literal, NamedTuple

import polars as pl

from cmr.connectors.submission import Submission
from cmr.errors import UsageError
from cmr.lake.fields import Field
from cmr.lake.partitioning import PartitionField
from cmr.lake.snapshots import Snapshot
from cmr.lake.statistics import Statistics
from cmr.services.interfaces import Store
from cmr.services.routing import absolute

Mode = Literal["append", "overwrite", "partitions"]
Partition = tuple[Any, ...]
"""A raw value for each partition field."""
PartitionFilter = Callable[[Partition | None], bool]
"""Whether a write replaces a partition. `None` is that of a file which is partitioned otherwise."""


class WriteSpec(NamedTuple):
    """How a table's data files must be written."""

    folder: str
    fields: tuple[Field, ...]
    """Empty for a table that is to be created, until its rows give it some."""
    partitioning: tuple[PartitionField, ...]
    stored: tuple[Field | None, ...]
    """Each field under the names that it has in files, or `None` if they leave it out."""


class NewFile(NamedTuple):
    path: str
    """Within the layout's folder."""
    size: int
    rows: int
    partition: Partition
    statistics: Mapping[str, Statistics]
    """By the columns' stored names."""


class Version(ABC):
    """A table at one moment, as its library has loaded it."""

    table_id: str | None
    """`None` if there is no table yet."""
    number: int | None
    """Delta's version or Iceberg's snapshot id. `None` before the first."""

    @abstractmethod
    def snapshot(self) -> Snapshot: ...

    @abstractmethod
    def layout(self, mode: Mode) -> WriteSpec:
        """Refuses a table with rules that such a write would not honour."""

    @abstractmethod
    def has_job(self, job: str) -> bool: ...

    @abstractmethod
    def files_at(self, number: int | None) -> Mapping[Hashable, Partition | None] | None:
        """The partition of each data or delete file in that version. `None` if it has expired."""

    @abstractmethod
    def commit(self, layout: WriteSpec, added: Sequence[NewFile], mode: Mode, job: str) -> bool:
        """Make the very next version, once. False if another writer, or a retry, made it first."""


class TableLocation(ABC):
    """How to find a table. It holds no secret, and loads its library only when it is used."""

    name: str
    """The table's name, in the form that names a job's outputs."""
    version_noun: ClassVar[str]

    @abstractmethod
    def load(self, store: Store, number: int | None = None) -> Version:
        """The latest version, or else that one."""

    @abstractmethod
    def for_workers(self, job: Submission) -> "TableLocation":
        """A location through which workers can commit."""

    def new_layout(self, schema: pl.Schema, partitioning: Sequence[PartitionField]) -> WriteSpec:
        """For a table that its first rows create."""
        raise NotImplementedError

    def check_partitions(self, layout: WriteSpec, values: Sequence[pl.Series]) -> None:  # noqa: B027
        """Refuse partition values that the log cannot hold."""


def scope_of(mode: Mode, added: Sequence[NewFile]) -> PartitionFilter | None:
    if mode == "partitions":
        return {None, *(file.partition for file in added)}.__contains__
    return (lambda partition: True) if mode == "overwrite" else None


def require_extra(extra: str, *modules: str) -> None:
    if missing := [module for module in modules if find_spec(module) is None]:
        raise UsageError(
            f"{extra.capitalize()} tables need {missing[0]}, which is not installed. "
            f"Run: pip install 'cloud-mapreduce[{extra}]'"
        )


def store_url(location: str) -> str:
    """A log's name for a file as the store's. A `%` in it stands for itself."""
    return absolute(location.replace("%", "%25") if location.startswith("file:") else location)
