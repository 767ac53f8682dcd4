import random
from operator import itemgetter

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

from cmr.frames.rows import frame_of
from cmr.frames.sorting import Order, sorted_frames, whole_groups

SCHEMA = {"a": pl.Float64, "b": pl.String}
rows = st.tuples(
    st.sampled_from([None, float("nan"), -1.0, 2.0]), st.sampled_from([None, "x", "y"])
)


@settings(max_examples=40)
@given(
    st.lists(rows, min_size=1, max_size=90), st.integers(1, 9), st.integers(1, 900), st.booleans()
)
def test_sorting_and_grouping_do_not_depend_on_memory(values, height, limit_bytes, descending):
    frame = pl.DataFrame(values, SCHEMA, orient="row").with_row_index()
    order = Order(("a", "b"), (descending, False), (False, False))
    pieces = list(sorted_frames(frame.iter_slices(height), order, limit_bytes))
    assert_frame_equal(pl.concat(pieces), order.sort(frame))

    groups = list(whole_groups(pieces, ["a", "b"], limit_bytes))
    assert_frame_equal(pl.concat(group.whole() for group in groups), order.sort(frame))
    distinct = [group.whole().n_unique(["a", "b"]) for group in groups]
    assert sum(distinct) == frame.n_unique(["a", "b"])
    assert all(group.fits or keys == 1 for group, keys in zip(groups, distinct, strict=True))


def test_a_batch_that_shrinks_when_it_is_joined_is_not_taken_for_the_last():
    constants = [pl.DataFrame({"n": [1]})] * 50  # Polars holds a run of these as one value.
    assert sum(map(len, sorted_frames(constants, Order.by(["n"]), 200))) == 50


def nullable(values):
    return st.none() | values


numbers = nullable(st.integers(-(2**53), 2**53) | st.floats(allow_nan=False))
records = st.fixed_dictionaries(
    {
        "n": numbers,
        "lists": nullable(st.lists(nullable(st.lists(numbers, max_size=2)), max_size=2)),
        "struct": nullable(
            st.fixed_dictionaries({"s": nullable(st.text(max_size=2)), "n": numbers})
        ),
    }
)


@settings(max_examples=60)
@given(st.lists(records, min_size=1, max_size=5))
def test_records_come_back_equal_from_a_frame(given_records):
    assert frame_of(given_records).to_dicts() == given_records


def test_sorting_repeated_text_is_stable_too():
    n = pl.int_range(30_000)
    text = pl.when(n % 11 > 0).then((n.hash() % 50).cast(pl.String))
    frame = pl.select(a=text, b=n % 3, n=n)
    expected = frame.sort("a", "b", descending=[True, False], maintain_order=True)
    assert_frame_equal(Order(("a", "b"), (True, False), (False, False)).sort(frame), expected)


def awkward_texts(draw, count):
    """Texts that share beginnings of every length, and differ in ways that padding could hide."""
    start = draw.choice(["", "https://example.org/"])
    stems = ["", "a", "a\0", "abcdefg", "abcdefgh", "abcdefgh\0", "é", "😀"]
    tails = ["".join(draw.choices("\0az~é", k=draw.randrange(9))) for _ in range(count)]
    return [start + draw.choice(stems) + tail for tail in tails]


@pytest.mark.parametrize("seed", range(12))
def test_large_frames_of_text_sort_as_python_does(seed):
    draw = random.Random(seed)
    texts = draw.choices(awkward_texts(draw, draw.choice([300, 30_000])), k=12_000)
    rows = [(text, draw.randrange(2), place) for place, text in enumerate(texts)]
    frame = pl.DataFrame(rows, ["text", "tie", "place"], orient="row")
    frame = frame.cast({"text": draw.choice([pl.String, pl.Binary])})
    descending = draw.random() < 0.5
    found = Order(("text", "tie"), (descending, False), (False, False)).sort(
        pl.concat(frame.iter_slices(5000))
    )
    expected = sorted(sorted(rows, key=itemgetter(1)), key=itemgetter(0), reverse=descending)
    assert found["place"].to_list() == [place for _, _, place in expected]
