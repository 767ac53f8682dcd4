"""The verbs that choose rows, or order them."""

from collections.abc import Sequence
from typing import Any

from cmr.errors import UsageError
from cmr.expressions.expression import Expression, column
from cmr.frames.sorting import Order
from cmr.plan.groups import GroupLimit
from cmr.plan.nodes import Limit, Node, Slice
from cmr.plan.tables import Sort
from cmr.task.sizing import check_count
from gridbatch_ops.verbs.arguments import flags, one_of
from gridbatch_ops.verbs.columns import keyed, without


def sort(
    rows: Node,
    by: Sequence[Expression],
    descending: Any,
    nulls_last: Any,
    within_chunks: bool = False,
) -> Node:
    if not by:
        raise UsageError("sort needs a column to sort by.")
    rows, names, hidden = keyed(rows, by, "sort")
    each = (flags(descending, len(by), "descending"), flags(nulls_last, len(by), "nulls_last"))
    # A column's second mention can break no tie.
    firsts = [names.index(name) for name in dict.fromkeys(names)]
    columns, down, last = ([values[n] for n in firsts] for values in (names, *each))
    order = Order(tuple(map(str, columns)), tuple(map(bool, down)), tuple(map(bool, last)))
    return without(Sort((rows,), order, within_chunks), hidden)


def by_positions(rows: Node, *positions: str) -> Node:
    """In their order, and without them. A row that lacks one comes last."""
    order = Order(positions, (False,) * len(positions), (True,) * len(positions))
    return without(Sort((rows,), order), positions)


def top_k(rows: Node, k: int, by: Sequence[Expression], reverse: Any, *, largest: bool) -> Node:
    descending = [flag != largest for flag in flags(reverse, len(by), "reverse")]
    return Limit((sort(rows, by, descending, nulls_last=True),), check_count(k, "top_k"))


def unique(rows: Node, subset: Sequence[Expression], keep: str, maintain_order: bool) -> Node:
    one_of(keep, "keep", ("any", "first", "last", "none"))
    keep = "first" if keep == "any" else keep
    selectors = [key for key in subset if key.is_selector]
    rows, names, hidden = keyed(rows, [key for key in subset if not key.is_selector], "unique")
    keys = (*map(column, names), *selectors)
    return without(GroupLimit((rows,), keys, bool(maintain_order), 1, keep), hidden)


def sliced(rows: Node, offset: int, length: int | None) -> Node:
    check_count(abs(offset) if hasattr(offset, "__index__") else offset, "slice's offset")
    if length is not None and check_count(length, "slice's length") >= 0 <= offset:
        rows = Limit((rows,), int(offset + length))
    return Slice((rows,), int(offset), length) if offset else rows
