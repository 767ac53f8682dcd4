"""Seeded queries, each built on a table and on a LazyFrame at once."""

from pathlib import Path
from typing import NamedTuple

import polars as pl

import gridbatch_ops as gb
from tests.gridbatch.tables import chunked

c = pl.col
calls = []
"""What users' functions were given."""


class Both(NamedTuple):
    table: gb.Table
    lazy: pl.LazyFrame
    story: str

    def then(self, story, step, lazy_step=None):
        return Both(step(self.table), (lazy_step or step)(self.lazy), f"{self.story}\n.{story}")

    def named(self, *kinds):
        return [
            name
            for name, dtype in self.lazy.collect_schema().items()
            if not kinds or dtype in kinds
        ]


def noted(record):
    calls.append(repr(sorted(record.items())))
    return record


def noted_pair(x, y):
    calls.append(repr((x and sorted(x.items()), y and sorted(y.items()))))
    return x


def noted_values(values):
    """Polars calls it once for a run of equal values, so only which values it saw is compared."""
    calls.extend({*map(repr, values)} - {*calls})
    return values


class Queries:
    def __init__(self, draw, folder):
        self.draw, self.folder, self.made = draw, Path(folder), []
        self.names = (f"c{number}" for number in range(1000))

    def query(self, steps):
        rows = self.draw.choice(self.made) if self.made and self.chance(0.35) else self.source()
        for _ in range(steps):
            kinds = [self.filter] * 5 + [self.project] * 4 + [self.join] * 3 + [self.function]
            kinds += [self.aggregate, self.aggregate, self.union, self.arrange, self.cross]
            if rows.named(pl.Int64):
                self.made.append(rows := self.draw.choice(kinds)(rows))
        return rows

    def chance(self, odds):
        return self.draw.random() < odds

    def number(self, rows):
        return self.draw.choice(rows.named(pl.Int64))

    def source(self):
        draw, count = self.draw, self.draw.choice([8, 14, 24])
        frame = pl.DataFrame(
            {
                "k": [0, *(draw.choice([None, 1, 1, 1, 2, 3, 4, 7]) for _ in range(count - 1))],
                draw.choice("ab"): [draw.randrange(-2, 9) for _ in range(count)],
                draw.choice("st"): [
                    "x",
                    *(draw.choice(["1", "2", "x", "ab", None]) for _ in range(count - 1)),
                ],
                "p": sorted(n % 3 for n in range(count)),
            }
        )
        kind = draw.choice(
            ["frame", "frame", "chunks", "parquet", "parquet", "csv", "jsonl", "indexed"]
        )
        return Both(self.stored(kind, frame), frame.lazy(), f"{kind}{frame.columns}")

    def stored(self, kind, frame):
        if kind in ("frame", "chunks"):
            return gb.from_frame(frame) if kind == "frame" else chunked(frame, 3, 0, 2)
        if kind == "indexed":
            return gb.from_frame(frame).distribute("k", self.draw.choice([1, 2, 3]))
        root = self.folder / next(self.names)
        for (p,), rows in frame.partition_by("p", as_dict=True, include_key=False).items():
            (root / f"p={p}").mkdir(parents=True)
            if kind == "parquet":
                rows.write_parquet(root / f"p={p}/a.parquet", row_group_size=2)
            else:
                (rows.write_csv if kind == "csv" else rows.write_ndjson)(root / f"p={p}/a.{kind}")
        options = {} if kind == "parquet" else {"schema": frame.drop("p").schema}
        return getattr(gb, f"read_{kind}")(root, **options)

    def value(self, rows):
        draw, x, texts = self.draw, c(self.number(rows)), rows.named(pl.String)
        options = [x + 1, x % 3, x * c(self.number(rows)), x.fill_null(5), x, pl.lit(2, pl.Int64)]
        options += [pl.when(x > 2).then(x).otherwise(c(self.number(rows)))]
        if self.chance(0.25):
            options = [
                x.cast(pl.UInt8).cast(pl.Int64),
                x.map_batches(noted_values, pl.Int64, is_elementwise=True),
            ]
            options += [c(draw.choice(texts)).cast(pl.Int64)] if texts else []
        return draw.choice(options)

    def predicate(self, rows, depth=0):
        draw, x, n = self.draw, c(self.number(rows)), self.draw.randrange(4)
        if depth < 2 and self.chance(0.35):
            a, b = self.predicate(rows, depth + 1), self.predicate(rows, depth + 1)
            return draw.choice([a & b, a | b, a | b, ~a])
        options = [x >= n, x < n + 2, x == n, x != n, x.is_in([1, n]), x.is_between(1, n + 2)]
        options += [
            x.is_null(),
            x.is_not_null(),
            x == c(self.number(rows)),
            self.value(rows) + x * 0 > n,
        ]
        options += [c(text).str.contains("^[0-9]") for text in rows.named(pl.String)]
        return draw.choice(options)

    def filter(self, rows):
        predicate = self.predicate(rows)
        return rows.then(f"filter({predicate})", lambda t: t.filter(predicate))

    def project(self, rows):
        draw, names, value = self.draw, rows.named(), self.value(rows)
        new, old = draw.choice([next(self.names), self.number(rows)]), draw.choice(names)
        fresh = next(self.names)
        some = draw.sample(names, draw.randint(1, len(names)))
        swap = (
            dict(zip(some, reversed(some), strict=True))
            if self.chance(0.3)
            else {old: next(self.names)}
        )
        story, step = draw.choice(
            [
                (f"with_columns({new}={value})", lambda t: t.with_columns(value.alias(new))),
                (
                    f"select({some}, {value})",
                    lambda t: t.select(*some, value.alias(fresh)),
                ),
                (f"rename({swap})", lambda t: t.rename(swap)),
                (f"drop({old})", lambda t: t.drop(old) if names[1:] else t),
                ("with_columns(every integer + 1)", lambda t: t.with_columns(c(pl.Int64) + 1)),
            ]
        )
        return rows.then(story, step)

    def other(self, rows):
        """One whose columns, with `_right` added to some, clash with none of these."""
        other = self.query(self.draw.randrange(3))
        clashing = [
            n for n in other.named() if n.endswith("_right") or f"{n}_right" in rows.named()
        ]
        fresh = {name: next(self.names) for name in clashing}
        return other.then(f"rename({fresh})", lambda t: t.rename(fresh)) if fresh else other

    def join(self, rows):
        if not (other := self.other(rows)).named(pl.Int64):
            return rows
        how = self.draw.choice(["inner", "inner", "left", "right", "full", "semi", "anti"])
        on = {"left_on": self.number(rows), "right_on": self.number(other), "how": how}
        together, story = self.chance(0.5), f"join(({other.story}), {on})"
        if how in ("semi", "anti") and self.chance(0.3):
            return rows.then(
                f"{story} with a function",
                lambda t: t.join(other.table, noted_pair, **on, schema=rows.lazy.collect_schema()),
                lambda t: t.join(other.lazy, **on),
            )
        return rows.then(
            story,
            lambda t: t.join(other.table, **on, together=together),
            lambda t: t.join(other.lazy, **on),
        )

    def cross(self, rows):
        other = self.first(self.other(rows), 3)
        return rows.then(
            f"cartesian({other.story})",
            lambda t: t.cartesian(other.table),
            lambda t: t.join(other.lazy, how="cross"),
        )

    def function(self, rows):
        schema = rows.lazy.collect_schema() if self.chance(0.5) else None
        return rows.then(
            f"map(schema={bool(schema)})", lambda t: t.map(noted, schema=schema), lambda t: t
        )

    def aggregate(self, rows):
        draw, x = self.draw, c(self.number(rows))
        keys = draw.sample(rows.named(), min(draw.choice([1, 1, 2]), len(rows.named())))
        kinds = [x.sum(), x.max(), pl.len(), x.n_unique(), (x + 1).min(), x.count()]
        aggregates = {next(self.names): kind.cast(pl.Int64) for kind in draw.sample(kinds, 2)}
        return rows.then(
            f"group_by({keys}).agg({aggregates})", lambda t: t.group_by(keys).agg(**aggregates)
        )

    def union(self, rows):
        other = self.filter(rows) if self.chance(0.5) else self.query(1)
        mine, theirs = rows.lazy.collect_schema(), other.lazy.collect_schema()
        if any(mine[name] != dtype for name, dtype in theirs.items() if name in mine):
            return rows
        return rows.then(
            f"union({other.story})",
            lambda t: t.union(other.table),
            lambda t: pl.concat([t, other.lazy], how="diagonal"),
        )

    def arrange(self, rows):
        key = self.number(rows)
        if self.chance(0.5):
            return self.first(rows, self.draw.choice([1, 5, 100]))
        if self.chance(0.5):
            return rows.then(f"sort({key})", lambda t: t.sort(key))
        return rows.then(f"distribute({key})", lambda t: t.distribute(key, 2), lambda t: t)

    def first(self, rows, n):
        """By every column, so that rows which tie are alike."""
        by = self.draw.sample(rows.named(), len(rows.named()))
        descending = [self.chance(0.5) for _ in by]
        return rows.then(
            f"sort({by}).head({n})", lambda t: t.sort(by, descending=descending).head(n)
        )
