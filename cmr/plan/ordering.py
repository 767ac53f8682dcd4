"""Each step keeps only as much row order as the steps after it depend on.

So a window need not put its rows back, and a sort before a grouping is done in its partitions.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

from cmr.hidden import HIDDEN
from cmr.plan.asof import AsOfJoin
from cmr.plan.groups import Grouped, GroupLimit, Thin
from cmr.plan.joins import RIGHT, Join
from cmr.plan.nodes import Node, Union, Write
from cmr.plan.projections import Filter, Projection, Rename
from cmr.plan.rewriting import Plan, Rewrite, bottom_up, count_readers, inputs_first, top_down
from cmr.plan.tables import Aggregate, Call, Output, Repartition, Sort
from cmr.plan.transforms import Reshape
from cmr.plan.windows import Position, Window, WithAggregates


class _RequiredOrder(NamedTuple):
    among: frozenset[str] | None = frozenset()
    """Order matters among the rows that are equal in these. `None` if it matters among none."""
    keys: tuple[str, ...] = ()
    """The columns by which the rows are about to be grouped."""

    def is_within(self, keys: Iterable[str]) -> bool:
        return self.among is None or self.among.issuperset(keys)

    @property
    def all_or_nothing(self) -> "_RequiredOrder":
        return _ANY if self.among is None else _RequiredOrder()


_ANY = _RequiredOrder(None)
_TIES = f"{HIDDEN}tie_position"


def thin_early(plan: Plan) -> Plan:
    """A row that is not among its group's first n in its own batch need not be shuffled."""
    readers = count_readers(inputs_first(plan))

    def change(node: Node) -> Node:
        if not isinstance(node, GroupLimit) or node.keep == "none":
            return node
        thin, rows = partial(Thin, keys=node.keys, n=node.n, keep=node.keep), node.input
        if _is_total_sort(rows) and isinstance(rows, Sort) and readers[rows] < 2:
            return node.on(rows.on(thin(rows.inputs, order=rows.order)))
        return node if node.stays else node.on(thin((rows,), order=None))

    return bottom_up(plan, change)


def relax_order(plan: Plan) -> Plan:
    return top_down(
        plan, _RequiredOrder(), partial(_rewrite, count_readers(inputs_first(plan))), _merge
    )


def _merge(needs: Sequence[_RequiredOrder]) -> _RequiredOrder:
    each = [need.among for need in needs if need.among is not None]
    keys = needs[0].keys if all(need.keys == needs[0].keys for need in needs) else ()
    return _RequiredOrder(frozenset.intersection(*each) if each else None, keys)


def _rewrite(readers: Counter[Node], node: Node, need: _RequiredOrder) -> Rewrite[_RequiredOrder]:
    below = _RequiredOrder()
    match node:
        case Grouped():
            return _grouped(node, need, readers)
        case Sort() if _is_total_sort(node):
            return _sort(node, need)
        case AsOfJoin():
            return _as_of_join(node, need, readers)
        case Aggregate():
            keys = node.aggregation.keys
            below = _RequiredOrder(
                None if node.aggregation.ignores_order else frozenset(keys), keys
            )
        case Projection():
            below = _through(node, need)
        case Filter() | Thin():
            below = need
        case WithAggregates() | Union():
            below = need._replace(keys=())
        case Join():
            ordered = node.ordered and need.among is not None
            requests = zip(node.inputs, (_RequiredOrder() if ordered else _ANY, _ANY), strict=True)
            return Rewrite(list(requests), partial(node.on, ordered=ordered))
        case Write() if not node.writer.reads_values:
            below = _ANY
        case Call() if node.function.batch:
            pass
        case Call() | Output() | Reshape() | Repartition():
            below = need.all_or_nothing
    return Rewrite([(input, below) for input in node.inputs], node.on)


def _through(node: Projection, need: _RequiredOrder) -> _RequiredOrder:
    def before(names: Iterable[str]) -> list[str]:
        sources = (node.source_of(name) for name in names)
        return [source.copies for source in sources if source and source.copies is not None]

    keys = tuple(before(need.keys))
    among = None if need.among is None else frozenset(before(need.among))
    return _RequiredOrder(among, keys if len(keys) == len(need.keys) else ())


def _grouped(
    node: Grouped, need: _RequiredOrder, readers: Counter[Node]
) -> Rewrite[_RequiredOrder]:
    keys, need = node.key_names, need if node.ordered else _ANY
    ordered = need.among is not None and (keys is None or not need.is_within(keys))
    sort = node.input
    last = ordered and not need.keys and isinstance(node, Window | GroupLimit)
    own_sort = _is_total_sort(sort) and readers[sort] == 1
    if last and keys and own_sort and isinstance(sort, Sort) and not _leading(sort, keys):
        return _sorting_afterwards(node, sort, keys)
    among = frozenset(() if ordered else keys or ())
    below = _RequiredOrder(None if node.ignores_order and need.among is None else among, keys or ())
    if isinstance(node, Window):
        node = node.on(node.input, followed=bool(need.keys))
    return Rewrite([(node.input, below)], partial(node.on, ordered=ordered))


def _sorting_afterwards(
    node: Grouped, sort: Sort, keys: tuple[str, ...]
) -> Rewrite[_RequiredOrder]:
    """Sorting first would move the rows three times: to sort, to group, and back into order."""

    def build(rows: Node) -> Node:
        groups = node.on(sort.on(Position((rows,), _TIES), per=keys), ordered=False)
        return Rename((Sort((groups,), sort.order.then(_TIES)),), ((_TIES, None),))

    return Rewrite([(sort.input, _RequiredOrder(frozenset(sort.order.columns)))], build)


def _leading(sort: Sort, keys: Sequence[str]) -> int:
    return len(keys) if set(keys) == set(sort.order.columns[: len(keys)]) else 0


def _sort(sort: Sort, need: _RequiredOrder) -> Rewrite[_RequiredOrder]:
    keys = need.keys
    if keys and need.among is None and _can_be_dropped(sort):
        return Rewrite([(sort.input, need)], lambda input: input)
    if keys and need.is_within(keys):
        return Rewrite(
            [(sort.input, _RequiredOrder(frozenset(keys), keys))], partial(sort.on, per=keys)
        )
    # It is stable, so the order of rows that tie is their order now.
    below = _ANY if need.among is None else _RequiredOrder(frozenset(sort.order.columns))
    return Rewrite(
        [(sort.input, below)], partial(sort.on, together=sort.together or _leading(sort, keys))
    )


def _as_of_join(
    join: AsOfJoin, need: _RequiredOrder, readers: Counter[Node]
) -> Rewrite[_RequiredOrder]:
    """Polars needs both inputs sorted first. Our join sorts them, so earlier sorts move or go."""
    left, right = join.inputs
    sorts = [n if isinstance(n, Sort) and _can_be_dropped(n) else None for n in join.inputs]
    first, second = (sort if sort and readers[sort] == 1 else None for sort in sorts)
    keys = frozenset(join.asof.keys(RIGHT))
    if second and keys.issuperset(second.order.columns):
        right = second.input

    def build(left: Node, right: Node) -> Node:
        joined = join.on(left, right, ordered=need.among is not None)
        return first.on(joined) if first and need.among is not None else joined

    return Rewrite(
        [(first.input if first else left, need.all_or_nothing), (right, _RequiredOrder(keys))],
        build,
    )


def _is_total_sort(node: Node) -> bool:
    return isinstance(node, Sort) and node.limit is None and not node.within_chunks


def _can_be_dropped(sort: Sort) -> bool:
    """A sort stays if dropping it would hide a misspelt column."""
    return _is_total_sort(sort) and all(name in sort.input.columns for name in sort.order.columns)
