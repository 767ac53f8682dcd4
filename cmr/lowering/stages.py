"""The stages of one job, and the pipelines that they are made from."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from enum import IntEnum
from itertools import count
from typing import TYPE_CHECKING, Any, NamedTuple

from cmr.connectors.submission import Submission
from cmr.execute.operators import Coalesced, NeverNoPart, Operator, Piped, Step
from cmr.hidden import shown
from cmr.plan.nodes import Node, Scan
from cmr.protocol.records import Resources, Stage, StageNumber
from cmr.protocol.resources import described
from cmr.task.context import Program
from cmr.task.failures import clip

if TYPE_CHECKING:
    from cmr.shuffle.index import Index


class Load(NamedTuple):
    """What a stage's tasks would read if no step shrank or swelled the data."""

    tasks: int = 0
    size_bytes: int = 0
    reads: int = 0
    """Requests for input and chunks."""
    shuffles: tuple[int, ...] = ()
    """The stages whose reduce queues they drain."""

    def pieces(self, piece_bytes: int) -> int:
        return self.tasks * max(math.ceil(self.size_bytes / max(self.tasks, 1) / piece_bytes), 1)

    @classmethod
    def of_all(cls, loads: list["Load"], tasks: int) -> "Load":
        size_bytes, reads = sum(x.size_bytes for x in loads), sum(x.reads for x in loads)
        return cls(tasks, size_bytes, reads, tuple(n for load in loads for n in load.shuffles))


class Flow(IntEnum):
    """How many records a run of steps gives for each input record, without buffering."""

    ONE_FOR_ONE = 0
    AT_MOST_ONE = 1
    ANY = 2


@dataclass(frozen=True)
class Pipeline:
    """A node as lowered: an operator that no stage has been made of yet, and its properties."""

    operator: Operator
    tabular: bool
    load: Load
    lines: tuple[str, ...]
    after: frozenset[int] = frozenset()
    """The stages that must have finished before it can be planned."""
    depth: int = 1
    rereadable: bool = False
    """Reading it twice is cheap, runs no user code and gives the same answer."""
    bounded: bool = False
    """It is hardly larger than its load, since no function or join has made it."""
    single: bool = False
    """It has one part."""
    index: "Index | None" = None
    """Part i holds exactly the rows of chunk i."""
    clustered_by: tuple[str, ...] | None = None
    """Rows that are equal in these are in one part, if its operator confirms that."""
    grouped_by: tuple[str, ...] | None = None
    """The same, for certain."""
    displaced: bool = False
    """Its rows are out of order, and each has its position. Those of a group are in order."""
    repeatable: bool = False
    """Every attempt at a part reads the same rows in the same order, with no user's code."""
    gates: tuple[int, ...] = ()
    """The gates after which every step takes rows as they come, so that a task may stop there."""
    since_gate: Flow = Flow.ANY
    expensive: bool = False
    needs: Resources | None = None

    def row_by_row(
        self, line: str, step: Step, flow: Flow = Flow.ANY, **changes: Any
    ) -> "Pipeline":
        """With a step that may as well be given a part's rows in several runs."""
        return self.then(
            line, step, gates=self.gates, since_gate=max(flow, self.since_gate), **changes
        )

    def then(self, line: str, step: Step, **changes: Any) -> "Pipeline":
        """With a step fused into its tasks. An empty line is left out of `explain`."""
        return self.through(Piped(self.operator, step), line, **changes)

    def through(self, operator: Operator, line: str = "", **changes: Any) -> "Pipeline":
        lines = (*self.lines, line) if line else self.lines
        usual: dict[str, Any] = {"lines": lines, "depth": self.depth + 1, "gates": ()}
        usual |= {"rereadable": False, "repeatable": False, "since_gate": Flow.ANY}
        return replace(self, operator=operator, **usual | changes)

    def as_table(self, line: str, step: Step, **changes: Any) -> "Pipeline":
        """With a step that makes frames of records."""
        operator = Piped(NeverNoPart(self.operator), step)
        return self.through(operator, line, tabular=True, gates=self.gates, **changes)

    def unplaced(self) -> "Pipeline":
        """After a step that may change any key, and make any number of rows."""
        return replace(self, index=None, clustered_by=None, grouped_by=None, bounded=False)

    def coalesced(self, at_a_time: int | None = None) -> "Pipeline":
        tasks = -(-self.load.tasks // at_a_time) if at_a_time else 1
        return self.through(
            Coalesced(self.operator, at_a_time),
            load=self.load._replace(tasks=tasks),
            single=at_a_time is None,
            index=None,
            clustered_by=None,
            grouped_by=None,
        )

    def keeps_together(self, columns: Collection[str]) -> bool:
        """Whether rows that are equal in these columns are sure to be in one part."""
        layouts = (self.index.columns if self.index else None, self.grouped_by)
        return self.single or any(keys and set(keys) <= set(columns) for keys in layouts)


class Lowered(NamedTuple):
    stage: Stage
    program: Program
    load: Load
    shuffles_into: tuple[int, int] | None = None
    """The partitions that it is expected to have, and how many of them one task reaches."""

    @property
    def may_shuffle(self) -> bool:
        return self.shuffles_into is not None


@dataclass
class Stages:
    job: Submission
    all: list[Lowered] = field(default_factory=list)
    scans: dict[int, Scan] = field(default_factory=dict)
    """By the ids of their prepared readers."""
    collected_output: str = ""
    index: "Index | None" = None
    """The index of the rows that were last written."""
    commits: list[Callable[[], object]] = field(default_factory=list)
    """Each adds stages that publish. They come after all of the job's real work."""
    finishes: dict[object, Callable[[], object]] = field(default_factory=dict)
    """The same for sources, whose stages come last of all."""
    claims: list[int] = field(default_factory=list)
    """The stages that come before any other that publishes."""
    gate_numbers: Iterator[int] = field(default_factory=count)

    checks: dict[Node, int] = field(default_factory=dict)
    """For each source that skips damaged files, the stage that finds them."""

    def add(
        self,
        verb: str,
        program: Program,
        input: Pipeline | None,
        last_line: str,
        *,
        after: Iterable[int] = (),
        load: Load | None = None,
        shuffles_into: tuple[int, int] | None = None,
        publishes: bool = False,
        may_split: bool = False,
    ) -> int:
        """A stage `may_split` if its readers take any number of results for a part."""
        parents = {*after, *(input.after if input else ())}
        if publishes:  # Nothing may be seen until nothing is left that can fail on the data.
            parents |= self._last_working_stages().union(self.claims)
        load = load or (input.load if input else Load())
        needs = [f"each task needs {described(input.needs)}"] if input and input.needs else []
        lines = (*(input.lines if input else ()), last_line, *needs)
        stage = Stage(
            name=f"{len(self.all) + 1} {'reduce' if load.shuffles else verb}",
            parents=tuple(sorted(parents)),
            reduces=bool(load.shuffles),
            publishes=publishes,
            gates=input.gates if input and may_split else (),
            expensive=bool(input and input.expensive),
            needs=input.needs if input else None,
            explanation=tuple(clip(shown(line)) for line in lines if line),
        )
        self.all.append(Lowered(stage, program, load, shuffles_into))
        return StageNumber(len(self.all) - 1)

    def add_last(self, program: Program, line: str) -> int:
        return self.add("seal", program, None, line, after=range(len(self.all)), publishes=True)

    def _last_working_stages(self) -> set[int]:
        working = {n for n, lowered in enumerate(self.all) if not lowered.stage.publishes}
        return working.difference(*(self.all[number].stage.parents for number in working))


def branches(pipelines: Iterable[Pipeline]) -> tuple[str, ...]:
    """The lines of several pipelines, as a list under the step that reads them."""
    return tuple(
        f"{'    ' if number else '  - '}{line}"
        for pipeline in pipelines
        for number, line in enumerate(pipeline.lines)
    )
