"""A job as text: its plan after the rules, its stages, and what their planners decided."""

from collections.abc import Sequence

from cmr.protocol.records import Stage
from cmr.protocol.view import JobView


def explanation(
    plan: Sequence[str], stages: Sequence[Stage], decided: Sequence[Sequence[str]] = ()
) -> str:
    lines = ["Plan", *(f"  {line}" for line in plan), ""] if plan else []
    for number, stage in enumerate(stages):
        lines.append(f"Stage {number + 1} ({stage.name.partition(' ')[2]})")
        lines += [f"  {line}" for line in stage.explanation]
        lines += [f"  => {line}" for line in (decided[number] if decided else ())]
    return "\n".join(lines)


async def decisions(job: JobView) -> list[tuple[str, ...]]:
    """For each stage. One that is not planned yet has none."""
    return [
        () if await job.task_count(stage) is None else (await job.plan(stage)).decisions
        for stage in job.stages
    ]
