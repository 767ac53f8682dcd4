"""`join` with Polars' options, `join_where` and `join_asof`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import polars as pl

from cmr.errors import DataError, UsageError
from cmr.execute.groups import name_of_group
from cmr.expressions.expression import Expression
from cmr.frames.checks import names_of
from cmr.hidden import HIDDEN
from cmr.plan.asof import AsOf, AsOfJoin
from cmr.plan.joins import HOWS, LEFT, RIGHT, SIDE_NAMES, Columns, Join, JoinType
from cmr.plan.nodes import Node, union
from cmr.plan.projections import Rename
from cmr.plan.tables import Call, UserFunction
from cmr.plan.transforms import Method, Reshape
from gridbatch_ops.verbs.arguments import exactly, one_of
from gridbatch_ops.verbs.columns import filtered, keyed, positioned, select, with_columns, without
from gridbatch_ops.verbs.rows import by_positions

Sides = tuple[Node, Node]
_ORDERS = {
    "left": [LEFT],
    "right": [RIGHT],
    "left_right": [LEFT, RIGHT],
    "right_left": [RIGHT, LEFT],
}
_REPEATS = f"{HIDDEN}repeats"


def join(
    sides: Sides,
    keys: Sequence[tuple[Expression, ...]],
    type: JoinType,
    function: UserFunction | None,
    *,
    together: bool,
    coalesce: bool | None = None,
    validate: str = "m:m",
    maintain_order: str | None = None,
) -> Node:
    one_of(type.how, "how", (*HOWS, "cross"))
    one_of(validate, "validate", ("m:m", "1:m", "m:1", "1:1"))
    one_of(maintain_order, "maintain_order", (None, "none", *_ORDERS))
    if type.how == "cross" and keys[LEFT]:
        raise UsageError("A cross join has no keys. To test each pair, use join_where.")
    inputs, hidden, on = list(sides), list[str](), list[Columns]()
    for side, own in enumerate(keys):
        inputs[side], names, computed = keyed(inputs[side], own, f"{SIDE_NAMES[side]}_on")
        hidden += computed if side == LEFT or type.how not in ("semi", "anti") else []
        on.append(names)
        if validate.split(":")[side] == "1":
            inputs[side] = _unrepeated(inputs[side], names, side, type.nulls_equal)
    positions, sort_by = [], _ORDERS.get(maintain_order or "", [])
    ordered = sort_by == [LEFT] and type.how in ("inner", "left", "semi", "anti")
    for side in () if ordered else sort_by:
        if side == LEFT or type.how not in ("semi", "anti"):
            inputs[side], position = positioned(inputs[side], SIDE_NAMES[side])
            positions.append(position)
    if function and (hidden or sort_by):
        raise UsageError("A join with a function takes names as keys, and no maintain_order.")
    merges = not hidden and (type.how != "full" if coalesce is None else coalesce)
    type = type._replace(on=(on[LEFT], on[RIGHT]), coalesce=merges)
    if type.how == "full" and merges and not function:
        rows = _coalesced(inputs, type, together)
    else:
        rows = Join(
            tuple(inputs),
            type,
            together and type.how != "cross" and not sort_by,
            function,
            ordered=ordered,
        )
    rows = by_positions(rows, *positions) if positions else rows
    return Call((rows,), function) if function else without(rows, hidden)


def _coalesced(inputs: Sequence[Node], type: JoinType, together: bool) -> Node:
    """A full join whose keys come from whichever side has the row."""
    if not type.on[LEFT]:
        raise UsageError("A full join with coalesce=True needs on=.")
    if any(len(set(keys)) < len(keys) for keys in type.on):
        raise UsageError("A full join with coalesce=True cannot use a column in two of its keys.")
    others = tuple(f"{HIDDEN}right_key{n}" for n, _ in enumerate(type.on[RIGHT]))
    right = Rename((inputs[RIGHT],), tuple(zip(type.on[RIGHT], others, strict=True)))
    rows = Join((inputs[LEFT], right), type._replace(on=(type.on[LEFT], others)), together)
    pairs = zip(type.on[LEFT], others, strict=True)
    return without(with_columns(rows, [pl.coalesce(exactly(a), b) for a, b in pairs]), others)


@dataclass(frozen=True)
class _NoRepeats:
    keys: Columns
    side: int
    nulls_equal: bool

    def __str__(self) -> str:
        return "validate"

    def __call__(self, frame: pl.DataFrame) -> pl.DataFrame:
        repeats = frame.filter(pl.col(_REPEATS) > 1)[:, [*self.keys, _REPEATS]]
        if (repeats := repeats if self.nulls_equal else repeats.drop_nulls()).height:
            raise DataError(
                f"join: validate wants each key once on the {SIDE_NAMES[self.side]} side, and "
                f"{name_of_group(repeats, self.keys)} has {repeats[_REPEATS][0]:,} rows."
            )
        return frame.drop(_REPEATS)


def _unrepeated(rows: Node, keys: Columns, side: int, nulls_equal: bool) -> Node:
    if not keys:
        raise UsageError("validate needs on=.")
    counted = with_columns(rows, [pl.len().over(map(exactly, keys)).alias(_REPEATS)])
    check = _NoRepeats(keys, side, nulls_equal)
    return Reshape((counted,), check, frozenset([*keys, _REPEATS]), fallible=True)


def join_where(sides: Sides, predicates: Sequence[pl.Expr], how: str, suffix: str) -> Node:
    one_of(how, "how", ("inner", "left", "right", "full"))
    if not predicates:
        raise UsageError('join_where needs a predicate. For every pair, use join(how="cross").')
    inputs, outer = list(sides), {}
    for side in (side for side in (LEFT, RIGHT) if JoinType(how).keeps_unmatched(side)):
        inputs[side], outer[side] = positioned(inputs[side], SIDE_NAMES[side])
    cross = JoinType("cross", suffix=suffix)
    pairs = filtered(Join(tuple(inputs), cross, together=False, equates=True), predicates)
    parts = [pairs]
    for side, position in outer.items():
        on = (position,), (position,)
        lone = Join((inputs[side], select(pairs, [pl.col(position)])), JoinType("anti", on))
        # It matches no row again, which gives its columns the names that they have in a pair.
        other = filtered(inputs[1 - side], [pl.lit(False)])
        other = with_columns(other, [pl.lit(None, pl.UInt64).alias(position)])
        type = JoinType(SIDE_NAMES[side], on, suffix=suffix)
        parts.append(Join((lone, other) if side == LEFT else (other, lone), type, together=False))
    return without(union(parts), outer.values()) if outer else pairs


def join_asof(
    sides: Sides,
    times: Sequence[tuple[Expression, ...]],
    by: Sequence[Any],
    suffix: str,
    **options: Any,
) -> Node:
    if len(times[LEFT]) != 1:
        raise UsageError("join_asof takes one column as on=, and any others as by=.")
    one_of(options["strategy"], "strategy", ("backward", "forward", "nearest"))
    groups = [() if side is None else names_of(side, "by") for side in by]
    if len(groups[LEFT]) != len(groups[RIGHT]):
        raise UsageError("join_asof takes by=, or else by_left= and by_right= of one length.")
    (left, (a,), first), (right, (b,), second) = (
        keyed(sides[side], times[side], f"{SIDE_NAMES[side]}_on") for side in (LEFT, RIGHT)
    )
    asof = AsOf((a, b), (groups[LEFT], groups[RIGHT]), suffix, Method.of("join_asof", **options))
    return without(AsOfJoin((left, right), asof), [*first, *second])
