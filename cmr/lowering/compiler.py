"""From a declared plan to stages: open the sources, apply the rules, and lower."""

from dataclasses import dataclass
from functools import partial

from cmr.connectors.submission import Submission
from cmr.lowering.bookmarks import require_whole_scans
from cmr.lowering.checkpoints import restored_if_unchanged
from cmr.lowering.lower import lower_plan
from cmr.lowering.stages import Lowered, Stages
from cmr.plan.explain import explain
from cmr.plan.fingerprints import Walk
from cmr.plan.limits import mark_limits
from cmr.plan.nodes import Node, Read, Scan, limit
from cmr.plan.rewriting import Plan, bottom_up, inputs_first
from cmr.protocol.fingerprints import StageFingerprint
from cmr.protocol.records import Stage
from cmr.shipping.reach import Code


@dataclass
class Compiled:
    job: Submission
    declared: Plan
    optimized: Plan
    stages: Stages

    def graph_stages(self) -> tuple[Stage, ...]:
        return tuple(lowered.stage for lowered in self.stages.all)

    def logical_plan(self) -> tuple[str, ...]:
        return tuple(explain(self.optimized))

    def fingerprints(self, code: Code) -> list[StageFingerprint | None]:
        """They walk every captured value, so they are taken only when they may be needed."""
        return [
            None if lowered.stage.publishes else self._fingerprint(lowered, code)
            for lowered in self.stages.all
        ]

    def _fingerprint(self, lowered: Lowered, code: Code) -> StageFingerprint:
        walk = Walk(self.job, self.stages.scans)
        own = walk.fingerprint(walk.short(lowered.program), code)
        others = (parent for parent in lowered.stage.parents if parent not in walk.stages)
        return StageFingerprint(own=own, reads=(*walk.stages, *others))


def resolve(plan: Plan, job: Submission) -> Plan:
    """This is the only step that reads anything: sources list their files, and tell their types."""

    def opened(node: Node) -> Node:
        if isinstance(node, Read):
            job.readers[node] = node.reader(job, *node.arguments)
            scan = Scan((), node, job.readers[node])
            return limit(scan, 0) if scan.reader.gives_no_rows else scan
        if not node.tabular:
            return node
        from cmr.plan.resolving import resolved  # It imports Polars.

        return resolved(node)

    return bottom_up(plan, opened)


def compile_plan(declared: Plan, job: Submission) -> Compiled:
    plan = resolve(declared, job)
    if job.bookmarks and job.moves_bookmarks:
        require_whole_scans(plan)
    plan = mark_limits(bottom_up(plan, partial(restored_if_unchanged, job)))
    if any(node.tabular for node in inputs_first(plan)):
        # These import Polars. The first two add their nodes to `lower`.
        from cmr.lowering import joins, tables  # noqa: F401
        from cmr.plan.rules import optimized

        plan = optimized(plan)
    return Compiled(job, declared, plan, lower_plan(plan, job))
