"""One function gives the same rows on a table and on a LazyFrame, however the table is cut."""

import os
from random import Random

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import gridbatch_ops as gb
from cmr.plan import rules
from cmr.task.sizing import Sizing
from tests.gridbatch.tables import chunked
from tests.plan import polars_verbs as verbs
from tests.plan.inline import Inline

ROUNDS = range(*map(int, os.environ.get("CMR_TEST_VERBS", "0 2").split()))
SMALL_BUDGET_BYTES = 12_000  # The hot key's rows are more than a step may hold.
ENDINGS = {"ordered": verbs.ordered_endings, "unordered": verbs.unordered_endings}
NAMES = [
    name
    for kind in (verbs.steps(Random()), *(e(Random(), None) for e in ENDINGS.values()))
    for name in kind
]


@pytest.fixture(autouse=True)
def schemas_found_in_this_process(monkeypatch):
    monkeypatch.setattr(gb.Table, "collect", lambda table: Inline(table).collect())


def cut(frame, draw):
    """A table, and its rows in its order."""
    table = chunked(frame, 0, draw.randrange(9), 1, 0, draw.randrange(30))
    kind = draw.choice(["whole", "chunks", "chunks", "untyped", "untyped", "indexed"])
    if kind == "indexed":
        table = table.distribute("k", 3)
        return table, table.collect()
    untyped = table.map(lambda rows: rows, batch=True) if frame.height else table
    return {"whole": gb.from_frame(frame), "chunks": table, "untyped": untyped}[kind], frame


def check(function, table, frame, draw, monkeypatch, *, ordered=True):
    expected = function(frame.lazy()).collect(engine="in-memory")
    sizing = {
        "stated_split_bytes": 1500,
        "budget_bytes": draw.choice([SMALL_BUDGET_BYTES, SMALL_BUDGET_BYTES // 4, 1 << 30]),
    }
    limit_bytes = draw.choice([0, 1 << 20])
    monkeypatch.setattr(Sizing, "broadcast_bytes", lambda *_: limit_bytes)
    monkeypatch.setattr("cmr.plan.windows.WORTH_TWO_PASSES_BYTES", draw.choice([0, 1 << 20]))
    if draw.random() < 0.15:
        monkeypatch.setattr(rules, "RULES", ())
    run = Inline(function(table), **sizing)
    found = run.collect(at_once=draw.random() < 0.5)
    print(sizing, run.explanation, sep="\n")
    assert found.columns == expected.columns
    for name, dtype in expected.schema.items():  # Our counts and sums are Int64.
        if dtype == pl.List(pl.Null):  # Polars can lose the type of a column of null lists.
            expected = expected.cast({name: (dtype := found[name].dtype)})
        assert found[name].dtype in ((dtype, pl.Int64) if dtype.is_integer() else (dtype,))
    found = found.cast(expected.schema)
    if not ordered:
        exact = [pl.col(name) for name, dtype in found.schema.items() if not dtype.is_float()]
        found, expected = (
            rows.sort(*exact, pl.selectors.float().round(6)) for rows in (found, expected)
        )
    assert_frame_equal(found, expected, abs_tol=1e-7)


@pytest.mark.parametrize("round", ROUNDS)
@pytest.mark.parametrize("name", NAMES)
def test_a_chain_of_verbs(name, round, monkeypatch):
    draw = Random(f"{name} {round}")
    table, frame = cut(verbs.awkward(draw, draw.choice([0, 1, 45, 45, 45, 45, 45])), draw)
    others = cut(verbs.awkward(draw, draw.choice([0, 30, 30, 30])), draw)

    def other(rows):
        return others[1].lazy() if isinstance(rows, pl.LazyFrame) else others[0]

    chain = [draw.choice(list(verbs.steps(draw).items())) for _ in range(draw.randrange(3))]
    if step := verbs.steps(draw).get(name):
        chain.insert(draw.randint(0, len(chain)), (name, step))
    ordered, unordered = (make(draw, other) for make in ENDINGS.values())
    endings = ordered | unordered
    last = name if name in endings else draw.choice(["nothing", draw.choice(list(endings))])
    print([*dict(chain), last])

    def function(rows):
        for _, step in chain:
            rows = step(rows)
        return endings[last](rows)

    check(function, table, frame, draw, monkeypatch, ordered=last in ordered)


@pytest.mark.parametrize("round", ROUNDS[::2])
@pytest.mark.parametrize("expression", verbs.OF_ROWS + verbs.OF_GROUPS, ids=lambda e: str(e)[:50])
def test_an_expression_over_the_table_and_over_groups(expression, round, monkeypatch):
    draw = Random(f"{expression} {round}")
    table, frame = cut(verbs.awkward(draw, 45), draw)
    window = expression.over(**draw.choice(verbs.WINDOWS))
    monkeypatch.setattr(draw, "choice", lambda options: options[0])
    # Its own columns alone must be too many to hold.
    monkeypatch.setattr("tests.plan.test_like_polars.SMALL_BUDGET_BYTES", 1000)

    def function(rows):
        return rows.select("n", a=expression, b=window, c=expression.over("k"))

    check(function, table, frame, draw, monkeypatch)
