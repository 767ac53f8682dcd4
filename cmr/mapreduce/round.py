"""One round of MapReduce, as a node of the plan."""

from dataclasses import replace
from functools import cached_property, partial

from cmr.lowering.calls import gated
from cmr.lowering.lower import lower
from cmr.lowering.stages import Pipeline, Stages
from cmr.plan.nodes import Node, node
from cmr.shipping.capture import Function


@node
class Round(Node):
    mapper: Function
    reducer: Function | None
    combiner: Function | None
    partitioner: Function | None
    sort_values_by: Function | None
    partitions: int | None

    def __str__(self) -> str:
        roles = self.roles("mapper", "combiner", "sort_values_by", "reducer")
        return f"map_reduce: {', '.join(roles)}"

    @cached_property
    def tabular(self) -> bool:
        return False

    @property
    def scrambles(self) -> bool:
        return True

    @property
    def states_parts(self) -> bool:
        return bool(self.partitions or self.partitioner)

    def roles(self, *roles: str) -> list[str]:
        return [f"{role} {function.name}" for role in roles if (function := getattr(self, role))]


@lower.register
def _round(round: Round, inputs: list[Pipeline], stages: Stages) -> Pipeline:
    # Polars loads here, while the task processes start, and not when cmr is imported.
    from cmr.execute import routes
    from cmr.execute.shuffle import Partitioning
    from cmr.lowering.shuffles import shuffled
    from cmr.mapreduce import columns, combining, mapping, reducing

    records = gated(inputs[0], stages)
    pairs = records.row_by_row(f"mapper {round.mapper.name}", partial(mapping.pairs, round.mapper))
    size_bytes, sizing = pairs.load.size_bytes, stages.job.sizing
    if round.combiner:
        pairs = pairs.row_by_row(
            f"combiner {round.combiner.name}", partial(combining.combined, round.combiner)
        )
        size_bytes = routes.once_combined(size_bytes)
    count, route = (
        round.partitions or sizing.partitions(size_bytes),
        partial(reducing.route, round.partitioner),
    )
    line = f"shuffle by {round.partitioner.name if round.partitioner else 'key'}"
    decide = partial(routes.as_measured, route, pairs.operator, sizing, bool(round.combiner))
    if fixed := round.partitions or round.partitioner:
        decide = partial(routes.as_declared, Partitioning(route, count))
        line += f" into {count} partitions"
    rows = shuffled(
        pairs, decide, count, line, stages, keys=partial(columns.from_columns, columns.KEY)
    )
    reduced = rows.then(
        "", partial(reducing.reduced, round.reducer, round.combiner, round.sort_values_by)
    ).unplaced()
    lines = (*rows.lines, *round.roles("combiner", "sort_values_by", "reducer"))
    return replace(reduced, tabular=False, lines=lines, single=bool(fixed) and count == 1)
