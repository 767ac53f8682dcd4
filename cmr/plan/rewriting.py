"""The ways in which a plan is walked. None recurses, so a plan may be of any depth."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Generic, NamedTuple, TypeVar

from cmr.plan.nodes import Node, Scan

T = TypeVar("T")
C = TypeVar("C", bound=Hashable)
Plan = list[Node]
"""A job's roots."""


class Rewrite(NamedTuple, Generic[C]):
    """What a node asks of other nodes, and how it is built from what they become."""

    requests: Sequence[tuple[Node, C]]
    build: Callable[..., Node]


def bottom_up(plan: Plan, change: Callable[[Node], Node]) -> Plan:
    """`change` is given each node, on inputs that have been changed already."""
    changed: dict[Node, Node] = {}
    for node in inputs_first(plan):
        changed[node] = change(node.on(*map(changed.__getitem__, node.inputs)))
    return [changed[root] for root in plan]


def top_down(
    plan: Plan,
    start: C,
    rewrite: Callable[[Node, C], Rewrite[C]],
    merge: Callable[[Sequence[C]], C],
    narrow: Callable[[Node, C, C], Rewrite[C]] | None = None,
) -> Plan:
    """Each node asks something of its inputs, such as some columns. It is their *reader*.

    A node with several readers is still computed once, for the `merge` of what they ask. Each
    may then `narrow` that. Only a plain scan is cheaper to repeat for each.
    """
    order = inputs_first(plan)
    asked: defaultdict[Node, dict[C, None]] = defaultdict(dict, {n: {start: None} for n in plan})
    rewrites: dict[tuple[Node, C | None], Rewrite[C]] = {}
    readers, cheap = count_readers(order), _cheap_to_repeat(order)
    for node in reversed(order):
        contexts = list(asked[node])
        if readers[node] > 1 and node not in cheap:
            common = merge(contexts)
            rewrites[node, None] = done = rewrite(node, common)
            for context in contexts:
                own = narrow(node, context, common) if narrow else Rewrite([], lambda built: built)
                rewrites[node, context] = Rewrite([(node, None), *own.requests], own.build)  # type: ignore[list-item]
            made = [done]
        else:
            made = [rewrites.setdefault((node, c), rewrite(node, c)) for c in contexts]
        for input, context in (request for each in made for request in each.requests):
            asked[input][context] = None
    built: dict[tuple[Node, C | None], Node] = {}
    roots: list[tuple[Node, C | None]] = [(root, start) for root in plan]
    for request in needs_first(roots, lambda request: rewrites[request].requests):
        requests, build = rewrites[request]
        built[request] = build(*map(built.__getitem__, requests))
    return [built[root] for root in roots]


def count_readers(order: Sequence[Node]) -> Counter[Node]:
    return Counter(input for node in order for input in node.inputs)


def _cheap_to_repeat(order: Sequence[Node]) -> set[Node]:
    cheap: set[Node] = set()
    for node in order:
        scan = isinstance(node, Scan) and node.reader.rereadable
        if scan or (node.row_by_row and node.input in cheap and not node.calls_user):
            cheap.add(node)
    return cheap


def inputs_first(roots: Iterable[Node]) -> list[Node]:
    """Those nodes, and all that they read."""
    return needs_first(roots, lambda node: node.inputs)


def needs_first(roots: Iterable[T], needs: Callable[[T], Sequence[T]]) -> list[T]:
    """Depth first, so that a run of steps stays together."""
    done: dict[T, None] = {}
    pending = [(root, False) for root in reversed(list(roots))]
    while pending:
        item, visited = pending.pop()
        if visited:
            done[item] = None
        elif item not in done:
            pending += [(item, True), *((need, False) for need in reversed(needs(item)))]
    return list(done)
