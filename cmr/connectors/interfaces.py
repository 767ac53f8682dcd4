"""`Source` and `Sink`, which carry every reader and writer. docs/connectors.md describes them."""

import json
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Sequence
from difflib import get_close_matches
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Self

from cmr.errors import UsageError
from cmr.task.context import Part

if TYPE_CHECKING:
    import polars as pl

    from cmr.connectors.submission import Submission
    from cmr.shuffle.index import Index

_UNKNOWN_BYTES = 1 << 30
_MOST_LISTED = 50


class Source(ABC):
    """Input that can be read in pieces. It is captured when declared, as a function is."""

    def schema(self) -> "pl.Schema | None":
        """A table's column types. `None` leaves them to the data. It is called in the script."""
        return None

    @abstractmethod
    def splits(
        self, columns: list[str] | None, predicate: "pl.Expr | None", limit: int | None
    ) -> Iterable[Any]:
        """One value for each task, in order. It is called on a worker.

        The arguments are hints: only those columns are wanted, of the rows that pass the
        predicate, and only the first `limit` of them. `None` stands for all.
        """

    @abstractmethod
    def read(self, split: Any) -> Iterable[Any]:
        """The records of one split, or Polars frames of them."""

    def version(self) -> object:
        """A value that changes when the data does. It is called in the script."""
        return None

    def size_bytes(self) -> int:
        """About how large it is in memory, which guides joins and shuffles."""
        return _UNKNOWN_BYTES


class Sink(ABC):
    """Output that tasks write apart, and that one commit then shows."""

    @abstractmethod
    def write(self, batches: Iterator[Any], attempt: str) -> Iterable[Any]:
        """Store one task's batches where no reader looks, and say what was stored.

        A task may be tried more than once, even at the same time. `attempt` is unique to this try.
        """

    @abstractmethod
    def commit(self, files: Sequence[Any], job: str) -> None:
        """Show what the winning attempts stored, which is in order. It must be safe to repeat."""


class Pushdown(NamedTuple):
    """What the steps after a scan need of it."""

    columns: frozenset[str] | None = None
    """`None` for all. A source of unknown schema may lack some."""
    required: frozenset[str] = frozenset()
    """A step will fail unless the source has these."""
    predicate: "pl.Expr | None" = None
    """Rows that fail it may be left out. It may raise for rows that no step would give it."""


class Reader(Source):
    """A source of our own, as one job has opened it. Its splits are `Part`s."""

    rereadable = False
    """Reading it twice is cheap, runs no user code and gives the same answer."""
    repeatable = True
    """Every reading of a split gives the same rows, in the same order."""
    index: "Index | None" = None
    """If set, split i holds exactly the rows of chunk i."""
    split_count: int | None = None
    """About how many, once it is prepared. If it says 1, that is certain."""
    file_count = file_bytes = 0
    sampled_columns = False
    """With no schema, `known_columns` are still all that some of its files have."""
    skips_rows = False
    """It makes use of a predicate that is known only once the job runs."""
    bookmark: str | None = None
    gives_no_rows = False
    """Its splits are there only for their columns."""
    finish_line = ""
    """If set, `finish` is the last step of a job that has read all of it. It is for `explain`."""

    def known_columns(self) -> Collection[str]:
        """The columns that it is sure to have, even where its schema is unknown."""
        return self.schema() or ()

    def share_of(self, columns: Collection[str]) -> float:
        """About what fraction of the source's bytes is in those columns."""
        known = self.known_columns()
        return max(sum(name in columns for name in known), 1) / max(len(known), 1)

    def prepared(self, job: "Submission", pushdown: Pushdown) -> Self:
        """The reader that travels to the workers for one scan."""
        return self

    def finish(self) -> None:
        raise NotImplementedError


class InferringReader(Reader):
    """A reader that may need a stage to look at its files before any is read."""

    infers_schema = True

    def inference_load(self, tasks: int, size_bytes: int, reads: int) -> tuple[int, int, int]:
        """The inference stage's tasks, bytes and reads for a dry run, from those of a full read."""
        return tasks, size_bytes, reads

    @abstractmethod
    def inference_splits(self) -> list[Part]: ...

    @abstractmethod
    def infer(self, split: Any) -> object: ...

    @abstractmethod
    def informed(self, findings: list[Any]) -> Self:
        """The reader with the inference stage's results, ready to give its splits."""


class Writer(Sink):
    """A sink of our own. A dataset gives it one batch, which is lazy."""

    reads_values = True
    """False if it needs neither the columns nor the order of the rows."""
    fetched = False
    """The script reads its files, so they need no commit."""
    sorts_itself = False
    """Its reader puts the rows in order of their positions, if they have any."""
    adoption: ClassVar[Literal["shared", "exclusive", "never"]] = "exclusive"
    """Whether a later job may take over what its tasks wrote. A commit may use that up."""

    def check(self, schema: Any) -> None:
        """Raises if it cannot write a table of that schema. It is called in the script."""

    def opened(self, job: "Submission") -> "Writer":
        """The writer for one job. It records in `job` what it will change."""
        return self

    @property
    def commit_line(self) -> str:
        """How `explain` describes the commit."""
        return "commit them"

    def commit(self, files: Sequence[Any], job: str) -> None:
        raise NotImplementedError


class PublishingWriter(Writer):
    """A writer whose commit needs several tasks. `commit` gets the list from `plan_publishing`."""

    @property
    @abstractmethod
    def publish_line(self) -> str: ...

    @abstractmethod
    def plan_publishing(self, files: Iterable[Any]) -> tuple[Sequence[Any], list[Part]]:
        """What the commit will need, and the tasks that come before it."""

    @abstractmethod
    def publish(self, detail: Any) -> None: ...


def pick(names: Iterable[str], columns: Collection[str] | None) -> list[str]:
    """Which of a source's columns to read: at least one, so that the rows can be counted."""
    names, wanted = list(names), None if columns is None else set(columns)
    return [name for name in names if wanted is None or name in wanted] or names[:1]


def check_required(required: Iterable[str], names: Collection[str], where: object) -> None:
    """Report a missing column at the source or step that should have made it."""
    if names and (missing := sorted(set(required).difference(names))):
        many = len(names) > _MOST_LISTED
        shown = get_close_matches(missing[0], names, 10, 0) if many else list(names)
        raise UsageError(
            f"There is no column {missing[0]!r}, and no step makes it. The {'nearest ' * many}"
            f"columns of {where} are {json.dumps(shown, ensure_ascii=False)}."
        )
