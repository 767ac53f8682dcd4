"""A plan as text, from its sources to its results."""

from cmr.hidden import shown
from cmr.plan.nodes import Node
from cmr.plan.rewriting import Plan, inputs_first
from cmr.task.failures import clip


def explain(plan: Plan) -> list[str]:
    """A line for each step. Where rows come from elsewhere than the line above, it says which."""
    order = inputs_first(plan)
    numbers: dict[Node, int] = {}
    lines: list[str] = []
    for node in order:
        sources = [numbers[input] for input in node.inputs]
        if not str(node):
            numbers[node] = sources[0]
            continue
        numbers[node] = len(lines) + 1
        follows = sources == [len(lines)] or not sources
        of = "" if follows else f"  <- {', '.join(map(str, sources))}"
        lines.append(f"{numbers[node]:2}. {clip(shown(str(node)), 300)}{of}")
    return lines
