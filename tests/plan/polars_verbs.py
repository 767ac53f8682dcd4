"""Calls that mean the same on a table and on a LazyFrame, and a frame that makes them hard."""

import datetime as dt

import polars as pl
import polars.selectors as cs

from gridbatch_ops import concat

c = pl.col
n, k, j, x, f, s, t = map(c, "nkjxfst")
NAN = float("nan")
START = dt.datetime(2024, 3, 29, 22)


def awkward(draw, count):
    """`n` tells rows apart. Half of them have one `k`, and every other column has nulls."""

    def some(*values):
        return [draw.choice([None, *values, *values]) for _ in range(count)]

    columns = {
        "n": draw.sample(range(count), count),
        "k": [1 if draw.random() < 0.5 else key for key in some(2, 3, 4, 5)],
        "j": some("a", "b", "", "é"),
        "x": some(-3, 0, 1, 2, 2, 7),
        "f": some(NAN, 0.0, -0.0, 1.5, -2.25, 1e3, 4.0),
        "s": some("p", "q", "rr"),
        "t": [START + dt.timedelta(minutes=30 * draw.randrange(200)) for _ in range(count)],
        "l": some([], [1], [2, None], [3, 3, 4]),
        "r": some({"a": 1, "b": "y"}, {"a": None, "b": "z"}),
    }
    kinds = [pl.Int64, pl.Int64, pl.String, pl.Int64, pl.Float64, pl.String, pl.Datetime("us")]
    kinds += [pl.List(pl.Int64), pl.Struct({"a": pl.Int64, "b": pl.String})]
    return pl.DataFrame(columns, dict(zip(columns, kinds, strict=True)))


PLACE = pl.int_range(pl.len())
OF_ROWS = [
    *(c("r").struct.with_fields(a=x.shift()), n.replace(n.max(), 0)),
    *(x.shift(), s.shift(-2), f.shift(3, fill_value=9), x.shift(0), c("l").shift(100)),
    *(x.diff(), t.diff(-2), f.pct_change(), x.diff().cum_sum().shift(-1)),
    *(x.cum_sum(), f.cum_sum(reverse=True), f.cum_max(), x.cum_min(reverse=True), x.cum_prod()),
    *(s.cum_count(), (x > 0).cum_sum(), PLACE, pl.int_range(1, pl.len() + 1), pl.row_index()),
    *(s.forward_fill(), x.backward_fill(), f.forward_fill(1), c("r").backward_fill(2)),
    *(x.fill_null(strategy=way) for way in ("mean", "min", "max")),
    *(x.rolling_sum(3), x.rolling_max(4, min_samples=1, center=True), x.rolling_median(2)),
    *(x.rank(way) for way in ("average", "min", "max", "dense", "ordinal")),
    *(f.rank("min", descending=True), x.ewm_mean(alpha=0.5), x.interpolate(), s.reverse()),
    *(x - x.mean(), x / pl.len(), (x - x.mean()).abs().max() + n, f - f.median(), x.sort()),
    *((t.diff() > dt.timedelta(hours=1)).cum_sum(), x.is_in(k.implode()), pl.repeat(2, pl.len())),
    *(f.is_duplicated(), x.is_unique(), pl.struct(j, x).is_first_distinct(), s.is_last_distinct()),
]
OF_GROUPS = [
    *(pl.len(), x.sum(), f.mean(), s.min(), f.max(), x.first(), s.last(), x.count(), t.mean()),
    *(x.std(), f.var(), x.var(0), (x * 1e-3 + 1e6).std(), x.null_count(), x.has_nulls()),
    *(
        (x > 1).any(),
        (x > -3).all(),
        (x > 5).any(ignore_nulls=False),
        (x > 9).all(ignore_nulls=False),
    ),
    *(
        s.min_by(n),
        x.max_by(n),
        n.max_by(pl.when(n == 3).then(NAN).when(x > 0).then(n)),
        n.min_by(n.cast(pl.String) + s),
    ),
    *(f.n_unique(), s.drop_nulls().n_unique(), c("r").n_unique(), x.unique().count()),
    *(x.median(), f.median(), t.median(), x.filter(k == 9).median(), x.sum() / x.n_unique()),
    *(x.quantile(0.3, way) for way in ("nearest", "lower", "higher", "linear", "midpoint")),
    *(n.quantile(0.5, "equiprobable"), n.quantile(0.5), f.quantile(1.0)),
    *(x.top_k(3).sum(), n.bottom_k(2).max(), x.top_k_by(n, 2).sum(), s.sort_by(n).first()),
    *(x.filter(x > x.mean()).sum(), x.diff().max(), x.implode(), x.arg_max(), pl.corr(n, n * n)),
]
LISTS = [
    *(f.top_k(3).sort(), s.bottom_k(2).sort(), x.top_k(0), x.head(2), s.unique().sort()),
    *(x.top_k_by([j, n], 3, reverse=[True, False]).sort(), s.bottom_k_by(n, 2).sort()),
]
WINDOWS = [
    {"partition_by": "k"},
    {"partition_by": ["j", "k"]},
    {"partition_by": "f"},
    {"partition_by": [n % 3]},
    {"partition_by": ["k", "s"], "order_by": "t"},
    {"partition_by": "k", "order_by": ["x", "n"], "descending": True},
    {"partition_by": "k", "order_by": "x", "nulls_last": True},
    {"partition_by": x.shift() > 0, "order_by": n - n.mean()},
    {"order_by": "n", "descending": True},
    {"partition_by": pl.struct(cs.by_name("k") | cs.starts_with("j"))},
]


def steps(draw):
    """These keep the rows in a promised order, and every column as it was."""
    e, window = draw.choice(OF_ROWS + OF_GROUPS), draw.choice(WINDOWS)
    other, subset = draw.choice(OF_ROWS), draw.choice(["k", ["k", "j"], "f", "l", "r", cs.string()])
    total = draw.choice(OF_GROUPS[:20])
    keep, size = draw.choice(["first", "last", "none"]), draw.choice([0, 1, 3, 20, 500])
    by = draw.sample(["k", "j", "f", "t", x % 2], 2)
    order = {flag: [draw.random() < 0.5 for _ in by] for flag in ("descending", "nulls_last")}
    offset, name = draw.choice([0, 2, 25, 500, -1, -7, -500]), f"v{draw.randrange(10**6)}"
    return {
        "over": lambda r: r.with_columns(e.over(**window).alias(name)),
        "two windows": lambda r: r.with_columns(
            e.over("k").alias(name), other.over(**window).alias(f"{name}b")
        ),
        "coarse, fine and coarse": lambda r: (
            r.with_columns(x.cum_sum().over("k").alias(name))
            .with_columns(c(name).cum_sum().over("k", "j"))
            .with_columns(c(name).shift().over("k"))
        ),
        "totals of groups": lambda r: (
            r.with_columns(total.over(subset).alias(name)) if isinstance(subset, str) else r
        ),
        "a window on sorted rows": lambda r: r.sort(*by, **order, maintain_order=True).with_columns(
            other.over("k").alias(name)
        ),
        "whole table": lambda r: r.with_columns(e.alias(name), other.alias(f"{name}b")),
        "select": lambda r: r.select(pl.all(), other.alias(name), x.max().alias(f"{name}b")),
        "selectors": lambda r: r.with_columns(
            (cs.by_name("x", "n") & cs.integer()).cum_sum().name.suffix(name),
            (c("^[xf]$") - c("^[xf]$").mean()).name.prefix(name),
            c("^[sj]$").shift().over("k").name.suffix(name),
        ),
        "filter by a window": lambda r: r.filter(n.rank().over(**window) <= 3, x != 7),
        "filter by an aggregate": lambda r: r.filter((x > x.mean()) | (k == 1)),
        "filter by keys": lambda r: r.filter(k != 2, j.is_not_null() | (x > 0)),
        "unique": lambda r: r.unique(subset, keep=keep, maintain_order=True),
        "sort": lambda r: r.sort(*by, **order, maintain_order=True),
        "sort by a key": lambda r: r.sort("k", "t", maintain_order=True),
        "slice": lambda r: r.slice(offset, None if size == 500 else size),
        "tail": lambda r: r.tail(size),
        "limit": lambda r: r.limit(size + 10),
        "reverse": lambda r: r.reverse(),
        "with_row_index": lambda r: r.with_row_index(name, size),
        "drop_nulls": lambda r: r.drop_nulls(subset),
        "drop_nans": lambda r: r.drop_nans().remove(x == 2),
        "fill_null": lambda r: r.fill_null(size).fill_null("?").fill_nan(None),
        "fill forward": lambda r: r.fill_null(strategy="forward", limit=size or None),
        "pipe": lambda r: r.pipe(lambda rows, by: rows.filter(n % by != 1), 5),
    }


def ordered_endings(draw, other):
    """`other(r)` is a second table, of the same kind as `r`."""
    aggregates = dict(zip("abc", draw.sample(OF_GROUPS, 3), strict=True))
    keys = draw.choice([["k"], ["j", "f"], [n % 4]])
    several, size = draw.choice(LISTS), draw.choice([1, 2, 50])
    asof = {
        "by": draw.choice([None, "k", ["k", "j"]]),
        "strategy": draw.choice(["backward", "forward", "nearest"]),
        "tolerance": draw.choice([None, "3h"]),
        "allow_exact_matches": draw.random() < 0.7,
        "coalesce": draw.random() < 0.7,
        "check_sortedness": False,
    }
    dynamic = {
        "every": draw.choice(["1d", "5h", "1w"]),
        "period": draw.choice([None, None, "2d", "3h"]),
        "offset": draw.choice([None, "-2h"]),
        "closed": draw.choice(["left", "right", "both", "none"]),
        "label": draw.choice(["left", "right", "datapoint"]),
        "start_by": draw.choice(["window", "datapoint"]),
        "include_boundaries": draw.random() < 0.5,
    }
    zone = draw.choice([None, "Europe/Paris"])
    cell = draw.choice(["sum", "len", "first", "last", "mean", "median", pl.element().n_unique()])
    how = draw.choice(["inner", "left", "right", "full"])

    keeping_left = draw.choice(["inner", "left", "semi", "anti"])

    def by_time(r):
        return r.sort("t", maintain_order=True)

    def zoned(r):
        return by_time(r).with_columns(t.dt.replace_time_zone(zone and "UTC").pipe(in_zone))

    def in_zone(times):
        return times.dt.convert_time_zone(zone) if zone else times

    return {
        "nothing": lambda r: r,
        "aggregates": lambda r: r.select(**aggregates, one=1),
        "several values": lambda r: r.select(several),
        "a struct of uniques": lambda r: r.select(z=pl.struct(x.unique(maintain_order=True))),
        "a select that drops rows": lambda r: (
            r.sort("n").select(n.filter(x > 0)).head(3).filter(n > 2)
        ),
        "values above the mean": lambda r: r.select(n.filter(n > n.mean())),
        "fields": lambda r: r.select(
            c("r").struct.unnest().shift(), pl.struct(x.shift().name.keep())
        ),
        "a lone unique": lambda r: r.select(f.unique(maintain_order=True)),
        "every column": lambda r: r.select(cs.by_name("x", "f", "s") & cs.numeric()).sum(),
        "frame aggregates": lambda r: r.select("x", "s", "t").median(),
        "groups in order": lambda r: r.group_by(keys, maintain_order=True).agg(**aggregates),
        "heads in order": lambda r: r.group_by("j", maintain_order=True).head(size),
        "map_groups in order": lambda r: (
            r.select("k", "n")
            .group_by("k", maintain_order=True)
            .map_groups(lambda g: g.tail(2), {"k": pl.Int64, "n": pl.Int64})
        ),
        "explode": lambda r: r.explode("l", empty_as_null=size == 1, keep_nulls=size < 50),
        "unnest": lambda r: r.unnest("r", separator="." if size == 1 else None).filter(x > 0),
        "cast": lambda r: r.cast({"x": pl.Float32, cs.string(): pl.Int8}, strict=False),
        "shift": lambda r: r.shift(-size),
        "rename and drop": lambda r: (
            r.rename({"x": "y", "no": "z"}, strict=False)
            .drop("s", "no", strict=False)
            .rename(str.upper)
        ),
        "join_asof": lambda r: by_time(r).join_asof(by_time(other(r)), on="t", **asof),
        "join in order": lambda r: r.join(
            other(r), "x", how, maintain_order="right_left" if how == "right" else "left_right"
        ),
        "join in left order": lambda r: r.join(
            other(r).unique("x", keep="first"), "x", keeping_left, maintain_order="left"
        ),
        "group_by_dynamic": lambda r: zoned(r).group_by_dynamic("t", **dynamic).agg(**aggregates),
        "pivot in order": lambda r: r.pivot(
            "s",
            ["p", "rr", "no"],
            index="k",
            values=["x", "n"],
            aggregate_function=cell,
            maintain_order=True,
        ),
        "concat": lambda r: concat(
            [r, r.cast({"x": pl.Int8, "n": pl.Float32})], how="vertical_relaxed"
        ),
        "concat diagonally": lambda r: concat([r.drop("x"), other(r)], how="diagonal"),
        "concat side by side": lambda r: concat(
            [r.select("x"), other(r).select("s")], how="horizontal_extend"
        ),
        "concat aligned": lambda r: concat(
            [r.select("n", "x"), other(r).select("n", "s")], how="align"
        ).sort(pl.all()),
    } | {
        "group_by_dynamic by keys": lambda r: (
            zoned(r)
            .group_by_dynamic("t", **dynamic, group_by="k")
            .agg(**aggregates)
            .sort("k", maintain_order=True)
        )
    }


def unordered_endings(draw, other):
    aggregates = dict(zip("abc", draw.sample(OF_GROUPS + LISTS, 3), strict=True))
    keys, size = draw.choice([["k"], ["j", "f"], [n % 4], [cs.string()]]), draw.choice([1, 2, 3])
    method = draw.choice(
        ["sum", "mean", "min", "max", "first", "last", "median", "n_unique", "all"]
    )
    on = draw.choice(
        [{"on": "k"}, {"on": ["j", "x"]}, {"left_on": "x", "right_on": "k"}, {"on": n % 7}]
    )
    options = {
        "how": draw.choice(["inner", "left", "right", "full", "semi", "anti"]),
        "nulls_equal": draw.random() < 0.5,
        "coalesce": draw.choice(
            [None, False] if isinstance(on.get("on"), pl.Expr) else [None, True, False]
        ),
        "suffix": draw.choice(["_right", "2"]),
    }
    tests = draw.choice(
        [[x > c("x2")], [k == c("k2"), t < c("t2")], [(x + 1 == c("x2")) | (s < c("s2"))]]
    )
    outer, reverse = draw.choice(["inner", "left", "right", "full"]), draw.random() < 0.5
    pair = {"k": pl.Int64, "n": pl.List(pl.Int64)}
    return {
        "agg": lambda r: r.group_by(keys).agg(**aggregates),
        "one aggregate": lambda r: r.group_by(keys).agg(a=aggregates["a"]),
        "len": lambda r: r.group_by(keys).len(),
        "shorthand": lambda r: getattr(r.select("k", "x", "f").group_by("k"), method)(),
        "having": lambda r: r.group_by("k").having(pl.len() > 4).agg(x.sum()),
        "having, by a window": lambda r: r.group_by(g=n > n.mean()).having(n.min() > 0).len(),
        "lists over sorted rows": lambda r: (
            r.sort("n")
            .with_columns(a=n.over("k", mapping_strategy="join"))
            .group_by("k")
            .agg(c("a").list.first().max())
        ),
        "heads": lambda r: r.group_by("k", "s").head(size),
        "tails": lambda r: r.sort("x", maintain_order=True).group_by("k").tail(size),
        "latest": lambda r: r.sort("t", maintain_order=True).unique("k", keep="last"),
        "distinct rows": lambda r: r.select("k", "f", "l").unique(),
        "distinct values": lambda r: r.select((x % 3).unique()),
        "top_k": lambda r: r.top_k(size * 5, by=[x, "n"], reverse=[reverse, False]),
        "bottom_k": lambda r: r.bottom_k(size * 5, by=["f", "n"], reverse=reverse),
        "map_groups": lambda r: (
            r.select("k", "n")
            .group_by("k")
            .map_groups(lambda g: g.select(k.first(), n.implode()), pair)
        ),
        "join": lambda r: r.join(other(r), **on, **options),
        "join and filter": lambda r: (
            r.join(other(r), **on, **options).filter(n > 5).select("n", "s")
        ),
        "cross join": lambda r: r.join(other(r).head(3), how="cross", suffix="2"),
        "join_where": lambda r: r.join_where(other(r).head(9), *tests, how=outer, suffix="2"),
        "unpivot": lambda r: r.unpivot(["x", "f"], index="n", value_name="v").select(
            "v", "variable"
        ),
        "unpivot the rest": lambda r: r.select("n", "j", "s").unpivot(index=cs.integer()),
        "pivot": lambda r: r.select("k", "j", "s", "x").pivot(
            "s", ["q", "p"], values="x", aggregate_function="max"
        ),
    }
