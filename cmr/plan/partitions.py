"""Arranging a table's rows for a writer that gives each partition files of its own."""

from collections.abc import Sequence

from cmr.frames.sorting import Order
from cmr.plan.nodes import Node
from cmr.plan.tables import Sort


def by_partition(node: Node, keys: Sequence[str]) -> Node:
    """Each key's rows together and in their old order. Only a huge key has more than one task."""
    return Sort((node,), Order.by(keys), shares_keys=True) if keys else node
