"""Calls are left out only where they would have done nothing."""

import datetime as dt
import random

import polars as pl
import pytest

import cmr
import gridbatch_ops as gb
from gridbatch_ops.operators.cartesian import Product
from gridbatch_ops.operators.functions import LinedUp
from gridbatch_ops.operators.sieve import Sieve
from tests.gridbatch.tables import numbers

INFINITY = float("inf")
COLUMNS = {
    "small": (pl.Int8, [-128, -1, 0, 1, 2, 127, None]),
    "int": (pl.Int64, [-3, 0, 1, 2, 2**31]),
    "large": (pl.Int64, [2**53, 2**53 + 1, 2**62, -(2**62), 1]),
    "huge": (pl.UInt64, [2**64 - 1, 2**63, 1]),
    "float": (pl.Float64, [0.0, -0.0, 0.1, 1.0, 2.0**53, INFINITY, -INFINITY, float("nan"), None]),
    "single": (pl.Float32, [0.1, 1.0, 3e38]),
    "text": (pl.String, ["", "a", "B", "é", "\uffff", "😀", "1", None]),
    "flag": (pl.Boolean, [True, False, None]),
    "day": (pl.Date, [dt.date(1969, 1, 1), dt.date(2024, 2, 29)]),
    "moment": (pl.Datetime("us"), [dt.datetime(1969, 1, 1), dt.datetime(2024, 2, 29, 1)]),
}
FAMILIES = [
    ["small", "int", "float", "single", "0", "1", "0.1", "1e308"],
    ["small", "int", "large", "large"],
    ["large", "huge", "float", "float", "9007199254740993", "2.0**53"],
    ["text", "'a'", "'é'", "'\\ud800'"],
    [*COLUMNS, "absent", "None", "True", "1"],
]


def rows(draw, count):
    columns = [pl.Series(n, draw.choices(values, k=count), t) for n, (t, values) in COLUMNS.items()]
    return pl.DataFrame(columns).with_row_index("id")


def random_function(draw):
    def term(family, depth=0):
        if depth < 2 and draw.random() < 0.2:
            return f"({term(family, depth + 1)} {draw.choice('++--**/')} {term(family, depth + 1)})"
        name = draw.choice(family)
        return f"{draw.choice('xy')}[{name!r}]" if name in (*COLUMNS, "absent") else name

    def test(depth=0):
        family, symbols = draw.choice(FAMILIES), ["==", "!=", "<", "<=", ">", ">="]
        if depth < 2 and draw.random() < 0.5:
            return f"({test(depth + 1)} {draw.choice(['and', 'or', 'and not'])} {test(depth + 1)})"
        comparison = f"{term(family)} {draw.choice(symbols)} {term(family)}"
        others = [f"{comparison} <= {term(family)}", f"x[{draw.choice([*COLUMNS])!r}]"]
        return draw.choice([*[comparison] * 4, *others, "kept > 0", "y['small'] is not None"])

    first = f"kept = {term(FAMILIES[0], depth=1)}"
    bodies = [
        f"if {test()}: return 1",
        f"if {test()}: return None\n    return 1",
        f"return 1 if {test()} else None",
        f"if {test()}: yield 1",
        f"if {test()}: seen.append(1)\n    elif {test()}: return 1",
    ]
    source, scope = f"def fn(x, y):\n    {first}\n    {draw.choice(bodies)}", {"seen": []}
    exec(source, scope)
    return scope["fn"], source


def effects(function, all_rows):
    """What the calls did, leaving out those that did nothing, and how many were made."""
    found, calls, seen = [], 0, function.__globals__["seen"]
    for x, y in (pair for lined_up in all_rows for pair in lined_up.calls(function)):
        calls += 1
        try:
            result = function(x, y)
            effect = list(result) if hasattr(result, "send") else result
        except Exception as error:
            effect = repr(error)
        if effect or seen:
            found.append((x["id"], y["id"], effect, len(seen)))
            seen.clear()
    return found, calls


@pytest.mark.parametrize("seed", range(4))
def test_random_functions_have_the_same_effects_from_fewer_calls(seed):
    draw, spared = random.Random(seed), 0
    for _ in range(150):
        function, source = random_function(draw)
        for all_rows in (
            LinedUp([rows(draw, 60), rows(draw, 60)]),
            Product(rows(draw, 9), rows(draw, 7), 1000),
        ):
            expected, every_call = effects(function, [all_rows])
            found, calls = effects(function, all_rows.sifted(function))
            assert found == expected, source
            spared += calls < every_call
    assert spared > 25


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: {"n": 1} if x["n"] == y["n"] else None,
        lambda x, y: {"n": 1} if y["n"] <= x["n"] * 1.0 < y["n"] + 1 else None,
        lambda x, y: {"n": len(x)} if x["n"] - y["n"] == 0 and str(x) else None,
    ],
)
def test_only_the_matching_pairs_reach_python(function):
    frame = pl.DataFrame({"n": range(300)})
    sifted = Product(frame, frame, 1 << 20).sifted(function)
    assert sum(len(list(rows.calls(function))) for rows in sifted) == 300


def test_a_function_that_counts_its_calls_gets_them_all():
    def counting(x, y):
        cmr.increment("calls")
        return x if x["n"] == y["n"] else None

    assert numbers(40, 9).cartesian(numbers(30), counting).count() == 30
    assert cmr.last_job().counters == {"calls": 1200}


def test_a_null_that_python_cannot_compare_is_still_an_error():
    table = gb.from_frame(pl.DataFrame({"n": [1, None, 3]}))
    with pytest.raises(cmr.JobFailedError, match="'>' not supported"):
        table.map(lambda record: record if record["n"] > 5 else None).collect()


def test_a_nan_that_arithmetic_makes_compares_as_in_python():
    table = gb.from_frame(pl.DataFrame({"x": [INFINITY, 1.0]}))
    assert table.map(lambda r: None if r["x"] - r["x"] >= 0 else r).collect().rows() == [
        (INFINITY,)
    ]


def test_a_long_sum_of_floats_makes_a_short_expression():
    frame = pl.DataFrame({name: [1.0, 1e10] for name in "abcdefgh"})
    total = " + ".join(f"r[{name!r}]" for name in frame.columns)
    sieve = Sieve.of(eval(f"lambda r: r if {total} > 1e9 else None"), [frame])
    assert sieve.needs_call.meta.root_names().count("0:a") < 10
    assert pl.DataFrame(sieve.columns(0, frame)).select(sieve.needs_call).rows() == [
        (False,),
        (True,),
    ]


def test_wide_rows_are_shared_unless_very_few_pairs_pass():
    def same_zone(x, y):
        return x["n"] if x["zone"] == y["zone"] else None

    narrow = pl.DataFrame({"n": range(90), "zone": [n % 9 for n in range(90)]})
    wide = narrow.with_columns(pl.lit("text").alias(f"c{n}") for n in range(30))
    kinds = [type(next(Product(f, f, 1 << 20).sifted(same_zone))) for f in (narrow, wide)]
    assert kinds == [LinedUp, Product]
