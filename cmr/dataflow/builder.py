"""Compiling the steps that a user declared into the stages of one job."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from graphlib import TopologicalSorter
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from cmr.dataflow.flows import Flow, Step
from cmr.errors import ChangedError, UsageError
from cmr.protocol.names import JobPaths
from cmr.protocol.records import Stage
from cmr.services.interfaces import Entry, Span, Store, is_remote
from cmr.settings import Settings
from cmr.task.context import Program
from cmr.task.failures import clip
from cmr.task.request import Access

if TYPE_CHECKING:
    import polars as pl

MAX_PARTITIONS = 100_000
_SMALLEST_SPLIT_BYTES = 256 << 10
_LARGEST_SPLIT_BYTES = 512 << 20
_TASKS_PER_SLOT = 4
_LOCAL_TASKS_PER_SLOT = 8  # There, a task costs only a millisecond.
_PARTITION_BYTES = 64 << 20
_LOCAL_PARTITION_BYTES = 8 << 20
_MANY_PARTITIONS = 64
_LARGEST_PARTITION_BYTES = 512 << 20
_MOST_FUSED_STEPS = 60  # Each is a frame on Python's stack.


@dataclass(frozen=True)
class Demand:
    """What the steps after a node need of it."""

    columns: frozenset[str] | None = None
    """`None` for all of them."""
    exact: bool = True
    """False when some of those columns may belong to the other side of a join."""
    filters: tuple["pl.Expr", ...] = ()
    """A source may drop rows that fail any of these. They are applied again later."""
    ordered: bool = True
    """Whether anything later can tell the order of the rows."""
    whole: bool = True
    """False below a `head`."""

    def pick(self, names: Iterable[str]) -> list[str]:
        """Which of these columns to read: at least one, so that the rows can be counted."""
        names = list(names)
        # When one is misspelt, keep them all, so that the error can list them.
        if self.columns is None or (self.exact and not self.columns.issubset(names)):
            return names
        return [name for name in names if name in self.columns] or names[:1]

    def needing(self, columns: Iterable[str] | None) -> Self:
        if columns is None or self.columns is None:
            return replace(self, columns=None)
        return replace(self, columns=self.columns.union(columns))

    def merged(self, other: "Demand") -> Self:
        return replace(
            self.needing(other.columns),
            exact=self.exact and other.exact,
            filters=(),
            ordered=self.ordered or other.ordered,
            whole=self.whole or other.whole,
        )


@dataclass(frozen=True)
class Stream:
    """A node as compiled: a flow that no stage has been made of yet."""

    flow: Flow[Any]
    size_bytes: int
    """An estimate, in memory."""
    layout: Any = None
    """GridBatch's index, when part i holds exactly the rows of chunk i."""
    parts: int | None = None
    """How many parts the flow will plan, when that is known."""

    def then(self, name: str, step: Step[Any, Any]) -> "Stream":
        return replace(self, flow=self.flow.then(name, step))


class Node(ABC):
    """A source or a step, as declared. One node may be compiled into many jobs."""

    inputs: tuple["Node", ...] = ()

    def resolve(self, builder: "Builder") -> "pl.Schema | None":
        """A table's schema, if it is known before the job runs. Its inputs' are resolved."""
        return None

    def demands(self, builder: "Builder", demand: Demand) -> list[Demand]:
        return [Demand(whole=demand.whole) for _ in self.inputs]

    @abstractmethod
    def compile(self, builder: "Builder", inputs: list[Stream], demand: Demand) -> Stream: ...

    @abstractmethod
    def store(self, builder: "Builder", stream: Stream) -> Stream:
        """End a stage here, and give the stream that reads its chunks."""


class Output(NamedTuple):
    """A folder, queue or table that a job changes."""

    writer: Callable[[], str | None]
    """Finds who last replaced it. `None` if it is gone."""
    replaced: bool = True


@dataclass
class Builder:
    access: Access
    settings: Settings
    job: str
    slots: int
    """How many tasks are expected to run at once."""
    declared: list[object] = field(default_factory=list)
    """The nodes, and what is done with their results: all that the user has asked for."""

    stages: list[Stage] = field(default_factory=list)
    programs: list[Program] = field(default_factory=list)
    flows: list[Flow[Any] | None] = field(default_factory=list)
    """What each stage reads."""
    streams: list[Stream] = field(default_factory=list)
    """Every node as compiled, for a dry run to take its sizes from."""
    schemas: dict[Node, "pl.Schema | None"] = field(default_factory=dict)
    memo: dict[Node, Any] = field(default_factory=dict)
    """For a node to keep what it listed in `resolve` until `compile`."""

    inputs: list[Entry] = field(default_factory=list)
    """Every file that the job reads."""
    input_patterns: dict[str, Callable[[str], bool]] = field(default_factory=dict)
    """Each path or glob that was given, and whether it would match a new file at some URL."""
    outputs: dict[str, Output] = field(default_factory=dict)
    sources: set[str] = field(default_factory=set)
    """The tables and queues that the job reads, named as outputs are."""
    fetched: list[int] = field(default_factory=list)
    """The stages whose results the script reads."""
    destinations: list[str] = field(default_factory=list)
    pins: list[str] = field(default_factory=list)
    updates: list[str] = field(default_factory=list)
    """For each stored table that the job changes, how the pins of that table begin."""

    attachments: dict[str, Callable[[], bytes]] = field(default_factory=dict)
    uploads: list[tuple[Entry, str]] = field(default_factory=list)
    """Local inputs, and where they go in a workspace on AWS."""
    checks: list[Callable[[], object]] = field(default_factory=list)
    """Reasons to refuse a new job, which do not hold for the one that wrote the output."""
    before_start: list[Callable[[], None]] = field(default_factory=list)
    """Checks to make once the job's row, and so its pins, are in the ledger."""
    after_success: list[Callable[[], None]] = field(default_factory=list)
    """What only the waiting script can do."""
    last_stages: list[Callable[[], object]] = field(default_factory=list)
    """Each adds stages that publish. They come after all of the job's real work."""

    @property
    def paths(self) -> JobPaths:
        return JobPaths(self.access.url, self.job)

    def compile(self, roots: Sequence[tuple[Node, Demand]]) -> list[Stream]:
        order = inputs_first([node for node, _ in roots])
        self.declared += [*order, [node for node, _ in roots]]
        for node in order:
            self.schemas[node] = node.resolve(self)
        demands: dict[Node, Demand] = {}
        readers: Counter[Node] = Counter()

        def ask(wishes: Iterable[tuple[Node, Demand]]) -> None:
            for node, demand in wishes:
                demands[node] = demands[node].merged(demand) if node in demands else demand
                readers[node] += 1

        ask(roots)
        for node in reversed(order):
            ask(zip(node.inputs, node.demands(self, demands[node]), strict=True))
        streams: dict[Node, Stream] = {}
        for node in order:
            stream = node.compile(self, [streams[source] for source in node.inputs], demands[node])
            shared = readers[node] > 1 and not stream.flow.rereadable
            if shared or stream.flow.depth() > _MOST_FUSED_STEPS:
                stream = node.store(self, stream)
            streams[node] = stream
            self.streams.append(stream)
        return [streams[node] for node, _ in roots]

    def add_stage(
        self,
        verb: str,
        program: Program,
        flow: Flow[Any] | None,
        last_line: str,
        *,
        after: Iterable[int] = (),
        partitions: int = 0,
        publishes: bool = False,
    ) -> int:
        number = len(self.stages)
        parents = {*after, *(flow.stages() if flow else ())}
        reduces = any(self.stages[parent].partitions for parent in parents)
        if publishes:  # Nothing may be seen until nothing is left that can fail on the data.
            parents |= self._last_working_stages()
        name = f"{number + 1} {'reduce' if reduces and not publishes else verb}"
        self.stages.append(
            Stage(
                name=name,
                parents=tuple(sorted(parents)),
                reduces=reduces,
                partitions=partitions,
                publishes=publishes,
                explanation=tuple(map(clip, [*(flow.explain() if flow else ()), last_line])),
            )
        )
        self.programs.append(program)
        self.flows.append(flow)
        return number

    def finish(self) -> None:
        while self.last_stages:
            self.last_stages.pop(0)()

    def explain(self) -> str:
        lines = []
        for stage in self.stages:
            number, _, verb = stage.name.partition(" ")
            lines += [f"Stage {number} ({verb})", *(f"  {line}" for line in stage.explanation)]
        return "\n".join(lines)

    def attach(self, make: Callable[[], bytes]) -> str:
        """The URL at which tasks will find these bytes. Only a job that is submitted makes them."""
        url = self.paths.attachment(str(len(self.attachments)))
        self.attachments[url] = make
        return url

    def reachable(self, files: Sequence[Entry]) -> list[Span]:
        """Where any worker can read these inputs. Local ones are uploaded to a workspace on AWS."""
        self.inputs += files
        return [self._reachable(file) for file in files]

    def _reachable(self, file: Entry) -> Span:
        if is_remote(file.url) or not is_remote(self.access.url):
            return Span(file.url, version=file.version)
        url = self.paths.attachment(f"inputs/{len(self.uploads)}")
        self.uploads.append((file, url))
        return Span(url)

    def put_files(self, others: Mapping[str, bytes]) -> None:
        """Store the uploads and the attachments, and those other files beside them."""
        _upload(self.access.store, self.uploads)
        attached = ((url, make()) for url, make in self.attachments.items())
        self.access.store.put_all(chain(attached, others.items()))

    def split_bytes(self, total_bytes: int) -> int:
        """Several tasks for each slot, so that a slow or late worker evens out."""
        each = _TASKS_PER_SLOT if is_remote(self.access.url) else _LOCAL_TASKS_PER_SLOT
        even = total_bytes // (self.slots * each) + 1
        even += even // 16  # Or a file just over its share would be cut in two.
        chosen = min(max(even, _SMALLEST_SPLIT_BYTES), _LARGEST_SPLIT_BYTES)
        return int(self.settings.split_bytes or chosen)

    def partitions(self, total_bytes: int, *, stored: bool = False) -> int:
        """Small ones suit the processor's caches, until their requests or their files cost more."""
        for_slots = min(2 * self.slots, total_bytes // self.split_bytes(total_bytes))
        best_bytes, largest_bytes = _PARTITION_BYTES, _LARGEST_PARTITION_BYTES
        if not is_remote(self.access.url):  # Requests are free, so spare the tasks a sort on disk.
            best_bytes = _PARTITION_BYTES if stored else _LOCAL_PARTITION_BYTES
            largest_bytes = min(largest_bytes, max(self.settings.budget_bytes // 12, best_bytes))
        for_speed = min(total_bytes // best_bytes, _MANY_PARTITIONS)
        count = max(1, for_slots, for_speed, min(total_bytes // largest_bytes, MAX_PARTITIONS // 2))
        return count if count < self.slots else -(-count // self.slots) * self.slots

    def _last_working_stages(self) -> set[int]:
        working = {number for number, stage in enumerate(self.stages) if not stage.publishes}
        return working.difference(*(self.stages[number].parents for number in working))


def check_partitions(count: int | None, name: str) -> None:
    if count is not None and (type(count) is not int or not 1 <= count <= MAX_PARTITIONS):
        raise UsageError(
            f"{name} must be a whole number from 1 to {MAX_PARTITIONS:,}, not {count!r}."
        )


def inputs_first(roots: list[Node]) -> list[Node]:
    """Those nodes, and all that they read."""
    graph: dict[Node, tuple[Node, ...]] = {}
    while roots:
        node = roots.pop()
        if node not in graph:
            graph[node] = node.inputs
            roots += node.inputs
    return list(TopologicalSorter(dict(reversed(graph.items()))).static_order())


def _upload(store: Store, uploads: list[tuple[Entry, str]]) -> None:
    def upload(file: Entry, url: str) -> None:
        store.copy(file.url, url)
        if store.stat(file.url) != file:
            raise ChangedError(f"{file.url} changed while it was uploaded. Run the job again.")

    if uploads:
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(16) as pool:
            list(pool.map(upload, *zip(*uploads, strict=True)))
