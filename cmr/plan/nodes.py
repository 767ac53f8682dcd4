"""What every node of a plan has, and the nodes that datasets and tables share.

Nothing here imports Polars, which a job of plain records may never need.
"""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self, TypeVar, dataclass_transform
from weakref import WeakValueDictionary

from cmr.connectors.interfaces import Reader, Writer, pick
from cmr.shipping.capture import Function
from cmr.task.options import CallOptions
from cmr.task.sizing import check_count, check_partitions

if TYPE_CHECKING:
    import polars as pl

    from cmr.expressions.expression import Expression

T = TypeVar("T")
Schema = Mapping[str, "pl.DataType"]

_ROW_BYTES = 256
_SORTED_IN_THE_SCRIPT_BYTES = 128 << 20  # Above this, tasks sort more quickly.
_nodes: WeakValueDictionary[Hashable, "Node"] = WeakValueDictionary()


class Size(NamedTuple):
    """An estimate, which only chooses among plans that all give the same rows."""

    bytes: float
    selectivity: float = 1
    """The share of its source's rows that filters have left."""

    def times(self, share: float) -> "Size":
        return Size(self.bytes * share, max(self.selectivity * share, 1e-9))


class _Interned(type):
    """Equal nodes are one object, so comparing plans is quick and equal subplans are shared."""

    def __call__(cls, *arguments: Any, **named: Any) -> Any:
        node = super().__call__(*arguments, **named)
        key = (cls, *(getattr(node, field.name) for field in fields(node)))
        if (known := _nodes.get(key)) is not None:
            return known
        # Derived now, from inputs that have theirs, so that a deep plan needs no recursion.
        _ = node.tabular, node.schema, node.columns, node.all_seen, node.indexed_by, node.size
        return _nodes.setdefault(key, node)


@dataclass_transform(frozen_default=True, eq_default=False)
def node(kind: type[T]) -> type[T]:
    return dataclass(frozen=True, eq=False, repr=False)(kind)


@node
class Node(metaclass=_Interned):
    """An immutable step of a plan. Rules move nothing past a kind of node that they do not know."""

    inputs: tuple["Node", ...]

    reads_all: ClassVar[bool] = False
    """It needs all of its input, however little of its result is wanted."""
    row_by_row: ClassVar[bool] = False
    """Polars computes each output row from one input row."""

    @property
    def input(self) -> "Node":
        return self.inputs[0]

    def on(self, *inputs: "Node", **changes: Any) -> Self:
        """The same step, with other inputs."""
        return replace(self, inputs=inputs, **changes) if changes or inputs != self.inputs else self

    def stopping_after(self, n: int, steps: tuple["Node", ...]) -> Self:
        """The same, told that only `n` rows are wanted once they have been through those steps."""
        return self

    def stopping_early(self) -> Self:
        """The same, told that the job may not need all of its rows."""
        return self

    @property
    def parameters(self) -> list[object]:
        """The node's kind and arguments, without its inputs."""
        return [type(self).__name__, *(getattr(self, f.name) for f in fields(self)[1:])]

    @cached_property
    def tabular(self) -> bool:
        """Whether it yields frames, and not Python records."""
        return self.input.tabular

    @cached_property
    def schema(self) -> Schema | None:
        """`None` if only the data can tell. Deriving it checks the step."""
        return None

    @cached_property
    def columns(self) -> Collection[str]:
        """The columns that the node is sure to have. Without a schema, it may have more."""
        return self.schema or ()

    @cached_property
    def all_seen(self) -> bool:
        """Whether it has no columns beyond `columns`, at least in a sample of its files."""
        return bool(self.schema)

    @cached_property
    def indexed_by(self) -> tuple[str, ...] | None:
        return None

    @cached_property
    def size(self) -> Size:
        return Size(sum(input.size.bytes for input in self.inputs))

    @property
    def drops_rows(self) -> bool:
        return False

    @property
    def calls_user(self) -> bool:
        """Whether it runs a user's code. If so, no rule changes which rows it is given."""
        return True

    @property
    def has_selectors(self) -> bool:
        """Whether its values depend on which columns its input turns out to have."""
        return False

    @property
    def can_raise(self) -> bool:
        """Whether it may fail on some rows. If so, no rule takes rows away from it."""
        return self.calls_user

    @property
    def scrambles(self) -> bool:
        """Whether the order of its rows may depend on how the work is cut."""
        return False

    @property
    def states_parts(self) -> bool:
        """Whether its user chose how its rows are divided."""
        return False

    @property
    def takes_displaced(self) -> bool:
        """Whether it can be given its rows out of order, each with its position."""
        return False


@node
class SameRows(Node):
    """A step that gives some of its input's rows, as they are."""

    @cached_property
    def schema(self) -> Schema | None:
        return self.input.schema

    @cached_property
    def columns(self) -> Collection[str]:
        return self.input.columns

    @cached_property
    def all_seen(self) -> bool:
        return self.input.all_seen

    @cached_property
    def indexed_by(self) -> tuple[str, ...] | None:
        return self.input.indexed_by

    @cached_property
    def size(self) -> Size:
        return self.input.size

    @property
    def calls_user(self) -> bool:
        return False


@node
class Read(Node):
    """A source as declared. Each job opens it afresh, as `reader(job, *arguments)`."""

    reader: Callable[..., Reader]
    arguments: tuple[Hashable, ...]
    gives_frames: bool = False

    @cached_property
    def tabular(self) -> bool:
        return self.gives_frames


class KeyHint(NamedTuple):
    """A column of a scan that must match a column of one of the scan's inputs."""

    column: str
    build_column: str


@node
class Scan(Node):
    """A source that a job has opened. Its inputs are joins' build sides, one for each key hint."""

    declared: Read
    reader: Reader
    wanted: frozenset[str] | None = None
    required: frozenset[str] = frozenset()
    hints: tuple["Expression", ...] = ()
    """It may leave out rows that fail any of these. Later steps drop the rest."""
    key_hints: tuple[KeyHint, ...] = ()
    limit: int | None = None
    whole: bool = True
    """False if the job may stop before the end."""

    def __str__(self) -> str:
        return self.described(self.reader)

    def described(self, reader: Reader) -> str:
        narrowed = self.wanted is not None and self.columns
        return "".join(
            [
                f"read {reader}",
                f", columns {', '.join(self.columns)}" if narrowed else "",
                f", skipping what fails {listed(self.hints)}" if self.hints else "",
                *(f", skipping by the join's {hint.column}" for hint in self.key_hints),
            ]
        )

    @property
    def parameters(self) -> list[object]:
        return [self.declared.parameters, *super().parameters[3:]]

    @cached_property
    def tabular(self) -> bool:
        return self.declared.tabular

    @cached_property
    def schema(self) -> Schema | None:
        whole = self.reader.schema() if self.tabular else None
        return {name: whole[name] for name in pick(whole, self.wanted)} if whole else None

    @cached_property
    def columns(self) -> Collection[str]:
        known = () if self.schema else self.reader.known_columns()
        return self.schema or dict.fromkeys(
            n for n in known if self.wanted is None or n in self.wanted
        )

    @cached_property
    def all_seen(self) -> bool:
        return bool(self.schema) or self.reader.sampled_columns

    @cached_property
    def indexed_by(self) -> tuple[str, ...] | None:
        index = self.reader.index
        return index.columns if index and all(n in self.columns for n in index.columns) else None

    @cached_property
    def size(self) -> Size:
        share = 1 if self.wanted is None else self.reader.share_of(self.wanted)
        return Size(self.reader.size_bytes() * share)

    @property
    def calls_user(self) -> bool:
        return False


@node
class Apply(Node):
    """A step that yields Python records, one input record or frame at a time."""

    verb: str
    step: Callable[..., Iterator[Any]]
    """It takes the function if there is one, then its input, and then the task."""
    function: Function | None = None
    options: CallOptions | None = None
    ends_stage: bool = False
    """The calls are expensive, so their results are stored: a later failure repeats none."""
    batch_size: int | None = None
    runs_a_program: bool = False
    keeps_count: bool = False
    """It gives one record for each row, and calls no user's code."""

    def __str__(self) -> str:
        return (
            f"{self.verb} {self.function.name}{self.options or ''}" if self.function else self.verb
        )

    def stopping_early(self) -> Self:
        return self.on(self.input, ends_stage=False)

    @cached_property
    def tabular(self) -> bool:
        return False


@node
class Union(Node):
    """Columns are matched by name. One that a table lacks is null in its rows."""

    how: str | None = None
    """The `how` of `pl.concat`. If set, it decides the columns and types, where they are known."""

    def __str__(self) -> str:
        return "union"

    @cached_property
    def schema(self) -> Schema | None:
        schemas = [input.schema for input in self.inputs if input.schema]
        if len(schemas) < len(self.inputs):
            return None
        from cmr.frames.schemas import concatenated, unify_by_types

        return concatenated(schemas, self.how) if self.how else unify_by_types(schemas)

    @cached_property
    def columns(self) -> Collection[str]:
        return self.schema or dict.fromkeys(n for input in self.inputs for n in input.columns)

    @cached_property
    def all_seen(self) -> bool:
        return all(input.all_seen for input in self.inputs)

    @property
    def calls_user(self) -> bool:
        return False


@node
class Limit(SameRows):
    n: int

    def __str__(self) -> str:
        return f"take the first {self.n:,}"

    @cached_property
    def indexed_by(self) -> None:
        return None

    @cached_property
    def size(self) -> Size:
        return self.input.size.times(min(self.n * _ROW_BYTES / (self.input.size.bytes + 1), 1))


@node
class Slice(SameRows):
    """Rows by their numbers, in `parts` parts of even length if that is given."""

    offset: int = 0
    """From the end, if it is negative."""
    length: int | None = None
    parts: int | None = None

    reads_all = True

    def __str__(self) -> str:
        if self.parts:
            return f"repartition into {self.parts:,}"
        return (
            f"take {'all' if self.length is None else f'{self.length:,}'} from row {self.offset:,}"
        )

    @property
    def states_parts(self) -> bool:
        return bool(self.parts)

    @cached_property
    def indexed_by(self) -> None:
        return None


@node
class Materialize(SameRows):
    """Its rows are kept as chunks, so that later planners can measure them."""

    def __str__(self) -> str:
        return "run this side first, and measure it"


@node
class Write(Node):
    writer: Writer

    def __str__(self) -> str:
        return str(self.writer)

    @property
    def takes_displaced(self) -> bool:
        return self.writer.sorts_itself and self.input.size.bytes < _SORTED_IN_THE_SCRIPT_BYTES


def union(inputs: Sequence[Node]) -> Union:
    """A union of unions is flat, so that a long chain of them is one step."""
    each = (i.inputs if isinstance(i, Union) and not i.how else [i] for i in inputs)
    return Union(tuple(chain.from_iterable(each)))


def limit(input: Node, n: int) -> Limit:
    return Limit((input,), check_count(n, "head"))


def repartitioned(input: Node, n: int) -> Slice:
    check_partitions(0 if n is None else n, "repartition's n")
    return Slice((input,), parts=n)


def listed(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))
