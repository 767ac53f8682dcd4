"""A key for each node: a digest of all that decides its rows, and of nothing else."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from cmr.connectors.interfaces import Reader
from cmr.plan.nodes import Node, Read, Scan, inputs_first
from cmr.shipping.digests import Digester


class Key(NamedTuple):
    steps: str
    """Of its steps and those before it, their functions' code and captured values, and `code`."""
    inputs: str
    """Of the versions of all that it reads."""

    def __str__(self) -> str:
        return f"{self.steps}-{self.inputs}"

    def of_stage(self, number: int) -> "Key":
        return self._replace(steps=Digester().short([self.steps, number]))


def keys_of(nodes: Iterable[Node], readers: Mapping[object, Reader], code: str) -> dict[Node, Key]:
    """`code` stands for the local modules and the packages that functions may reach."""
    digester, keys = Digester(), dict[Node, Key]()
    for node in inputs_first(nodes):
        steps, inputs = ([keys[input][half] for input in node.inputs] for half in (0, 1))
        declared = node.declared if isinstance(node, Scan) else node
        version = readers[declared].version() if isinstance(declared, Read) else None
        keys[node] = Key(
            digester.short([code, *steps, node.parameters]), digester.short([version, *inputs])
        )
    return keys
