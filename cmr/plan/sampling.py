"""Samples and shuffles that a seed decides, however the rows are cut into tasks.

Each row gets a random key from the seed and its place in the table. Where that place may vary,
as after a `group_by`, the key comes from its values, and from how many equal rows precede it.
"""

import os
from hashlib import blake2b
from typing import Any

import polars as pl

from cmr.errors import UsageError
from cmr.expressions.expression import Expression
from cmr.frames.sorting import Order
from cmr.hidden import HIDDEN
from cmr.plan.nodes import Node, limit
from cmr.plan.projections import Filter, Rename, WithColumns
from cmr.plan.rewriting import inputs_first
from cmr.plan.tables import Sort
from cmr.task.sizing import check_count

_KEY, _DIGEST = f"{HIDDEN}random", f"{HIDDEN}digest"
_KEYS = 2**64


def has_fixed_order(rows: Node) -> bool:
    return not any(node.scrambles for node in inputs_first([rows]))


def shuffled(rows: Node, seed: int | None, values: str | None = None) -> Node:
    """`values` is the column that tells rows apart, if not all of them."""
    return _without_key(Sort((_keyed(rows, seed, values),), Order.by([_KEY]), uniform=True))


def sampled(
    rows: Node, n: Any, fraction: float | None, seed: int | None, values: str | None = None
) -> Node:
    if isinstance(n, float) and fraction is None:
        n, fraction = None, n
    if (n is None) == (fraction is None):
        raise UsageError("sample takes either n=, a number of rows, or fraction=.")
    if fraction is None:
        return limit(shuffled(rows, seed, values), check_count(n, "sample"))
    if not (isinstance(fraction, int | float) and 0 <= fraction <= 1):
        raise UsageError(f"sample takes a fraction from 0 to 1, not {fraction!r}.")
    if fraction == 1:
        return rows
    chosen = Expression.of(pl.col(_KEY) < pl.lit(int(fraction * _KEYS), pl.UInt64))
    return _without_key(Filter((_keyed(rows, seed, values),), (chosen,)))


def _keyed(rows: Node, seed: int | None, values: str | None) -> Node:
    if seed is not None and not hasattr(seed, "__index__"):
        raise UsageError(f"A seed is a whole number, not {seed!r}.")
    drawn = os.urandom(8) if seed is None else str(int(seed)).encode()
    start = pl.lit(int.from_bytes(blake2b(drawn, digest_size=8).digest()), pl.UInt64)
    place = pl.int_range(pl.len(), dtype=pl.UInt64)
    if has_fixed_order(rows):
        return _mixed(rows, start, place)
    digest = (pl.struct(pl.all()) if values is None else pl.col(values)).hash()
    rows = WithColumns((rows,), (Expression.of(digest.alias(_DIGEST)),))
    return Rename((_mixed(rows, start + pl.col(_DIGEST), place.over(_DIGEST)),), ((_DIGEST, None),))


def _mixed(rows: Node, start: pl.Expr, place: pl.Expr) -> Node:
    """The output of SplitMix64 at that place. Unlike Polars' hash, no release can change it."""

    def number(value: int) -> pl.Expr:
        return pl.lit(value, pl.UInt64)

    key = pl.col(_KEY)
    for step in (
        start + place * number(0x9E3779B97F4A7C15),
        (key ^ key // number(1 << 30)) * number(0xBF58476D1CE4E5B9),
        (key ^ key // number(1 << 27)) * number(0x94D049BB133111EB),
        key ^ key // number(1 << 31),
    ):
        rows = WithColumns((rows,), (Expression.of(step.alias(_KEY)),))
    return rows


def _without_key(rows: Node) -> Node:
    return Rename((rows,), ((_KEY, None),))
