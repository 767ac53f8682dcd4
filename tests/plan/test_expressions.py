"""What `cmr.expressions.expression` reads from Polars' serialised form, which may change."""

import datetime as dt
import pickle
import re
from functools import reduce
from operator import or_

import polars as pl
import polars.selectors as cs
import pytest
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from cmr.expressions.expression import Expression, all_of, column
from cmr.expressions.predicates import balanced, comparison, equated, implied, in_any_type
from cmr.expressions.terms import Length, length_of
from tests.conftest import ROOT

c, of = pl.col, Expression.of
SCHEMA = pl.Schema(
    {"a": pl.Int32, "b": pl.Int64, "s": pl.String, "d": pl.Date, "m": pl.Decimal(9, 2)}
    | {"l": pl.List(pl.Int64), "r": pl.Struct({"x": pl.Int64})}
)


def test_only_the_polars_that_is_tested_is_allowed():
    allowed = SpecifierSet(re.search(r'"polars(>[^"]+)"', (ROOT / "pyproject.toml").read_text())[1])
    major, minor, _ = Version(pl.__version__).release
    assert pl.__version__ in allowed
    assert not any(f"{major}.{other}" in allowed for other in (minor - 1, minor + 1))


@pytest.mark.parametrize(
    ("expression", "read"),
    [
        (c("a") + c("b").alias("z"), "ab"),
        (c("a").cast(pl.dtype_of("b")), "ab"),
        (pl.when(c("a") > 1).then("s").otherwise(pl.lit("b")), "as"),
        (c("a", "b").sum(), "ab"),
        (c("l").list.eval(pl.element() + 1), "l"),
        (c("r").struct.with_fields(pl.field("x") + c("a")), "ra"),
        (c("a").sort_by("d").filter(c("b") > 0).first(), "adb"),
        (c("a").map_elements(abs, pl.Int32), "a"),
        (pl.len(), ""),
        (pl.all(), None),
        (pl.nth(0), None),
        (c("^a.*$"), None),
        (cs.numeric() - cs.by_name("a"), None),
    ],
    ids=str,
)
def test_the_columns_that_are_read(expression, read):
    assert of(expression).columns == (None if read is None else set(read))


@pytest.mark.parametrize(
    "expression",
    [
        c("a").map_elements(abs, pl.Int32),
        c("a").map_batches(abs),
        pl.fold(0, or_, ["a", "b"]),
        pl.reduce(or_, ["a", "b"]),
        c("l").list.eval(pl.element().map_batches(abs, pl.Int64)),
        pl.map_groups(["a"], len, pl.Int64),
    ],
    ids=range(6),
)
def test_a_users_code_is_found_and_never_shared(expression):
    assert of(expression + 1).calls_user
    assert of(expression).can_raise(SCHEMA)
    assert of(expression) != of(expression)


def test_what_can_raise():
    total = [c("a") * 2 > c("b"), c("a") // c("b"), c("a").cast(pl.Int64), c("s").is_in(["x"])]
    total += [c("s").str.contains("x+"), c("d").dt.year(), c("s").cast(pl.Int8, strict=False)]
    total += [c("d").is_between(pl.date(2020, 1, 1), dt.date(2021, 1, 1)), ~c("a").is_null()]
    total += [pl.when(c("a") > 0).then(c("s").str.slice(1)), c("a").fill_null(0).abs().max()]
    partial = [
        c("s").cast(pl.Int8),
        c("b").cast(pl.Int8),
        c("s").str.to_date("%Y"),
        c("m") / c("m"),
    ]
    partial += [c("s").str.contains(c("s")), c("l").list.get(3), c("m") * c("m"), c("a") ** c("b")]
    partial += [
        c("s").replace_strict({"x": 1}),
        c("s").str.json_decode(pl.Int8),
        c("a").sum().item(),
    ]
    assert [str(e) for e in total if of(e).can_raise(SCHEMA) or of(e).calls_user] == []
    assert [str(e) for e in partial if not of(e).can_raise(SCHEMA)] == []


def test_predicates_come_apart():
    x, y, z = c("a") > 1, c("b") == 2, c("s") == "x"
    assert of(x & (y & z)).conjuncts() == [of(x), of(y), of(z)]
    assert implied(of((x & y) | (z & ~x)), {"a"}) == of(x | ~x)
    assert implied(of((x & y) | z), {"a", "b"}) is None
    assert equated(of(c("a") == c("b"))) == ("a", "b")
    forms = [x, 3 >= c("a"), c("a").is_in([1]), c("a").is_between(1, 2), c("a") + 1 > 2]  # noqa: SIM300
    forms += [c("a").is_in([None], nulls_equal=True), c("a") != 1, c("a").is_in(c("l"))]
    found = [form and form.operator for form in (comparison(of(e)) for e in forms)]
    assert found == [">", "<=", "in", "between", None, None, None, None]
    assert in_any_type(of(x | z)) == of(x | z)
    assert not in_any_type(of(c("a") == 0.1))
    assert not in_any_type(of(c("s") > "x"))
    assert not in_any_type(of(c("a").is_in([0.1])))


@pytest.mark.parametrize(
    "value",
    [float("nan"), float("-inf"), 7.310593e-33, 2**100, b"\xcb", dt.date.max, "Column", [1]],
)
def test_a_constant_survives_rewriting(value):
    rewritten = of(pl.struct(k="a", v=pl.lit(value))).substituted({"a": column("*")})
    found = pl.DataFrame({"*": [1]}).select(pickle.loads(pickle.dumps(rewritten)).polars)
    assert repr(found.item()) == repr({"k": 1, "v": value})


@pytest.mark.parametrize(
    ("expression", "count"),
    [
        (cs.integer() + 1, 2),
        (c("a", "b").name.suffix("_") * c("b", "a"), 2),
        ((c("a") * 2).name.keep(), 1),
        (pl.sum_horizontal(cs.integer()), 1),
        (c("a", "b") - pl.sum_horizontal(c("a", "b")), 1),
        (c("r").struct.field("*"), 1),
    ],
    ids=str,
)
def test_selectors_expand_to_what_polars_gives(expression, count):
    frame = pl.DataFrame([{"a": 1, "b": 5, "r": {"x": 2}}], SCHEMA)
    expanded = of(expression).expanded(SCHEMA)
    assert len(expanded) == count
    assert frame.select(e.polars for e in expanded).equals(frame.select(expression))
    assert all(e.columns for e in expanded)


def test_aggregates_are_known_by_kind():
    a = c("a")
    kinds = [a.sum(), a.mean(), a.min(), a.max(), a.first(), a.last(ignore_nulls=True), a.count()]
    assert [of(e).operation[::2] for e in kinds] == [
        (kind, [of(a)]) for kind in ("Sum", "Mean", "Min", "Max", "First", "LastNonNull", "Count")
    ]


def test_how_many_values_an_expression_gives():
    a, items = c("a"), c("l").list
    kinds = {
        Length.CONSTANT: [pl.lit(1).abs(), pl.lit(pl.Series([1, 2])).sum()],
        Length.ONE: [
            pl.len(),
            a.sum() / 2,
            a.head(2).max(),
            a.map_batches(sum, returns_scalar=True),
        ],
        Length.ROWS: [a - a.mean(), a.shift(), items.sum(), items.unique(), a.map_elements(abs)],
        Length.ANY: [a.unique(), a.top_k(2) + 1, a.map_batches(abs), items.explode()],
    }
    kinds[Length.ROWS] += [a.is_in(pl.Series([1, 2])), a.replace(pl.Series([1]), pl.Series([2]))]
    for length, expressions in kinds.items():
        assert [length_of(of(e)) for e in expressions] == [length] * len(expressions)


def test_a_very_deep_expression_is_read_and_written():
    deep = of(reduce(or_, (c("a") == n for n in range(3000))))
    renamed = balanced(all_of([deep.substituted({"a": column("b")})]))
    assert pl.DataFrame({"b": [2999, 3000]}).filter(renamed.polars).height == 1
