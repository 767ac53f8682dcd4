"""What a pipeline gets before a user's function: a gate, and what is known of its calls."""

from dataclasses import replace
from typing import Any

from cmr.execute.gates import Gate
from cmr.lowering.stages import Flow, Pipeline, Stages
from cmr.protocol.resources import most_of
from cmr.task.options import CallOptions


def gated(
    rows: Pipeline,
    stages: Stages,
    options: CallOptions | None = None,
    batch_size: int | None = None,
    kind: type[Gate] = Gate,
    **more: Any,
) -> Pipeline:
    number, calls = next(stages.gate_numbers), options.concurrency if options else 1
    holds_back = calls > 1 or (batch_size or 1) > 1
    in_step = rows.since_gate <= (Flow.ONE_FOR_ONE if holds_back else Flow.AT_MOST_ONE)
    gate = kind(rows.operator, number, rows.repeatable, in_step, batch_size or 1, calls, **more)
    return replace(
        rows,
        operator=gate,
        gates=(*rows.gates, number),
        since_gate=rows.since_gate if in_step and rows.gates else Flow.ONE_FOR_ONE,
        expensive=rows.expensive or bool(options),
        needs=most_of([rows.needs, options.needs if options else None]),
    )
