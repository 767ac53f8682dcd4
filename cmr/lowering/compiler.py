"""From a declared plan to stages: open the sources, apply the rules, and lower."""

from dataclasses import dataclass, field

from cmr.connectors.submission import Submission
from cmr.lowering.lower import lower_plan
from cmr.lowering.stages import Stages
from cmr.plan.explain import explain
from cmr.plan.keys import Key, keys_of
from cmr.plan.limits import mark_limits
from cmr.plan.nodes import Node, Read, Scan, inputs_first
from cmr.plan.rewriting import Plan, bottom_up
from cmr.protocol.records import Stage


@dataclass
class Compiled:
    job: Submission
    declared: Plan
    optimized: Plan
    stages: Stages
    keys: list[Key] = field(default_factory=list)

    def graph_stages(self) -> tuple[Stage, ...]:
        keys = list(map(str, self.keys)) or [""] * len(self.stages.all)
        return tuple(s.stage.changed(key=key) for s, key in zip(self.stages.all, keys, strict=True))

    def result_keys(self) -> list[Key]:
        return [self.keys[self.stages.results[root]] for root in self.optimized]

    def logical_plan(self) -> tuple[str, ...]:
        return tuple(explain(self.optimized))

    def stage_keys(self, code: str) -> list[Key]:
        """A stage that writes a result goes by the plan as declared, which no size sways."""
        nodes = [lowered.node for lowered in self.stages.all]
        for declared, root in zip(self.declared, self.optimized, strict=True):
            nodes[self.stages.results[root]] = declared
        keys = keys_of(nodes, self.job.readers, code)
        final = set(self.stages.results.values())
        # Several stages may be made for one node.
        return [
            keys[node] if number in final else keys[node].of_stage(nodes[:number].count(node))
            for number, node in enumerate(nodes)
        ]


def resolve(plan: Plan, job: Submission) -> Plan:
    """This is the only step that reads anything: sources list their files, and tell their types."""

    def opened(node: Node) -> Node:
        if isinstance(node, Read):
            job.readers[node] = node.reader(job, *node.arguments)
            return Scan((), node, job.readers[node])
        if not node.tabular:
            return node
        from cmr.plan.resolving import resolved  # It imports Polars.

        return resolved(node)

    return bottom_up(plan, opened)


def compile_plan(declared: Plan, job: Submission) -> Compiled:
    plan = mark_limits(resolve(declared, job))
    if any(node.tabular for node in inputs_first(plan)):
        # These import Polars. The first two add their nodes to `lower`.
        from cmr.lowering import joins, tables  # noqa: F401
        from cmr.plan.rules import optimized

        plan = optimized(plan)
    return Compiled(job, declared, plan, lower_plan(plan, job))
