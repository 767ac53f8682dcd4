"""Taking out of expressions the terms that need other rows, so that the rest works row by row.

Each term becomes a hidden column. A layer is the terms that one step can compute together.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from enum import Enum, auto
from hashlib import blake2b
from typing import NamedTuple

import polars as pl

from cmr.errors import UsageError
from cmr.expressions.expression import Expression, built, column
from cmr.expressions.trees import (
    Effect,
    Tree,
    bare,
    deep,
    effect_of,
    encoded,
    find,
    is_constant,
    kind_of,
    operation_of,
    values_in,
    with_inputs,
)
from cmr.expressions.windows import counter_of, in_simpler_terms, reach_of
from cmr.hidden import HIDDEN

TERM = f"{HIDDEN}term_"
_TERMS = re.compile(f"{TERM}[0-9a-f]{{12}}".encode())
_DROPPING = ("DropNulls", "DropNans", "Filter")
_SEPARABLE = ("Explode", *_DROPPING)


class Length(Enum):
    """How many values an expression gives."""

    CONSTANT = auto()
    ONE = auto()
    ROWS = auto()
    ANY = auto()


class Scope(Enum):
    """Which rows a term needs."""

    ROW = auto()
    TABLE = auto()
    """It is an aggregate of them all."""
    NEIGHBORS = auto()
    """A few of those before or after it, or their running total."""
    GROUP = auto()
    """All that share its keys. With no keys, all."""


class Layer(NamedTuple):
    scope: Scope
    keys: tuple[Expression, ...]
    terms: tuple[Expression, ...]


def length_of(expression: Expression) -> Length:
    with deep():
        return _Splitter().length(expression.tree)


def needs_other_rows(expression: Expression) -> bool:
    pending = [expression.tree]
    while pending:
        node = pending.pop()
        if is_constant(node) and effect_of(node) is not Effect.RESIZE:
            continue
        if effect_of(node) is not Effect.ELEMENTWISE and operation_of(node)[0] not in _SEPARABLE:
            return True
        pending += values_in(node)
    return False


def drops_values(expression: Expression) -> bool:
    """Whether it drops values, and so cannot be lined up with another column."""
    dropping = any(find(expression.tree, kind) for kind in _DROPPING)
    return dropping and length_of(expression) is Length.ANY


def layered(
    expressions: Iterable[Expression], *, to_aggregate: bool = False, inside: str = ""
) -> tuple[list[Layer], tuple[Expression, ...]]:
    """The layers in order, and the expressions in terms of them.

    Those work row by row or, `to_aggregate`, are what is left for an aggregation to do. The terms
    `inside` a window get other names than the same terms have over the whole table.
    """
    splitter, rest = _Splitter(inside), []
    for expression in expressions:
        with deep():
            tree = (splitter.within if to_aggregate else splitter.by_row)(expression.tree)
        if tree == expression.tree:
            rest.append(expression)
        elif any(_TERMS.search(encoded(kept)) for kept in find(tree, "KeepName")):
            raise UsageError(f"{expression}: leave out name.keep(), or list the columns.")
        elif expression.name is not None:
            rest.append(built({"Alias": [bare(tree), expression.name]}))
        else:
            rest.append(built(tree))
    return splitter.layers(), tuple(rest)


class _Splitter:
    def __init__(self, inside: str = "") -> None:
        self._inside = inside
        self._lengths: dict[int, tuple[Tree, Length]] = {}
        self._levels: dict[bytes, int] = {}
        self._layers: defaultdict[tuple[int, Scope, tuple[Expression, ...]], list[Expression]]
        self._layers = defaultdict(list)

    def layers(self) -> list[Layer]:
        """Fewer keys come first, since rows that are together by those are together by more."""
        places = sorted(self._layers, key=lambda place: (place[0], place[1].value, len(place[2])))
        return [Layer(*place[1:], tuple(self._layers[place])) for place in places]

    def length(self, node: Tree) -> Length:
        if id(node) not in self._lengths:
            self._lengths[id(node)] = node, self._length(node)  # Held, so that no other has its id.
        return self._lengths[id(node)][1]

    def _length(self, node: Tree) -> Length:
        kind, effect = kind_of(node)[0], effect_of(node)
        if kind in ("Column", "Selector") or counter_of(node) is not None:
            return Length.ROWS
        if effect is Effect.RESIZE:
            return Length.ANY
        if effect is Effect.AGGREGATE:
            return Length.ONE if built(node).reads_rows else Length.CONSTANT
        if kind in ("Over", "Rolling"):
            return Length.ROWS
        lengths = [self.length(input) for input in values_in(node)]
        return max(lengths, key=lambda length: length.value, default=Length.CONSTANT)

    def by_row(self, node: Tree) -> Tree:
        length = self.length(node)
        if length is Length.ONE:
            return self._term(Scope.TABLE, self.within(node))
        if length is not Length.ROWS:
            return node
        if (counter := counter_of(node)) is not None:
            ones = Expression.of(pl.lit(1, pl.Int64).cum_sum()).tree
            return Expression.of(counter(built(self._term(Scope.NEIGHBORS, ones)).polars)).tree
        if "KeepName" in node and not find(node, "Selector") and (roots := find(node, "Column")):
            return {"Alias": [self.by_row(node["KeepName"]), roots[0]["Column"]]}
        if effect_of(node) is Effect.ELEMENTWISE:
            return with_inputs(node, self.by_row)
        if (simpler := in_simpler_terms(built(node))) is not None:
            return self.by_row(simpler.tree)
        if "Over" in node:
            return self._over(node["Over"])
        if reach_of(built(node)) is None:
            return self._term(Scope.GROUP, self.within(node))
        return self._term(Scope.NEIGHBORS, with_inputs(node, self._called_once))

    def within(self, node: Tree) -> Tree:
        """The node stays, and those of its inputs that have a value for each row work by row."""
        return with_inputs(
            node, lambda i: self.by_row(i) if self.length(i) is Length.ROWS else self.within(i)
        )

    def _called_once(self, node: Tree) -> Tree:
        """A running term reads its input twice, and takes one column at a time."""
        input = built(tree := self.by_row(node))
        several = input.name is None and input.columns is not None
        return self._term(Scope.ROW, tree) if input.calls_user or several else tree

    def _over(self, window: Tree) -> Tree:
        if any(self.length(key) is Length.ANY for key in window["partition_by"]):
            raise UsageError(
                f"{built({'Over': window})}: a key does not work row by row. Make it a column."
            )
        keys = [
            key if "Column" in key else {"Column": self._add(Scope.ROW, self.by_row(key), one=True)}
            for key in window["partition_by"]
            if self.length(key) is Length.ROWS
        ]
        changes = {"partition_by": keys or window["partition_by"]}
        if order := window["order_by"]:
            changes["order_by"] = [self.by_row(order[0]), order[1]]
        distinct = sorted(dict.fromkeys(map(built, keys)), key=str)
        return self._term(Scope.GROUP, {"Over": window | changes}, distinct)

    def _term(self, scope: Scope, node: Tree, keys: Sequence[Expression] = ()) -> Tree:
        """What reads the hidden column, under the name that the term had."""
        hidden, name = self._add(scope, node, keys), built(node).name
        if name is not None:
            return column(hidden).alias(name).tree
        each = built(_all_named(hidden)).polars
        return Expression.of(each.name.replace(f"{hidden}:", "", literal=True)).tree

    def _add(
        self, scope: Scope, node: Tree, keys: Sequence[Expression] = (), one: bool = False
    ) -> str:
        data, term = encoded(node), built(node)
        if find(node, "Random"):  # Two draws are two terms.
            data += str(len(self._levels)).encode()
        name = (
            TERM + blake2b(data + f"{scope.name}{self._inside}".encode(), digest_size=6).hexdigest()
        )
        if name.encode() not in self._levels:
            below = (self._levels.get(other, 0) for other in _TERMS.findall(data))
            self._levels[name.encode()] = level = 1 + max(below, default=0)
            several = Expression.of(term.polars.name.prefix(f"{name}:"))
            self._layers[level, scope, tuple(keys)].append(
                several if term.name is None and not one else term.alias(name)
            )
        return name


def _all_named(term: str) -> Tree:
    """A term with a selector is several columns, whose names only the schema can tell."""
    return Expression.of(pl.col(f"^{term}:(?s:.*)$")).tree
