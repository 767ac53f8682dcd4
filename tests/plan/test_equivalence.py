"""The rules change neither the rows, nor the errors, nor what users' functions are given."""

import os
from collections import Counter
from contextlib import suppress
from random import Random

import polars as pl
import pytest

import cmr
from cmr.plan import rules
from cmr.task.sizing import Sizing
from tests.gridbatch.tables import assert_same_rows
from tests.plan.inline import Inline
from tests.plan.random_plans import Queries, calls

SEEDS = range(*map(int, os.environ.get("CMR_TEST_PLANS", "0 160").split()))


def outcome(table, sizing):
    calls.clear()
    run = Inline(table, **sizing)
    try:
        return run.collect(), Counter(calls), run
    except cmr.Error as error:
        return None, error, run


@pytest.mark.parametrize("seed", SEEDS)
def test_a_query_means_the_same_with_the_rules_off_and_in_polars(seed, monkeypatch, tmp_path):
    draw = Random(seed)
    query = Queries(draw, tmp_path).query(draw.randint(2, 6))
    print(query.story)
    sizing = {"stated_split_bytes": draw.choice([None, 150, 400])}
    limit_bytes = draw.choice([0, 100, 1 << 20])
    monkeypatch.setattr(Sizing, "broadcast_bytes", lambda *_: limit_bytes)
    monkeypatch.setattr("cmr.connectors.parquet.FOOTERS_IN_THE_SCRIPT", draw.choice([1, 64]))
    rows, given, on = outcome(query.table, sizing)
    monkeypatch.setattr(rules, "RULES", ())
    plain_rows, plain_given, _ = outcome(query.table, sizing)

    # After a function that has emitted nothing, an outer join or a union lacks its columns.
    lacks_columns = (
        "schema=False" in query.story and plain_rows is None and "column" in str(plain_given)
    )
    if lacks_columns:
        return
    if plain_rows is None:
        assert "conversion from" in str(plain_given)
        # Nothing can fail in a file or a row group that is not read.
        assert "conversion from" in str(given) or (
            rows is not None and "skipping" in on.explanation
        )
    else:
        assert rows is not None, given
        assert given == plain_given
        assert rows.height == plain_rows.height
        if rows.width and plain_rows.width:  # A function that emits nothing leaves no columns.
            assert_same_rows(rows, plain_rows)
    with suppress(pl.exceptions.InvalidOperationError):
        expected = query.lazy.collect(optimizations=pl.QueryOptFlags.none())
        assert rows is not None or "cast" in query.story
        if rows is not None and "schema=False" not in query.story:
            assert_same_rows(rows, expected)
        elif rows is not None:
            assert rows.height == expected.height
